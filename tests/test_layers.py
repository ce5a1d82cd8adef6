"""The shape of the package: imports point down, and private PyTorch names stay in one place."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "njt"
LAYERS = ["_torch", "kernels", "core", "ops", "attention"]  # everything else is above these
SOURCES = sorted(PACKAGE.rglob("*.py"))


def layer_of(name):
    if name.startswith(("_torch", "_C")):
        return 0
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in SOURCES
        for name in imported_names(path)
        if name.split(".")[0] == "njt"
        and layer_of([*name.split("."), ""][1]) > layer_of(path.relative_to(PACKAGE).parts[0])
    ]
    assert upward == []


def test_private_torch_names_stay_in_their_modules():
    private = re.compile(r"\btorch(\.[a-z_]+)*\._[a-zA-Z]")
    found = [
        f"{path.relative_to(PACKAGE)}: {line.strip()}"
        for path in SOURCES
        if not path.name.startswith("_torch")
        for line in [*path.read_text().splitlines(), *imported_names(path)]
        if private.search(re.sub(r'"[^"]*"', "", line))  # a string is only a rule's name
    ]
    assert found == []


@pytest.fixture(scope="module")
def modules_that_njt_imports():
    script = (
        "import sys, torch; before = set(sys.modules); import njt;"
        "x = njt.nested_tensor([[1.0], [2.0, 3.0]], requires_grad=True);"
        "q = x.view(2, 1, -1, 1); torch.nn.functional.scaled_dot_product_attention(q, q, q).sum(2);"
        "print(*set(sys.modules) - before)"
    )
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, check=True
    )
    return run.stdout.decode().split()


@pytest.mark.parametrize("heavy", ["torch._dynamo", "sympy", "transformers", "pyarrow"])
def test_eager_use_imports_nothing_heavy(modules_that_njt_imports, heavy):
    assert "njt.core.tensor" in modules_that_njt_imports
    assert heavy not in modules_that_njt_imports
