"""Reshapes of sliced images. Whether dense PyTorch gives a view depends on each image's strides."""

from collections.abc import Callable

import torch
from torch import Tensor

from njt.core.autograd.link import wrap
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor
from njt.core.views.copied_views import copied_view
from njt.ops.common.regrouping import reshaped_copy
from njt.ops.common.sequences import sequences

_MAY_BE_A_VIEW = (
    "this reshape merges the channels of sliced images, and njt cannot tell whether it is a view "
    "in dense PyTorch. Call clone() on it before you change it or its base in place"
)


def reshape_of_a_slice(
    x: JaggedTensor, take: Callable[[JaggedTensor], JaggedTensor]
) -> JaggedTensor:
    """`take(x)`, kept in step with `x` in those images where the dense reshape is a view.

    Which they are is found only when one side changes, since it needs the sizes on the host.
    """
    taken: list[tuple[Tensor, Layout]] = []

    def take_again(base: JaggedTensor) -> JaggedTensor:
        fresh = take(base)
        if not taken:
            taken.append((fresh._data, fresh._layout))
            return fresh
        return _chosen(_are_views(base, fresh), fresh, wrap(*taken[0]))

    def put(base: JaggedTensor, copy: JaggedTensor) -> None:
        if any(are_views := _are_views(base, copy)):
            layout, shape = base._layout.packed, list(base._data.shape)
            shape[layout.dim] = layout.total
            base.copy_(_chosen(are_views, reshaped_copy(copy, layout, shape), base))

    return copied_view(x, take_again, put)


def _are_views(base: JaggedTensor, copy: JaggedTensor) -> list[bool]:
    pairs, channels = list(zip(sequences(base), sequences(copy))), min(base._layout.dims) - 1
    are_views = [_can_view(x, y.shape) for x, y in pairs]
    for (x, y), is_view in zip(pairs, are_views):
        # The stride from one channel to the next spans the batch here, so it tells nothing.
        is_merged = x.numel() and x.shape[:channels] != y.shape[:channels]
        if is_merged and not is_view and _can_view(x[(0,) * channels], (-1,)):
            raise RuntimeError(_MAY_BE_A_VIEW)
    return are_views


def _can_view(x: Tensor, shape: tuple[int, ...]) -> bool:
    try:
        x.detach().view(shape)
    except RuntimeError:
        return False
    return True


def _chosen(choices: list[bool], x: JaggedTensor, otherwise: JaggedTensor) -> JaggedTensor:
    condition = torch.tensor(choices, device=x.device).view(-1, *[1] * (x.ndim - 1))
    return torch.where(condition, x, otherwise)  # type: ignore[return-value]
