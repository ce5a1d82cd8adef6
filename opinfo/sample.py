"""A sample: the arguments of one call, and how to judge it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from .operands import Binding, Bound, Dense, Layer, Operand, find_nested, map_nested
from .references import Reference, each_sequence, whole_batch


@dataclass
class Inputs:
    """A sample's arguments as real tensors, which share nothing with any other binding."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Bound]


@dataclass(frozen=True)
class Sample:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reference: Reference = each_sequence
    error: str | None = None  # the call must raise, and its message must match this pattern
    has_bad_index: bool = False  # the error is in an index's values, which a device asserts
    stays_jagged: bool = False  # the result may be jagged although its sizes came out equal
    label: str = ""
    name: str = ""  # given by the entry

    def using(self, reference: Reference) -> Sample:
        return replace(self, reference=reference)

    def gives(self, expected: Callable[..., Any]) -> Sample:
        """Judge by `expected(*args, **kwargs)`, which sees each batch as `Sequences`."""
        return self.using(whole_batch(expected))

    def raises(self, pattern: str = "") -> Sample:
        return replace(self, error=pattern)

    def bad_index(self) -> Sample:
        return replace(self, has_bad_index=True)

    def jagged(self) -> Sample:
        return replace(self, stays_jagged=True)

    def labelled(self, label: str) -> Sample:
        return replace(self, label=label)

    def describe(self) -> str:
        words = [_spell(arg) for arg in self.args]
        words += [f"{key}={_spell(value)}" for key, value in self.kwargs.items()]
        return f"({', '.join(words)}) {self.label}".strip()

    def bind_dense(self, binding: Binding) -> Inputs:
        return self._bind(lambda operand: operand.bind_dense(binding))

    def bind_jagged(self, binding: Binding) -> Inputs:
        return self._bind(lambda operand: operand.bind_jagged(binding))

    def _bind(self, bind: Callable[[Operand], Bound]) -> Inputs:
        arguments = (self.args, self.kwargs)
        bound = {id(operand): bind(operand) for operand in find_nested(Operand, arguments)}
        args, kwargs = map_nested(
            lambda item: bound[id(item)].value if isinstance(item, Operand) else item, arguments
        )
        return Inputs(args, kwargs, list(bound.values()))


def _spell(value: Any) -> str:
    return value.__name__ if hasattr(value, "__name__") else repr(value)


def call(*args: Any, **kwargs: Any) -> Sample:
    """A sample with these arguments. Every sequence sees the whole of a plain tensor."""

    def as_operand(item: Any) -> Any:
        if isinstance(item, Tensor):
            return Dense(item)
        return Layer(item) if isinstance(item, nn.Module) else item

    return Sample(*map_nested(as_operand, (args, kwargs)))
