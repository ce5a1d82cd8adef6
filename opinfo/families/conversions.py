"""`to`, `clone` and `contiguous`, and conversions to dense tensors, lists and `torch.nested`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from opinfo.batches import EVERY_ORDER, NONEMPTY, PACKED, STANDARD, Batch
from opinfo.common.calls import alone, given, giving, refused
from opinfo.common.queries import cut_from_values, query_op, with_ragged_dim
from opinfo.common.random import constant_op
from opinfo.entry import SEVERAL_VIEWS, WIDE_FLOATS, Op, Skip
from opinfo.operands import B, J, Sequences
from opinfo.references import real_elements
from opinfo.sample import Sample, call

CASTS = ("float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool")


def to(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), torch.float32)
    yield call(b.jagged(), dtype=torch.int32)
    if b.thorough:
        yield call(b.jagged(), "cpu", torch.bfloat16)
        yield call(b.jagged(), b.dense((2,), torch.float32, grad=False))
        yield call(b.jagged(), b.other(dtype=torch.float32, grad=False))
        yield call(b.jagged(), b.dtype, copy=True)


def on_meta(x: Any) -> tuple[Any, ...]:
    moved = [x.to("meta"), torch.zeros_like(x, device="meta")]
    return tuple((y.device.type, y.dtype, y.dim()) for y in moved)


def iterate(b: Batch) -> list[Sample]:
    return [call(b.jagged()).gives(lambda x: x.parts)]


def to_padded(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), 1).gives(lambda x, value: x.padded(value))
    size = [b.size, *b.sequence_shape(9)]

    def widened(x: Sequences, value: int, size: list[int]) -> torch.Tensor:
        widths = (0, 0) * (b.ndim - 1 - b.ragged) + (0, 9 - max(b.lengths))
        return F.pad(x.padded(value), widths, value=value)

    yield call(b.jagged(), 0, size).gives(widened)


def cut_from_packed(x: Any, dim: int) -> list[torch.Tensor]:
    values, offsets = x.packed()
    return list(values.clone().split(offsets.diff().tolist(), dim - 1))


def only_element(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged((B, J), lengths=(0, 1))).using(real_elements)
    yield call(b.jagged((B, J), lengths=(1,)))
    yield call(b.jagged()).raises()


OPS = [
    Op("to", to, layouts=EVERY_ORDER, aten={"_to_copy": lambda op, x, dtype: op(x, dtype=dtype)}),
    constant_op("", given(), title="to the meta device", call=on_meta, layouts=STANDARD),
    Op("type", given(torch.float32)),
    Op("type_as", lambda b: [call(b.jagged(), b.other(dtype=torch.float32, grad=False))]),
    Op("cpu", given(), title="cpu", call=lambda x: x.cpu()),
    *(Op(cast, given(), differentiable=cast in CASTS[:4], domain=(0, 9)) for cast in CASTS),
    *(Op(cast, given(), differentiable=False) for cast in ("cfloat", "cdouble")),
    Op("chalf", given(), title="chalf", call=lambda x: x.chalf().cfloat(), differentiable=False),
    Op("__iter__", iterate, title="iter(x)", call=lambda x: [*x], marks=[SEVERAL_VIEWS]),
    Op("contiguous", alone, layouts=EVERY_ORDER),
    Op("clone", alone, layouts=EVERY_ORDER),
    Op("to_padded_tensor", to_padded, call=lambda x, *args: x.to_padded_tensor(*args),
       layouts=[layout for layout in STANDARD if layout.lengths]),
    query_op("tolist", giving(lambda x: [part.tolist() for part in x.parts])),
    query_op("item __bool__ __int__ __float__ __complex__ is_nonzero _local_scalar_dense",
             only_element, layouts=NONEMPTY[:5], note="of a batch with one element"),
    Op("values", with_ragged_dim, title="values", call=cut_from_values, dtypes=WIDE_FLOATS,
       marks=[SEVERAL_VIEWS]),
    Op("", with_ragged_dim, title="packed", call=cut_from_packed, dtypes=WIDE_FLOATS,
       marks=[SEVERAL_VIEWS]),
    Op("to_torch", giving(lambda x: x.parts), call=lambda x: x.to_torch().unbind(),
       dtypes=WIDE_FLOATS, layouts=NONEMPTY, differentiable=False,
       marks=[Skip("torch.nested cannot compile unbind with gaps", "gaps|margins", ("compile",))]),
    query_op("numpy __array__ __dlpack__", refused, layouts=[PACKED],
             note="refused, since an array cannot be ragged"),
]  # fmt: skip
