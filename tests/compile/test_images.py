"""Batches with two ragged dims, built and convolved in a graph."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import njt


def images(sides, dtype=torch.float64):
    return [torch.randn(3, *pair, dtype=dtype, requires_grad=True) for pair in sides]


def assert_like_each(got, wanted, parts):
    assert_close(got, wanted)
    seeds = [torch.randn_like(part) for part in wanted]
    assert_close(*(torch.autograd.grad(results, parts, seeds) for results in (got, wanted)))


@pytest.mark.parametrize("named", [None, (2, 3)])
def test_building(named):
    def build(parts):
        return njt.as_nested_tensor(parts, jagged_dim=named).sin()

    graph = torch.compile(build, backend="aot_eager", fullgraph=True)
    for parts in map(images, ([(2, 5), (4, 3)], [(3, 2), (6, 7)])):
        assert_like_each(graph(parts).unbind(), [part.sin() for part in parts], parts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "tiles"])
def test_one_graph_serves_every_batch(dtype):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3, 2, dtype=dtype))
    if dtype is torch.float32:
        net.extend([nn.GroupNorm(2, 4), nn.MaxPool2d(2)])
    graph = torch.compile(net, backend="aot_eager", fullgraph=True)
    batches = {"default": [(8, 12), (21, 6)], "fail_on_recompile": [(9, 5), (40, 17), (5, 7)]}
    for stance, sides in batches.items():
        parts = images(sides, dtype)
        with torch.compiler.set_stance(stance):
            got = graph(njt.as_nested_tensor(parts)).unbind()
        assert_like_each(got, [net(part[None])[0] for part in parts], parts)
