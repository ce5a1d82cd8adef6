"""Whole tasks that users bring to a jagged tensor, against dense PyTorch on each sequence."""

import gc
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import njt
from tests.support import (
    LAYOUTS,
    LENGTHS,
    Block,
    assert_like_dense,
    offsets_of,
    packed,
    sequences,
)

TABLE = torch.arange(16 * 8, dtype=torch.float64).view(16, 8).sin()


def positions(x):
    return x.positions() if isinstance(x, njt.JaggedTensor) else torch.arange(x.shape[1])[None]


def rotary(x):
    angle, (a, b) = TABLE[positions(x)][..., :4], x.chunk(2, -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)


def write_the_largest_feature(x):
    return torch.scatter(x, -1, x.argmax(-1, keepdim=True), x.sum(-1, keepdim=True))


def append_to_each_sequence(x):
    return torch.cat([x, x[:, 1:].sin(), x.sum(1, keepdim=True)], 1)[:, :6]


def gradient_penalty_through_attention(x):
    heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
    with sdpa_kernel(SDPBackend.MATH):
        out = F.scaled_dot_product_attention(heads, heads, heads)
    return torch.autograd.grad(out.square().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("build", LAYOUTS)
@pytest.mark.parametrize(
    "fn",
    [
        rotary,
        write_the_largest_feature,
        append_to_each_sequence,
        gradient_penalty_through_attention,
    ],
)
def test_task(fn, build):
    assert_like_dense(fn, build=build)


def test_through_padding_and_back():
    def fn(x):
        padded = x.to_padded_tensor(0.0) + TABLE[: x.max_length()]
        return x * njt.narrow(padded, 1, 0, x.lengths()).contiguous()

    assert_like_dense(fn, lambda x: x * (x + TABLE[: x.shape[1]]))


def test_checkpoint_of_a_region_that_builds_its_batch():
    def region(values, lengths):
        return njt.nested_tensor_from_jagged(values, F.pad(lengths.cumsum(0), (1, 0))).softmax(1)

    assert_like_dense(
        lambda x: checkpoint(region, x.values(), x.lengths(), use_reentrant=False),
        lambda x: x.softmax(1),
    )


def test_extrema_of_integers_that_no_double_holds():
    parts = [2**62 + 3 * torch.randperm(n) for n in (3, 1, 5)]
    for name in ("max", "min"):
        expected = [torch.stack(t) for t in zip(*(getattr(part, name)(0) for part in parts))]
        assert_close(list(getattr(packed(parts), name)(1)), expected)


def test_where_with_a_number_on_inductor():
    def fn(values, offsets):
        x = njt.nested_tensor_from_jagged(values, offsets)
        return torch.where(x < 0.25, x * 2, 1)

    torch.compiler.reset()
    graph = torch.compile(fn, fullgraph=True)
    assert_like_dense(
        lambda x: graph(x.values(), x.offsets()), lambda x: torch.where(x < 0.25, x * 2, 1)
    )


def test_a_step_frees_its_activations_without_the_collector():
    scores = torch.randn(10, 3, requires_grad=True)

    def step():
        hidden = scores.tanh()
        out = njt.nested_tensor_from_jagged(hidden, offsets_of(LENGTHS)).softmax(1)
        out.square().sum().backward()
        return [weakref.ref(t.untyped_storage()) for t in (hidden, out.values())]

    gc.disable()
    try:
        assert [ref() for ref in step()] == [None, None]
    finally:
        gc.enable()


def test_10000_training_steps_leak_nothing():
    resource = pytest.importorskip("resource")
    block = Block()
    optimizer = torch.optim.SGD(block.parameters(), 1e-3)
    batches = [sequences((n % 5, 3, n % 7)) for n in range(35)]

    def train(steps):
        for step in range(steps):
            optimizer.zero_grad()
            block(njt.nested_tensor(batches[step % 35])).softmax(1).square().mean().backward()
            optimizer.step()
        with open("/proc/self/statm") as status:
            return sys.getallocatedblocks(), int(status.read().split()[1]) * resource.getpagesize()

    if not Path("/proc/self/statm").exists():
        pytest.skip("needs Linux to read the resident memory")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.disable()
    try:
        # Python's free lists take a few thousand steps to fill.
        (objects, resident), (objects_after, resident_after) = train(3000), train(7000)
    finally:
        gc.enable()
        torch.set_num_threads(threads)
    assert objects_after - objects < 1000
    assert resident_after - resident < 700_000  # 100 bytes a step is less than any tensor


def test_nan_and_infinity_stay_in_their_sequence():
    block, parts = Block(), sequences((3, 4, 2))
    parts[1][1, 0], parts[1][2, 1] = torch.nan, torch.inf
    norm = nn.InstanceNorm1d(8)

    def fn(x):
        y = block(x).softmax(1) + x.cumsum(1) + x.logsumexp(1, True) + x.sort(1).values
        return norm(y.mT).mT + (x @ x.mT) @ x + F.avg_pool1d(x.mT, 3, 1, 1).mT

    x = njt.nested_tensor(parts, requires_grad=True)
    result = fn(x)
    result.backward(torch.ones_like(result))
    for at in (0, 2):
        dense = parts[at][None].requires_grad_()
        expected = fn(dense)
        assert_close(result[at], expected[0])
        assert_close(x.grad[at], torch.autograd.grad(expected.sum(), dense)[0][0])


def test_a_batch_too_large_to_describe_is_refused_at_once():
    values = torch.zeros(1).expand(2**55)
    with pytest.raises(RuntimeError, match="overflow"):
        njt.nested_tensor_from_jagged(values, torch.tensor([0] * 1024 + [2**55]))
