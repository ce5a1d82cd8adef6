"""Recognises attention that is written out by hand, and runs it on a fused kernel.

`q @ k.mT` gives `LazyScores`. Scaling, masking, softmax and dropout are put off, and `@ v` runs the
kernel. Any other call first makes those that were put off.
"""

import contextlib
import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from njt._torch.autograd import forward_grad_is_enabled, in_backward
from njt._torch.functorch import forward_ad_is_active, functorch_is_active
from njt._torch.symbolic import is_traced
from njt.attention.facts import current_environment
from njt.attention.masks import BandMask
from njt.kernels.common.streams import is_capturing, upload
from njt.ops.common.equations import parse_equation
from njt.vectorize.call import RULES, Argument, Call, Declined, run
from njt.vectorize.containers import leaves
from njt.vectorize.rules.bands import hidden_below, read_band
from njt.vectorize.rules.fused_backward import differentiable
from njt.vectorize.rules.linalg import matmul
from njt.vectorize.rules.masks import found_constant
from njt.vectorize.rules.nn import attend
from njt.vectorize.rules.shapes import new_shape
from njt.vectorize.state import current
from njt.vectorize.values.base import constant_in, data_of
from njt.vectorize.values.count import count_in, is_count, value_for_one
from njt.vectorize.values.lazy_mask import LazyMask
from njt.vectorize.values.lazy_scores import USE_MATH, Chain, Dropout, Form, LazyScores, Modes, Slot
from njt.vectorize.values.length import Length, Number, are_surely_equal, is_literally
from njt.vectorize.values.per_sequence import (
    FIRST,
    axis_of,
    count_among,
    differs,
    shape_of,
    sizes_for_one,
)

_PRODUCTS = "matmul linalg_matmul __matmul__ bmm"
_ScoresRule = Callable[[Call, LazyScores], Argument]
_PUT_OFF: dict[str, _ScoresRule] = {}

_OF_THE_SHAPE = frozenset(
    "shape size numel dim ndim dtype device is_cuda is_cpu is_floating_point is_nested".split()
)


def needs_no_elements(call: Call) -> bool:
    """Whether `QUESTIONS` takes the wrapper itself. So it does for the roots of a backward."""
    if call.name == "requires_grad":
        return len(call.args) == 1
    if call.name == "backward":
        return LazyScores not in map(type, leaves([call.kwargs.get("inputs")]))
    return call.name in _OF_THE_SHAPE


def _puts_off(names: str) -> Callable[[_ScoresRule], _ScoresRule]:
    return lambda rule: _PUT_OFF.update(dict.fromkeys(names.split(), rule)) or rule


def with_scores(call: Call) -> Argument:
    """Serves any call that has `LazyScores` among its arguments."""
    x, *others = lazy = [each for each in call.found if type(each) is LazyScores]
    rule = _PUT_OFF.get(call.name.strip("_"))
    is_open = not x.is_filled and x.chain.modes == Modes.now(x.device.type) and _is_usual(call)
    if rule is not None and is_open and not others:
        with contextlib.suppress(Declined):
            return rule(call, x)
    result = call.run_again(lambda each: each.value() if type(each) is LazyScores else each)
    for target in leaves([call.args[0] if call.is_in_place else call.kwargs.get("out")]):
        if type(target) is LazyScores:
            target.note_change()
    return next((each for each in lazy if each.slot.value is result), result)


def _is_usual(call: Call) -> bool:
    scope = current()
    return not (scope.leak or scope.totals_in or scope.is_reordered or "out" in call.kwargs)


def _require(condition: object) -> None:
    if not condition:
        raise Declined


def _dtype_after(call: Call) -> torch.dtype:
    """The result's dtype, from a call on empty tensors. That also checks the other arguments."""

    def stand_in(x: Argument) -> Argument:
        is_tensor = isinstance(x, Tensor)
        return torch.zeros([0] * x.ndim, dtype=x.dtype, device=x.device) if is_tensor else x

    _require(not any(type(x) is Length or is_count(x) for x in call.found))
    result = call.run_on(stand_in)
    _require(isinstance(result, Tensor) and result.device == call.tensors[0].device)
    _require(result.is_floating_point() and result.itemsize > 1)
    return result.dtype


def _matrices(x: Argument, count: object) -> list[Number]:
    """The sizes of an operand of a product: a matrix for each head of each sequence."""
    _require(axis_of(x) == FIRST and x.ndim > 2 and count_among([x]) == count)
    sizes = sizes_for_one(x)
    _require(all(type(n) is int and n > 0 for n in sizes[:-2]))
    return sizes


