"""The `reduction` argument of the losses."""

from typing import Any

from torch import Tensor

# In the order of the numbers by which the `torch.` and aten forms name them.
_REDUCTIONS = ("none", "mean", "sum")


def reduction_name(reduction: Any, size_average: Any = None, reduce: Any = None) -> str:
    if size_average is not None or reduce is not None:
        return "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction in _REDUCTIONS:
        return reduction
    if reduction not in range(len(_REDUCTIONS)):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    return _REDUCTIONS[reduction]


def reduced(losses: Tensor, reduction: Any, size_average: Any = None, reduce: Any = None) -> Tensor:
    name = reduction_name(reduction, size_average, reduce)
    return losses if name == "none" else losses.mean() if name == "mean" else losses.sum()
