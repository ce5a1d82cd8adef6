"""Indexing and moving compile whole, once for batches of any size, with the eager gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support import assert_sequences, make_batch, on_each


def shift_and_pad(x):
    steps = x[:, 1:] - x[:, :-1]
    return F.pad(torch.cat([x[:, ::2], steps], 1), (0, 0, 0, 0, -1, 2)).unfold(1, 2, 2)


def assign(x):
    y = x * 2
    y[:, 1:] = x[:, :-1]
    y[:, -1] = 1
    y[:, ::2].mul_(3)
    return y


@pytest.mark.parametrize("fn", [shift_and_pad, assign])
@torch._dynamo.config.patch(capture_scalar_outputs=True)
@torch._functorch.config.patch(donated_buffer=False)
def test_one_graph_serves_every_batch(fn):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(fn, fullgraph=True, backend=counter)
    for lengths in [(4, 6, 5, 8, 7), (5, 4, 9, 6, 6, 4, 7)]:
        x, parts, roots = make_batch("packed", lengths, grad=True)
        assert_sequences(compiled(x), on_each(fn, parts), roots)
    assert counter.frame_count == 1


AFTER_A_SLICE = {
    "scans": lambda y: y.cumsum(-1) + y.cummax(-1).values + y.logcumsumexp(-1),
    "roll and logsumexp": lambda y: y.roll(1, -1).logsumexp(-2),
    "rms_norm and logsigmoid": lambda y: F.logsigmoid(F.rms_norm(y, y.shape[-1:])),
    "its shape": lambda y: y.sum(1, keepdim=True).expand_as(y),
}


@pytest.mark.parametrize("name", AFTER_A_SLICE)
@torch._dynamo.config.patch(capture_scalar_outputs=True)
@torch._functorch.config.patch(donated_buffer=False)
def test_ops_on_a_number_of_rows_that_the_compiler_has_not_seen(name):
    def fn(x):
        return AFTER_A_SLICE[name](x[:, 2:])

    compiled = torch.compile(fn, fullgraph=True, backend="aot_eager")
    for lengths in [(4, 6, 5), (2, 3, 1), (2, 1, 2)]:
        x, parts, roots = make_batch("packed", lengths, grad=True)
        assert_sequences(compiled(x), on_each(fn, parts), roots)


def test_a_graph_refuses_to_read_a_neighbouring_sequence():
    third = torch.compile(lambda x: x[:, 2], fullgraph=True, backend="aot_eager")
    x, parts, _ = make_batch("packed", (3, 5, 4))
    assert_sequences(third(x), [part[2] for part in parts])
    with pytest.raises(RuntimeError, match="out of range"):
        third(make_batch("packed", (5, 2, 6))[0])
