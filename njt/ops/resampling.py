"""Adaptive pooling and interpolation, which map each sequence onto a chosen length."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.bridge import wrap
from njt.core.layout import Layout
from njt.core.nested_int import is_ragged_size
from njt.core.ragged import Ragged
from njt.core.rules import Op, name_of, rule
from njt.core.sizes import known, require
from njt.core.tensor import JaggedTensor
from njt.kernels._indices import as_column, at_least_single, widest
from njt.kernels.segments import segment_argreduce, segment_reduce
from njt.ops.along import Along, to_joined
from njt.ops.factories import structure_of
from njt.ops.per_sequence import run_per_sequence
from njt.ops.pooling import along_dense_dim, flat_indices, in_each_rank, on_each_token, pooled_dims
from njt.ops.windows import per_dim, relengthed, stretched


class _Resampling:
    """From the rows of `x` to `size` of them in each sequence: a number, or ragged lengths."""

    def __init__(self, x: JaggedTensor, dim: int, size: Any) -> None:
        along = Along(x, dim)
        self.rows, self.source, self.dim = along.rows, along.segments, dim
        self.source.require_at_least(1, "resampling needs at least one element")
        self.size = structure_of(size) if is_ragged_size(size) else size
        count = self.source.count
        if isinstance(self.size, Ragged):
            self.target = self.size
            require(self.target.count == count, lambda: f"the size is not one of {count} sequences")
        else:
            require(size >= 0, lambda: f"the size cannot be negative, got {size}")
            self.target = Ragged.uniform(count, size, self.rows.device)

    def per_output(self, per_sequence: Tensor) -> Tensor:
        return per_sequence.index_select(0, self.target.ids)

    def result(self, rows: Tensor) -> Tensor:
        if isinstance(self.size, Ragged):
            return wrap(to_joined(rows, self.dim), Layout(self.target, self.dim))
        batch = rows.view(self.source.count, self.size, *rows.shape[1:])
        return batch.movedim(1, self.dim).contiguous()

    def windows(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows of the adaptive windows, end to end, their offsets and their first positions.

        Windows overlap by a number of rows that depends on the data. So that it need not be read
        back, a spare last window takes up the rest of a bound on it.
        """
        source, target = self.source, self.target
        if type(self.size) is int and self.size == 1:
            return self.rows, source.offsets, torch.zeros_like(source.starts)
        length, count = self.per_output(source.lengths), self.per_output(target.lengths)
        firsts = target.positions * length // count
        ends = ((target.positions + 1) * length + count - 1) // count
        bound = source.total + target.total
        offsets = F.pad(F.pad((ends - firsts).cumsum(0), (1, 0)), (0, 1)).clone()
        offsets[-1:].fill_(bound)
        starts = F.pad(firsts + self.per_output(source.starts), (0, 1))
        taken = Ragged(offsets, bound).rows_from(starts).clamp_max(source.total - 1)
        return self.rows.index_select(0, taken), offsets, firsts

    def means(self) -> Tensor:
        rows, offsets, _ = self.windows()
        return self.result(segment_reduce(rows, offsets, "mean").narrow(0, 0, self.target.total))

    def maxima(self) -> tuple[Tensor, Tensor]:
        rows, offsets, firsts = self.windows()
        found = segment_argreduce(rows, offsets, "amax").narrow(0, 0, self.target.total)
        positions = found + as_column(firsts, rows)
        sources = positions + as_column(self.per_output(self.source.starts), rows)
        return self.result(self.rows.gather(0, sources)), self.result(positions)

    def interpolated(self, mode: str, factor: float | None, align_corners: bool) -> Tensor:
        """The arithmetic follows the dense kernels' step by step, since rounding picks the rows."""
        rows, real = self.rows, torch.promote_types(self.rows.dtype, torch.float32)
        self.target.require_at_least(1, "each result needs at least one element")
        length, count = self.per_output(self.source.lengths), self.per_output(self.target.lengths)
        steps, starts = self.target.positions.to(real), self.per_output(self.source.starts)
        scale = length.to(real) / count if factor is None else steps.new_full((), 1 / factor)
        if align_corners:
            places = (length - 1).to(real) / (count - 1).clamp_min(1) * steps
        elif mode == "nearest":
            places = scale * steps
        else:
            # The dense kernel rounds once here, in a fused multiply-add.
            places = (widest(scale) * widest(steps + 0.5) - 0.5).to(real).clamp_min(0)
        if mode != "linear":
            places = places + 0.5 if mode == "nearest-exact" else places
            nearest = places.float().long().minimum(length - 1)
            return self.result(rows.index_select(0, starts + nearest))
        places = places.where(length != count, steps)
        lower = places.float().long().minimum(length - 1)
        upper = (lower + (length != count)).minimum(length - 1)
        share = as_column((places - lower).clamp(0, 1), rows)
        below, above = (rows.index_select(0, starts + at) for at in (lower, upper))
        return self.result((below * (1 - share) + above * share).to(rows.dtype))


