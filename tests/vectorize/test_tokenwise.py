"""`Tokenwise` accepts only code that gives the same results on the packed tokens."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import njt
from njt.vectorize import Tokenwise, Unproven

LENGTHS = (4, 2, 5)
WEIGHT, TABLE = torch.linspace(-1, 1, 36).view(6, 6), torch.linspace(0, 1, 96).view(16, 6)


def batch():
    torch.manual_seed(0)
    return njt.nested_tensor([torch.randn(n, 6) for n in LENGTHS])


def watch(function, state=(), insists=True):
    x = batch()
    with Tokenwise(x._layout.ragged, state, insists=insists) as scope:
        return function(x), scope


ACCEPTED = {
    "pointwise": lambda x: torch.where(x > 0, x.sin(), x * WEIGHT[0]),
    "in place": lambda x: x.clone().mul_(2),
    "linear": lambda x: F.linear(x, WEIGHT) @ WEIGHT,
    "einsum": lambda x: torch.einsum("btd,de->bte", x, WEIGHT),
    "norm": lambda x: F.layer_norm(x, [6]) * x.square().mean(-1, keepdim=True),
    "along the features": lambda x: x.softmax(-1).cumsum(2).flip(-1).roll(1, -1),
    "halves": lambda x: torch.cat([-x[..., 3:], x[:, :, :3]], -1),
    "heads": lambda x: x.view(*x.shape[:2], 2, 3).transpose(1, 2).exp().transpose(1, 2).flatten(2),
    "flattened": lambda x: (x.reshape(-1, 6) @ WEIGHT).view(x.shape),
    "lookup": lambda x: F.embedding(x.argmax(-1), TABLE) + TABLE[x.argmin(-1)],
    "filled": lambda x: x + torch.ones_like(x) + x.new_zeros(x.shape),
    "cut at the end": lambda x: torch.cat([x.tensor_split([x.shape[1]], 1)[0]], 1),
    "mask of ones": lambda x: x if torch.all(torch.ones_like(x[..., 0]) == 1) else -x,
}
REFUSED = {
    "softmax": lambda x: x.softmax(1),
    "cut before the end": lambda x: x.tensor_split([x.shape[1] - 1], 1)[0],
    "the rest after the end": lambda x: x + x.tensor_split([x.shape[1]], 1)[1].sum(1, True),
    "joined with itself": lambda x: torch.cat([x, x], 1),
    "question about the values": lambda x: x if torch.all(x < 99) else -x,
    "cumsum": lambda x: x.cumsum(1),
    "cumsum after a transpose": lambda x: x.mT.cumsum(-1),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(1, 1),
    "arange": lambda x: x + torch.arange(x.shape[1])[:, None],
    "table of positions": lambda x: x + TABLE[: x.shape[1]],
    "divided by the length": lambda x: x / x.shape[1],
    "filled with the length": lambda x: torch.full_like(x, x.shape[1]),
    "reshape": lambda x: x.reshape(x.shape[0], 6, -1).mT,
    "long slice": lambda x: x[:, :4096],
    "shift": lambda x: x[:, 1:],
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "first token": lambda x: x - x[:, 0][:, None],
    "pairs": lambda x: x @ x.mT,
    "branch": lambda x: x if x.shape[1] > 3 else -x,
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_code_that_treats_each_token_alone_is_accepted(name):
    result, scope = watch(ACCEPTED[name])
    assert (scope.objection, scope.least, scope.most) == (None, 1, math.inf)
    assert_close(result.values(), ACCEPTED[name](batch().values()[None])[0])


@pytest.mark.parametrize("name", REFUSED)
def test_other_code_is_refused(name):
    with pytest.raises(Unproven):
        watch(REFUSED[name])


@pytest.mark.parametrize(
    "write", [lambda b: b.add_(1), lambda b: b[:2].zero_(), lambda b: torch.neg(b, out=b)]
)
def test_a_write_to_a_buffer_is_refused_before_it_happens(write):
    buffer = torch.ones(6)
    with pytest.raises(Unproven, match="changes its own state"):
        watch(lambda x: write(buffer), [buffer])
    assert_close(buffer, torch.ones(6))


@pytest.mark.parametrize(
    "condition, least, most",
    [
        (lambda T: T > 100, 1, 99),
        (lambda T: 2 * T + 2 < 100, 1, 48),
        (lambda T: T == 1, 2, math.inf),
    ],
)
def test_a_branch_on_the_length_bounds_the_proof(condition, least, most):
    scope = watch(lambda x: x if condition(x.shape[1]) else -x)[1]
    assert (scope.least, scope.most) == (least, most)


def test_an_objection_is_kept_when_the_code_catches_it():
    def function(x):
        with contextlib.suppress(Unproven):
            x.flip(1)

    assert "`flip`" in watch(function)[1].objection


def test_a_scope_that_does_not_insist_only_notes_the_lookups():
    scope = watch(lambda x: F.embedding(x.argmax(-1).flip(1), TABLE), insists=False)[1]
    assert scope.objection is None
    assert scope.indices == [batch().argmax(-1).flip(1).values().tolist()]