def _start(call: Call) -> LazyScores:
    _require(len(call.args) == 2 and all(map(differs, call.args)) and _is_usual(call))
    (a, b), count = call.args, count_among(call.args)
    _require(not is_traced(data_of(a)) and not functorch_is_active() and not forward_ad_is_active())
    (*heads, queries, size), (*theirs, inner, keys) = _matrices(a, count), _matrices(b, count)
    _require(type(queries) is type(keys) is Length and type(size) is type(inner) is int)
    _require(heads == theirs and size == inner and size > 0 and a.device.type != "meta")
    _require(current_environment(a.device).enabled[:1] not in ((), ("math",)))
    dtype, slot = _dtype_after(call), Slot()
    chain = Chain(run(Tensor.clone, a), run(Tensor.clone, b))
    product = Call(call.op, (chain.query, chain.keys), {})
    chain.steps.append((lambda _: matmul(product), Slot(), slot))
    return LazyScores(chain, slot, Form(), [*heads, queries, keys], dtype)


def _as_a_product(call: Call) -> Call:
    """An einsum such as "bhid,bhjd->bhij" or "bhij,bhjd->bhid"."""
    _require(isinstance(call.args[0], str) and len(call.tensors) == 2 and not call.kwargs)
    a, b = call.tensors
    _require(a.ndim == b.ndim > 2 and a.dtype is b.dtype and differs(a) and differs(b))
    (left, right), output = parse_equation(call.args[0], [a.ndim, b.ndim])
    *heads, row, summed = left
    _require(len(output) == a.ndim and [*output[:-1]] == [*heads, row] and [*right[:-2]] == heads)
    _require(len({*left, output[-1]}) == a.ndim + 1 and {*right[-2:]} == {summed, output[-1]})
    _require(type(b) is not LazyScores and type(b) is not LazyMask)
    return Call(
        torch.matmul, (a, b if right[-2] == summed else run(Tensor.transpose, b, -1, -2)), {}
    )


RULES["einsum"].insert(0, lambda call: _start(_as_a_product(call)))
for _name in _PRODUCTS.split():
    RULES[_name].insert(0, _start)


def _later(
    call: Call,
    x: LazyScores,
    form: Form,
    sizes: list[Number] | None = None,
    copy: Tensor | None = None,
) -> LazyScores:
    """Puts off a call whose result has this `form`. It is a view if it has other `sizes`.

    `copy` is one of the call's only other tensor, if the caller has made it.
    """
    dtype = x.dtype if sizes else _dtype_after(call)
    _require(x.form.has_softmax or dtype is torch.promote_types(dtype, x.dtype))
    _require(not call.is_in_place or (call.args[0] is x and not x.chain.has_views))
    place = object()  # `x` itself would make a cycle

    def kept(each: Argument) -> Argument:
        if each is x or not torch.is_tensor(each):
            return place if each is x else each
        return run(Tensor.clone, each) if copy is None else copy

    saved, slot = call.with_leaves(kept), x.slot if call.is_in_place else Slot()

    def step(value: Tensor) -> Tensor:
        return saved.run_again(lambda each: value if each is place else each)

    x.chain.steps.append((step, x.slot, slot))
    x.chain.has_views |= sizes is not None
    if call.is_in_place:
        x.form = form
        return x
    return LazyScores(x.chain, slot, form, sizes or x.sizes, dtype)


# Scales and masks


def _number(value: Argument) -> float:
    is_a_scalar = isinstance(value, Tensor) and value.ndim == 0 and not differs(value)
    number = constant_in(value) if is_a_scalar else value
    _require(type(number) in (int, float))
    return torch.tensor(number, dtype=value.dtype, device="cpu").item() if is_a_scalar else number  # type: ignore[return-value]


def _other(call: Call, x: LazyScores) -> Argument:
    """The second operand of a binary op on scores before their softmax."""
    _require(len(call.args) == 2 and not call.kwargs and not x.form.has_softmax)
    return call.args[call.args[0] is x]


