"""Most of a model's calls are on a batch and its weights, and need no closer look."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from njt.core.tensor import JaggedTensor
from njt.vectorize.calls import DECLINED
from njt.vectorize.numbers import Count, Length

_RESHAPES = {Tensor.view, Tensor.reshape}
# None changes its operands, so a call that fails may be tried again by its rule.
USUAL = {F.linear, F.layer_norm, F.rms_norm, F.gelu, F.scaled_dot_product_attention, *_RESHAPES}
USUAL |= {getattr(Tensor, name) for name in "add sub mul div pow neg contiguous transpose".split()}
_ORDINARY = {JaggedTensor, Tensor, nn.Parameter, int, float, bool, str, type(None)}


def run_usual(op: Any, args: tuple, kwargs: Any, notes: dict[int, Any]) -> Any:
    x = args[0] if args else None
    if type(x) is not JaggedTensor:
        return DECLINED
    if op in _RESHAPES:
        if len(args) < 4 or kwargs or id(x) in notes or not _keeps_batch_and_length(x, *args[1:]):
            return DECLINED
        op, args = Tensor.reshape, (x, args[1].whole, x._layout.ragged.size, *args[3:])
    else:
        for each in (*args, *kwargs.values()) if kwargs else args:
            is_shape = type(each) is tuple and set(map(type, each)) == {int}
            if not is_shape and (type(each) not in _ORDINARY or id(each) in notes):
                return DECLINED
        if op is Tensor.transpose and (kwargs or {0, -x.ndim} & set(args[1:])):
            return DECLINED
    try:
        result = op(*args, **(kwargs or {}))
    except (RuntimeError, IndexError):
        return DECLINED
    return result if type(result) is JaggedTensor else DECLINED


def _keeps_batch_and_length(x: JaggedTensor, count: Any, length: Any, *features: Any) -> bool:
    if type(count) is not Count or type(count.alone) is not int or count.alone != 1:
        return False
    is_own = type(length) is Length and length.base is x._layout.ragged and x._layout.grid is None
    return is_own and (length.scale, length.shift) == (1, 0) and set(map(type, features)) == {int}
