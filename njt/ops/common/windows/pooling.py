"""What fixed and adaptive pooling and interpolation share."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, name_of
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.kernels.common.indices import as_column
from njt.ops.common.windows.sliding import Window, by_length_class, picked


def in_each_rank(*patterns: str) -> list[str]:
    return [pattern.format(rank) for pattern in patterns for rank in (1, 2, 3)]


def pooled_dims(op: Op, x: JaggedTensor) -> range:
    count = int(re.findall(r"\d", name_of(op))[0])
    if x.ndim - count not in (1, 2):
        raise RuntimeError(f"expected {count + 1} or {count + 2} dims")
    return range(x.ndim - count, x.ndim)


def _as_planes(tensor: Tensor) -> Tensor:
    """`(N, ...)` as `(N, 1, ...)`, with the strides of a new tensor even in dims of size 1.

    CUDA's adaptive pools step from one plane to the next by the stride of the channels.
    """
    return tensor.contiguous().flatten().view(tensor.shape[0], 1, *tensor.shape[1:])


def on_each_token(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    """For a batch that is ragged in its channels. They go in dim 0, which may have size 0."""
    data, layout = to_packed(x)
    results = op(_as_planes(data.squeeze(0)), *args, **kwargs)
    if isinstance(results, Tensor):
        return wrap(results.transpose(0, 1), layout)
    return tuple(wrap(result.transpose(0, 1), layout) for result in results)


def along_dense_dim(x: Tensor, dim: int, pool: Op, *options: Any) -> Any:
    """Run a 1-D `pool` along a dim that is not ragged."""
    data, layout = to_packed(x) if isinstance(x, JaggedTensor) else (x, None)
    lines = data.movedim(dim, -1)

    def restored(pooled: Tensor) -> Tensor:
        result = pooled.reshape(*lines.shape[:-1], pooled.shape[-1]).movedim(-1, dim)
        return result if layout is None else wrap(result, layout)

    results = pool(_as_planes(lines.flatten(0, -2)), *options)
    return restored(results) if isinstance(results, Tensor) else tuple(map(restored, results))


def pooling_indices(x: JaggedTensor, dim: int, positions: Tensor, later: Tensor | None) -> Tensor:
    """Indices into the dims of `x` from `dim` on, given those along `dim` and those after it."""
    if later is None:
        return positions
    layout = x._layout
    step: Any = 1
    for at in range(dim + 1, x.ndim):
        step = step * (
            as_column(layout.ragged_at(at).lengths, x) if at in layout.dims else x.size(at)
        )
    return positions * step + later


def as_channels(rows: Tensor) -> Tensor:
    """`(T, ...)` as the `(1, C, T)` that the dense pools take."""
    return rows.reshape(1, rows.shape[0], math.prod(rows.shape[1:])).mT


def as_rows(pooled: Tensor, target: Ragged, firsts: Tensor, like: Tensor) -> Tensor:
    return picked(pooled.squeeze(0).T, 0, target, firsts).view(target.total, *like.shape[1:])


def pooled_by_length_class(
    rows: Tensor, source: Ragged, target: Ragged, fill: Any, pool: Callable[[Tensor], Tensor]
) -> Tensor:
    """`pool` takes `(B, C, L)`, and `rows` and the result are `(T, ...)`."""
    pooled = by_length_class(as_channels(rows), 2, source, target, fill, pool)
    return pooled.squeeze(0).T.reshape(target.total, *rows.shape[1:])


def window_means(rows: Tensor, source: Ragged, target: Ragged, window: Window) -> Tensor:
    """The mean of each window, with its padding counted as zeros."""
    if window.is_too_wide(source, target):

        def means(batch: Tensor) -> Tensor:
            span, stride, padding = (1, window.span), (1, window.stride), (0, window.before)
            options = span, stride, padding, window.ceil_mode, True, window.span
            return F.avg_pool2d(batch.unsqueeze(2), *options).squeeze(2)

        return pooled_by_length_class(rows, source, target, 0, means)
    apart, firsts = window.set_apart(rows, 0, source, 0)
    averages = F.avg_pool1d(as_channels(apart), window.span, window.stride)
    return as_rows(averages, target, firsts, rows)
