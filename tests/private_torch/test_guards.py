"""Dynamo checks njt's own guard, and shows what it has yet to change."""

import gc
import importlib
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from njt._torch import guards


def compiled_with(hook, before=lambda: None):
    """A compiled function that calls `hook` each time that Dynamo traces it."""

    @torch.compiler.assume_constant_result
    def probe():
        hook()

    def function(t):
        before()
        probe()
        return t.sin()

    torch.compiler.reset()
    counter = CompileCounter()
    return torch.compile(function, backend=counter, fullgraph=True), counter


def test_a_failed_guard_compiles_again():
    state = {"now": 0}

    def guard():
        then = state["now"]
        guards.add_guard(lambda: state["now"] == then, "nothing has changed")

    compiled, counter = compiled_with(guard)
    for state["now"], count in (0, 1), (0, 1), (1, 2), (0, 2):
        compiled(torch.ones(2))
        assert counter.frame_count == count


def test_the_token_lives_as_long_as_the_graph():
    tokens = []
    compiled, _ = compiled_with(lambda: tokens.append(weakref.ref(guards.graph_lifetime())))
    compiled(torch.ones(2))
    gc.collect()
    assert tokens[-1]() is not None
    torch.compiler.reset()
    for _ in range(3):
        gc.collect()
    assert tokens[-1]() is None


def test_changes_in_traced_code_are_listed():
    layer, items, count, seen = torch.nn.Identity(), [], 0, []

    def change():
        nonlocal count
        layer.scale, count = 2, 1
        items.append(1)

    compiled_with(lambda: seen.append(guards.deferred_changes()), change)[0](torch.ones(2))
    ids, names = seen[-1]
    assert id(items) in ids and "scale" in names


@pytest.mark.parametrize("name", [*guards.TRACER_PACKAGES, *guards.WRAPPER_MODULES])
def test_the_module_exists(name):
    importlib.import_module(name)


@pytest.mark.parametrize("module", guards.IMPURE_FUNCTIONS)
def test_the_impure_functions_are_defined_there(module):
    from njt._torch.dynamo import _names_in

    assert set(guards.IMPURE_FUNCTIONS[module]) <= _names_in(module)


def test_a_wrapper_keeps_its_cache_on_the_function():
    def function():
        pass

    torch._disable_dynamo(function)()
    assert list(vars(function)) == [guards.WRAPPER_CACHE]


def test_a_module_keeps_its_members_in_these_dicts():
    assert all(isinstance(vars(torch.nn.Identity())[name], dict) for name in guards.MODULE_MEMBERS)
