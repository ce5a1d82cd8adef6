"""Writes a group's lists into docs/models.md, between that group's markers."""

import transformers

from tests.integrations.architectures import PAGE, wrapped

TITLES = {
    ("right",): "Right, with no loop",
    ("loop",): "Right, with a loop",
    ("refused", "right"): "Right only with `split=True`",
    ("refused", "refused"): "Refused",
    ("WRONG",): "Wrong",
    ("refused", "WRONG"): "Wrong with `split=True`",
    (): "Not tried, since the stock model did not run tiny on samples of several sizes",
}


def write_page(group, lines):
    rows = [line.split() for line in lines if not line.startswith(" ")]
    ran = sum(len(row) > 1 for row in rows)
    text = f"With transformers {transformers.__version__}, {ran} architectures ran tiny.\n"
    for words, title in TITLES.items():
        if names := [row[0] for row in rows if tuple(row[1:]) == words]:
            text += f"\n### {title} ({len(names)})\n\n{wrapped(names)}\n"
    start, end = f"<!-- {group} -->\n", f"<!-- /{group} -->\n"
    page = PAGE.read_text()
    if start not in page:
        page += f"\n## {group.capitalize()} models\n\n{start}{end}"
    PAGE.write_text(page.partition(start)[0] + start + text + end + page.partition(end)[2])