def _require_to_fit(mask: Argument, x: LazyScores) -> None:
    """The mask must broadcast to the scores of each sequence, and need no gradient."""
    _require(isinstance(mask, Tensor) and mask.ndim <= x.ndim and mask.device == x.device)
    if not differs(mask):
        _require(mask.ndim == 0 and constant_in(mask) is not None)
        return
    _require(count_among([mask]) == x.count)
    _require(not mask.is_written if type(mask) is LazyMask else not data_of(mask).requires_grad)
    sizes, axis = sizes_for_one(mask), axis_of(mask)
    _require(all(is_literally(a, 1) or _is(a, b) for a, b in zip(sizes[::-1], x.sizes[::-1])))
    if axis is None:
        _require(mask.ndim < x.ndim or is_literally(sizes[0], 1))
    else:
        _require(axis == FIRST and mask.ndim == x.ndim and _is(sizes[0], x.sizes[0]))


def _is(a: Number, b: Number) -> bool:
    return type(a) is type(b) and are_surely_equal(a, b)


def _line_of(mask: Tensor, x: LazyScores) -> Tensor | None:
    """The mask as a line, with a row for each head or one for all. None if it is all zeros."""
    _require_to_fit(mask, x)
    if found_constant(mask) == 0:
        return None
    if type(mask) is not LazyMask or sorted(mask.dims) != [mask.ndim - 2, mask.ndim - 1]:
        raise Declined
    mask.require_fresh()
    if not mask.line.any():
        return None
    line = mask.line.flatten(-2)
    line = line if mask.dims[0] < mask.dims[1] else line.flip(-1)
    _require(_is(*x.sizes[-2:]) and (x.form.line is None or x.form.line.shape[1] == line.shape[-1]))
    heads = x.sizes[:-2] if line.numel() > line.shape[-1] else [1] * (x.ndim - 2)
    return line.expand(*heads, -1).flatten(0, -2).clone()


def _sum_of(first: Tensor, second: Tensor, x: LazyScores) -> Tensor:
    """Lines must not cancel: the first may have replaced the scores, or rounded them away."""
    total = first + second
    _require(((first.sign() * second.sign() >= 0) | (total <= hidden_below(x.dtype))).all())
    return total


@_puts_off("mul rmul imul multiply div truediv itruediv divide true_divide")
def _scaled(call: Call, x: LazyScores) -> LazyScores:
    factor, divides = _number(_other(call, x)), "div" in call.name
    _require(0 < factor < math.inf and (call.args[0] is x or not divides))
    _require(x.form.line is None and x.form.bias is None)
    return _later(call, x, Form(x.form.scale / factor if divides else x.form.scale * factor))


@_puts_off("add radd iadd sub isub")
def _biased(call: Call, x: LazyScores) -> LazyScores:
    bias, form, sign = _other(call, x), x.form, -1 if "sub" in call.name else 1
    _require(sign == 1 or call.args[0] is x)
    _require_to_fit(bias, x)
    if type(bias) is LazyMask or constant_in(bias) == 0:
        if (line := _line_of(bias, x)) is not None:
            line = line.to(torch.promote_types(line.dtype, x.dtype)) * sign
            form = form._replace(line=line if form.line is None else _sum_of(form.line, line, x))
        return _later(call, x, form)
    # One row serves all queries, as ALiBi's slopes times positions do, or each query has its own.
    sizes = sizes_for_one(bias)
    _require(form.bias is None and form.line is None and bias.dtype.is_floating_point)
    _require(bias.ndim > 1 and type(sizes[-1]) is Length)
    _require(is_literally(sizes[-2], 1) or x.device.type == "cpu")  # where pairs have a kernel
    data = data_of(bias)  # it must not hide all the keys that a query sees
    _require(not is_capturing(x.device) and data.numel())
    lowest, highest = data.amin(), data.amax()
    _require(torch.maximum(-lowest, highest).item() < -hidden_below(x.dtype) / 4)
    copy = run(Tensor.clone, bias)
    signed = copy if sign == 1 else run(Tensor.neg, copy)
    for_each_head = run(Tensor.expand, signed, *x.shape[:-2], *sizes[-2:])
    return _later(call, x, form._replace(bias=for_each_head), copy=copy)


