"""The tensors of a sample.

An operand is an immutable recipe. Binding it makes fresh tensors, either for the dense reference
or for njt. Both sides differentiate with respect to the same buffer, gaps included, so their
gradients and their buffers after an in-place op compare directly.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

import njt
from njt.core.construction.trusted import from_values
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged as Structure


class Size(enum.Enum):
    """Stands for a size in a shape or in a sample's arguments."""

    B = "B"  # the number of sequences; 1 in the reference
    J = "j"  # the ragged size; the sequence's length in the reference
    K = "k"  # a second ragged size

    def __repr__(self) -> str:
        return self.value


B, J, K = Size.B, Size.J, Size.K
Shape = tuple[Any, ...]


@dataclass(frozen=True)
class Storage:
    """How a batch lies in its buffer."""

    transposed: bool = False  # built with the ragged dim elsewhere, then transposed
    gaps: bool = False  # offsets plus shorter lengths
    margins: bool = False  # offsets that do not span the buffer
    leaf: bool = False  # built from a list, and itself the autograd leaf
    vouched: bool = False  # built with max_seqlen, so that a device's offsets are not read
    unread: bool = False  # the host has neither lengths nor a bound, as after a compiled graph

    def __str__(self) -> str:
        return "+".join(name for name, on in vars(self).items() if on) or "packed"


@dataclass(frozen=True)
class Binding:
    """What the tensors of one run are made for."""

    device: str = "cpu"
    grad: bool = False
    mutable: bool = False  # the op may write to its operands, so they cannot be leaves
    dual: bool = False  # they have tangents, for forward-mode AD

    def leaf(self, data: Tensor, differentiable: bool = True) -> Tensor:
        floating = data.is_floating_point() or data.is_complex()
        fresh = data.to(self.device, copy=True)
        if self.dual and differentiable and floating:
            tangent = torch.arange(fresh.numel(), device=self.device).view(fresh.shape).cos()
            return forward_ad.make_dual(fresh, tangent.to(fresh.dtype))
        return fresh.requires_grad_() if self.grad and differentiable and floating else fresh

    def operand(self, leaf: Tensor) -> Tensor:
        return leaf.clone() if self.mutable else leaf


@dataclass
class Bound:
    """An operand made real."""

    value: Any
    leaves: list[Tensor]
    contents: Callable[[], list[Tensor]]  # all its memory as it is now, to check writes
    as_buffer: Callable[[Tensor], Tensor] = lambda grad: grad


@dataclass
class Sequences:
    """The reference's form of a batch: one dense tensor per sequence, without the batch dim."""

    parts: list[Tensor]
    dim: int | None = None  # the ragged dim, counting the batch dim
    probe: Tensor | None = None  # stands in for a sequence, to learn an empty batch's shape
    minor_dim: int = -1  # where K stands

    def __len__(self) -> int:
        return len(self.parts)

    @property
    def first(self) -> Tensor:
        first = self.parts[0] if self.parts else self.probe
        assert first is not None
        return first

    @property
    def lengths(self) -> list[int]:
        assert self.dim is not None
        return [part.size(self.dim - 1) for part in self.parts]

    def row(self, i: int) -> Tensor:
        return (self.parts[i] if self.parts else self.first)[None]

    def packed(self) -> Tensor:
        """All the sequences end to end, as a batch of one."""
        assert self.dim is not None
        parts = self.parts or [self.first.narrow(self.dim - 1, 0, 0)]
        return torch.cat(parts, self.dim - 1)[None]

    def padded(self, value: Any = 0) -> Tensor:
        parts = self.parts or [self.first]
        sizes = [max(sizes) for sizes in zip(*(part.shape for part in parts))]
        out = self.first.new_full((len(self), *sizes), value)
        for i, part in enumerate(self.parts):
            out[i][tuple(map(slice, part.shape))] = part
        return out


@dataclass
class Rows:
    """The reference's form of a dense tensor that holds one row per sequence."""

    tensor: Tensor
    dim: int
    probe: Tensor

    def row(self, i: int) -> Tensor:
        return self.tensor.narrow(self.dim, i, 1) if self.tensor.size(self.dim) else self.probe


class Operand:
    def bind_dense(self, binding: Binding) -> Bound:
        raise NotImplementedError

    def bind_jagged(self, binding: Binding) -> Bound:
        return self.bind_dense(binding)


def _describe(kind: str, shape: Sequence[Any], dtype: torch.dtype) -> str:
    return f"{kind}({', '.join(map(repr, shape))}; {str(dtype).removeprefix('torch.')})"


