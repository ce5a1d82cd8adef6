"""Work and memory follow the real elements, whatever the lengths."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import njt
from tests.support import (
    LONG,
    Cost,
    assert_like_dense,
    assert_per_sequence,
    assert_sequences,
    every_storage,
    from_values,
    largest_tensor,
    make_batch,
    random_batch,
)


@every_storage
def test_one_sequence_costs_the_same_in_any_batch(storage):
    x = make_batch(storage, LONG * 25)[0]
    x[0]
    with Cost() as seen:
        x[57]
    assert seen.largest <= 2


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[:, 1::2] * 2,
        lambda x: x[torch.arange(len(x)).flip(0)],
        lambda x: x.gather(1, x.positions()),
        lambda x: torch.cat([x, x], 1),
        lambda x: torch.nn.functional.pad(x, (1, 1), mode="reflect"),
        lambda x: x.flip(1).roll(1, 1).diff(),
    ],
)
def test_work_follows_the_real_elements(call):
    calls = []
    for count in (10, 200):
        x = from_values(torch.ones(500 + 2 * count), [500, *[2] * count])
        with Cost() as seen:
            call(x)
        assert seen.largest <= 3 * x.numel()
        calls.append(seen.calls)
    assert calls[0] == calls[1]


@pytest.mark.usefixtures("strict_and_seeded")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.conv1d(x, torch.ones(2, 2, 3), padding=1),
        lambda x: F.conv_transpose1d(x, torch.ones(2, 2, 3), stride=2),
        lambda x: F.avg_pool1d(x, 3, 1, 1),
        lambda x: F.max_pool1d(x, 3, 1, 1),
        lambda x: F.adaptive_avg_pool1d(x, 2),
        lambda x: F.interpolate(x, scale_factor=2, mode="linear"),
    ],
)
def test_memory_follows_the_elements_and_a_nan_stays_in_its_sequence(call):
    x = random_batch((2, None), (3, 5000, *[3] * 500), torch.float32, grad=False)
    x[1].fill_(torch.nan)
    assert largest_tensor(lambda: call(x)) < 4 * 2 * 6503
    assert call(x).isnan().any((1, 2)).nonzero().tolist() == [[1]]


def skewed():
    return random_batch((2, None), (10,) * 400 + (3000,), torch.float32)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.avg_pool1d(x, 500, ceil_mode=True),
        lambda x: F.max_pool1d(x, 500, ceil_mode=True),
        lambda x: F.conv1d(x, torch.ones(2, 2, 3), padding=256, dilation=256),
        lambda x: F.conv_transpose1d(x, torch.ones(2, 2, 3), padding=256, dilation=256),
        lambda x: F.local_response_norm(x.mT, 401),
    ],
)
def test_a_wide_window_costs_no_more_than_the_elements(call):
    x = skewed()
    assert largest_tensor(lambda: call(x).sum().backward()) < 4 * x.numel()
    assert_per_sequence(call, x[-3:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.mT, lambda x: x[:, 1:, ::2]])
@pytest.mark.parametrize("name", ["gather", "scatter_", "scatter_add_"])
def test_touching_a_few_elements_copies_no_batch(form, name):
    def call(x):
        index = torch.tensor([[[1, 0], [2, 1]]]).expand(len(x), 2, 2)
        source = () if name == "gather" else (index * 1.5 + x.new_zeros(()),)
        return getattr(form(x), name)(1, index, *(t.to(x.dtype) for t in source))

    x = random_batch((None, 8), (300, 200), grad=False)
    form(x)
    with Cost() as seen:
        call(x)
    assert seen.largest < 100
    assert_per_sequence(lambda x: call(x * 1), x.requires_grad_())


class Written(Cost):
    """Counts all the elements that ops write."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.largest = 0
        result = super().__torch_dispatch__(op, types, args, kwargs)
        self.total += self.largest
        return result


SPLITS = {
    "ragged dim": lambda x: x.split(2, 1),
    "transposed": lambda x: [piece.mT for piece in x.chunk(40, 1)],
    "by sizes": lambda x: x.split([2] * 40, 1),
    "by indices": lambda x: x.tensor_split(list(range(2, 80, 2)), 1),
    "batch with gaps": lambda x: x[:, 1:].split(1),
}


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
def test_backward_of_a_split_is_linear(split):
    values = torch.randn(40 * 80, 4, dtype=torch.float64, requires_grad=True)
    x = from_values(values, [80] * 40)

    def loss(x):
        return sum(at * piece.square().sum() for at, piece in enumerate(split(x)))

    total = loss(x)
    with Written() as seen:
        (gradient,) = torch.autograd.grad(total, values)
    assert seen.total < 15 * values.numel()
    assert_close(gradient, torch.autograd.grad(loss(values.view(40, 80, 4)), values)[0])


