"""Group norm and its gradients in plain PyTorch. Neither reads the device."""

from torch import Tensor

from njt.kernels.common.dtypes import upcast_to_widest
from njt.kernels.common.indices import checked_ids, lengths_of


def group_norm(
    values: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor, groups: int, eps: float
) -> Tensor:
    return _standardised(values, offsets, groups, eps)[0] * weight + bias


def group_norm_backward(
    grad: Tensor, values: Tensor, weight: Tensor, offsets: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    result, scale = _standardised(values, offsets, groups, eps)
    scaled = grad.to(result.dtype) * weight
    along_ones, along_result = (_group_means(t, offsets, groups) for t in (scaled, scaled * result))
    for_values = (scaled - along_ones - result * along_result) * scale
    return for_values.to(grad.dtype), (grad * result).sum(0).to(grad.dtype), grad.sum(0)


def _standardised(
    values: Tensor, offsets: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor]:
    values = upcast_to_widest(values)
    centred = values - _group_means(values, offsets, groups)
    scale = (_group_means(centred * centred, offsets, groups) + eps).rsqrt()
    return centred * scale, scale


def _group_means(values: Tensor, offsets: Tensor, groups: int) -> Tensor:
    """For each element, the mean of its group of channels over its sequence."""
    ids, lengths = checked_ids(offsets, values.shape[0]), lengths_of(offsets)
    sums = values.new_zeros(lengths.shape[0], values.shape[1]).index_add(0, ids, values)
    grouped = sums.unflatten(1, (groups, values.shape[1] // groups))
    means = grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)
    return (means / lengths.clamp_min(1).unsqueeze(1)).index_select(0, ids)
