"""Backward hooks see what they see on dense tensors, and forward-mode AD loses no tangent."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import register_multi_grad_hook
from torch.testing import assert_close

import njt
from tests.support import (
    LENGTHS,
    assert_like_dense,
    assert_sequences,
    from_values,
    packed,
    sequences,
)

NORM = nn.BatchNorm1d(8).double().eval()
LINEAR = nn.Linear(8, 8).double()
RESULTS = {
    "batch norm": lambda x: NORM(x.mT),
    "scores": lambda x: x @ x.mT,
    "cumsum": lambda x: x.cumsum(1),
    "pooled": lambda x: x.sum(1, keepdim=True),
    "plain": lambda x: x * 2,
    # Dense PyTorch drops the hooks of these, which are views.
    "linear": LINEAR,
    "transposed": lambda x: (x * 2).mT,
}
CHANGES = {
    "none": lambda y: y,
    "itself": lambda y: y.relu_(),
    "a view": lambda y: y[:, 1:].mul_(3),
    "twice": lambda y: y.mul_(2).relu_(),
}
HOOKS = {
    "tensor": lambda y: y.register_hook(lambda g: g.flip(1) * -2),
    "node": lambda y: y.grad_fn.register_prehook(lambda gs: (gs[0].flip(1) * -2, *gs[1:])),
    "removed": lambda y: y.register_hook(torch.neg).remove(),
}


@pytest.mark.parametrize("result", RESULTS.values(), ids=RESULTS)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
def test_a_hook_and_then_a_change_in_place(result, change, hook):
    def fn(x):
        y = result(x)
        before = y + 1
        hook(y)
        change(y)
        return before + y

    assert_like_dense(fn, lengths=(2, 5, 3))


def test_a_hook_outlives_a_change_through_a_dense_view():
    def fn(x):
        y = x.cumsum(1)
        y.register_hook(torch.neg)
        for sequence in range(len(y)):
            y[sequence].mul_(3)
        return y

    assert_like_dense(fn)


def test_a_large_dense_result_keeps_its_hook():
    values = torch.ones(3, 40_000, requires_grad=True)
    pooled = from_values(values, (2, 1)).sum(1, keepdim=True)
    pooled.register_hook(torch.neg)
    pooled.relu_().sum().backward()
    assert (values.grad == -1).all()


def test_a_hook_after_the_node_is_refused():
    y = packed(sequences()).requires_grad_() * 2
    with pytest.raises(NotImplementedError, match="register_prehook"):
        y.grad_fn.register_hook(print)


@pytest.mark.parametrize("mode", ["all", "any"])
def test_a_hook_on_several_tensors(mode):
    x = packed(sequences()).requires_grad_()
    y, unused, seen = x.cumsum(1), x * 3, []
    pooled = y.sum(1)
    register_multi_grad_hook([x, y, unused, pooled], seen.append, mode=mode)
    pooled.sum().backward()
    (gradients,) = seen
    if mode == "any":
        assert_close(gradients, torch.ones_like(pooled))
        return
    steps = [torch.arange(n, 0, -1).double()[:, None].expand(n, 8) for n in LENGTHS]
    assert_sequences(gradients[0], steps)
    assert_sequences(gradients[1], [torch.ones_like(part) for part in sequences()])
    assert gradients[2] is None


@pytest.mark.parametrize("requires_grad", [False, True])
def test_jvp_under_no_grad(requires_grad):
    values, tangent = torch.cat(sequences()), torch.cat(sequences(seed=1))
    with torch.no_grad():
        _, found = torch.func.jvp(
            lambda v: from_values(v, LENGTHS).sin().values(),
            (values.requires_grad_(requires_grad),),
            (tangent,),
        )
    assert_close(found, values.cos() * tangent)


def test_a_leaf_does_not_drop_a_tangent():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(3), torch.ones(3))
        x = from_values(dual, (2, 1)).requires_grad_()
        with pytest.raises(NotImplementedError, match="forward-mode AD"):
            x.sin()


def test_torch_func_with_a_captured_leaf():
    leaf = njt.nested_tensor(sequences(), requires_grad=True)
    weight = torch.ones(8, dtype=torch.float64)
    gradient = torch.func.grad(lambda w: (leaf * w).square().sum())(weight)
    assert_close(gradient, 2 * torch.cat(sequences()).square().sum(0))
    gradient.sum().backward()
    assert_sequences(leaf.grad, [4 * part for part in sequences()])


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.group_norm(x.mT, 2),
        lambda x: F.instance_norm(x.mT),
        lambda x: F.layer_norm(x, x.shape[1:]),
        lambda x: F.rms_norm(x, x.shape[1:]),
    ],
)
def test_an_empty_sequence_is_no_anomaly(fn):
    parts = [part.requires_grad_() for part in sequences()]
    with torch.autograd.detect_anomaly():
        found = torch.autograd.grad(fn(packed(parts)).sin().sum(), parts)
    loss = sum(fn(part[None]).sin().sum() for part in parts if len(part))
    assert_close(found, torch.autograd.grad(loss, parts, materialize_grads=True))


def test_a_hook_on_several_tensors_outlives_a_change_in_place():
    x = packed(sequences()).requires_grad_()
    y, seen = x.cumsum(1), []
    register_multi_grad_hook([x, y], seen.append)
    y.mul_(2).sum().backward()
    ((of_x, of_y),) = seen
    assert_sequences(of_y, [torch.full_like(part, 2) for part in sequences()])
    steps = [torch.arange(n, 0, -1).double()[:, None].expand(n, 8) * 2 for n in LENGTHS]
    assert_sequences(of_x, steps)


def test_the_gradient_of_a_piece_can_be_changed_in_place():
    def fn(x):
        first, second = (x * 1).tensor_split(2, 1)
        first.register_hook(lambda gradient: (gradient.mul_(2), None)[1])
        return first.sin().sum(1) + second.sin().sum(1)

    assert_like_dense(fn)
    piece = (packed(sequences()).requires_grad_() * 1).tensor_split(2, 1)[0]
    piece.retain_grad()
    piece.sum().backward(retain_graph=True)
    piece.sum().backward()
    assert piece.grad.sum() == 2 * piece.numel()
    piece.grad.zero_()
    assert piece.grad.sum() == 0
