"""The manual's code samples run, its links lead somewhere, and it lists every public name."""

import doctest
import re
from pathlib import Path

import pytest
import torch

import njt

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (njt, njt.data, njt.distributed, njt.hf)
    for name in module.__all__
}


def samples(page):
    """Blocks marked `python` run in order. Those marked `py` are fragments."""
    return re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_samples_run(page):
    names = {"__name__": page.stem}
    exec(compile("\n".join(samples(page)), str(page), "exec"), names)
    assert names["njt"] is njt


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), flags=re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
            ]


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_has_an_example_that_runs(name):
    public = PUBLIC[name]
    members = vars(public) if isinstance(public, type) else {}
    parts = [public, *(getattr(public, member) for member in members if member[0] != "_")]
    own = [part for part in parts if getattr(part, "__module__", "").startswith("njt")]
    assert ">>>" in public.__doc__
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    for part in own:
        names = {"njt": njt, "torch": torch}
        test = doctest.DocTestParser().get_doctest(part.__doc__ or "", names, name, None, 0)
        runner.run(test, out=report.append)
    assert runner.tries > 0
    assert runner.failures == 0, "".join(report)


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in PUBLIC if f"`{name}`" not in reference] == []