def test_the_pieces_of_a_split_have_plain_gradients():
    def fn(x):
        y = x * 2
        first, second = y.tensor_split(2, 1)
        first.register_hook(lambda gradient: gradient * 3)
        second.retain_grad()
        return (first.sum(1) * second.sum(1) + y.sum(1)).square(), second

    assert_like_dense(lambda x: fn(x)[0])
    x = random_batch((None, 3), (4, 5))
    result, second = fn(x)
    (gradient,) = torch.autograd.grad(result.sum(), second)
    assert type(gradient.packed()[0]) is torch.Tensor and gradient.shape == second.shape
    values = torch.randn(9, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda v: sum(p.sum(1) ** 2 for p in from_values(v, (4, 5)).chunk(2, 1)), values
    )


def test_two_ragged_dims_keep_few_indices():
    def live_indices():
        gc.collect()
        tensors = (t for t in gc.get_objects() if type(t) is torch.Tensor and not t.is_meta)
        # An earlier compile may have left tensors of symbolic sizes behind.
        tensors = (t for t in tensors if not t.is_nested and all(type(n) is int for n in t.shape))
        return sum(
            8 * t.shape.numel()
            for t in tensors
            if t.dtype is torch.int64 and t.layout is torch.strided
        )

    x, before = random_batch((None, 2), (100, 200), grad=False), live_indices()
    scores = x @ x.mT
    for form in scores, scores.mT.contiguous():
        (form + form.mT).tril().flip(1).softmax(1).sum((1, 2))
        form * x[..., :1] * x[..., :1].mT
    assert live_indices() - before < 17 * scores.numel()


def bytes_in_live_indices():
    gc.collect()
    tensors = (t for t in gc.get_objects() if type(t) is torch.Tensor and t.dtype is torch.int64)
    return 8 * sum(t.numel() for t in tensors if t.layout is torch.strided)


@pytest.mark.parametrize(("count", "most"), [(4, 64), (64, 1)])
def test_dropped_slices_leave_few_indices_behind(count, most):
    x = rest = from_values(torch.ones(count * 200), [200] * count)
    x.sum(1)
    before = bytes_in_live_indices()
    for lag in range(1, 20):
        rest = rest[:, 1:]
        (x[:, lag:] * x[:, :-lag] * rest).sum()
    del rest
    assert bytes_in_live_indices() - before <= most * x.numel()


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_a_dilated_convolution_of_small_images_follows_their_cells(convolve, groups):
    x = njt.nested_tensor([torch.randn(2, 3 + at % 4, 3 + at % 3) for at in range(50)])
    weight = torch.randn(2, 2 // groups, 3, 3)
    largest = largest_tensor(lambda: convolve(x, weight, padding=36, dilation=36, groups=groups))
    assert largest <= 10 * x.numel()


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(
    ("convolve", "options"),
    [
        (F.conv2d, {"padding": "same", "dilation": (7, 4)}),
        (F.conv2d, {"padding": (9, 3), "dilation": (8, 5), "stride": (2, 3), "groups": 2}),
        (F.conv3d, {"padding": (1, 9, 6), "dilation": (2, 9, 6), "stride": (2, 1, 1)}),
        (F.conv_transpose2d, {"padding": (9, 3), "dilation": (9, 6)}),
        (
            F.conv_transpose2d,
            {"padding": (13, 7), "dilation": (13, 11), "stride": (2, 3), "output_padding": (1, 4)},
        ),
        (F.conv_transpose3d, {"padding": (1, 9, 4), "dilation": (2, 9, 8), "groups": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_widely_dilated_convolution(convolve, options, swapped):
    depth = [3] * ("3d" in convolve.__name__)
    groups = 1 if "transpose" in convolve.__name__ else options.get("groups", 1)
    shapes = [(2, *depth, *sides) for sides in ((3, 9), (12, 2), (1, 1), (10, 11))]
    *parts, weight, bias = leaves = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in (*shapes, (2, 2 // groups, *depth, 3, 2), (2,))
    ]
    bias = bias.repeat(options.get("groups", 1) // groups)
    x = njt.as_nested_tensor([part.mT for part in parts]).mT if swapped else None
    x = njt.as_nested_tensor(parts) if x is None else x
    expected = [convolve(part[None], weight, bias, **options)[0] for part in parts]
    assert_sequences(convolve(x, weight, bias, **options), expected, leaves)


def test_widely_dilated_patches():
    def patches(x):
        return F.unfold(x, (3, 2), dilation=(36, 20), padding=(36, 10), stride=(1, 2))

    parts = [torch.randn(2, *sides, requires_grad=True) for sides in ((3, 25), (40, 2), (1, 1))]
    x = njt.as_nested_tensor(parts)
    assert_sequences(patches(x), [patches(part) for part in parts], parts)
    assert largest_tensor(lambda: patches(x)) <= 10 * x.numel()
