"""Reads images at the points of a grid, as `F.grid_sample` does."""

import itertools

import torch
from torch import Tensor

from njt.core.autograd.link import wrap
from njt.core.structure.sizes import require
from njt.kernels.common.dtypes import (
    autocast_takes_whole,
    autocast_to_float32,
    autocast_to_widest,
    upcast_to_float32,
)
from njt.ops.common.indexing.coordinates import element_coordinates, look_up
from njt.ops.common.layouts import parts_of, ragged_in
from njt.ops.common.windows.interpolation import keys_cubic

MODES = ("bilinear", "nearest", "bicubic")
PADDING_MODES = ("zeros", "border", "reflection")


def sample_at_points(
    images: Tensor, points: Tensor, mode: str, padding_mode: str, align_corners: bool
) -> Tensor:
    """From `(B, G, C, H, W)` and `(B, G, h, w, 2)` to `(B, G, C, h, w)`. Either may be dense."""
    if mode not in MODES or padding_mode not in PADDING_MODES:
        raise ValueError(f"mode must be one of {MODES}, and padding_mode one of {PADDING_MODES}")
    if images.is_cpu:  # there autocast runs it in float32, and elsewhere in the wider dtype
        images, points = (autocast_to_float32("grid_sampler", x) for x in (images, points))
    elif autocast_takes_whole("grid_sampler", images):
        images, points = autocast_to_widest([images, points])
    if images.dtype != points.dtype or not images.is_floating_point():
        raise RuntimeError(f"expected one floating dtype, got {images.dtype} and {points.dtype}")
    (data, source), (places, layout) = ragged_in(images, (3, 4)), parts_of(points)
    groups = data.shape[1]
    count = places.shape[0] if layout is None else layout.ragged.count
    require(count == source.ragged.count, lambda: "input and grid must have the same batch size")
    require(places.shape[1] == groups, lambda: "input and grid must have the same batch size")
    require(places.shape[4] == 2, lambda: "the last dim of grid must have size 2")
    for dim in source.dims:
        source.ragged_at(dim).require_at_least(1, "an image cannot be empty")

    # A point outside its image reads a last row of zeros, so that no NaN is multiplied by 0.
    rows = upcast_to_float32(data[0, ..., 0]).permute(2, 0, 1).flatten(0, 1)
    outside, rows = rows.shape[0], torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    across, down = upcast_to_float32(places).unbind(4)
    coords = element_coordinates(across, layout)
    heights, widths = (look_up(source.ragged_at(dim).lengths, coords[0]) for dim in source.dims)
    starts = look_up(source.blocks.offsets, coords[0])
    taps = [
        _taps(place, size, mode, padding_mode, align_corners)
        for place, size in ((down, heights), (across, widths))
    ]
    result = None
    for (y, y_weight), (x, x_weight) in itertools.product(*taps):
        is_inside = (y >= 0) & (y < heights) & (x >= 0) & (x < widths)
        index = ((starts + y * widths + x) * groups + coords[1]).where(is_inside, outside)
        values, weight = look_up(rows, index), (y_weight * x_weight).unsqueeze(4)
        result = values * weight if result is None else result.addcmul(values, weight)
    assert result is not None
    result = result.to(data.dtype).movedim(4, 2)
    return result if layout is None else wrap(result, layout.moved(lambda dim: dim + 1))


def _taps(
    place: Tensor, size: Tensor, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """The positions along one dim that a point in [-1, 1] reads, and their weights."""
    size = size.to(place.dtype)
    place = (place + 1) * ((size - 1) / 2) if align_corners else (place + 1) * (size / 2) - 0.5
    if mode == "bicubic":
        lower = place.detach().floor()
        return [
            (
                _padded(lower + at, size, padding_mode, align_corners).long(),
                keys_cubic((place - lower - at).abs(), -0.75),
            )
            for at in range(-1, 3)
        ]
    place = _padded(place, size, padding_mode, align_corners)
    if mode == "nearest":  # the weight gives the grid its gradient of zeros
        return [(place.detach().round().long(), place.sign() * 0 + 1)]
    lower = place.detach().floor()
    return [(lower.long(), 1 - (place - lower)), (lower.long() + 1, place - lower)]


def _padded(place: Tensor, size: Tensor, padding_mode: str, align_corners: bool) -> Tensor:
    if padding_mode == "zeros":
        return place
    if padding_mode == "reflection":
        low, span = (0, (size - 1).clamp_min(1)) if align_corners else (-0.5, size)
        within = (place - low).abs().remainder(2 * span)
        place = within.where(within <= span, 2 * span - within) + low
    # Unlike `clamp`, the dense op gives no gradient to a point on the border.
    return place.where(place > 0, 0).where(place < size - 1, size - 1)
