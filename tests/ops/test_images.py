"""Batches of images, which differ in height and width."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import njt
from tests.support import assert_per_sequence, assert_per_sequence_or_refused, assert_sequences
from tests.support.alone import gradients_of
from tests.support.windows import TRIALS, random_sizes, signals

pytestmark = pytest.mark.usefixtures("strict_and_seeded")
# On the CPU, float32 goes to njt's kernels, and every other dtype into tiles.
both_routes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
# A weight's gradient is a float32 sum of hundreds of terms, in another order than dense takes.
SUMS = {"atol": 1e-4, "rtol": 1e-5}
SIDES = [(8, 12), (4, 4), (21, 6), (6, 35)]


def images(sides=SIDES, channels=3, dtype=torch.float32):
    return [torch.randn(channels, *pair, dtype=dtype, requires_grad=True) for pair in sides]


def whole_numbers(tensor):
    return tensor.detach().mul(2).round().requires_grad_()


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 4, 3, 2, 1), nn.AdaptiveAvgPool2d(1)),
    )


def test_the_kernels_over_random_options(rng):
    for _ in range(TRIALS):
        x = whole_numbers(signals(rng, 2, 2, dtype=torch.float32))  # for ties
        weight = whole_numbers(torch.randn(2, 2, *random_sizes(rng, 2, 1, 4)))
        stride, dilation = random_sizes(rng, 2, 1, 3), random_sizes(rng, 2, 1, 2)
        options = {"stride": stride, "dilation": dilation, "padding": random_sizes(rng, 2, 0, 1)}
        for call in (
            partial(F.conv2d, weight=weight),
            partial(F.conv_transpose2d, weight=weight, output_padding=[n - 1 for n in stride]),
            partial(F.max_pool2d, kernel_size=rng.randint(2, 3), ceil_mode=rng.random() < 0.5),
        ):
            leaves = [weight] * ("weight" in call.keywords)
            assert_per_sequence_or_refused(partial(call, **options), x, parameters=leaves, **SUMS)


@both_routes
def test_a_nan_stays_in_its_own_windows(dtype):
    parts = images(dtype=dtype)
    with torch.no_grad():
        parts[1].fill_(torch.nan)
        parts[2][0, -1, -1] = torch.nan
    weight = torch.randn(3, 3, 3, 3, dtype=dtype)
    for call in (
        partial(F.conv2d, weight=weight, padding=2),
        partial(F.conv_transpose2d, weight=weight, stride=2),
        partial(F.max_pool2d, kernel_size=3, stride=2, padding=1),
        partial(F.avg_pool2d, kernel_size=3, ceil_mode=True),
        partial(F.adaptive_avg_pool2d, output_size=3),
        partial(F.interpolate, size=(3, 2), mode="bilinear", antialias=True),
        partial(F.group_norm, num_groups=3),
    ):
        assert_per_sequence(call, njt.as_nested_tensor(parts))


@both_routes
def test_a_nan_that_no_window_reaches_leaves_the_weight_alone(dtype):
    parts, layer = images([(5, 9), (16, 4)], dtype=dtype), nn.Conv2d(3, 2, 4, 4, dtype=dtype)
    with torch.no_grad():
        parts[0][:, -1] = parts[0][:, :, -1] = torch.nan
    wanted = [layer(part[:, : part.shape[1] // 4 * 4, : part.shape[2] // 4 * 4]) for part in parts]
    assert_sequences(layer(njt.as_nested_tensor(parts)), wanted, [layer.weight])


@both_routes
@pytest.mark.parametrize("dilation", [1, 2])
def test_max_pooling_never_picks_the_padding(dtype, dilation):
    x = torch.full_like(njt.nested_tensor(images(dtype=dtype)), -torch.inf).requires_grad_()
    for indices in (False, True):
        assert_per_sequence(lambda x, i=indices: F.max_pool2d(x, 3, 1, 1, dilation, False, i), x)


def test_group_norm_with_a_large_mean_and_an_empty_image():
    parts = [(part + 1000).detach() for part in images([(90, 70), (0, 3), (2, 2)], 20)]
    got = F.group_norm(njt.nested_tensor(parts), 5).unbind()
    assert got[1].shape == parts[1].shape
    for at in (0, 2):
        wanted = F.group_norm(parts[at][None].double(), 5)[0].float()
        assert_close(got[at], wanted, atol=2**-13, rtol=0)  # two steps of float32 at 1000


@pytest.mark.parametrize("dims", [(2,), (2, 3)])
@pytest.mark.parametrize("input_is_last", [False, True])
def test_batch_norm_with_a_gradient_in_the_other_memory_format(dims, input_is_last):
    dense, seed, norm = (
        torch.randn(2, 3, 5, 4, requires_grad=True),
        torch.randn(2, 3, 5, 4),
        nn.BatchNorm2d(3),
    )
    formats = [torch.contiguous_format, torch.channels_last][:: -1 if input_is_last else 1]
    x, grad = (
        njt.as_nested_tensor(t.contiguous(memory_format=own), jagged_dim=dims)
        for t, own in zip((dense, seed), formats)
    )
    assert_close(
        torch.autograd.grad(norm(x), dense, grad), torch.autograd.grad(norm(dense), dense, seed)
    )


@both_routes
def test_no_images(dtype):
    x = njt.nested_tensor(images(dtype=dtype), requires_grad=True)
    net = convnet().to(dtype)
    result = net(x[:0])
    assert result.shape == (0, 4, 1, 1)
    assert not torch.autograd.grad(result.sum(), net[0].weight)[0].any()


def test_patches_three_ways():
    x = njt.as_nested_tensor(images([(4, 6), (2, 2), (8, 4)], dtype=torch.float64))
    embed = nn.Conv2d(3, 5, 2, 2, dtype=torch.float64)

    def regrouped(x):
        blocks = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
        return blocks.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)

    assert_per_sequence(regrouped, x)
    assert_per_sequence(lambda x: F.unfold(x, 2, stride=2).mT, x)
    assert_per_sequence(lambda x: embed(x).flatten(2).mT, x, parameters=embed.parameters())


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_skip_connection_gives_the_size(mode):
    def up(x):
        jagged, dense = F.avg_pool2d(x, 3, 2), F.adaptive_avg_pool2d(x, 2)
        return torch.cat(
            [F.interpolate(t, x.shape[-2:], mode=mode) for t in (jagged, dense)], 1
        ) + x.repeat(1, 2, 1, 1)

    assert_per_sequence(up, njt.as_nested_tensor(images(dtype=torch.float64)))


@both_routes
def test_an_image_that_is_too_small_is_named(dtype):
    with pytest.raises(
        RuntimeError, match=r"conv2d\(jagged.*at least 5, but sequence 1 has length 4"
    ):
        F.conv2d(njt.nested_tensor(images(dtype=dtype)), torch.ones(1, 3, 5, 5, dtype=dtype))


def test_flops_are_those_of_the_loop():
    parts, net, counts = images(), convnet(), []
    for batches in ([njt.as_nested_tensor(parts)], [part[None] for part in parts]):
        with FlopCounterMode(display=False) as counter:
            sum(net(batch).sum() for batch in batches).backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("family", ["ResNet", "ConvNext"])
def test_a_model_from_transformers(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 4} if family == "ResNet" else {"num_stages": 2}
    config = getattr(transformers, f"{family}Config")(hidden_sizes=[8, 16], depths=[1, 1], **sizes)
    model = getattr(transformers, f"{family}Model")(config).double().eval()

    def features(x):
        outputs = model(x)
        return outputs.last_hidden_state, outputs.pooler_output

    x = njt.as_nested_tensor(images([(33, 20), (9, 41), (16, 16)], dtype=torch.float64))
    assert_per_sequence(features, x, parameters=model.parameters())


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_grid_sample_inside_and_outside_each_image(mode, padding_mode, align_corners):
    def sample(x, grid):
        return F.grid_sample(x, grid, mode, padding_mode, align_corners)

    pictures = images([(1, 5), (4, 1), (3, 6)], dtype=torch.float64)
    points = [torch.randn(*n, 2, dtype=torch.float64).mul(2) for n in [(9, 4), (2, 7), (5, 5)]]
    leaves = [*pictures, *(x.requires_grad_() for x in points)]
    got = list(sample(njt.as_nested_tensor(pictures), njt.as_nested_tensor(points)).unbind())
    expected = [sample(x[None], grid[None])[0] for x, grid in zip(pictures, points)]
    assert_close([got, gradients_of(got, leaves)], [expected, gradients_of(expected, leaves)])


def test_a_point_outside_an_image_reads_none_of_its_values():
    x = njt.nested_tensor([torch.full((1, *sides), torch.nan) for sides in SIDES])
    assert not F.grid_sample(x, torch.full((len(SIDES), 1, 1, 2), 3.0), align_corners=False).any()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x[:, :, -1:],
        lambda x: x[..., :1] * x,
        lambda x: x - x[:, :, :1, -1:],
        lambda x: x[:, :, :1] + x[..., :1],
        lambda x: x.clone().mul_(x[:, :, :1]),
        lambda x: x[:, :, :1].expand_as(x) + 0,
    ],
)
def test_one_row_or_column_broadcasts(function):
    assert_per_sequence(
        function, njt.nested_tensor(images(dtype=torch.float64), requires_grad=True)
    )


def test_a_reshape_must_keep_each_image_s_elements():
    x, other = (njt.nested_tensor(images(sides)) for sides in ([(2, 3), (4, 2)], [(4, 2), (2, 3)]))
    with pytest.raises(RuntimeError, match=r"number of elements .* sequence 0"):
        x.flatten(2).view(other.shape)


@pytest.mark.parametrize("changes_the_base", [False, True])
@pytest.mark.parametrize(
    "reshape",
    [
        lambda x: x[:, :, 1:].flatten(2),
        lambda x: x[..., 1:].flatten(2),  # a view only where one row or column is left
        lambda x: x[..., ::2].flatten(2),
        lambda x: x[:, :1, 1:].flatten(1),
        lambda x: x[:, :, 1:].unsqueeze(-1).flatten(3),
    ],
)
def test_a_reshape_of_a_slice_shares_changes_where_the_dense_one_does(reshape, changes_the_base):
    def changed(x):
        base = x.clone()
        result = reshape(base)
        (base if changes_the_base else result).mul_(2)
        return result + 0 if changes_the_base else base

    given = images([(3, 2), (4, 5), (2, 4)], dtype=torch.float64)
    assert_per_sequence(changed, njt.nested_tensor(given, requires_grad=True))


def test_a_write_through_the_channels_of_a_strided_slice_raises():
    x = njt.nested_tensor([torch.ones(2, 3, 4), torch.ones(2, 5, 6)])
    with pytest.raises(RuntimeError, match="cannot tell whether it is a view"):
        x[..., ::2].flatten(1).zero_()
    x[..., 1:].flatten(1).zero_()  # a copy in dense PyTorch too
    assert x.sum() == 24 + 60


def test_a_write_through_the_channels_and_rows_of_a_crop_raises():
    images = [torch.randn(2, 3, 4), torch.randn(2, 5, 6)]
    merged = njt.nested_tensor(images)[..., 1:].flatten(1, 2)
    wanted = [image[..., 1:].flatten(0, 1) for image in images]
    torch.testing.assert_close(list(merged.unbind()), wanted)
    with pytest.raises(RuntimeError, match="would not reach its base"):
        merged.zero_()