@_puts_off("masked_fill where")
def _masked(call: Call, x: LazyScores) -> LazyScores:
    _require(len(call.args) == 3 and not call.kwargs and not x.form.has_softmax)
    if call.name == "where":
        scores, seen = call.args[:2] if call.op is Tensor.where else call.args[1::-1]
        _require(scores is x and isinstance(seen, Tensor) and seen.dtype is torch.bool)
        _require(type(seen) is LazyMask or (differs(seen) and found_constant(seen)))
        mask = run(Tensor.logical_not, seen)
    else:
        mask = call.args[1]
        _require(call.args[0] is x and mask.dtype is torch.bool)
    _require((fill := _number(call.args[2])) <= hidden_below(x.dtype))
    if (hidden := _line_of(mask, x)) is None:
        return _later(call, x, x.form)
    line = torch.zeros((), dtype=x.dtype, device="cpu") if x.form.line is None else x.form.line
    line = torch.where(hidden, torch.tensor(fill, dtype=x.dtype, device="cpu"), line)
    return _later(call, x, x.form._replace(line=line))


@_puts_off("max maximum")
def _kept_finite(call: Call, x: LazyScores) -> LazyScores:
    floor = _other(call, x)
    _require(isinstance(floor, Tensor) and (least := _number(floor)) <= hidden_below(x.dtype))
    line = None if x.form.line is None else x.form.line.clamp(min=least)
    return _later(call, x, x.form._replace(line=line))


# From scores to weights


@_puts_off("to type_as float double half bfloat16 contiguous")
def _converted(call: Call, x: LazyScores) -> LazyScores:
    _require(call.args[0] is x and not {"copy", "memory_format"} & call.kwargs.keys())
    _require(len(call.args) <= 2)
    return x if _dtype_after(call) is x.dtype else _later(call, x, x.form)


