"""`F.pad`, which extends or crops each sequence at its own ends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt._torch.tensors import builtin_pad
from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import RULES, Op, rule
from njt.core.structure.sizes import Size, guard_or_false, is_negative, require
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import autocast_to_float32
from njt.kernels.common.indexing import copy_to_rows_
from njt.kernels.moves import moved, moves_of, suits_moves
from njt.ops.common.dims import is_feature, on_features
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index, look_up
from njt.ops.common.indexing.lines import is_across_lines, packed_lines
from njt.ops.common.indexing.remapping import Source, no_breaks, remapped
from njt.ops.common.layouts import with_affine_lengths

Widths = dict[int, tuple[Size, Size]]


def _widths(x: JaggedTensor, pad: Sequence[Size]) -> Widths:
    """The widths before and after each dim that changes."""
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise RuntimeError(f"pad must hold up to {x.ndim} pairs of widths")
    pairs = zip(reversed(range(x.ndim)), zip(pad[::2], pad[1::2]))
    widths = {
        dim: pair for dim, pair in pairs if not all(guard_or_false(width == 0) for width in pair)
    }
    if 0 in widths:
        raise RuntimeError("the batch dim cannot be padded: use cat or a slice")
    return widths


def _require_size(x: JaggedTensor, dim: int, least: Size, purpose: str) -> None:
    shown = least if isinstance(least, int) else "more"
    requirement = f"dim {dim} needs {shown} elements {purpose}"
    if is_feature(x, dim):
        require(x.size(dim) >= least, lambda: requirement)
    else:
        x._layout.ragged_at(dim).require_at_least(least, requirement)


def _cropped(x: JaggedTensor, dim: int, before: Size, after: Size) -> JaggedTensor:
    """`x` without what the negative widths remove."""
    if not (is_negative(before) | is_negative(after)):
        return x
    start, end = torch.sym_max(-before, 0), torch.sym_max(-after, 0)
    _require_size(x, dim, start + end, "to be cropped")
    return remapped(
        x, dim, lambda position, _: position + start, extra=-start - end, breaks=no_breaks
    )


@rule("constant_pad_nd")
def _pad_with_value(op: Op | None, x: JaggedTensor, pad: Sequence[Size], value: Any = 0) -> Tensor:
    widths = _widths(x, pad)
    along_ragged = {dim: widths.pop(dim) for dim in x._layout.dims if dim in widths}
    if widths or not along_ragged:
        dense = [width for dim in reversed(range(x.ndim)) for width in widths.get(dim, (0, 0))]
        x = on_features(x, lambda data: torch.constant_pad_nd(data, dense, value))
    for dim, (before, after) in along_ragged.items():
        x = _cropped(x, dim, before, after)
        x = _extended(x, dim, torch.sym_max(before, 0), torch.sym_max(after, 0), value)
    return x


def _extended(x: JaggedTensor, dim: int, before: Size, after: Size, value: Any) -> JaggedTensor:
    if guard_or_false(before + after == 0):
        return x
    data, layout = to_packed(x)
    result = with_affine_lengths(layout, dim, 1, before + after)
    if suits_moves(data):
        old, targets = packed_lines(layout), packed_lines(result).starts
        if is_across_lines(layout, dim):
            targets = look_up(targets, layout.ragged.rows_from(result.ragged.starts + before))
        else:
            targets = targets + before
        moves = moves_of(old.starts, 1, targets, old.lengths)
        is_image = layout.grid is not None
        return wrap(moved(data, layout.dim, moves, result.total, value, is_image), result)
    coords, shape = coordinates_of(layout), [*data.shape]
    coords[dim] = coords[dim] + before
    shape[layout.dim] = result.total
    filled = data.new_full(shape, value)
    return wrap(copy_to_rows_(filled, layout.dim, flat_index(result, coords), data), result)


def _padded_from(
    source: Source, x: JaggedTensor, dim: int, before: Size, after: Size
) -> JaggedTensor:
    return remapped(x, dim, source, extra=before + after, breaks=lambda n: [before, before + n])


def _reflect(x: JaggedTensor, dim: int, before: Size, after: Size) -> JaggedTensor:
    least = torch.sym_max(torch.sym_max(before, after), torch.sym_max(-before - after, 0)) + 1
    _require_size(x, dim, least, "to be reflected")

    def source(position: Tensor, length: Tensor) -> Tensor:
        return length - 1 - (length - 1 - (position - before).abs()).abs()

    return _padded_from(source, x, dim, before, after)


def _replicate(x: JaggedTensor, dim: int, before: Size, after: Size) -> JaggedTensor:
    _require_size(x, dim, torch.sym_max(-before - after, 0) + 1, "to be replicated")

    def source(position: Tensor, length: Tensor) -> Tensor:
        return (position - before).clamp_min(0).minimum(length - 1)

    return _padded_from(source, x, dim, before, after)


def _circular(x: JaggedTensor, dim: int, before: Size, after: Size) -> JaggedTensor:
    x = _cropped(x, dim, before, after)
    before, after = torch.sym_max(before, 0), torch.sym_max(after, 0)
    _require_size(x, dim, torch.sym_max(before, after), "to wrap around only once")
    return _padded_from(lambda position, n: (position - before) % n, x, dim, before, after)


_MODES = {"reflect": _reflect, "replicate": _replicate, "circular": _circular}


@rule("pad")
def _pad(
    op: Op, x: JaggedTensor, pad: Sequence[Size], mode: str = "constant", value: Any = None
) -> Tensor:
    if mode == "constant":
        return _pad_with_value(None, x, pad, 0 if value is None else value)
    if mode not in _MODES:
        raise NotImplementedError(f"mode must be one of {['constant', *_MODES]}, got {mode!r}")
    if value:
        raise RuntimeError(f"the mode {mode!r} takes no value")
    widths = _widths(x, pad)
    if len(pad) not in (2, 4, 6) or x.ndim - len(pad) // 2 not in (1, 2):
        raise NotImplementedError(f"the mode {mode!r} pads all dims but the first one or two")
    if mode != "circular":
        kind = "reflection" if mode == "reflect" else "replication"
        x = autocast_to_float32(f"{kind}_pad{len(pad) // 2}d", x)
    for dim, (before, after) in widths.items():
        x = _MODES[mode](x, dim, before, after)
    return x if widths else x.clone()


RULES[builtin_pad] = RULES[torch.nn.functional.pad]
