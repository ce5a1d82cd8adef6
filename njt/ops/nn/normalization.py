"""Normalisation layers. Statistics count real elements only."""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.nested_int import is_ragged_size
from njt.core.structure.sizes import guard_or_false, require
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import upcast_to_float32
from njt.kernels.common.indices import as_column
from njt.kernels.common.results import unviewed
from njt.kernels.moves import suits_moves
from njt.kernels.norms import segment_group_norm
from njt.ops.common.dims import AlongRaggedDim, cells_to_rows, rows_to_cells, with_spare_rows
from njt.ops.common.large import LIGHT_CALL, loop_is_faster, on_each_sequence
from njt.ops.common.layouts import structure_of
from njt.ops.common.windows.images import may_use_cpu_kernels
from njt.ops.common.windows.pooling import window_means
from njt.ops.common.windows.sliding import Window


def _require_dense(*parameters: Any) -> None:
    for parameter in parameters:
        if isinstance(parameter, JaggedTensor):
            raise RuntimeError("weights, biases and running statistics must be dense")


def _require_channels(x: JaggedTensor, *parameters: Tensor | None) -> None:
    _require_dense(*parameters)
    if 1 in x._layout.dims:
        raise RuntimeError(
            "dim 1 holds the channels, as in a dense batch, so it cannot be ragged: pass "
            "x.transpose(1, 2)"
        )
    channels = x.size(1)
    for parameter in parameters:
        if parameter is not None:
            require(parameter.numel() == channels, lambda: f"expected {channels} of each parameter")