@_puts_off("view reshape")
def _regrouped(call: Call, x: LazyScores) -> LazyScores:
    """Reshapes the scores, as between `(B * H, T, T)` and `(B, H, T, T)`."""
    _require(call.args[0] is x and not any(isinstance(n, torch.dtype) for n in call.found))
    _require(x.form.dropout is None and len(given := new_shape(call)) > 2)
    _require(sum(is_literally(n, -1) for n in given) <= 1)
    _require(all(is_literally(a, -1) or _is(a, b) for a, b in zip(given[-2:], x.sizes[-2:])))
    _require(is_literally(given[0], -1) or (is_count(given[0]) and count_in(given[0]) == x.count))
    heads, total = [value_for_one(given[0]), *given[1:-2]], math.prod(x.sizes[:-2])
    _require(all(type(n) is int and (n > 0 or n == -1) for n in heads))
    heads = [total // -math.prod(heads) if n == -1 else n for n in heads]
    _require(math.prod(heads) == total)
    return _later(call, x, x.form, [*heads, *x.sizes[-2:]])


@_puts_off("softmax")
def _softmax(call: Call, x: LazyScores) -> LazyScores:
    dim = call.argument(1, "dim")
    _require(type(dim) is int and dim in (-1, x.ndim - 1) and not x.form.has_softmax)
    return _later(call, x, x.form._replace(has_softmax=True))


@_puts_off("dropout")
def _dropped(call: Call, x: LazyScores) -> LazyScores:
    p = call.argument(1, "p", 0.5)
    _require(call.op is F.dropout and type(p) in (int, float) and 0 <= p < 1)
    if p == 0 or not call.argument(2, "training", True):
        return x
    _require(x.form.has_softmax and x.form.dropout is None and not call.is_in_place)
    # The two runs of a checkpoint must draw alike, and only one of them may be able to fuse.
    modes = x.chain.modes
    _require(not in_backward() and modes.pack_hook is None)
    _require(forward_grad_is_enabled() or modes.is_inference)
    _require(not is_capturing(x.device))
    dropout, slot = Dropout(p), Slot()

    def step(value: Tensor) -> Tensor:
        if dropout.kept is None:
            return run(F.dropout, value, p)
        return run(Tensor.div, run(Tensor.mul, value, dropout.kept()), 1 - p)

    x.chain.steps.append((step, x.slot, slot))
    return LazyScores(x.chain, slot, x.form._replace(dropout=dropout), x.sizes, x.dtype)


# The kernel


@_puts_off("matmul linalg_matmul bmm")
def _attended(call: Call, x: LazyScores) -> Tensor:
    form, chain, dropout = x.form, x.chain, x.form.dropout
    _require(form.has_softmax and len(call.args) == 2 and call.args[0] is x)
    _require(dropout is None or dropout.kept is None)
    _require(not functorch_is_active() and not forward_ad_is_active())
    *heads, keys, size = _matrices(value := call.args[1], x.count)
    _require(heads == x.sizes[:-2] and _is(keys, x.sizes[-1]) and type(size) is int and size > 0)
    band, dtype = _band_of(form, x), _dtype_after(call)
    common = functools.reduce(torch.promote_types, [chain.query.dtype, chain.keys.dtype, dtype])

    def operand(each: Tensor) -> Tensor:
        return run(Tensor.to, _with_heads(each, x), common)

    def fused(query: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        operands = [operand(query), operand(run(Tensor.transpose, keys, -1, -2)), operand(value)]
        if form.bias is not None:
            is_wider = form.bias.dtype is torch.float32 and common.itemsize < 4
            stays_wide = is_wider and x.device.type == "cpu"
            operands.append(_with_heads(form.bias, x) if stays_wide else operand(form.bias))
        kernel = functools.partial(_kernel, band, form.scale, 0.0 if dropout is None else dropout.p)
        if dropout is not None:
            dropout.kept = _Redraw(kernel, operands)
        return run(Tensor.contiguous, run(Tensor.to, kernel(*operands), dtype))

    return differentiable(fused, x, value)


_PUT_OFF["einsum"] = lambda call, x: _attended(_as_a_product(call), x)


def _band_of(form: Form, x: LazyScores) -> BandMask:
    if form.line is None:
        return BandMask(-1, -1)
    band = read_band(form.line, form.line.shape[-1] // 2)
    if band is None:
        raise Declined
    if band.alibi_slopes is None:
        _require(form.bias is None or (band.left == -1 and band.right <= 0))
        return band
    _require(form.bias is None)
    return band._replace(alibi_slopes=upload(band.alibi_slopes.float(), x.device))


def _with_heads(operand: Tensor, x: LazyScores) -> Tensor:
    sizes = sizes_for_one(operand)
    if sizes[:-2] == x.sizes[:-2]:
        return operand
    return run(Tensor.reshape, operand, *x.shape[:-2], *sizes[-2:])


def _kernel(band: BandMask, scale: float, p: float, *operands: Tensor) -> Tensor:
    """The operands are the query, key and value, and perhaps a bias."""
    options: dict[str, Argument] = {"dropout_p": p, "scale": scale}
    if len(operands) == 3:
        return attend(Call(F.scaled_dot_product_attention, operands, options), band)
    options["is_causal"] = band.right == 0
    return attend(Call(F.scaled_dot_product_attention, operands, options))


class _Redraw:
    """Finds the weights that a kernel's dropout kept, by running it again on one-hot values."""

    def __init__(self, kernel: Callable[..., Tensor], operands: list[Tensor]) -> None:
        self.kernel, self.device = kernel, operands[0].device
        self.operands = [run(Tensor.detach, x) for x in operands]  # their graph holds this object
        self.need_gradients = [data_of(x).requires_grad for x in operands]
        self.environment, self.states = current_environment(self.device), self._states()

    def _states(self) -> list[Tensor]:
        if self.device.type == "cpu":
            return [torch.get_rng_state()]
        return [
            torch.get_rng_state(),
            torch.get_device_module(self.device).get_rng_state(self.device),
        ]

    def _restore(self, states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        for state in states[1:]:
            torch.get_device_module(self.device).set_rng_state(state, self.device)

    def __call__(self) -> Tensor:
        if current_environment(self.device) != self.environment:
            raise RuntimeError(f"the kernel that dropped these weights is now off. {USE_MATH}")
        present, blocks = self._states(), []
        *_, keys, size = sizes_for_one(self.operands[2])
        longest = int(keys.values.max()) if keys.count else 0
        everywhere = torch.ones((), dtype=torch.bool, device=self.device)
        try:
            # Equal weights cannot underflow. The zeros need gradients if the operands do.
            query, key, value, *bias = (
                run(Tensor.requires_grad_, run(Tensor.masked_fill, x, everywhere, 0), is_needed)
                for x, is_needed in zip(self.operands, self.need_gradients)
            )
            places = run(Tensor.unsqueeze, run(torch.arange, keys, device=self.device), 1)
            for start in range(0, max(longest, 1), size):
                one_hot = run(
                    torch.eq, places, torch.arange(start, start + size, device=self.device)
                )
                self._restore(self.states)
                out = self.kernel(query, key, run(Tensor.add, value, one_hot), *bias)
                blocks.append(run(torch.gt, out, 0))
        finally:
            self._restore(present)
        columns = run(Tensor.expand, run(Tensor.squeeze, places, 1), *shape_of(query)[:-1], keys)
        return run(torch.gather, run(torch.cat, blocks, -1), -1, columns)
