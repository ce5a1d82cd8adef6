"""Ops that reorder or repeat positions: flip, roll, repeat, unfold and their kin."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.core.bridge import standing_for_a_view, stored, unpack, view_of, wrap
from njt.core.layout import Layout
from njt.core.ragged import Ragged
from njt.core.rules import Op, name_of, rule
from njt.core.sizes import Size, as_sizes, known, read_size, require, wrap_dim, wrap_dims
from njt.core.tensor import JaggedTensor
from njt.ops.along import with_spare_rows
from njt.ops.joining import cat
from njt.ops.picking import pick_sequences
from njt.ops.places import (
    address,
    coordinates,
    look_up,
    require_all,
    resized,
    stretched,
    with_lengths,
)
from njt.ops.slicing import as_int, slice_view

# From positions in the result and the length of the input, the positions in the input.
Source = Callable[[Tensor, Any], Tensor]


def remapped(
    x: JaggedTensor, dim: int, source: Source, times: Size = 1, extra: Size = 0
) -> JaggedTensor:
    """A copy in which `dim`, of any kind, has the size `times * size + extra`."""
    layout = x._layout
    if dim in layout.dims:
        result = stretched(layout, dim, times, extra)
        places = coordinates(result)
        places[dim] = source(places[dim], look_up(layout.ragged_at(dim).lengths, places[0]))
        return wrap(stored(x).index_select(layout.dim, address(layout, places)), result)
    size = x.size(dim)
    positions = torch.arange(size * times + extra, device=x.device)
    positions = source(positions, positions.new_full((), size))
    if dim == 0:
        return pick_sequences(stored(x), layout, positions, times)
    return on_features(x, lambda data: data.index_select(dim, positions))


def on_features(x: JaggedTensor, dense: Callable[[Tensor], Tensor]) -> JaggedTensor:
    data, layout = unpack(x)
    return wrap(dense(data), layout)


def is_feature(x: JaggedTensor, dim: int) -> bool:
    return dim > 0 and dim not in x._layout.dims


@rule("flip")
def _flip(op: Op | None, x: JaggedTensor, *args: Any, dims: Any = None) -> Tensor:
    chosen = wrap_dims(as_sizes(args) if dims is None else dims, x.ndim)
    features = [dim for dim in chosen if is_feature(x, dim)]
    if features or not chosen:
        x = on_features(x, lambda data: data.flip(features))
    for dim in chosen:
        if dim not in features:
            x = remapped(x, dim, lambda position, length: length - 1 - position)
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
    return remapped(x, dim, lambda position, length: (position - shift) % length)


# Repeating


@rule("repeat tile")
def _repeat(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Tensor:
    times = as_sizes([*args, *kwargs.values()])
    if name_of(op) == "tile":
        times = [1] * (x.ndim - len(times)) + times
    if len(times) != x.ndim:
        raise RuntimeError(f"expected {x.ndim} counts, since the batch dim must stay first")
    for count in times:
        require(count >= 0, lambda: "a count is negative")
    moved = [d for d in range(x.ndim) if not is_feature(x, d) and not known(times[d] == 1)]
    counts = [count if is_feature(x, dim) else 1 for dim, count in enumerate(times)]
    if not moved or not all(known(count == 1) for count in counts):
        x = on_features(x, lambda data: data.repeat(counts))
    for dim in moved:
        x = remapped(x, dim, torch.remainder, times[dim])
    return x


@rule("repeat_interleave")
def _repeat_interleave(
    op: Op, x: Tensor, repeats: Any = None, dim: Any = None, output_size: Any = None
) -> Tensor:
    if not isinstance(x, JaggedTensor) or repeats is None:
        raise RuntimeError("jagged counts can only repeat the positions of a jagged tensor")
    if dim is None:
        counts = repeats.flatten() if isinstance(repeats, JaggedTensor) else repeats
        return x.flatten().repeat_interleave(counts, output_size=output_size)
    dim, layout = wrap_dim(dim, x.ndim), x._layout
    if isinstance(repeats, JaggedTensor) and dim not in layout.dims:
        raise RuntimeError("jagged counts can only repeat positions of a ragged dim")
    if is_feature(x, dim):
        return on_features(
            x, lambda data: data.repeat_interleave(repeats, dim, output_size=output_size)
        )
    if dim and output_size is not None:
        raise RuntimeError("a ragged dim has no one output_size")
    if not isinstance(repeats, JaggedTensor) and isinstance(repeats, Tensor):
        if repeats.ndim > 1:
            raise RuntimeError("dense counts must be a vector")
        repeats = as_int(repeats) if known(repeats.numel() == 1) else repeats.to(x.device)
    if not isinstance(repeats, Tensor):
        require(repeats >= 0, lambda: "repeats must not be negative")
        if output_size is not None:
            require(output_size == repeats * x.size(0), lambda: "output_size is wrong")
        return remapped(x, dim, lambda position, _: position // repeats, repeats)
    if dim:
        return _repeat_positions(x, repeats, dim)
    require(repeats.shape[0] == x.size(0), lambda: "expected one count for each sequence")
    _require_counts(repeats, torch.arange(x.size(0), device=x.device))
    total = read_size(repeats.sum()) if output_size is None else output_size
    sequences = torch.repeat_interleave(repeats.long(), output_size=total)
    return pick_sequences(stored(x), layout, sequences)


def _require_counts(counts: Tensor, sequences: Tensor) -> None:
    if counts.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"repeats must be int64 or int32, got {counts.dtype}")
    requirement = "repeats must not be negative"
    describe = f"{requirement}, but sequence {{}} has {{}}".format
    require_all(counts >= 0, requirement, describe, sequences, counts, error=RuntimeError)


def _repeat_positions(x: JaggedTensor, repeats: Tensor, dim: int) -> Tensor:
    """`repeats` has a count for each position: it is `(B, j)`, or as long as every sequence."""
    layout, whole = x._layout, x._layout.ragged_at(dim)
    if not isinstance(repeats, JaggedTensor):
        size = repeats.shape[0]
        whole.require(lambda lengths: lengths == size, "expected one count for each position")
        counts = look_up(repeats, whole.positions)
    elif repeats.ndim != 2:
        raise RuntimeError("jagged counts must have the shape (B, j)")
    else:
        whole.require_same(repeats._layout.ragged)
        counts = unpack(repeats)[0].squeeze(0)
    _require_counts(counts, whole.ids)
    offsets = look_up(torch.nn.functional.pad(counts.cumsum(0), (1, 0)), whole.offsets)
    ragged = Ragged(offsets, read_size(offsets[-1]))
    sources = whole.positions.repeat_interleave(counts, output_size=ragged.total)
    result = with_lengths(layout, dim, ragged)
    places = coordinates(result)
    places[dim] = look_up(sources, look_up(offsets, places[0]) + places[dim])
    return wrap(stored(x).index_select(layout.dim, address(layout, places)), result)


# Neighbours


@rule("Tensor.unfold aten.unfold")
def _unfold(op: Op, x: JaggedTensor, dimension: int, size: Size, step: Size) -> Tensor:
    """Along a ragged dim the windows are a copy: the gradient of a view would be far larger."""
    dim, layout = wrap_dim(dimension, x.ndim), x._layout
    if dim == 0:
        raise RuntimeError("a window cannot span sequences: they do not line up")
    if is_feature(x, dim):
        return view_of(x, stored(x).unfold(dim, size, step), layout)
    require(size >= 0, lambda: "size must not be negative")
    require(step > 0, lambda: "step must be positive")
    whole = layout.ragged_at(dim)
    whole.require_at_least(size, "each sequence must hold a window")
    result: Layout = (
        stretched(layout, dim, 1, 1 - size)
        if known(step == 1)
        else with_lengths(layout, dim, resized(whole, lambda n: (n - size) // step + 1))
    )
    places = {d: place.unsqueeze(1) for d, place in coordinates(result).items()}
    places[dim] = places[dim] * step + torch.arange(size, device=x.device)
    rows = address(layout, places)
    windows = stored(x).index_select(layout.dim, rows.flatten()).unflatten(layout.dim, rows.shape)
    return standing_for_a_view(wrap(windows.movedim(layout.dim + 1, -1), result))


@rule("diff")
def _diff(
    op: Op, x: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Tensor:
    dim = wrap_dim(dim, x.ndim)
    if dim == 0:
        raise RuntimeError("this op cannot run along the batch dim: the sequences do not line up")
    if n < 0:
        raise RuntimeError(f"n must not be negative, got {n}")
    if n == 0:
        return x.clone()
    if prepend is not None or append is not None:
        x = cat(None, [part for part in (prepend, x, append) if part is not None], dim)
    assert isinstance(x, JaggedTensor)
    if is_feature(x, dim):
        return on_features(x, lambda data: data.diff(n, dim))
    for _ in range(n):
        x = _differences(x, dim)
    return x


def _differences(x: JaggedTensor, dim: int) -> JaggedTensor:
    later, layout = unpack(slice_view(x, dim, slice(1, None)))
    earlier = stored(x).index_select(layout.dim, address(x._layout, coordinates(layout)))
    return wrap(later ^ earlier if x.dtype is torch.bool else later - earlier, layout)


@rule("glu")
def _glu(op: Op, x: JaggedTensor, dim: int = -1) -> Tensor:
    dim = wrap_dim(dim, x.ndim)
    if dim == 0:
        raise RuntimeError("this op cannot run along the batch dim: the sequences do not line up")
    if is_feature(x, dim):
        return on_features(x, lambda data: op(data, dim))
    whole = x._layout.ragged_at(dim)
    whole.require(lambda lengths: lengths % 2 == 0, f"dim {dim} must have an even size")
    halves = resized(whole, lambda lengths: lengths // 2, whole.total // 2)
    result = with_lengths(x._layout, dim, halves, x._layout.total // 2)
    first = coordinates(result)
    second = {**first, dim: first[dim] + look_up(halves.lengths, first[0])}
    rows = torch.cat([address(x._layout, first), address(x._layout, second)])
    return wrap(op(stored(x).index_select(result.dim, rows), result.dim), result)
