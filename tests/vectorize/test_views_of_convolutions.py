"""njt may hold a convolution's result channels last. `view` must alias it all the same."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import njt
from tests.support.alone import gradients_of

INPUTS = {nn.Conv1d: [(4, 30_000), (4, 41_000)], nn.Conv2d: [(4, 9, 7), (4, 6, 11)]}


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("sizes", [(-1,), (2, -1), (-1, 4)])
@pytest.mark.parametrize("grad", [False, True])
def test_changes_pass_both_ways(kind, sizes, grad):
    conv, samples = kind(4, 8, 3), [torch.randn(shape) for shape in INPUTS[kind]]

    def layer(x):
        y = conv(x)
        grouped = y.view(y.size(0), *sizes)
        grouped[:, 1].mul_(2)
        y[:, 0].add_(1)
        return y + grouped.flatten(1).cumsum(1).view_as(y) / 1e4

    with torch.set_grad_enabled(grad):
        found = list(njt.vectorize(layer)(njt.nested_tensor(samples)).unbind())
        wanted = [layer(sample[None])[0] for sample in samples]
    assert_close(found, wanted, rtol=1e-3, atol=1e-3)
    if grad:
        gradients = (gradients_of(each, [conv.bias]) for each in (found, wanted))
        assert_close(*gradients, rtol=1e-3, atol=1e-3)
