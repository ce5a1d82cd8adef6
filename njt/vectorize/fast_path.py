"""Most of a model's calls are on a batch and its weights, in forms that keep the sequences apart.

Each function here gives None, and has changed nothing, unless it can see that at a glance.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from njt.core.rules import RULES
from njt.core.tensor import JaggedTensor
from njt.ops.common.pointwise import pointwise
from njt.vectorize.call import Argument, Op, is_all
from njt.vectorize.rules.pointwise import beside_a_batch
from njt.vectorize.state import current
from njt.vectorize.values.count import IntCount
from njt.vectorize.values.length import Length
from njt.vectorize.values.per_sequence import PerSequence, per_sequence

_NUMBERS = {int, float, bool, str, type(None), torch.dtype, torch.device}
SHARED = {Tensor, nn.Parameter}
_PLAIN = _NUMBERS | SHARED
# Questions to a shared tensor. A jagged one asks them of its data.
QUESTIONS = {getattr(Tensor, name).__get__ for name in "dtype device ndim shape".split()}


def _pointwise(op: Op, x: JaggedTensor, rest: tuple, kwargs: dict) -> Tensor | None:
    for other in (*rest, *kwargs.values()) if kwargs else rest:
        kind = type(other)
        if kind is JaggedTensor:
            if other._data.ndim != x._data.ndim:
                return None
        elif kind in SHARED:
            if other.ndim >= x._data.ndim - max(x._layout.dims):
                return None
        elif kind not in _NUMBERS:
            is_a_pair = kind is PerSequence and len(rest) == 1 and not kwargs
            return beside_a_batch(op, x, other) if is_a_pair else None
    return None if kwargs.get("inplace") or "out" in kwargs else op(x, *rest, **kwargs)


def _with_weights(op: Op, x: JaggedTensor, rest: tuple, kwargs: dict) -> Tensor | None:
    for other in (*rest, *kwargs.values()):
        if type(other) not in _PLAIN and not (type(other) is tuple and _are_ints(other)):
            return None
    return op(x, *rest, **kwargs)


def _attention(op: Op, x: JaggedTensor, rest: tuple, kwargs: dict) -> Tensor | None:
    is_usual = all(type(y) in _NUMBERS or _is_like(y, x) for y in (*rest, *kwargs.values()))
    return op(x, *rest, **kwargs) if is_usual else None


def _along(at: int, added: int = 0) -> Callable[..., Tensor | None]:
    """For an op whose one dim is the argument `at` after the batch, or is given as `dim`."""

    def run(op: Op, x: JaggedTensor, rest: tuple, kwargs: dict) -> Argument:
        dim = rest[at] if at < len(rest) else kwargs.get("dim")
        ndim = x._data.ndim + added
        if type(dim) is not int or dim % ndim == 0 or (dim % ndim in x._layout.dims and not added):
            return None
        is_plain = _NUMBERS.issuperset(map(type, (*rest, *kwargs.values())))
        return op(x, *rest, **kwargs) if is_plain else None

    return run


def _transposed(op: Op, x: JaggedTensor, dims: tuple, kwargs: dict) -> Tensor | None:
    moves_the_batch = kwargs or not _are_ints(dims) or 0 in dims or -x._data.ndim in dims
    return None if moves_the_batch else op(x, *dims)


def _reshaped(op: Op, x: JaggedTensor, sizes: tuple, kwargs: dict) -> Tensor | None:
    sizes = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple) else sizes
    if kwargs or len(sizes) < 2 or type(sizes[0]) is not IntCount or type(sizes[1]) is not Length:
        return None
    (count, length, *features), layout = sizes, x._layout
    is_own = length.base is layout.ragged and (length.scale, length.shift) == (1, 0)
    if count.value_for_one != 1 or not is_own or layout.grid is not None or not _are_ints(features):
        return None
    return x.reshape(count.batch_value, layout.ragged.size, *features)


def _sliced(op: Op, x: JaggedTensor, rest: tuple, kwargs: dict) -> Tensor | None:
    (key,) = rest
    if type(key) is not tuple or not key:
        return None
    for item in key[1:]:
        if item is not None and not (
            type(item) is slice and {type(item.start), type(item.stop), type(item.step)} <= _NUMBERS
        ):
            return None
    keeps_the_batch = is_all(key[0]) or (key[0] is ... and len(key) <= x._data.ndim)
    return x[key] if keeps_the_batch else None


def _is_like(other: Argument, x: JaggedTensor) -> bool:
    return type(other) is JaggedTensor and other._data.ndim == x._data.ndim


def _are_ints(values: Argument) -> bool:
    return all(type(value) is int for value in values)


def _joined(parts: Argument, dim: Argument = 0, **kwargs: Argument) -> Tensor | None:
    x = parts[0] if parts and not kwargs else None
    if type(x) is not JaggedTensor or type(dim) is not int or dim % x._data.ndim == 0:
        return None
    return torch.cat(parts, dim) if all(_is_like(part, x) for part in parts) else None


def _on_the_stack(op: Op, x: PerSequence, rest: tuple) -> Tensor | None:
    if x.scope is not current() or x.arange is not None or x.held.ndim < 2:
        return None
    if op is Tensor.unsqueeze and x.axis is None and len(rest) == 1 and type(rest[0]) is int:
        return (
            per_sequence(x.unwrap().unsqueeze(rest[0] + (rest[0] >= 0)))
            if rest[0] > -x.held.ndim
            else None
        )
    if _PATHS.get(op) is not _pointwise or not _NUMBERS.issuperset(map(type, rest)):
        return None
    result = op(stack := x.unwrap(), *rest)
    return (
        x
        if result is stack
        else result
        if result is NotImplemented
        else per_sequence(result, x.axis)
    )


def fast_path(op: Op, args: tuple, kwargs: dict) -> Argument:
    x, kind = args[0], type(args[0])
    if kind is JaggedTensor:
        path = _PATHS.get(op)
        return path and path(op, x, args[1:], kwargs)
    if kind is PerSequence and not kwargs:
        return _on_the_stack(op, x, args[1:])
    if kind in SHARED and len(args) == 2 and type(y := args[1]) is JaggedTensor and not kwargs:
        is_apart = _PATHS.get(op) is _pointwise and x.ndim < y._data.ndim - max(y._layout.dims)
        return op(x, y) if is_apart else None
    return _joined(*args, **kwargs) if op is torch.cat else None


_PATHS: dict[Op, Callable[..., Tensor | None]] = {
    **{op: _pointwise for op, (rule, _) in RULES.items() if rule is pointwise},
    **dict.fromkeys(
        [F.linear, F.layer_norm, F.rms_norm, F.embedding, Tensor.contiguous], _with_weights
    ),
    **dict.fromkeys([Tensor.to, Tensor.float], _with_weights),
    **dict.fromkeys([Tensor.mean, Tensor.sum, Tensor.softmax, F.softmax], _along(0)),
    **dict.fromkeys([Tensor.chunk, Tensor.split], _along(1)),
    **dict.fromkeys([Tensor.view, Tensor.reshape], _reshaped),
    Tensor.unsqueeze: _along(0, added=1),
    Tensor.transpose: _transposed,
    Tensor.__getitem__: _sliced,
    F.scaled_dot_product_attention: _attention,
}
