"""An op's rule, its entry and its tests are in files of the same name."""

import ast
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from njt.core.rules import rule_names
from opinfo import FAMILIES, OPS

ROOT = Path(__file__).parents[3]
# Each of these families stands for a whole package of njt.
PACKAGES = ("attention", "two_level")

# A rule's `__module__` does not say who registered it, since several files register the rules of
# `ops/common/`. So a new process watches the calls of `rule` while it imports njt.
PRINT_REGISTRATIONS = """
import json, sys, torch

calls = []

def watch(frame, event, arg):
    if event == "call" and frame.f_code.co_name == "rule":
        if frame.f_globals["__name__"] == "njt.core.rules":
            calls.append((frame.f_locals["names"], frame.f_back.f_globals["__name__"]))

sys.setprofile(watch)
from njt.core.rules import _plain
sys.setprofile(None)
print(json.dumps([(_plain(n), module) for names, module in calls for n in " ".join(names).split()]))
"""


def families_by_rule_name():
    output = subprocess.check_output([sys.executable, "-c", PRINT_REGISTRATIONS], cwd=ROOT)
    families = defaultdict(set)
    for name, module in json.loads(output):
        _, package, *rest = module.split(".")
        families[name].add(".".join(rest) if package == "ops" else package)
    return families


def has_rule_file(path):
    return (ROOT / "njt" / "ops" / f"{path}.py").is_file()


def test_an_entry_is_in_the_file_named_as_that_of_its_rule():
    families = families_by_rule_name()
    assert set(families) >= rule_names()
    misplaced = {
        f"{variant.name} is in {op.family}, but its rule is in {sorted(families[variant.name])}"
        for op in OPS
        for variant in op.variants
        if op.family not in families.get(variant.name, [op.family])
    }
    assert not misplaced


def test_every_family_is_named_after_a_file_of_rules():
    paths = [family.replace(".", "/") for family in FAMILIES if family not in PACKAGES]
    assert [path for path in paths if not has_rule_file(path)] == []


def test_every_test_file_in_a_folder_is_named_after_a_file_of_rules():
    """Those directly in tests/ops may span several families."""
    files = (ROOT / "tests" / "ops").glob("*/test_*.py")
    paths = [f"{file.parent.name}/{file.stem.removeprefix('test_')}" for file in files]
    assert [p for p in paths if not p.startswith("database/") and not has_rule_file(p)] == []


def test_no_family_imports_another():
    for file in (ROOT / "opinfo" / "families").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                line = ast.unparse(node)
                assert not line.startswith("from .") and "families" not in line, f"{file}: {line}"
