import re
from pathlib import Path


def test_the_examples_in_the_manual_run(capsys):
    page = (Path(__file__).parents[2] / "docs" / "attention.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL)), {})
    assert capsys.readouterr().out == "Attention runs on the native backend\n"