def _standardised(x: Tensor, first_dim: int, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` standardised over the dims from `first_dim` on, their mean and their variance."""
    x, dims = upcast_to_float32(x), list(range(first_dim, x.ndim))
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    variance = centred.square().mean(dims, keepdim=True)
    return centred * _inverse_root(variance + eps, x), mean, variance


def _inverse_root(statistic: Tensor, x: Any) -> Tensor:
    """The inverse square root, kept finite for empty sequences. NaN would stop anomaly mode."""
    is_empty = as_column(x._layout.blocks.lengths == 0, statistic)
    return statistic.masked_fill(is_empty, 1).rsqrt()


def _per_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = -1, *[1] * (x.ndim - 2)
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _result_dtype(norm: Op, x: JaggedTensor, argument: Any) -> torch.dtype:
    """Asks the dense op for the dtype, since autocast widens some norms on some devices."""
    return norm(torch.zeros((1, 2), dtype=x.dtype, device=x.device), argument).dtype


# Over the last dims


@rule("layer_norm rms_norm native_layer_norm _fused_rms_norm")
def _trailing_norm(
    op: Op, x: JaggedTensor, normalized_shape: Any, *args: Any, **kwargs: Any
) -> Any:
    _require_dense(*args, *kwargs.values())
    if max(x._layout.dims) >= x._data.ndim - len(normalized_shape):
        return _ragged_norm(name_of(op), x, normalized_shape, args, kwargs)
    data, layout = to_packed(x)
    if data.ndim > 3 and name_of(op) == "rms_norm":  # it looks for a channels-last layout
        op = with_spare_rows(op, layout)
    results = op(data, normalized_shape, *args, **kwargs)
    if isinstance(results, Tensor):
        return wrap(results, layout)
    return tuple(wrap(result, layout) for result in results)


def _ragged_norm(name: str, x: JaggedTensor, shape: Any, args: tuple, kwargs: dict) -> Any:
    is_rms, first_dim = "rms" in name, x.ndim - len(shape)
    options = dict(zip(("weight", "eps") if is_rms else ("weight", "bias", "eps"), args), **kwargs)
    if first_dim < 1:
        raise RuntimeError("normalized_shape cannot include the batch dim")
    for dim, size in enumerate(shape, first_dim):
        if is_ragged_size(size) != (dim in x._layout.dims):
            raise RuntimeError("normalized_shape must be the last sizes of x.shape")
        if is_ragged_size(size):
            x._layout.ragged_at(dim).require_same(structure_of(size))
        else:
            require(size == x.size(dim), lambda: "normalized_shape must be the last sizes of x")
    if options.get("weight") is not None or options.get("bias") is not None:
        raise RuntimeError("a norm over a ragged dim cannot have a weight or a bias")
    dtype = _result_dtype(F.rms_norm if is_rms else F.layer_norm, x, [2])
    if is_rms:
        wide, eps = upcast_to_float32(x), options.get("eps")
        eps = torch.finfo(wide.dtype).eps if eps is None else eps
        squares = (wide * wide).mean(list(range(first_dim, x.ndim)), keepdim=True)
        scale = _inverse_root(squares + eps, x)
        result = (wide * scale).to(dtype)
        return result if name == "rms_norm" else (result, scale)
    eps = options.get("eps", 1e-5)
    result, mean, variance = _standardised(x, first_dim, eps)
    if name == "layer_norm":
        return result.to(dtype)
    return result.to(dtype), mean.detach().to(dtype), (variance.detach() + eps).rsqrt().to(dtype)


# With channels in dim 1


@rule("group_norm")
def _group_norm(
    op: Op,
    x: JaggedTensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    _require_channels(x, weight, bias)
    channels = x.size(1)
    require(
        num_groups > 0 and channels % num_groups == 0,
        lambda: f"{channels} channels do not divide into {num_groups} groups",
    )
    has_a_kernel = x.ndim == 2 + len(x._layout.dims) and may_use_cpu_kernels(x._data, weight, bias)
    # The kernel wants the channels innermost, and must otherwise copy them there.
    excess = 4 if not has_a_kernel else 0 if x._data.stride(1) == 1 else 1.5
    if excess and loop_is_faster(x, excess, 2 * LIGHT_CALL):
        options = num_groups, weight, bias, eps
        return on_each_sequence(lambda own: torch.group_norm(own, *options), x._layout.packed, x)
    if has_a_kernel and (x._layout.grid is not None or suits_moves(x._data)):
        return _group_norm_in_one_kernel(x, num_groups, weight, bias, eps)
    dtype = _result_dtype(F.group_norm, x, 1)
    grouped = x.unflatten(1, (num_groups, channels // num_groups))
    return _per_channel(_standardised(grouped, 2, eps)[0].flatten(1, 2), weight, bias).to(dtype)


def _group_norm_in_one_kernel(
    x: JaggedTensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Large batches outgrow the caches, so each further pass would cost as much."""
    data, layout = to_packed(x)
    weight = data.new_ones(x.size(1)) if weight is None else weight.flatten()
    bias = data.new_zeros(x.size(1)) if bias is None else bias.flatten()
    rows = cells_to_rows(data, layout)
    rows = segment_group_norm(rows, weight, bias, layout.blocks.offsets, groups, eps)
    cells = rows_to_cells(rows, layout)
    if layout.grid is None:
        cells = cells.contiguous()  # as the dense result is
    return wrap(unviewed(cells), layout)


@rule("F.instance_norm")
def _instance_norm(
    op: Op,
    x: JaggedTensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    parameters, layout = (running_mean, running_var, weight, bias), x._layout
    if layout.dims == (1,) and all(parameter is None for parameter in parameters):
        data, layout = to_packed(x)
        return wrap(op(data, use_input_stats=use_input_stats, eps=eps), layout)
    _require_channels(x, *parameters)
    if not use_input_stats:
        return F.batch_norm(x, *parameters, False, momentum, eps)
    width = prod(size for dim, size in enumerate(x._data.shape[2:], 2) if dim not in layout.dims)
    if op is F.instance_norm and guard_or_false(width == 1):
        layout.blocks.require(
            lambda lengths: lengths != 1, "a channel needs more than one element", ValueError
        )
    is_untracked = running_mean is None and running_var is None
    if is_untracked and suits_moves(x._data) and may_use_cpu_kernels(x._data, weight, bias):
        flat = [None if own is None else own.flatten() for own in (weight, bias)]
        return _group_norm(op, x, x.size(1), flat[0], flat[1], eps)
    result, mean, variance = _standardised(x, 2, eps)
    with torch.no_grad():
        if running_mean is not None:
            _track(running_mean, mean, layout.blocks.lengths, momentum)
        if running_var is not None:
            counts = (layout.blocks.lengths * width).unsqueeze(1)
            unbiased = variance.flatten(1) * counts / (counts - 1)
            _track(running_var, unbiased, layout.blocks.lengths, momentum)
    return _per_channel(result, weight, bias).to(x.dtype)


def _track(running: Tensor, statistics: Tensor, lengths: Tensor, momentum: float) -> None:
    """Move `running` towards the mean statistic of the sequences that are not empty."""
    is_filled = lengths.unsqueeze(1) > 0
    changes = (statistics.flatten(1) - running).where(is_filled, 0)
    running.add_(changes.sum(0) / is_filled.sum().clamp_min(1), alpha=momentum)


@rule("torch.instance_norm aten.instance_norm")
def _instance_norm_weights_first(
    op: Op,
    x: JaggedTensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    options = use_input_stats, momentum, eps
    return _instance_norm(F.instance_norm, x, running_mean, running_var, weight, bias, *options)


@rule("batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training")
def _batch_norm(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    _require_dense(*args, *kwargs.values())
    _require_channels(x)
    data, layout = to_packed(x)
    if layout.ragged.traced and not guard_or_false(layout.total <= 1):
        # The dense op branches on this, which a graph cannot do if the total depends on data.
        require(layout.total > 1, lambda: "a compiled batch norm needs more than one element")
    if name_of(op) != "batch_norm" and guard_or_false(data.numel() == 0):
        if data.requires_grad:
            raise RuntimeError("this op's backward crashes on an empty input; use F.batch_norm")
        # CUDA takes a stride of 1 in dim 1 for channels last, whose kernel cannot run on nothing.
        result, *statistics = op(data.new_empty((1, x.size(1), 0, 2)), *args, **kwargs)
        return wrap(result.view(data.shape), layout), *statistics
    # On the CPU (torch 2.13), the dense backward misreads a channels-last input or gradient if a
    # dim of size 1, as the batch dim is here, has an unusual stride. A 3-D input is safe.
    lines = data.flatten(2)
    # The dense kernels are slow on a transposed 3-D input, and quick on its rows.
    as_rows = guard_or_false(lines.stride(1) == 1)
    results = op(lines.squeeze(0).T if as_rows else lines, *args, **kwargs)
    result, *statistics = [results] if isinstance(results, Tensor) else results
    result = result.T.unsqueeze(0) if as_rows else result
    result = wrap(result if data.ndim == 3 else result.unflatten(2, data.shape[2:]), layout)
    return (result, *statistics) if statistics else result


@rule("local_response_norm")
def _local_response_norm(
    op: Op, x: JaggedTensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    if x.ndim < 3 or size < 1:
        raise ValueError("expected at least three dims, and a positive size")
    if 1 not in x._layout.dims:
        data, layout = to_packed(x)
        squares = F.pad((data * data).movedim(1, -1), (size // 2, (size - 1) // 2))
        energy = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
        return wrap(data / (energy * alpha + k) ** beta, layout)
    along = AlongRaggedDim(x, 1)
    window = Window(size, 1, size // 2, (size - 1) // 2)
    energy = window_means(along.rows * along.rows, along.segments, along.segments, window)
    return along.each_row(along.rows / (energy * alpha + k) ** beta)


@rule("F.normalize")
def _normalize(op: Op, x: JaggedTensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    return x / torch.linalg.vector_norm(x, p, dim, keepdim=True).clamp_min(eps)
