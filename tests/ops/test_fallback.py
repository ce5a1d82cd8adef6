"""Which dims are ragged after a loop over sequences whose sizes happen to be equal."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import njt

pytestmark = pytest.mark.filterwarnings("ignore::njt.PerformanceWarning")


def ragged_dims(x):
    return [dim for dim, size in enumerate(x.shape) if not isinstance(size, int)]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("call", "dims"),
    [
        (lambda x: torch.fft.rfft(x, dim=1), [1]),
        (lambda x: torch.fft.rfft(x.mT), [2]),
        (lambda x: torch.fft.irfft(x, dim=1), [1]),
        (lambda x: torch.fft.fft(x, n=4, dim=1), []),
        (lambda x: torch.fft.rfft2(x), [1]),
        (lambda x: torch.fft.rfft2(x @ x.mT), [1, 2]),
        (torch.linalg.pinv, [2]),
        (lambda x: torch.linalg.svd(x).U, [1, 2]),
        (lambda x: torch.linalg.svd(x).Vh, []),
        (lambda x: torch.linalg.eigvalsh(x @ x.mT), [1]),
        (lambda x: F.avg_pool2d(x[:, None], 2, divisor_override=1), [2]),
    ],
)
def test_sequences_as_long_as_they_are_wide(call, dims, count):
    parts = [torch.randn(4, 4, dtype=torch.float64) for _ in range(count)]
    result = call(njt.nested_tensor(parts, jagged_dim=1))
    assert ragged_dims(result) == dims
    assert_close(result.unbind(), [call(part[None])[0] for part in parts])


@pytest.mark.parametrize(
    "call", [torch.fft.fft2, lambda x: njt.map(torch.sin, x), lambda x: x @ (x.mT @ x)]
)
def test_images_of_one_width_stay_ragged_in_both_dims(call):
    x = njt.nested_tensor([torch.randn(3, 4), torch.randn(5, 4)], jagged_dim=(1, 2))
    assert ragged_dims(call(x)) == [1, 2]


@pytest.mark.parametrize(
    ("width", "fn", "dims"),
    [
        (4, torch.sin, [1]),
        (4, lambda part: part.sum(0), []),
        (4, lambda part: torch.fft.rfft(part, dim=0), []),
        (5, lambda part: part.sum(1), [1]),
        (5, lambda part: part.T, [2]),
        (5, lambda part: part @ part.T, [1, 2]),
    ],
)
def test_map_takes_no_feature_size_for_the_length(width, fn, dims):
    part = torch.randn(4, width)
    result = njt.map(fn, njt.nested_tensor([part]))
    assert ragged_dims(result) == dims
    assert_close(result[0], fn(part))


def test_an_op_that_fits_only_these_lengths_says_so():
    with pytest.warns(njt.PerformanceWarning), pytest.raises(RuntimeError, match="happen to have"):
        torch.linalg.det(njt.nested_tensor([torch.eye(3)] * 2, jagged_dim=1))
