"""Lets Dynamo record one of njt's own functions as a single call."""

from collections.abc import Callable
from typing import Any

import torch

from njt._torch import dynamo
from njt.core.autograd.own_results import own_results
from njt.core.compile.backend import enter_graph
from njt.core.compile.source import source_hash
from njt.core.rules import RULES

_library = torch.library.Library("njt", "FRAGMENT")
_graph_functions: dict[str, Callable[..., Any]] = {}


def graph_op(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, made into one call that Dynamo records without looking inside.

    Dynamo cannot follow njt's internals, but AOTAutograd then traces straight through them. Every
    public function that touches those must reach them this way. Pass arguments by position.
    """
    name = schema[: schema.index("(")]
    _library.define(schema.replace(") ->", ", str source_hash) ->"))
    op = getattr(torch.ops.njt, name).default

    def run(*args: Any) -> Any:
        if dynamo.is_compiling():
            enter_graph()
        return own_results(function(*args), args)

    _library.impl(name, lambda *args: run(*args[:-1]), "CompositeImplicitAutograd")
    _graph_functions[name] = run
    RULES[op] = lambda _, *args: run(*args[:-1]), op

    def call(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not dynamo.is_exporting():
                return op(*args, _constant_source_hash())
            _allow_in_graph(name)  # an exported program would keep the op, and its jagged result
        return run(*args)

    return call


def _constant_source_hash() -> str:
    return source_hash()


def _allow_in_graph(name: str) -> bool:
    torch.compiler.allow_in_graph(_graph_functions[name])
    return True


# Dynamo runs these while it traces.
dynamo.assume_constant_result(_constant_source_hash)
dynamo.assume_constant_result(_allow_in_graph)
