"""From the user's (B, ..., length, size) tensors, jagged or dense, to packed rows, and back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of, wrap
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false, require
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import autocast_operand, is_autocast


class Operands(NamedTuple):
    """q, k and v as (rows, heads, size), where all the dims before the length count as heads."""

    q: Tensor
    k: Tensor
    v: Tensor
    queries: Ragged
    keys: Ragged
    key_starts: Tensor | None  # if k and v still have their gaps
    heads: tuple[Size, ...]
    query_length: Size | None  # if the queries were dense

    def without_gaps(self) -> "Operands":
        if self.key_starts is None:
            return self
        kept = self.keys.rows_from(self.key_starts)
        k, v = self.k.index_select(0, kept), self.v.index_select(0, kept)
        return self._replace(k=k, v=v, key_starts=None)

    def restore(self, packed: Tensor) -> Tensor:
        """A (rows, heads, ...) result as (B, *heads, length, ...)."""
        heads, dim = self.heads, len(self.heads) + 1
        if dim != 2:
            packed = packed.unflatten(1, heads) if heads else packed.squeeze(1)
        if self.query_length is not None:
            return packed.unflatten(0, (self.queries.count, self.query_length)).movedim(1, dim)
        data = packed.transpose(0, 1) if dim == 2 else packed.movedim(0, dim - 1)
        return wrap(data.unsqueeze(0), Layout(self.queries, dim))


def shared(queries: Ragged, keys: Ragged) -> Ragged:
    """`queries` if the lengths are known to be equal, which lets more kernels run, else `keys`."""
    if queries is keys or queries.number == keys.number:
        return queries
    return queries if queries.is_on_host and keys.is_on_host and queries.equals(keys) else keys


def _layout_of(name: str, x: Tensor, ndim: int) -> Layout | None:
    if not isinstance(x, JaggedTensor):
        if x.ndim < 2:
            raise RuntimeError(f"{name} must have a length and a size as its last two dims")
        return None
    layout = x._layout
    if x._data.ndim != ndim:
        raise RuntimeError(f"{name} has too few dims for its batch dim to line up with the others")
    if layout.dims != (ndim - 2,) or layout.sequence_first:
        raise RuntimeError(
            f"{name} must be ragged in its second-to-last dim, and only there, as in (B, H, j, D)"
        )
    return layout


def _same_gaps(k: Tensor, v: Tensor, k_layout: Layout, v_layout: Layout) -> Tensor | None:
    """The start of each sequence, if the two buffers are known to agree on it."""
    k_gaps, v_gaps = k_layout.gaps, v_layout.gaps
    if k_gaps is None or v_gaps is None or k_gaps.offsets is None or v_gaps.offsets is None:
        return None
    if k_gaps is v_gaps:
        return k_gaps.offsets
    comparable = k.is_cpu and not k_gaps.traced and k.shape[-2] == v.shape[-2]
    return k_gaps.offsets if comparable and torch.equal(k_gaps.offsets, v_gaps.offsets) else None


def _needs_a_copy(k: Tensor, v: Tensor) -> bool:
    """Whether the buffers are to be cast, or their heads repeated or merged, gaps and all."""
    if any(
        is_autocast(x) and x.dtype is not torch.get_autocast_dtype(x.device.type) for x in (k, v)
    ):
        return True
    return k.ndim > 4 or k.shape[-3] != v.shape[-3]


def _real_rows(buffer: Tensor, layout: Layout) -> Tensor:
    if layout.gaps is None or layout.dim != 1:
        return layout.pack(buffer)
    # Along dim 1, the CPU's index_select first makes the whole buffer contiguous.
    return buffer.squeeze(0).index_select(0, layout.gaps.rows).unsqueeze(0)


def _from_dense(name: str, x: Tensor, count: Size, ndim: int) -> tuple[Tensor, Ragged]:
    """A dense batch, packed as a jagged one is."""
    x = x[(None,) * (ndim - x.ndim)]
    if not guard_or_false(x.shape[0] == 1):
        require(x.shape[0] == count, lambda: f"{name} holds {x.shape[0]} sequences, not {count}")
    rows = x.expand(count, *x.shape[1:]).movedim(-2, 1).flatten(0, 1)
    return rows.unsqueeze(0).movedim(1, -2), Ragged.uniform(count, x.shape[-2], x.device)


def _broadcast_heads(
    q: Tensor, k: Tensor, v: Tensor, grouped: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Make the dims between batch and length agree, except that k and v may have fewer heads."""
    heads = q.shape[-3]

    def as_seen_by_queries(x: Tensor) -> tuple[Size, ...]:
        divides = grouped and x.shape[-3] != 0 and heads % x.shape[-3] == 0
        return (*x.shape[:-3], heads) if divides else x.shape[:-2]

    try:
        lead = torch.broadcast_shapes(q.shape[:-2], as_seen_by_queries(k), as_seen_by_queries(v))
    except RuntimeError:
        advice = "" if grouped else ". For grouped-query attention, pass enable_gqa=True"
        raise RuntimeError(
            f"the heads of query, key and value do not fit together{advice}"
        ) from None
    if k.shape[-3] != v.shape[-3]:
        common = math.lcm(int(k.shape[-3]), int(v.shape[-3]))
        k, v = (x.repeat_interleave(common // x.shape[-3], -3) for x in (k, v))
    k, v = (x.expand(*lead[:-1], *x.shape[-3:]) for x in (k, v))
    return q.expand(*lead, *q.shape[-2:]), k, v


def _rows_first(packed: Tensor) -> Tensor:
    if packed.ndim == 4:
        return packed.squeeze(0).transpose(0, 1)
    return packed.flatten(0, -3).transpose(0, 1)


def pack_operands(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> Operands:
    ndim = max(query.ndim, key.ndim, value.ndim)
    if ndim < 3:
        raise RuntimeError("expected a batch, a length and a size dim, as in (B, H, j, D)")
    q_layout = _layout_of("query", query, ndim)
    k_layout, v_layout = _layout_of("key", key, ndim), _layout_of("value", value, ndim)
    if (k_layout is None) != (v_layout is None):
        raise RuntimeError("key and value must both be jagged, or both be dense")
    if not query.device == key.device == value.device:
        raise RuntimeError(
            f"query, key and value are on {query.device}, {key.device} and {value.device}"
        )
    some_layout = q_layout or k_layout
    count = query.shape[0] if some_layout is None else some_layout.ragged.count

    query_length = key_starts = None
    if q_layout is None:
        q, queries = _from_dense("query", query, count, ndim)
        query_length = query.shape[-2]
    else:
        q, queries = q_layout.pack(buffer_of(query)), q_layout.ragged  # type: ignore[arg-type]
    if k_layout is None or v_layout is None:
        require(key.shape[-2] == value.shape[-2], lambda: "key and value differ in length")
        k, keys = _from_dense("key", key, count, ndim)
        v = _from_dense("value", value, count, ndim)[0]
    else:
        keys = k_layout.ragged
        keys.require_same(v_layout.ragged)
        k, v = buffer_of(key), buffer_of(value)  # type: ignore[arg-type]
        key_starts = _same_gaps(k, v, k_layout, v_layout)
        if key_starts is None or _needs_a_copy(k, v):
            k, v, key_starts = _real_rows(k, k_layout), _real_rows(v, v_layout), None
    if queries is not keys:
        require(
            queries.count == keys.count,
            lambda: f"query holds {queries.count} sequences, and key {keys.count}",
        )
        keys = shared(queries, keys)

    if is_autocast(q) or not q.dtype is k.dtype is v.dtype:
        q, k, v = map(autocast_operand, (q, k, v))
    if not (q.dtype is k.dtype is v.dtype and q.is_floating_point()):
        raise RuntimeError(
            f"query, key and value must have one floating dtype, got {q.dtype}, {k.dtype} and "
            f"{v.dtype}"
        )
    require(q.shape[-1] == k.shape[-1], lambda: "query and key differ in their last dim")
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        q, k, v = _broadcast_heads(q, k, v, grouped)
    packed = _rows_first(q), _rows_first(k), _rows_first(v)
    return Operands(*packed, queries, keys, key_starts, q.shape[1:-2], query_length)
