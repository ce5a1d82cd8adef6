"""`cdist`."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from njt.core.autograd.link import packed_values, to_packed, wrap
from njt.core.rules import Op, rule
from njt.core.structure.nested_int import is_ragged_size
from njt.core.structure.sizes import guard_or_false
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import is_autocast, upcast_to_widest
from njt.kernels.common.indices import as_column
from njt.ops.common.broadcasting import common_layout
from njt.ops.common.contraction import require_contractible
from njt.ops.common.indexing.coordinates import look_up, nonzero
from njt.ops.common.large import HEAVY_CALL, loop_is_faster, on_each_sequence
from njt.ops.common.layouts import layout_of

# In the order of the numbers by which aten names them.
_COMPUTE_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)
# Up to this width, holding every difference costs no more than a matrix product does.
_NARROW_WIDTH = 8
# Up to this many points on both sides, the dense op subtracts, which is exact.
_FEW_POINTS = 25


@rule("cdist _cdist_forward")
def _cdist(op: Op, x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    mode = compute_mode if isinstance(compute_mode, str) else _COMPUTE_MODES[compute_mode or 0]
    if mode not in _COMPUTE_MODES or p < 0:
        raise ValueError(f"expected p >= 0 and a compute_mode among {', '.join(_COMPUTE_MODES)}")
    layout, ndim = common_layout([x1 if isinstance(x1, JaggedTensor) else x2])
    if min(x1.ndim, x2.ndim) < 2 or ndim < 3:
        raise RuntimeError("expected batches of matrices")
    require_contractible(x1, -1, x2, -1)
    if is_autocast(x1):
        x1, x2 = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (x1, x2))
    if x1.dtype is not x2.dtype or not x1.dtype.is_floating_point:
        raise RuntimeError(f"expected one floating dtype, got {x1.dtype} and {x2.dtype}")
    if (looped := _in_a_loop(x1, x2, p, mode)) is not None:
        return looped
    if p == 0:  # a count, but with dense's gradient of zeros
        return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).abs().ceil().clamp_max(1).sum(-1)
    may_subtract = mode == _COMPUTE_MODES[0]
    point_counts = [x.size(-2) for x in (x1, x2) if not is_ragged_size(x.size(-2))]
    if may_subtract and any(guard_or_false(count > _FEW_POINTS) for count in point_counts):
        may_subtract = False
    is_narrow = ndim - 1 not in layout.dims and guard_or_false(x1.size(-1) <= _NARROW_WIDTH)
    is_cheap = is_narrow or (may_subtract and bool(point_counts))
    if p != 2 or mode == _COMPUTE_MODES[2] or (mode == _COMPUTE_MODES[0] and is_cheap):
        return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    if not may_subtract:
        return _by_products(x1, x2)
    return _by_the_dense_op_s_choice(x1, x2)  # type: ignore[arg-type]


def _in_a_loop(x1: Tensor, x2: Tensor, p: float, mode: str) -> Tensor | None:
    """For two batches of points, whose pairs the packed route passes over many times."""
    dim = x1.ndim - 2
    if not (isinstance(x1, JaggedTensor) and isinstance(x2, JaggedTensor)) or x1.ndim != x2.ndim:
        return None
    first, second = x1._layout.ragged, x2._layout.ragged
    if x1._layout.dims != (dim,) or x2._layout.dims != (dim,) or not x1._data.is_cpu:
        return None
    if first.traced or first.count != second.count or x1.dtype.itemsize < 4:
        return None
    pairs = int((first.lengths * second.lengths).sum())
    excess = 20 + x1.size(-1) / 2
    if not all(loop_is_faster(x, excess, HEAVY_CALL, pairs) for x in (x1, x2)):
        return None
    layout = layout_of({dim: first, dim + 1: second}, pairs)
    return on_each_sequence(lambda a, b: torch.cdist(a, b, p, mode), layout, x1, x2)


def _by_products(x1: Tensor, x2: Tensor) -> Tensor:
    """Distances by matrix products, in double precision since the terms cancel for near points."""
    a, b = upcast_to_widest(x1), upcast_to_widest(x2)
    squares = a.square().sum(-1).unsqueeze(-1) + b.square().sum(-1).unsqueeze(-2) - 2 * (a @ b.mT)
    is_zero = squares <= 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0).to(x1.dtype)


def _by_the_dense_op_s_choice(x1: JaggedTensor, x2: JaggedTensor) -> Tensor:
    """Both are ragged in their points. Those of short sequences are subtracted."""
    dim = x1.ndim - 2
    if x1._layout.dims != (dim,) or x2._layout.dims != (dim,):
        return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), 2, -1)
    first, second = x1._layout.ragged, x2._layout.ragged
    are_few = (first.lengths <= _FEW_POINTS) & (second.lengths <= _FEW_POINTS)
    # Zeros in their place keep an infinite coordinate out of the products and their gradient.
    hidden = as_column(are_few, x1)
    distances: Any = _by_products(x1.masked_fill(hidden, 0), x2.masked_fill(hidden, 0))
    cells, layout = to_packed(distances)
    cells, layout = layout.with_major(dim, cells)
    assert layout.grid is not None
    chosen = nonzero(look_up(are_few, layout.grid.cells.ids)).squeeze(1)
    a = packed_values(x1).index_select(dim, look_up(layout.grid.major_rows, chosen))
    b = packed_values(x2).index_select(dim, look_up(layout.grid.minor_rows, chosen))
    return wrap(cells.index_copy(dim, chosen, vector_norm(a - b, 2, -1, keepdim=True)), layout)
