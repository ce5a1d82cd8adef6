"""Backward raises if a batch that it needs has changed in place, as with a dense tensor."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import njt

CHANGED = "inplace operation|in place"


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return (x * weight).sum()

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient * ctx.saved_tensors[0].sum()


class Unread(Scale):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return weight.clone()


def scale(x, weight):
    return (x * weight).sum()


def saved(fn):
    return lambda *args: checkpoint(fn, *args, use_reentrant=False)


SAVERS = {
    "function": Scale.apply,
    "function that does not read": Unread.apply,
    "checkpoint": saved(scale),
    "checkpoint of a function": saved(Scale.apply),
    "nested checkpoints": saved(lambda x, weight: saved(scale)(x, weight * weight / weight)),
    "reentrant checkpoint": lambda *args: checkpoint(scale, *args, use_reentrant=True),
}
every_saver = pytest.mark.parametrize("saver", SAVERS.values(), ids=SAVERS)


def batch():
    return njt.nested_tensor([torch.ones(2, 2), torch.ones(3, 2)])


def over(build):
    buffer = torch.ones(5, 2)
    return build(buffer), lambda: buffer.mul_(2)


def beside(alias, view=lambda x: x):
    """`alias` is taken before the batch is saved."""
    x = batch()
    y, dense = view(x), alias(x)
    return y, lambda: dense.mul_(2)


def later(alias, view=lambda x: x):
    x = batch()
    return view(x), lambda: alias(x).mul_(2)


def from_jagged(buffer):
    return njt.nested_tensor_from_jagged(buffer, [0, 2, 5])


CHANGES = {
    "buffer": lambda: over(from_jagged),
    "buffer of a view": lambda: over(lambda buffer: from_jagged(buffer)[:, 1:].mT),
    "buffer of a reshape": lambda: over(lambda buffer: buffer.view(batch().shape)),
    "buffer of a window": lambda: over(lambda buffer: njt.narrow(buffer, 1, 0, [1, 2, 1, 2, 2])),
    "values": lambda: beside(lambda x: x.values()),
    "packed": lambda: beside(lambda x: x.packed()[0]),
    "unbind": lambda: beside(lambda x: x.unbind()[1]),
    "base": lambda: beside(lambda x: x[0], lambda x: x[..., :1]),
    "another batch": lambda: beside(lambda x: from_jagged(x.values())),
    "sequence": lambda: later(lambda x: x[0]),
    "sequence of a view": lambda: later(lambda x: x.mT[1]),
    "values of a slice": lambda: beside(lambda x: x[:, 1:].values()),
    "base of a copied view": lambda: later(lambda x: x, lambda x: x[:, 1:].flatten(1)),
}
every_change = pytest.mark.parametrize("make", CHANGES.values(), ids=CHANGES)


def new_weight():
    return torch.ones((), requires_grad=True)


def dense_sum(x):
    return sum(part.sum() for part in x.clone().unbind())


@every_saver
@every_change
@pytest.mark.parametrize("then", ["nothing", "read", "save again"])
def test_a_change_after_saving_raises(saver, make, then):
    x, change = make()
    loss = saver(x, new_weight())
    change()
    if then == "read":
        x.sum()
    elif then == "save again":
        x.requires_grad, saved(scale)(x, new_weight())
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()


@pytest.mark.parametrize("name", [name for name in SAVERS if "not read" not in name])
@pytest.mark.parametrize("change", [name for name in CHANGES if "copied" not in name])
def test_a_change_before_saving_is_an_ordinary_step(name, change):
    x, change = CHANGES[change]()
    for _ in range(3):
        change()
        weight = new_weight()
        (SAVERS[name](x, weight) + saved(scale)(x, weight) + Scale.apply(x, weight)).backward()
        assert_close(weight.grad, 3 * dense_sum(x))


def test_a_checkpoint_of_a_compiled_function():
    torch.compiler.reset()
    step, (x, change) = saved(torch.compile(scale, backend="aot_eager")), over(from_jagged)
    change()
    loss = step(x, weight := new_weight())
    x.sum()
    loss.backward()
    assert_close(weight.grad, dense_sum(x))
    loss = step(x, weight)
    change()
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()


class Exp(torch.autograd.Function):
    """Fills its result through a dense view, as a wrapper of a kernel does."""

    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        torch.exp(x.values(), out=result.values())
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def test_a_saved_result_may_be_filled_in_forward_and_not_after():
    x = batch().requires_grad_()
    Exp.apply(x).sum().backward()
    assert_close(x.grad.unbind(), [torch.ones(n, 2).exp() for n in (2, 3)])
    y = Exp.apply(x)
    loss = y.sum()
    with torch.no_grad():
        y[0].zero_()
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()


def test_a_hook_may_change_a_gradient_through_its_values():
    def double(gradient):
        gradient = gradient.clone()
        gradient.values().mul_(2)
        return gradient + 0

    x = batch().requires_grad_()
    y = Exp.apply(x)
    y.register_hook(double)
    y.sum().backward()
    assert_close(x.grad.unbind(), [2 * torch.ones(n, 2).exp() for n in (2, 3)])


@pytest.mark.parametrize("change", [lambda x: x.mul_(2), lambda x: x[0][1].mul_(2)])
def test_a_checkpoint_of_two_levels(change):
    docs, weight = njt.nested_tensor([[[1.0, 2.0], [3.0]], [[4.0]]]), new_weight()
    saved(scale)(docs, weight).backward()
    assert weight.grad == 10
    loss = saved(scale)(docs, weight)
    change(docs)
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()
