"""Copies and casts, questions about the elements, and conversions to lists and dense tensors."""

import itertools
from typing import Any

from torch import Tensor

from njt.core.rules import Op
from njt.core.two_level.tensor import TwoLevelTensor, two_level_rule


def _inner_or_same(value: Any) -> Any:
    return value._inner if isinstance(value, TwoLevelTensor) else value


@two_level_rule(
    "to type type_as clone contiguous detach detach_ requires_grad_ retain_grad",
    "cpu cuda xpu pin_memory share_memory_ record_stream",
    "float double half bfloat16 cfloat cdouble chalf long int short char byte bool",
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like",
    "numel nelement element_size is_floating_point is_complex is_contiguous is_pinned is_shared",
    "is_inference item __bool__ __int__ __float__",
)
def _on_the_inner_batch(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Any other tensor among the arguments only shows a dtype and a device."""
    options = {key: _inner_or_same(value) for key, value in kwargs.items()}
    result = op(_inner_or_same(x), *[_inner_or_same(arg) for arg in args], **options)
    return x._around(result) if isinstance(x, TwoLevelTensor) else result


@two_level_rule("equal")
def _equal(op: Op, x: Any, other: Any) -> bool:
    if not (isinstance(x, TwoLevelTensor) and isinstance(other, TwoLevelTensor)):
        raise RuntimeError("both batches must have two levels")
    return x._outer.shape == other._outer.shape and op(x._inner, other._inner)


@two_level_rule("numpy __array__")
def _no_array(op: Op, x: TwoLevelTensor, *args: Any, **kwargs: Any) -> Any:
    raise TypeError("an array cannot be ragged: convert tolist() or to_padded_tensor()")


@two_level_rule("tolist")
def _tolist(op: Op, x: TwoLevelTensor) -> list[Any]:
    sequences = x._inner.tolist()
    return [sequences[start:end] for start, end in itertools.pairwise(x.offsets().tolist())]


@two_level_rule("to_padded_tensor")
def _to_padded(op: Op, x: TwoLevelTensor, padding: Any = 0, output_size: Any = None) -> Tensor:
    if output_size is not None and len(output_size) != x.ndim:
        raise RuntimeError(f"output_size must have {x.ndim} sizes")
    inner_size = None if output_size is None else [x._inner.size(0), *output_size[2:]]
    return x._around(op(x._inner, padding, inner_size)).to_padded_tensor(padding, output_size)
