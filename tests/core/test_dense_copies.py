"""A view of each sequence that is a dense copy for the batch passes a write on."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

import njt

VIEWS = [
    lambda x: x[:, 0],
    lambda x: x[:, -1][:, 1:],
    lambda x: x[:, 1:][:, 0, None],
    lambda x: x.select(1, 2),
    lambda x: x.narrow(1, 1, 2),
    lambda x: x[:, :3].unbind(1)[1],
    lambda x: x[:, :3].split([1, 2], 1)[1],
    lambda x: x[:, :1].squeeze(1),
    lambda x: x[:, 1:].flatten(0, 1),
    lambda x: x[:, 1:].reshape(-1),
    lambda x: x[:, 1:].flatten(1).flatten(),
]
MODES = [contextlib.nullcontext, torch.inference_mode]


def sequences():
    return [torch.randn(n, 2) for n in (3, 5, 4)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("view", VIEWS)
def test_a_change_to_either_side_reaches_the_other(view, mode):
    def run(x):
        part = view(x)
        part.mul_(2)
        x.add_(1)
        return part + 0

    with mode():
        wanted = sequences()
        x = njt.nested_tensor(wanted)
        assert_close(run(x), torch.cat([run(each[None]) for each in wanted]))
        assert_close(list(x), wanted)


@pytest.mark.parametrize("view", VIEWS[:5] + VIEWS[8:])  # autograd refuses a write to a piece
@pytest.mark.parametrize("compiled", [False, True])
def test_the_gradient_follows_the_write(view, compiled):
    def run(x):
        y = x * 1
        view(y).sin_()
        return y * y

    given = [x.requires_grad_() for x in sequences()]
    torch.compiler.reset()
    got = (torch.compile(run, backend="aot_eager") if compiled else run)(
        njt.as_nested_tensor(given)
    )
    wanted = torch.cat([run(x[None])[0] for x in given])
    assert_close(got.values(), wanted)
    assert_close(*(torch.autograd.grad(y.sum(), given) for y in (got, wanted)))


@pytest.mark.parametrize("mode", [*MODES, "grad"])
@pytest.mark.parametrize("crop", [lambda cache: cache, lambda cache: cache[:, :, :5]])
def test_windows_of_a_heads_first_cache_are_views(mode, crop):
    with contextlib.nullcontext() if mode == "grad" else mode():
        leaf = torch.randn(2, 3, 6, 2, requires_grad=mode == "grad")
        cache, wanted = crop(leaf * 1), crop(leaf * 1)
        windows = njt.narrow(cache, 2, [1, 3], [3, 2])
        parts = [wanted[0].narrow(1, 1, 3), wanted[1].narrow(1, 3, 2)]
        for each in windows, *parts:
            each.mul_(3)
        cache[:, :, 3] += 1
        wanted[:, :, 3] += 1
        assert_close([cache, *(windows + 0)], [wanted, *parts])
        if mode == "grad":
            sums = windows.square().sum(), sum(part.square().sum() for part in parts)
            assert_close(*(torch.autograd.grad(each, leaf) for each in sums))


def test_a_view_that_a_graph_returns_passes_a_write_on():
    wanted = sequences()
    x = njt.nested_tensor(wanted)
    torch.compile(lambda x: x[:, 0][:, 1:], backend="aot_eager")(x).zero_()
    for each in wanted:
        each[0, 1:] = 0
    assert_close(list(x), wanted)
