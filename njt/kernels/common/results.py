"""What callers may expect of a result that the dense op gives as a new, contiguous tensor."""

import torch
from torch import Tensor

from njt._torch.functorch import forward_ad_is_active


def unviewed(result: Tensor) -> Tensor:
    """Autograd refuses a change in place to a view that was made while it was off."""
    return result if torch.is_grad_enabled() or forward_ad_is_active() else result.detach()


def stays_channels_last(data: Tensor, dim: int) -> bool:
    """Whether a result like `data` keeps the rows of `dim` outermost in memory.

    Not if another dim follows them, since `view` could then no longer merge the two.
    """
    others = [at for at, size in enumerate(data.shape) if at != dim and size > 1]
    return all(at < dim and 0 < data.stride(at) < data.stride(dim) for at in others)
