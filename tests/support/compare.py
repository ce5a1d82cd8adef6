"""Compares what a batch gives with dense PyTorch on each sequence alone."""

import pytest
import torch
from torch.testing import assert_close

import njt
from tests.support.batches import LENGTHS, STORAGES, make_batch, packed, sequences


def on_each(fn, *batches):
    """`fn` on each sequence as a dense batch of one. Each batch is a list of sequences."""
    return [fn(*(part[None] for part in parts))[0] for parts in zip(*batches)]


def listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def weighted_sum(parts):
    """A scalar to which every element matters differently."""
    return sum(
        (
            part * (torch.arange(part.numel(), dtype=part.dtype) + 3 * at).cos().view(part.shape)
        ).sum()
        for at, part in enumerate(parts)
    )


def assert_same(pairs, leaves, *, equal_nan=True, allow_unused=False, **tolerance):
    """The two tensors of each pair agree, and so do their gradients with respect to `leaves`."""
    for got, wanted in pairs:
        assert_close(got, wanted, equal_nan=equal_nan, **tolerance)
    pairs = [pair for pair in pairs if pair[1].requires_grad]
    if not pairs or not leaves:
        return
    seeds = [torch.randn_like(wanted) for _, wanted in pairs]
    options = {"retain_graph": True, "materialize_grads": allow_unused}
    ours, theirs = (torch.autograd.grad(side, leaves, seeds, **options) for side in zip(*pairs))
    for got, wanted in zip(ours, theirs):
        if isinstance(got, njt.JaggedTensor):
            got, wanted = got.unbind(), wanted.unbind()
        assert_close(got, wanted, equal_nan=equal_nan, **tolerance)


def assert_sequences(batch, expected, leaves=()):
    """A jagged or dense batch holds `expected`, with the same gradients of any `leaves`."""
    pairs = list(zip(batch.unbind(), expected, strict=True))
    assert_same(pairs, leaves, equal_nan=False, allow_unused=True)


def assert_per_sequence(call, *batches, parameters=(), **tolerance):
    """`batches` are jagged, or dense with a row per sequence. Compares values and gradients."""
    leaves = [t for t in (*batches, *parameters) if t.requires_grad]
    results = listed(call(*batches))
    pairs = []
    for i in range(len(batches[0])):
        alone = listed(call(*(x[i][None] for x in batches)))
        pairs += [(got[i], wanted[0]) for got, wanted in zip(results, alone, strict=True)]
    assert_same(pairs, leaves, **tolerance)


def assert_per_sequence_or_refused(call, x, **options):
    """Where dense PyTorch refuses a sequence, so must njt."""
    try:
        for sequence in x:
            call(sequence[None])
    except (RuntimeError, ValueError) as error:
        with pytest.raises(RuntimeError if isinstance(error, RuntimeError) else ValueError):
            call(x)
    else:
        assert_per_sequence(call, x, **options)


def assert_along_every_dim(fn, lengths):
    """`fn(x, dim)` treats each sequence as it does alone, in every storage, gradients too."""
    for storage in STORAGES:
        x, parts, roots = make_batch(storage, lengths, grad=True)
        for dim in (1, 2, 3):
            assert_sequences(fn(x, dim), on_each(lambda part, dim=dim: fn(part, dim), parts), roots)


def assert_like_dense(fn, dense=None, *, lengths=LENGTHS, build=packed, parameters=(), leaf=False):
    """`fn` on a batch gives what `dense` gives on each sequence alone, after `backward()` too."""
    parts = [part.requires_grad_() for part in sequences(lengths)]
    parameters = list(parameters)
    expected = on_each(dense or fn, parts)
    x = build(parts)
    if leaf:
        x = x.detach().requires_grad_()
    result = fn(x)
    assert_sequences(result, expected)

    def gradients(outputs, inputs):
        for tensor in inputs:
            tensor.grad = None
        weighted_sum(outputs).backward()
        return [torch.zeros_like(t) if t.grad is None else t.grad for t in inputs]

    wanted = gradients(expected, parts + parameters)
    got = gradients(result.unbind(), ([x] if leaf else parts) + parameters)
    assert_close([*got[0].unbind(), *got[1:]] if leaf else got, wanted)
