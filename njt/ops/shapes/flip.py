"""`flip` and `roll`."""

from typing import Any

from torch import Tensor

from njt.core.rules import Op, name_of, rule
from njt.core.structure.sizes import Size, as_sizes, wrap_dim, wrap_dims
from njt.core.tensor import JaggedTensor
from njt.ops.common.dims import is_feature, on_features, with_spare_rows
from njt.ops.common.indexing.remapping import no_breaks, remapped


@rule("flip")
def _flip(op: Op | None, x: JaggedTensor, *args: Any, dims: Any = None) -> Tensor:
    chosen = wrap_dims(as_sizes(args) if dims is None else dims, x.ndim)
    features = [dim for dim in chosen if is_feature(x, dim)]
    if features or not chosen:
        x = on_features(x, lambda data: data.flip(features))
    for dim in chosen:
        if dim not in features:
            x = remapped(x, dim, lambda position, length: length - 1 - position, breaks=no_breaks)
    return x


@rule("flipud fliplr __reversed__")
def _flip_a_fixed_dim(op: Op, x: JaggedTensor) -> Tensor:
    return _flip(None, x, int(name_of(op) == "fliplr"))


@rule("roll")
def _roll(op: Op, x: JaggedTensor, shifts: Any, dims: Any = ()) -> Tensor:
    shifts, dims = as_sizes([shifts]), as_sizes([() if dims is None else dims])
    if not dims:
        raise RuntimeError("give dims: without them, elements would roll from sequence to sequence")
    if len(shifts) != len(dims):
        raise RuntimeError(f"there are {len(shifts)} shifts for {len(dims)} dims")
    for shift, dim in zip(shifts, dims):
        x = _rolled(x, shift, wrap_dim(dim, x.ndim))
    return x


def _rolled(x: JaggedTensor, shift: Size, dim: int) -> JaggedTensor:
    if is_feature(x, dim):
        return on_features(x, with_spare_rows(lambda data: data.roll(shift, dim), x._layout))
    return remapped(
        x,
        dim,
        lambda position, length: (position - shift) % length,
        breaks=lambda length: [shift % length],
    )
