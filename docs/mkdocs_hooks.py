"""Builds the site from Markdown that is written to be read in the repository as it is."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
OUTSIDE = {
    "README.md": "index.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
    **{f"examples/{path.name}": f"examples/{path.stem}.md" for path in ROOT.glob("examples/*.py")},
}
# These functions have the name of a module, which mkdocstrings would show in their place.
HOMES = {"njt.check": "njt.check.check", "njt.vectorize": "njt.vectorize.api.vectorize"}


def on_files(files, config):
    """Adds a page for each file outside docs/ that the manual links to."""
    for source, page in OUTSIDE.items():
        text = (ROOT / source).read_text()
        if source.endswith(".py"):
            text = f"# {source}\n\n```python\n{text}```\n"
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown, page, **_):
    for source, target in OUTSIDE.items():
        markdown = markdown.replace(f"](../{source}", f"]({target}")
    if page.file.src_uri == "api.md":
        return re.sub(r"(?:^\|.*\n)+", _with_docstrings, markdown, flags=re.MULTILINE)
    return markdown


def _with_docstrings(table):
    """Links each name in a table to its docstring, which follows the table."""
    pattern = re.compile(r"`(njt\.[\w.]+)`")
    docstrings = "".join(
        f"\n::: {HOMES.get(name, name)}\n    options:\n      heading: {name}\n"
        f"      toc_label: {name.removeprefix('njt.')}\n"
        for name in pattern.findall(table[0])
    )
    linked = pattern.sub(lambda name: f"[{name[0]}](#{HOMES.get(name[1], name[1])})", table[0])
    return linked + docstrings
