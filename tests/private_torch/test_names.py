"""Each private name exists, and each wrapper of one is pinned by a test in this folder."""

import ast
import importlib
from pathlib import Path

import pytest
import torch
import torch._dynamo

from njt import _torch

WRAPPERS = sorted(Path(_torch.__file__).parent.glob("*.py"))


def dotted_torch_names():
    for path in WRAPPERS:
        for node in ast.walk(ast.parse(path.read_text())):
            name = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
            if name.startswith("torch.") and all(map(str.isidentifier, name.split("."))):
                yield name


@pytest.mark.parametrize("name", sorted(set(dotted_torch_names())))
def test_the_name_exists(name):
    found = torch
    for part in name.split(".")[1:]:
        has_it = hasattr(found, part)
        found = (
            getattr(found, part) if has_it else importlib.import_module(f"{found.__name__}.{part}")
        )
    assert found is not None


def test_every_function_has_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    functions = [
        f"{path.stem}.{node.name}"
        for path in WRAPPERS
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
    ]
    assert functions and [name for name in functions if name not in tests] == []
