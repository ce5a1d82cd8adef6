"""How `torch.compile` takes a jagged tensor apart into dense ones, and puts it together again."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from njt._torch import dynamo
from njt._torch.autograd import any_requires_grad
from njt._torch.symbolic import check_symbolic, is_traced
from njt.core.autograd.link import refresh, standard_form
from njt.core.compile.backend import enter_graph
from njt.core.compile.source import source_hash
from njt.core.rules import Op, rule
from njt.core.structure.grid import Grid
from njt.core.structure.layout import Gaps, Layout
from njt.core.structure.nested_int import EXPORT_RECIPE, is_ragged_size
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size
from njt.core.tensor import JaggedTensor, make_wrapper
from njt.kernels.common.host_lengths import attached_to


@rule("JaggedTensor.__tensor_flatten__")
def _flatten(op: Op, x: JaggedTensor) -> tuple[list[str], tuple]:
    if torch.compiler.is_exporting() and (
        not x._layout.ragged.traced or dynamo.export_is_taking_a_result()
    ):
        raise RuntimeError(EXPORT_RECIPE)
    layout, names = x._layout, ["_inner_data", "_inner_offsets"]
    if layout.grid is not None:
        names += [
            "_inner_minor_offsets",
            "_inner_major_size_carrier",
            "_inner_minor_size_carrier",
        ]
    if layout.gaps is not None:
        names.append("_inner_rows")
        if layout.gaps.offsets is not None:
            names.append("_inner_gap_offsets")
    if not layout.ragged.traced:
        refresh(x)
    elif type(layout.ragged.count) is int and layout.ragged.count == 1:
        # Torch 2.14 compares the shape with the data's, and cannot guard on a size made inside.
        dynamo.assume(layout.ragged.size != x._data.shape[layout.dim])
    from_slice = layout.gaps is not None and layout.gaps.from_slice
    return names, (layout.dim, layout.minor_dim, layout.sequence_first, from_slice, len(names))


@rule("JaggedTensor.__tensor_unflatten__")
def _unflatten(
    op: Op, inner: dict[str, Tensor], metadata: tuple, sizes: Sequence[Size]
) -> JaggedTensor:
    dim, minor_dim, sequence_first, from_slice, _ = metadata
    data, rows = inner["_inner_data"], inner.get("_inner_rows")
    if sequence_first:
        sizes = (sizes[1], sizes[0], *sizes[2:])
    total = data.shape[dim] if rows is None else rows.shape[0]
    grid = gaps = None
    if minor_dim:
        size_carriers = inner["_inner_major_size_carrier"], inner["_inner_minor_size_carrier"]
        major_total, minor_total = (carrier.shape[0] for carrier in size_carriers)
        ragged = _ragged(inner["_inner_offsets"], major_total, sizes[0], sizes[dim])
        minor = _ragged(inner["_inner_minor_offsets"], minor_total, sizes[0], sizes[minor_dim])
        grid = Grid(ragged, minor, total, size_carriers)
    else:
        ragged = _ragged(inner["_inner_offsets"], total, sizes[0], sizes[dim])
    if rows is not None:
        gaps = Gaps(
            ragged, offsets=inner.get("_inner_gap_offsets"), rows=rows, from_slice=from_slice
        )
    layout = Layout(ragged, dim, gaps, grid, minor_dim, sequence_first)
    layout.keeps_dense_strides = True
    x = make_wrapper(data, layout)
    if ragged.traced:
        enter_graph()
        for axis in range(1, data.ndim):
            if axis not in layout.dims:
                check_symbolic(sizes[axis] == data.shape[axis])
        vars(x).update(inner)
    return x


@rule("JaggedTensor.__coerce_tangent_metadata__")
def _as_tangent(op: Op, x: JaggedTensor) -> Tensor:
    """A backward graph takes each gradient in one layout, whatever the layout of the result."""
    return standard_form(x)


@rule("JaggedTensor._stable_hash_for_caching")
def _cache_key(op: Op, x: JaggedTensor) -> str:
    names, metadata = x.__tensor_flatten__()
    parts = [
        (part.shape, part.stride(), part.storage_offset(), part.dtype, part.device)
        for part in (getattr(x, name) for name in names)
    ]
    return repr((source_hash(), metadata, any_requires_grad(x), x.shape, parts))


def _ragged(offsets: Tensor, total: Size, count: Size, size: Size) -> Ragged:
    if is_traced(offsets):
        check_symbolic(count == offsets.shape[0] - 1)
        if is_ragged_size(size) and hasattr(size.node, "expr"):
            dynamo.bind_nested_int(offsets, size)
        return Ragged(offsets, total, from_outside=True)
    attached = attached_to(offsets)
    return attached if isinstance(attached, Ragged) else Ragged(offsets, total)
