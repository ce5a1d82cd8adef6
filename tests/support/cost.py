"""Measures how much work a call does."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Cost(TorchDispatchMode):
    """Counts the ops, the most elements that one has written, and those of the largest storage."""

    calls = largest = largest_storage = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls += 1
        for tensor in result if isinstance(result, (tuple, list)) else [result]:
            if type(tensor) is torch.Tensor:
                size = tensor.untyped_storage().nbytes() // tensor.itemsize
                self.largest_storage = max(self.largest_storage, size)
                self.largest = max(self.largest, 0 if op.is_view else written(op, args, tensor))
        return result


def written(op, args, result):
    if op.overloadpacket.__name__ in ("scatter_", "scatter_add_"):
        return args[2].numel()
    return args[3].numel() if op is torch.ops.aten.index_add_.default else result.numel()


def largest_tensor(call):
    """The most elements in any dense tensor that `call` makes."""
    with Cost() as seen:
        call()
    return seen.largest_storage
