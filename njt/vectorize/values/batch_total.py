"""Tensors that depend on several sequences, such as a mean loss or a contrastive matrix."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from njt.core.scope import thread
from njt.core.structure.sizes import guard_or_false
from njt.vectorize.call import Argument, Call
from njt.vectorize.state import CannotReturn
from njt.vectorize.values.base import ScopedTensor, changes_to, linked, memory_of
from njt.vectorize.values.count import counted
from njt.vectorize.values.length import Length
from njt.vectorize.values.per_sequence import differs, shape_of

MIXED = "depends on a count or a reduction over all sequences, such as x.numel() or x.mean()"


class Origins(NamedTuple):
    """Whose each row is, after tokens were gathered or sorted, as they are on the way to experts.

    Attributes:
        sequences: For each row, the one sequence that it depends on, or SEVERAL, or NONE.
        length: How many tokens each sequence had to begin with.
    """

    sequences: Tensor
    length: Length | None


SEVERAL, NONE = -1, -2


class Owner(NamedTuple):
    """The one sequence that a total depends on, as `x[i]` does.

    Attributes:
        index, count: Its place in the batch, and the number of sequences there.
        batches: The jagged tensors that the total was taken from. Its sizes may be their lengths.
        view_of: Whose memory the total has, unless that is its own.
    """

    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    batches: tuple[Tensor, ...] = ()
    view_of: Literal["batch", "shared"] | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class Traits:
    """How a total came about.

    Attributes:
        is_pooled: It comes from the tokens of all sequences, or from a reduction over them.
        lists_tokens: A dim still runs over tokens, so that equal parts of it are not sequences.
        is_positions: It holds indices that PyTorch found, as `nonzero` and `argsort` do.
        is_arange: It is `arange(B)` or `arange(B * T)`, in any shape.
        mixed: It looks like a result for each sequence, and is none. This says why. It may go
            into a loss, but cannot be returned.
        is_a_sum: It is the sum of what each sequence gives alone.
        is_in_turn: It is one of the positions that a loop goes through, or comes from one.
        owner: It comes from this sequence only.
    """

    is_pooled: bool = False
    lists_tokens: bool = False
    is_positions: bool = False
    is_arange: bool = False
    mixed: str | None = None
    is_a_sum: bool = False
    is_in_turn: bool = False
    owner: Owner | None = dataclasses.field(default=None, compare=False)


class BatchTotal(ScopedTensor):
    """`held` is a plain tensor, or else a per-sequence value that a total has entered."""

    _kind = "whole-batch"
    traits: Traits
    pending: tuple[Origins | None, Call | None] = None, None  # of a change that is under way
    _origins: tuple[Origins, int] | None = None
    recipe: tuple[Call, int, int] | None = None  # in a group: its call, its place, and a version

    def __new__(cls, held: Tensor, traits: Traits) -> BatchTotal:
        sizes = [0] * held.ndim if differs(held) else list(held.shape)
        return cls._new(sizes, held.dtype, held.device, held=held, traits=traits)

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    @property
    def origins(self) -> Origins | None:
        is_fresh = self._origins is not None and self._origins[1] == changes_to(self)
        return self._origins[0] if is_fresh else None  # type: ignore[index]

    @property
    def owner(self) -> Owner | None:
        """None once another sequence's data has been written to its memory."""
        owner, written = self.traits.owner, self.scope.totals_in
        if owner is None or self.traits.mixed:
            return None
        with self.scope.reopened():
            return None if written and memory_of(self) in written else owner

    def note_origins(self, origins: Origins | None) -> None:
        self._origins = None if origins is None else (origins, changes_to(self))

    def holding(self, held: Tensor) -> BatchTotal:
        return BatchTotal(held, self.traits)

    def gradient_maker(self) -> Callable[[Tensor], Tensor]:
        traits = self.traits
        return lambda gradient: batch_total(gradient, traits) if differs(gradient) else gradient

    def after_its_call(self) -> Tensor:
        if self.scope.is_group and not self.scope.depth:
            raise RuntimeError("this was kept from one group of a split batch: return it instead")
        if differs(self.held) or (self.traits.mixed and self.ndim):
            raise CannotReturn(
                f"njt.vectorize: a result {self.traits.mixed or MIXED}, so it is not what each "
                "sequence gives alone. Work along dim 1, or do that step outside njt.vectorize"
            )
        return self.unwrap()

    def size(self, dim: int | None = None) -> Argument:
        if thread.active is self.scope and self.traits.owner is not None:
            self.scope.note_sizes_read(self.traits.owner, self.held.shape)
        if thread.scope is not self.scope:
            with self.scope.reopened():
                return self.size(dim)
        sizes = shape_of(self.held)
        length = self.origins.length if self.scope.depth and self.origins else None
        if length is not None and guard_or_false(sizes[0] >= length.total):  # all tokens, or more
            sizes[0] = counted(sizes[0], None, self.scope)
        return torch.Size(sizes) if dim is None else sizes[dim]

    def dim(self) -> int:
        return self.held.ndim

    def __repr__(self) -> str:  # type: ignore[override]
        with self.scope.reopened():
            return repr(self.held)


def batch_total(held: Tensor, traits: Traits) -> BatchTotal:
    return linked(BatchTotal(held, traits))
