"""A tensor that is constant along its diagonals, such as a causal mask, kept as one line."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor

from njt._torch.dispatch import make_wrapper_subclass, without_any_torch_function
from njt._torch.functorch import outside_transforms
from njt.core.scope import thread
from njt.core.structure.sizes import Size
from njt.kernels.common.streams import upload
from njt.vectorize.notes import changes_to
from njt.vectorize.numbers import Length
from njt.vectorize.per_sequence import PerSequence
from njt.vectorize.rules.factories import ramp

# A graph serves all lengths, so it reads its masks this far and asserts that this is enough.
_REACH_IN_A_GRAPH = 2**15


class Diagonals(PerSequence):
    """Element `[..., i, ..., j, ...]` is `line[..., 0, ..., j - i + reach, ...]`.

    It is filled in when a rule first reads `held`. Once that is written to, the line is void.

    Attributes:
        line: On the host if it can be, so that reading a mask off it waits for no device.
        dims, lengths: Those of `i` and of `j`.
        views: All that share the line.
        table: If it is a slice of a stored tensor, that tensor and its version.
    """

    line: Tensor
    dims: tuple[int, int]
    lengths: tuple[Length, Length]
    views: list[weakref.ref]
    table: tuple[Tensor, int] | None
    home: torch.device
    filled: tuple[Tensor, int] | None = None

    def __new__(
        cls,
        line: Tensor,
        dims: tuple[int, int],
        lengths: tuple[Length, Length],
        device: torch.device,
        axis: int | None = None,
        base: Diagonals | None = None,
    ) -> Any:
        self = make_wrapper_subclass(cls, [0] * line.ndim, dtype=line.dtype, device=device)
        views, table = ([], None) if base is None else (base.views, base.table)
        self.__dict__ = {"line": line, "dims": dims, "lengths": lengths, "home": device}
        self.axis, self.scope, self.views, self.table = axis, thread.scope, views, table
        views.append(weakref.ref(self))
        return self

    @property
    def count(self) -> Size:
        return self.lengths[0].count

    @property
    def reach(self) -> int:
        return self.line.shape[self.dims[1]] // 2

    def alone_sizes(self) -> list[Any]:
        with without_any_torch_function():
            sizes: list[Any] = list(self.line.shape)
        sizes[self.dims[0]], sizes[self.dims[1]] = self.lengths
        return sizes

    def dim(self) -> int:
        return self.line.ndim

    ndim: Any = property(dim)
    dtype: Any = property(lambda self: self.line.dtype)
    device: Any = property(lambda self: self.home)

    @property
    def is_written(self) -> bool:
        return self.filled is not None and self.filled[1] != changes_to(self.filled[0])

    def require_fresh(self) -> None:
        others = [view for ref in self.views if (view := ref()) is not None and view is not self]
        is_stale = self.table is not None and self.table[1] != changes_to(self.table[0])
        if is_stale or any(view.is_written for view in others):
            raise RuntimeError(
                "this mask is a view of a tensor that has since been changed in place. Take it "
                "again, or clone() it"
            )

    @property
    def held(self) -> Tensor:  # type: ignore[override]
        self.require_fresh()
        if self.filled is None:
            with self.scope.reopened():
                cells = self._cells()
                self.filled = cells, changes_to(cells)
        return self.filled[0]

    def _cells(self) -> Tensor:
        i, j = (ramp(0, length, 1, self.home) for length in self.lengths)
        with on_the_host(self.lengths):
            line = self.line.movedim(self.dims, (0, 1))[0]
            listed = line.tolist() if is_in_a_graph(self.lengths) else None
        if listed is not None:
            require_within_reach(self)
            line = torch.tensor(listed, dtype=self.dtype)
        places = (j + self.reach)[:, None] - i[:, :, None]
        return upload(line, self.home)[places].movedim((1, 2), [dim + 1 for dim in self.dims])


def is_in_a_graph(lengths: tuple[Length, ...]) -> bool:
    return lengths[0].base.traced  # type: ignore[union-attr]


def on_the_host(lengths: tuple[Length, ...]) -> contextlib.AbstractContextManager:
    """A line has real values even while a graph is traced."""
    return outside_transforms() if is_in_a_graph(lengths) else contextlib.nullcontext()


def reach_for(lengths: tuple[Length, ...]) -> int | None:
    """The largest distance from the main diagonal. None where the host cannot bound it."""
    if any(length.base is None or length.scale < 0 for length in lengths):
        return None
    if is_in_a_graph(lengths):
        return _REACH_IN_A_GRAPH
    longest = (length.base.max_length * length.scale + length.shift for length in lengths)  # type: ignore[union-attr]
    return max(*longest, 1) - 1


def require_within_reach(x: Diagonals) -> None:
    """In a graph. The message is the same for all batches."""
    reach = x.reach
    for length in x.lengths:
        message = f"a compiled graph cannot serve this mask beyond {reach + 1} tokens"
        length.structure().require(lambda lengths: lengths <= reach + 1, message)


def distances(reach: int, dims: tuple[int, int], ndim: int) -> Tensor:
    """The line of `j - i`."""
    shape = [-1 if dim == dims[1] else 1 for dim in range(ndim)]
    return torch.arange(-reach, reach + 1, device="cpu").view(shape)