@dataclass(eq=False)
class Dense(Operand):
    """A plain tensor. With a `batch_dim`, the reference gives each sequence its own row."""

    data: Tensor
    batch_dim: int | None = None
    differentiable: bool = True
    empty_batch: bool = False  # `data` then holds only the probe's row

    def __repr__(self) -> str:
        data = self.data
        if data.dim() == 1 and len(data) < 9 and data.dtype in (torch.int64, torch.bool):
            return f"tensor({[] if self.empty_batch else data.tolist()})"
        shape = [B if d == self.batch_dim else n for d, n in enumerate(data.shape)]
        return _describe("dense", shape, data.dtype)

    def bind_jagged(self, binding: Binding) -> Bound:
        data = self.data.narrow(self.batch_dim or 0, 0, 0) if self.empty_batch else self.data
        leaf = binding.leaf(data, self.differentiable)
        value = binding.operand(leaf)
        return Bound(value, [leaf], lambda: [value])

    def bind_dense(self, binding: Binding) -> Bound:
        bound = self.bind_jagged(binding)
        if self.batch_dim is not None:
            probe = binding.operand(binding.leaf(self.data, self.differentiable))
            bound.value = Rows(bound.value, self.batch_dim, probe)
        return bound


@dataclass(eq=False)
class Layer(Operand):
    """An `nn.Module`: its parameters are leaves, and its buffers are checked after the call."""

    module: nn.Module

    def __repr__(self) -> str:
        options = "" if any(self.module.children()) else self.module.extra_repr()
        return f"{type(self.module).__name__}({options}){'' if self.module.training else '.eval()'}"

    def bind_dense(self, binding: Binding) -> Bound:
        module = copy.deepcopy(self.module).to(binding.device).requires_grad_(binding.grad)
        return Bound(module, list(module.parameters()), lambda: list(module.state_dict().values()))


def _poison(dtype: torch.dtype) -> Any:
    """What gaps hold: it spoils any result that it reaches, and is out of range as an index."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return True if dtype == torch.bool else min(torch.iinfo(dtype).max, 2**40)


@dataclass(eq=False)
class Ragged(Operand):
    """A batch with one ragged dim."""

    rows: Tensor  # the sequences end to end along `dim - 1`; the probe if there are none
    lengths: tuple[int, ...]
    dim: int = 1
    storage: Storage = field(default_factory=Storage)
    differentiable: bool = True

    def __repr__(self) -> str:
        shape = [B, *(J if d == self.dim - 1 else n for d, n in enumerate(self.rows.shape))]
        return _describe(str(self.storage), shape, self.rows.dtype)

    @property
    def stored_dim(self) -> int:
        """The ragged dim's place when the batch is built."""
        if not self.storage.transposed:
            return self.dim
        return 1 if self.dim > 1 else self.rows.dim()

    def _offsets(self) -> list[int]:
        gaps = [(i + 1) % 3 * self.storage.gaps for i in range(len(self.lengths))]
        start = 2 if self.storage.gaps or self.storage.margins else 0
        return list(accumulate((n + gap for n, gap in zip(self.lengths, gaps)), initial=start))

    def _views(self, buffer: Tensor) -> list[Tensor]:
        logical = buffer.transpose(self.stored_dim - 1, self.dim - 1)
        return [logical.narrow(self.dim - 1, *span) for span in zip(self._offsets(), self.lengths)]

    def _buffer(self) -> Tensor:
        rows = self.rows.transpose(self.stored_dim - 1, self.dim - 1)
        if self.lengths and not (self.storage.gaps or self.storage.margins):
            return rows.contiguous()
        shape = list(rows.shape)
        shape[self.stored_dim - 1] = self._offsets()[-1] + self.storage.margins
        buffer = rows.new_full(shape, _poison(rows.dtype))
        if self.lengths:
            for view, part in zip(self._views(buffer), self.rows.split(self.lengths, self.dim - 1)):
                view.copy_(part)
        return buffer

    def bind_dense(self, binding: Binding) -> Bound:
        leaf = binding.leaf(self._buffer(), self.differentiable)
        # Each sequence gets its own version counter, or a write to one would block the
        # backward of the others.
        parts = [binding.operand(view) for view in self._views(leaf)]
        # The probe hangs on the leaf, so that a derivative which PyTorch lacks shows here too.
        probe = None if parts else self.rows.to(binding.device, copy=True)
        if probe is not None and leaf.requires_grad:
            probe = probe + leaf.flatten()[:0].sum()

        def contents() -> list[Tensor]:
            if not binding.mutable:
                return [leaf]
            buffer = leaf.detach().clone()
            for view, part in zip(self._views(buffer), parts):
                view.copy_(part.detach())
            return [buffer]

        return Bound(Sequences(parts, self.dim, probe), [leaf], contents)

    def bind_jagged(self, binding: Binding) -> Bound:
        leaf = binding.leaf(self._buffer(), self.differentiable)
        if self.storage.leaf and self.dim == 1 and self.lengths:
            return self._bind_list(leaf, binding)
        buffer = binding.operand(leaf)
        batch = self._wrap(buffer)
        return Bound(batch, [leaf], lambda: [buffer])

    def _wrap(self, buffer: Tensor) -> Tensor:
        def index(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=buffer.device)

        lengths = index(self.lengths) if self.storage.gaps else None
        offsets, dim = index(self._offsets()), self.stored_dim
        if self.storage.unread:
            batch = from_values(buffer, Layout(Structure(offsets, sum(self.lengths)), dim))
        else:
            bound = max(self.lengths, default=0) + 1 if self.storage.vouched else None
            batch = njt.nested_tensor_from_jagged(buffer, offsets, lengths, dim, max_seqlen=bound)
        return batch if self.stored_dim == self.dim else batch.transpose(self.stored_dim, self.dim)

    def _bind_list(self, buffer: Tensor, binding: Binding) -> Bound:
        def as_buffer(batch: Tensor) -> Tensor:
            return torch.cat(batch.unbind())

        leaf = njt.nested_tensor(self._views(buffer.detach()), requires_grad=buffer.requires_grad)
        batch = binding.operand(leaf)
        return Bound(batch, [leaf], lambda: [as_buffer(batch)], as_buffer)