@rule(
    *in_each_rank(
        "adaptive_avg_pool{}d", "adaptive_max_pool{}d", "adaptive_max_pool{}d_with_indices"
    ),
    "_adaptive_avg_pool2d _adaptive_avg_pool3d",
)
def _adaptive_pool(op: Op, x: JaggedTensor, output_size: Any, return_indices: bool = False) -> Any:
    dims, layout, name = pooled_dims(op, x), x._layout, name_of(op)
    is_max = "max" in name
    with_indices = is_max and (name.endswith("indices") or op is not getattr(F, name))
    if max(layout.dims) not in dims:
        return on_each_token(op, x, output_size)
    if layout.grid is not None:
        return run_per_sequence(op, (x, output_size), {})
    if not x.dtype.is_floating_point:
        raise RuntimeError(f"expected a floating dtype, got {x.dtype}")
    result: Any = at_least_single(x) if len(dims) > 1 else x
    indices = None
    for dim, size in list(zip(dims, per_dim(output_size, len(dims))))[::-1]:
        size = x.size(dim) if size is None else size
        if dim == layout.dim:
            resampling = _Resampling(result, dim, size)
            result = resampling.maxima() if is_max else resampling.means()
        else:
            pool = torch.adaptive_max_pool1d if is_max else torch.adaptive_avg_pool1d
            result = along_dense_dim(result, dim, pool, size)
        if is_max:
            result, found = result
            indices = flat_indices(x, dim, found, indices) if with_indices else None
    return (result.to(x.dtype), indices) if with_indices else result.to(x.dtype)


@rule("F.interpolate")
def _interpolate(op: Op, x: JaggedTensor, **options: Any) -> Tensor:
    if x.ndim < 3:
        raise RuntimeError("expected a batch dim, a channel dim and at least one more")
    if x._layout.dims == (1,):
        return on_each_token(op, x, **options)
    if x.ndim > 3 or x._layout.grid is not None:
        return run_per_sequence(op, (x,), options)
    size, factor, mode = options["size"], options["scale_factor"], options["mode"]
    # The dense op checks the other options, and says which dtype autocast wants.
    checked = {
        "size": None if size is None else [1] * (len(size) if isinstance(size, Sequence) else 1),
        "scale_factor": None if factor is None else 1.0,
    }
    stand_in = torch.zeros((1, 1, 1), dtype=x.dtype, device=x.device)
    x = x.to(op(stand_in, **{**options, **checked}).dtype)  # type: ignore[assignment]
    if size is None:
        (factor,) = per_dim(factor, 1)
        size = _scaled(x._layout.ragged, factor)
    else:
        (size,) = per_dim(size, 1)
    resampling = _Resampling(x, 2, size)
    if mode == "area":
        return resampling.means()
    factor = None if options["recompute_scale_factor"] else factor
    return resampling.interpolated(mode, factor, bool(options["align_corners"]))


def _scaled(ragged: Ragged, factor: float) -> Ragged:
    if not factor > 0:
        raise RuntimeError(f"scale_factor must be positive, got {factor}")
    if known(factor == int(factor)):
        return stretched(ragged, int(factor), 0)
    return relengthed(ragged, lambda lengths: (lengths.double() * factor).long())


_UPSAMPLING_MODES = {
    "upsample_nearest1d": "nearest",
    "_upsample_nearest_exact1d": "nearest-exact",
    "upsample_linear1d": "linear",
}


@rule(*(f"aten.{name}" for name in _UPSAMPLING_MODES))
def _upsample(op: Op, x: JaggedTensor, output_size: Any, *args: Any, **kwargs: Any) -> Tensor:
    mode = _UPSAMPLING_MODES[name_of(op)]
    if x.ndim != 3 or x._layout.grid is not None:
        raise RuntimeError("expected three dims, of which one is ragged")
    if x._layout.dim == 1:
        return on_each_token(op, x, output_size, *args, **kwargs)
    options = dict(zip(("align_corners", "scales") if mode == "linear" else ("scales",), args))
    options.update(kwargs)
    (factor,) = per_dim(options.get("scales", options.get("scale_factors")), 1)
    size = _scaled(x._layout.ragged, factor) if output_size is None else per_dim(output_size, 1)[0]
    return _Resampling(x, 2, size).interpolated(mode, factor, options.get("align_corners", False))
