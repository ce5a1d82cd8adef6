"""Compares a function under `njt.vectorize` with the function on each sequence alone."""

import contextlib

import torch
from torch.testing import assert_close

import njt

# As many sequences as features or heads, equal lengths, and a batch of one all invite confusion.
LENGTH_SETS = [(5, 9, 2, 7), (4, 4, 4, 4), (6,), (3, 8, 5)]
REFUSALS = (RuntimeError, TypeError, IndexError, ValueError, ZeroDivisionError)


def gradients_of(outputs, leaves):
    """Of a sum that weighs each element of each sequence differently."""
    loss = sum(
        (y.float() * (torch.arange(y.numel()) + 7 * at).cos().view(y.shape)).sum()
        for at, y in enumerate(outputs)
    )
    if not (leaves and loss.requires_grad):
        return ()
    return torch.autograd.grad(loss, leaves, materialize_grads=True)


def alone(function, sequences, leaves=()):
    outputs = [function(sequence[None].clone())[0] for sequence in sequences]
    return [*outputs, *gradients_of(outputs, leaves)]


def together(function, sequences, leaves=(), *, split=False, strict=True):
    with njt.strict() if strict else contextlib.nullcontext():
        result = njt.vectorize(function, split=split)(njt.as_nested_tensor(sequences))
    outputs = list(result.unbind())
    return [*outputs, *gradients_of(outputs, leaves)]


def assert_as_alone(function, sequences, leaves=(), **options):
    got = together(function, sequences, leaves, **options)
    assert_close(got, alone(function, sequences, leaves), rtol=1e-4, atol=1e-4, equal_nan=True)


def is_served(function, sequences, leaves=(), **options):
    """False if it is refused. A result must be the right one."""
    try:
        got = together(function, sequences, leaves, **options)
    except REFUSALS:
        return False
    assert_close(got, alone(function, sequences, leaves), rtol=1e-4, atol=1e-4, equal_nan=True)
    return True
