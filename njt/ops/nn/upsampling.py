"""`interpolate`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt.core.rules import Op, name_of, rule
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import guard_or_false
from njt.core.tensor import JaggedTensor
from njt.ops.common.per_sequence import run_per_sequence
from njt.ops.common.pooling import on_each_token
from njt.ops.common.resampling import Resampling
from njt.ops.common.windows import per_dim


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
    resampling = Resampling(x, 2, size)
    if mode == "area":
        return resampling.means()
    factor = None if options["recompute_scale_factor"] else factor
    return resampling.interpolated(mode, factor, bool(options["align_corners"]))


def _scaled(ragged: Ragged, factor: float) -> Ragged:
    if not factor > 0:
        raise RuntimeError(f"scale_factor must be positive, got {factor}")
    if guard_or_false(factor == int(factor)):
        return ragged.affine(int(factor), 0)
    return ragged.map_lengths(lambda lengths: (lengths.double() * factor).long())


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
    return Resampling(x, 2, size).interpolated(mode, factor, options.get("align_corners", False))
