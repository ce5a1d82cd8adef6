"""`interpolate`. Over two dims it resamples one at a time, from the last."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt._torch.functorch import forward_ad_is_active
from njt._torch.tensors import builtin_layers
from njt.core.autograd.link import wrap
from njt.core.rules import RULES, Op, find, name_of, rule
from njt.core.structure.nested_int import is_ragged_size
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import autocast_to_float32, upcast_to_float32
from njt.ops.common.fallback import run_per_sequence
from njt.ops.common.large import LIGHT_CALL, loop_is_faster, on_each_sequence
from njt.ops.common.layouts import layout_of, made_ragged, parts_of, structure_of
from njt.ops.common.windows.interpolation import Interpolation
from njt.ops.common.windows.pooling import on_each_token
from njt.ops.common.windows.resampling import Resampling
from njt.ops.common.windows.sliding import per_dim

_NEAREST = ("nearest", "nearest-exact")
_MODES = (*_NEAREST, "area", "linear", "bilinear", "bicubic", "lanczos")
# On the CPU, a result whose height and width add up to no more comes from another dense kernel.
_SMALL_IMAGE = 128
_WIDTH_ONE = "with antialias, no result may have width 1 here"


def _ragged_dims(x: Tensor) -> tuple[int, ...]:
    return x._layout.dims if isinstance(x, JaggedTensor) else ()


def _has_packed_form(x: Tensor, mode: str) -> bool:
    """Dense PyTorch blends integers in fixed point."""
    is_blendable = x.dtype.is_floating_point or mode in _NEAREST
    return x.ndim <= 4 and 1 not in _ragged_dims(x) and mode in _MODES and is_blendable


@rule("F.interpolate")
def _interpolate(op: Op, x: JaggedTensor, **options: Any) -> Tensor:
    if x.ndim < 3:
        raise RuntimeError("expected a batch dim, a channel dim and at least one more")
    if x._layout.dims == (1,):
        return on_each_token(op, x, **options)
    size, factor, mode = options["size"], options["scale_factor"], options["mode"]
    # Some modes reduce with a kernel op, which forward-mode AD cannot pass through.
    if not _has_packed_form(x, mode) or (x.ndim == 4 and forward_ad_is_active()):
        return run_per_sequence(op, (x,), options)

    def ones(option: Any, one: Any) -> Any:
        return (
            [one] * len(option) if isinstance(option, Sequence) else None if option is None else one
        )

    # The dense op checks the other options, and says which dtype autocast wants.
    checked = {"size": ones(size, 1), "scale_factor": ones(factor, 1.0)}
    stand_in = torch.zeros([1] * x.ndim, dtype=x.dtype, device=x.device)
    x = x.to(op(stand_in, **{**options, **checked}).dtype)  # type: ignore[assignment]
    sizes, factors = _sizes(x, size, factor), per_dim(factor, x.ndim - 2)
    if options["antialias"] and x.device.type == "cpu" and _has_width_one(x, sizes[-1]):
        if size is not None and any(isinstance(own, Ragged) for own in sizes):
            raise RuntimeError(_WIDTH_ONE)
        return run_per_sequence(op, (x,), options)

    def dense(image: Tensor, shape: tuple[int, ...]) -> Tensor:
        return op(image, **options | {"size": None if size is None else shape})

    if (result := _resized_in_a_loop(dense, x, sizes, mode)) is not None:
        return result
    if options["recompute_scale_factor"]:
        factors = [None] * len(factors)
    return _resized(x, sizes, factors, mode, bool(options["align_corners"]), options["antialias"])


def _resized_in_a_loop(dense: Op, x: JaggedTensor, sizes: list, mode: str) -> Tensor | None:
    """The packed route gathers each tap of each dim, so even small images gain from a loop."""
    excess = 4 if mode in _NEAREST else 30 if mode == "bicubic" else 15
    if not loop_is_faster(x, excess * len(sizes), 2 * LIGHT_CALL):
        return None
    raggeds = {dim: size for dim, size in enumerate(sizes, 2) if isinstance(size, Ragged)}
    if any(own.count != len(x) or own.may_have_empty for own in raggeds.values()):
        return None  # the packed route says what is wrong
    lengths = [n.length_list() if isinstance(n, Ragged) else [n] * len(x) for n in sizes]
    shapes = zip(*lengths)
    layout = layout_of(raggeds) if raggeds else None
    return on_each_sequence(lambda image: dense(image, next(shapes)), layout, x)


def _has_width_one(x: JaggedTensor, width: Size | Ragged) -> bool:
    """With antialias, the dense op on the CPU then repeats the first row in place of filtering."""
    if not isinstance(width, Ragged):
        return guard_or_false(width == 1) and guard_or_false(x.size(0) > 0)
    if width.traced:
        width.require(lambda lengths: lengths != 1, _WIDTH_ONE)
        return False
    return 1 in width.length_list()


def _sizes(x: JaggedTensor, size: Any, factor: Any) -> list[Any]:
    """Each spatial size of the result: a number, or ragged lengths."""
    if size is not None:
        sizes = per_dim(size, x.ndim - 2)
        return [structure_of(n).to(x.device) if is_ragged_size(n) else n for n in sizes]
    return [_scaled(x, dim, own) for dim, own in enumerate(per_dim(factor, x.ndim - 2), 2)]


def _scaled(x: JaggedTensor, dim: int, factor: float) -> Any:
    if not factor > 0:
        raise RuntimeError(f"scale_factor must be positive, got {factor}")
    if dim not in x._layout.dims:
        return torch.sym_int(x.size(dim) * factor)
    ragged = x._layout.ragged_at(dim)
    if guard_or_false(factor == int(factor)):
        return ragged.affine(int(factor), 0)
    return ragged.map_lengths(lambda lengths: (lengths.double() * factor).long())


def _resized(
    x: JaggedTensor,
    sizes: list[Any],
    factors: list[float | None],
    mode: str,
    align_corners: bool,
    antialias: bool = False,
) -> Tensor:
    is_small = None
    if mode in _NEAREST and x.ndim == 4 and x.device.type == "cpu":
        sides = sum(size.lengths if isinstance(size, Ragged) else size for size in sizes)
        is_small = (
            torch.zeros(x.size(0), dtype=torch.int64, device=x.device) + sides <= _SMALL_IMAGE
        )
    result: Any = x if mode in _NEAREST else upcast_to_float32(x)
    for dim, size, factor in list(zip(range(2, x.ndim), sizes, factors))[::-1]:
        if not isinstance(result, JaggedTensor) or dim not in result._layout.dims:
            result = wrap(*made_ragged(*parts_of(result), dim))
        resampling = Resampling(result, dim, size)
        if mode == "area":
            result = resampling.means()
            continue
        interpolation = Interpolation(resampling, factor, align_corners)
        if mode in _NEAREST:
            result = interpolation.nearest(mode == "nearest-exact", is_small)
        elif antialias:
            result = interpolation.antialiased(mode)
        else:
            result = interpolation.cubic() if mode == "bicubic" else interpolation.linear()
    return result.to(x.dtype)


_ATEN_MODES = {
    "upsample_nearest1d": "nearest",
    "upsample_nearest2d": "nearest",
    "_upsample_nearest_exact1d": "nearest-exact",
    "_upsample_nearest_exact2d": "nearest-exact",
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_bicubic2d": "bicubic",
}


@rule(*(f"aten.{name}" for name in _ATEN_MODES), takes_ragged_size=True)
def _upsample(op: Op, x: Any, output_size: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`x` is dense where `interpolate` brings it to the sizes of a jagged batch."""
    mode, count = _ATEN_MODES[name_of(op)], int(name_of(op)[-2])
    if x.ndim != count + 2:
        raise RuntimeError(f"expected {count + 2} dims")
    if _ragged_dims(x) == (1,):
        return on_each_token(op, x, output_size, *args, **kwargs)
    x = autocast_to_float32(name_of(op), x)
    if not _has_packed_form(x, mode):
        if not isinstance(x, JaggedTensor):
            raise RuntimeError(f"expected a floating dtype, got {x.dtype}")
        return run_per_sequence(op, (x, output_size, *args), kwargs)
    scales = ["scales"] if count == 1 else ["scales_h", "scales_w"]
    options = dict(zip(scales if mode in _NEAREST else ["align_corners", *scales], args), **kwargs)
    # One overload has a list of factors, and the other an argument for each.
    factors = options.get("scale_factors", options.get(scales[0]))
    if not isinstance(factors, Sequence):
        factors = [options.get(name) for name in scales]
    sizes = _sizes(x, output_size, factors)

    def dense(image: Tensor, shape: tuple[int, ...]) -> Tensor:
        return op(image, None if output_size is None else shape, *args, **kwargs)

    if (result := _resized_in_a_loop(dense, x, sizes, mode)) is not None:
        return result
    return _resized(x, sizes, per_dim(factors, count), mode, options.get("align_corners", False))


for _name in _ATEN_MODES:
    RULES[getattr(builtin_layers, _name)] = find(getattr(torch.ops.aten, _name))  # type: ignore[assignment]
