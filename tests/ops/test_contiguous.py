"""`contiguous` copies where it does on a dense tensor, whatever order njt stores a result in."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import njt

WEIGHT = torch.linspace(-1, 1, 144).view(4, 4, 3, 3)
IMAGES, CLIPS = [(4, 6, 8), (4, 10, 6)], [(4, 9), (4, 12)]
CASES = {
    "conv2d": (IMAGES, lambda x: F.conv2d(x, WEIGHT)),
    "conv2d and relu": (IMAGES, lambda x: F.conv2d(x, WEIGHT).relu() * 2),
    "a residual": (IMAGES, lambda x: F.conv2d(x, WEIGHT, padding=1) + x),
    "max_pool2d": (IMAGES, lambda x: F.max_pool2d(x, 2)),
    "group_norm": (IMAGES, lambda x: F.group_norm(x, 2)),
    "interpolate": (IMAGES, lambda x: F.interpolate(x, scale_factor=2)),
    "softmax of images": (IMAGES, lambda x: x.softmax(3)),
    "max_pool1d": (CLIPS, lambda x: F.max_pool1d(x, 2)),
    "cumsum": (CLIPS, lambda x: x.cumsum(2)),
    "sort": (CLIPS, lambda x: x.sort(2).values),
    "the user's transpose": ([(9, 4), (12, 4)], lambda x: x.mT * 2),
    "the user's permute": ([(6, 8, 4), (10, 6, 4)], lambda x: x.permute(0, 3, 1, 2) * 2),
    "channels last": (IMAGES, lambda x: x.to(memory_format=torch.channels_last)),
}
RUNNERS = {
    "eager": lambda fn: fn,
    "vectorized": njt.vectorize,
    "compiled": lambda fn: torch.compile(fn, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize(
    ("case", "runner"),
    [(case, runner) for case in CASES for runner in RUNNERS if runner != "compiled"]
    + [("conv2d", "compiled"), ("the user's transpose", "compiled")],
)
def test_a_write_to_a_contiguous_permute(case, runner):
    shapes, layer = CASES[case]

    def step(x):
        y = layer(x)
        y.movedim(1, -1).contiguous().add_(1)
        return y

    torch.manual_seed(0)
    samples = [torch.randn(shape) for shape in shapes]
    for got, sample in zip(RUNNERS[runner](step)(njt.nested_tensor(samples)), samples):
        assert_close(got, step(sample[None])[0])


def test_the_result_of_attention_is_not_copied():
    q = njt.nested_tensor([torch.randn(n, 2, 8) for n in (3, 5)]).transpose(1, 2)
    y = F.scaled_dot_product_attention(q, q, q)
    tokens = y.transpose(1, 2)
    assert tokens.contiguous() is tokens
