"""The shape of the package: imports point down, and private PyTorch names stay in one place."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "njt"
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
    for path in sorted(PACKAGE.rglob("*.py"))
}
# From the bottom. A module belongs to the longest name that fits, or else lies above them all.
LAYERS = [
    "njt._C njt._torch njt._version",
    "njt.migrations",
    "njt.kernels",
    "njt.core.bases njt.core.rules njt.core.errors njt.core.scope",
    "njt.core.structure",
    "njt.core",
    "njt.ops.common",
    "njt.ops",
    "njt.attention",
    "njt.vectorize",
]
# The only imports of njt inside functions. That module is slow to import.
LATE_IMPORTS = {
    "njt.attention.flex.__init__": {"njt.attention.flex.blocks"},
    "njt.attention.backends.flex": {"njt.attention.flex.blocks"},
}


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def layer_of(name):
    fits = [
        (len(package), at)
        for at, layer in enumerate(LAYERS)
        for package in layer.split()
        if is_within(name, package)
    ]
    return max(fits)[1] if fits else len(LAYERS)


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def tree_of(module):
    return ast.parse(SOURCES[module].read_text())


def own_imports(tree):
    return {name for name in imported_names(tree) if is_within(name, "njt")}


def test_imports_point_down():
    upward = [
        f"{module} imports {name}"
        for module in SOURCES
        for name in own_imports(tree_of(module))
        if layer_of(name) > layer_of(module)
    ]
    assert upward == []


def module_of(name):
    """The source that an imported name comes from, or None for the extension."""
    if name in SOURCES or is_within(name, "njt._C"):
        return name if name in SOURCES else None
    init = f"{name}.__init__"
    return init if init in SOURCES else module_of(name.rpartition(".")[0])


def imported_modules(module):
    """Also those that a function imports, but not those that only annotations need."""
    tree = tree_of(module)
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            node.body = []
    return {module_of(name) for name in own_imports(tree)} - {None, module}


def test_no_imports_form_a_cycle():
    graphlib.TopologicalSorter({module: imported_modules(module) for module in SOURCES}).prepare()


def test_every_late_import_is_listed():
    late = {}
    for module in SOURCES:
        for node in ast.walk(tree_of(module)):
            if isinstance(node, ast.FunctionDef) and own_imports(node):
                late.setdefault(module, set()).update(own_imports(node))
    assert late == LATE_IMPORTS


def test_no_file_of_rules_imports_another():
    sideways = [
        f"{module} imports {name}"
        for module in SOURCES
        if is_within(module, "njt.ops") and not module.endswith("__init__")
        for name in own_imports(tree_of(module))
        if is_within(name, "njt.ops") and not is_within(name, "njt.ops.common")
    ]
    assert sideways == []


def test_the_helpers_register_no_rule():
    helpers = [module for module in SOURCES if is_within(module, "njt.ops.common")]
    table = {"njt.core.rules", "njt.core.rules.rule", "njt.core.rules.RULES"}
    assert helpers and [module for module in helpers if table & own_imports(tree_of(module))] == []


def test_ops_are_registered_in_three_places():
    registers = re.compile(r"torch\.library\.(Library|register_\w+|custom_op|define|impl)\(")
    found = {module for module, path in SOURCES.items() if registers.search(path.read_text())}
    # The flex ops run the user's functions, so they have no reference or decomposition to define.
    assert found == {
        "njt.kernels.define",
        "njt.core.compile.graph_op",
        "njt.attention.flex.compiled",
    }


def test_private_torch_names_stay_in_their_package():
    private = re.compile(r"\btorch(\.[a-z_]+)*\._[a-zA-Z]")
    found = [
        f"{module}: {line.strip()}"
        for module, path in SOURCES.items()
        if not is_within(module, "njt._torch")
        for line in [*path.read_text().splitlines(), *imported_names(tree_of(module))]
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
