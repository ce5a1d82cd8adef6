"""The routes for large batches: a loop over the sequences, and copies of whole lines."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import njt
from njt.ops.common import large
from opinfo import OPS
from opinfo.large import as_if_large
from opinfo.modes import failure_report, run_some
from tests.support.alone import gradients_of

FAMILIES = {
    "moves": "nn.conv nn.padding nn.pooling nn.normalization nn.softmax shapes.cat shapes.flip "
    "shapes.unfold indexing.getitem calculus fft reductions scans sorting stft",
    "loop": "nn.conv nn.pooling nn.adaptive_pooling nn.upsampling nn.normalization nn.shuffle "
    "nn.fold shapes.cat linalg.cdist linalg.diagonal indexing.gather indexing.masked_select "
    "reductions sorting stft",
}


@pytest.mark.parametrize(
    ("route", "family"),
    [(route, one) for route, names in FAMILIES.items() for one in names.split()],
)
def test_the_database_passes(route, family):
    ops = [op for op in OPS if op.family == family]
    with as_if_large(route):
        modes = [(op, "backward" if op.differentiable else "forward") for op in ops]
        report = failure_report(each for op, mode in modes for each in run_some(op, mode, 6))
    assert ops and not report, report


ON_IMAGES = {
    "crop": lambda x: x[..., 2:-1, 1::2] * 2,
    "crop of a crop": lambda x: x[..., 1::2, :][..., 3:, 1:-1][..., ::3].flip(-2, -1),
    "transposed crop": lambda x: x.mT[..., 1:, ::2].roll((3, -70), (2, 3)),
    "padding": lambda x: F.pad(x, (1, -2, 3, 0), value=2.0),
    "reflection": lambda x: F.pad(x[..., ::2], (3, -2, -1, 4), "reflect"),
    "resizing": lambda x: F.interpolate(x, (20, 9), mode="bilinear", antialias=True),
    "doubling": lambda x: F.interpolate(x.mT, scale_factor=2),
    "depthwise": nn.Conv2d(4, 4, 3, groups=4),
    "pooling": lambda x: (
        F.max_pool2d(x, 3, 2, 1, return_indices=True)[1] + F.avg_pool2d(x, 3, 2, 1)
    ),
    "norm": nn.InstanceNorm2d(4, affine=True),
    "topk": lambda x: x.topk(3, 2).values,
}


@pytest.mark.parametrize("name", ON_IMAGES)
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_large_images_match_dense_with_no_warning(name, grad, channels_last):
    layer, sides = ON_IMAGES[name], [(90, 70), (64, 111), (80, 80)]
    images = [torch.randn(4, *each, requires_grad=grad) for each in sides]
    x = njt.as_nested_tensor(images)
    if channels_last:
        x = njt.as_nested_tensor([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)
    with njt.strict(), torch.set_grad_enabled(grad):
        found, wanted = list(layer(x).unbind()), [layer(image[None])[0] for image in images]
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    if grad:
        assert_close(
            gradients_of(found, images), gradients_of(wanted, images), rtol=1e-3, atol=1e-3
        )


ON_SIGNALS = {
    "flip": lambda x: x.flip(2),
    "packing": lambda x: x[..., 1:].contiguous(),
    "convolution": nn.Conv1d(4, 4, 3),
    "norm": lambda x: F.group_norm(x.mT.contiguous().mT, 2),
    "pooling": nn.AvgPool2d(2),
    "reduction": lambda x: x.amax(2),
    "looped reduction": lambda x: x.nansum(2),
    "product": lambda x: x.mT @ torch.ones(4, 300),
}


@pytest.mark.parametrize("name", ON_SIGNALS)
def test_a_result_made_without_autograd_may_join_a_graph_in_place(name):
    signal, found = torch.randn(4, 40_000), []
    for x in njt.nested_tensor([signal], jagged_dim=2), signal[None]:
        with torch.no_grad():
            frozen = ON_SIGNALS[name](x)
        scale = torch.tensor(2.0, requires_grad=True)
        found += torch.autograd.grad(frozen.mul_(scale).square().mean(), scale)
    assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("grad", [False, True])
def test_results_can_be_viewed_whatever_the_order_of_the_input(grad):
    signals = [torch.randn(4, n, requires_grad=grad) for n in (9_000, 7_000)]
    stacked = F.pad(njt.as_nested_tensor(signals).mT, (0, 0, 0, 2)).view(2, -1, 8)
    assert_close(list(stacked.unbind()), [F.pad(x.T, (0, 0, 0, 2)).view(-1, 8) for x in signals])

    images = [torch.randn(*each, 4, requires_grad=grad) for each in [(90, 70), (64, 111)]]
    pooled = F.adaptive_avg_pool2d(njt.as_nested_tensor(images).permute(0, 3, 1, 2), 3)
    wanted = [F.adaptive_avg_pool2d(image.permute(2, 0, 1), 3).flatten() for image in images]
    assert_close(pooled.view(2, -1), torch.stack(wanted))


def test_only_large_sequences_on_the_cpu_take_the_loop():
    short, long = (njt.nested_tensor([torch.ones(n), torch.ones(n + 1)]) for n in (10, 100_000))
    assert large.loop_is_faster(long, 1) and not large.loop_is_faster(short, 1)
    assert not large.loop_is_faster(long.to("meta"), 1)
    assert not large.loop_is_faster(njt.nested_tensor([torch.ones(0), torch.ones(100_000)]), 1)


def test_a_graph_keeps_the_packed_route():
    conv, signals = nn.Conv1d(1, 4, 5, 2), [torch.randn(1, n) for n in (90_000, 70_000)]
    compiled = torch.compile(lambda x: conv(x.flip(2)), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        found = compiled(njt.nested_tensor(signals)).unbind()
    assert_close(list(found), [conv(signal.flip(1)) for signal in signals])


def test_moves_pass_through_vmap_and_dispatch_modes():
    values, lengths = torch.randn(2, 30_000), [10_000, 20_000]

    def flipped(row):
        return njt.nested_tensor_from_jagged(row, lengths=lengths).flip(1).values()

    wanted = torch.cat([part.flip(1) for part in values.split(lengths, 1)], 1)
    assert_close(torch.vmap(flipped)(values), wanted)
    with FlopCounterMode(display=False):
        assert_close(flipped(values[0]), wanted[0])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_large_pointwise_results_match_dense(is_transposed):
    sequences, row = [torch.randn(n, 512) for n in (1500, 700)], torch.randn(512)
    sequences[0][0, :3] = torch.tensor([torch.nan, -torch.inf, -0.0])

    def calls(x):
        x, other = (x.mT, row[:, None]) if is_transposed else (x, row)
        yield from (x + other, other * x, 2 * x, 1 + x, 1 - x, x - x, x / other, other / x, x / 3)
        yield from (x.exp(), x.tanh(), torch.sigmoid(x), x.relu(), F.relu(x), F.silu(x), F.gelu(x))
        yield from (F.gelu(x, approximate="tanh"), torch.add(x, other, alpha=2), x * other.double())
        yield from (x.long() / 2, x * 1j, x.bfloat16() * 0.1, x.unsqueeze(1) * torch.ones(2, 1, 1))

    alone = [calls(sequence[None]) for sequence in sequences]
    for found, *wanted in zip(calls(njt.nested_tensor(sequences)), *alone, strict=True):
        assert_close(list(found.unbind()), [own[0] for own in wanted], equal_nan=True)


@pytest.mark.parametrize("count", [3, 300])
@pytest.mark.parametrize(
    "layer",
    [nn.Conv1d(8, 8, 3), nn.GroupNorm(2, 8), nn.ZeroPad1d(2), lambda x: torch.cat([x, x], 2)],
)
@torch.no_grad()
def test_a_write_through_a_flattened_signal_reaches_it(layer, count):
    signals = [torch.randn(60_000 // count + n, 8) for n in range(count)]
    results = [layer(njt.nested_tensor(signals).mT), *(layer(x[None].mT) for x in signals)]
    for result in results:
        result.flatten(1).mul_(2)
    assert_close(list(results[0].unbind()), [x[0] for x in results[1:]], rtol=1e-4, atol=1e-4)


def test_a_write_through_a_flattened_convolution_of_images_raises():
    y = nn.Conv2d(3, 4, 3)(njt.nested_tensor([torch.randn(3, 5, 6), torch.randn(3, 7, 4)]))
    with pytest.raises(RuntimeError, match="would not reach its base"):
        y.flatten(1).mul_(2)


def test_the_kernel_ops_pass_opcheck():
    values, moves = torch.randn(2, 6, 3, requires_grad=True), [[5, -2, 1, 3], [1, 0, 4, 2]]
    torch.library.opcheck(torch.ops.njt.copy_moves.default, (values, torch.tensor(moves), 7, 1.5))
    torch.library.opcheck(torch.ops.njt.undo_moves.default, (values, torch.tensor(moves), 8))