@dataclass(eq=False)
class Pairs(Operand):
    """A batch with two ragged dims: the last two, unless `order` permutes the dims.

    It is built as `rows @ identity.mT`, where `rows` is as wide as
    the longest second length and `identity` picks each sequence's own columns.
    """

    left: Ragged  # float64 unless `dtype` is floating
    widths: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None = None

    @classmethod
    def of(
        cls, left: Ragged, widths: tuple[int, ...], order: tuple[int, ...] | None = None
    ) -> Pairs:
        """In the dtype of `left`. CUDA has matrix products for floating dtypes alone."""
        dtype = left.rows.dtype
        if not dtype.is_floating_point:
            left = replace(left, rows=left.rows.real.double(), differentiable=False)
        return cls(left, widths, dtype, order)

    @property
    def dims(self) -> dict[Size, int]:
        order = self.order or range(self.left.dim + 2)
        return {J: order.index(self.left.dim), K: order.index(self.left.dim + 1)}

    def __repr__(self) -> str:
        shape = [B, *self.left.rows.shape[:-2], J, K]
        return _describe("pairs", [shape[d] for d in self.order or range(len(shape))], self.dtype)

    def bind_dense(self, binding: Binding) -> Bound:
        left = self.left.bind_dense(Binding(binding.device, binding.grad))
        parts = [
            part[..., :width].to(self.dtype, copy=True)
            for part, width in zip(left.value.parts, self.widths)
        ]
        if self.order:
            parts = [part.permute([d - 1 for d in self.order[1:]]) for part in parts]
        return Bound(Sequences(parts, self.dims[J], None, self.dims[K]), left.leaves, lambda: parts)

    def bind_jagged(self, binding: Binding) -> Bound:
        rows = self.left.rows
        left = self.left.bind_jagged(Binding(binding.device, binding.grad))
        identity = torch.cat([torch.eye(n, rows.size(-1), dtype=rows.dtype) for n in self.widths])
        right = Ragged(identity.expand(*rows.shape[:-2], -1, -1), self.widths, self.left.dim)
        batch = left.value @ right.bind_jagged(Binding(binding.device)).value.mT
        batch = batch if batch.dtype == self.dtype else batch.to(self.dtype)
        batch = batch.permute(self.order) if self.order else batch
        return Bound(batch, left.leaves, lambda: list(batch.unbind()))


def map_nested(fn: Callable[[Any], Any], value: Any) -> Any:
    """Apply `fn` to everything inside lists, tuples and dicts."""
    if isinstance(value, dict):
        return {key: map_nested(fn, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_nested(fn, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_nested(fn, item) for item in value)
    return fn(value)


def find_nested(kind: Any, value: Any) -> list[Any]:
    """The distinct instances of `kind` inside lists, tuples and dicts, in order."""
    found: dict[int, Any] = {}
    map_nested(lambda item: isinstance(item, kind) and found.setdefault(id(item), item), value)
    return list(found.values())
