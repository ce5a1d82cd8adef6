"""Python lists as dense tensors."""

import itertools
from typing import Any

import torch
from torch import Tensor


def checked_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    """`torch.as_tensor`, which alone would make `[[], [1, 2]]` a `(2, 0)` tensor, with no error."""
    tensor = torch.as_tensor(data, dtype=dtype, device=device)
    if isinstance(data, (list, tuple)) and tensor.ndim > 1 and tensor.numel() == 0:
        level = [data]
        for dim, size in enumerate(tensor.shape):
            for item in level:
                if len(item) != size:
                    raise ValueError(f"the lists at dim {dim} have lengths {size} and {len(item)}")
            level = [*itertools.chain(*level)]
    return tensor
