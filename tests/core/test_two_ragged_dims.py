"""Batches that are built with two ragged dims, or with the ragged dims named."""

import io
import itertools

import pytest
import torch

import njt
from tests.support import assert_sequences

SIZES = [(2, 5), (0, 3), (4, 1), (3, 0), (3, 3)]


def ragged_dims(x):
    return [dim for dim, size in enumerate(x.shape) if not isinstance(size, int)]


def blocks(dims, sizes=SIZES):
    """Sequences of three dims, whose sizes in `dims` of the batch are `sizes`."""
    shapes = [[dict(zip(dims, pair)).get(dim, 2) for dim in (1, 2, 3)] for pair in sizes]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("dims", list(itertools.combinations((1, 2, 3), 2)))
def test_the_two_dims_that_differ_are_ragged(dims):
    parts = blocks(dims)
    x = njt.as_nested_tensor(parts)
    assert ragged_dims(x) == list(dims)
    assert_sequences(x.sin(), [part.sin() for part in parts], parts)
    file = io.BytesIO()
    torch.save(njt.nested_tensor(parts), file)
    assert_sequences(torch.load(io.BytesIO(file.getvalue())), parts)


@pytest.mark.parametrize(
    ("named", "dims"), [(1, [1]), (3, [3]), (-2, [2]), ((2, 3), [2, 3]), ([-1, 1], [1, 3])]
)
def test_named_dims_are_ragged_whatever_the_sizes(named, dims):
    dense = torch.randn(2, 3, 4, 5, requires_grad=True)
    for source in (dense, list(dense), [dense[0]]):
        x = njt.as_nested_tensor(source, jagged_dim=named)
        assert ragged_dims(x) == dims
        assert_sequences(x, list(source), [dense])
    x = njt.nested_tensor(dense.tolist(), jagged_dim=named)
    assert ragged_dims(x) == dims and x.tolist() == dense.tolist()
    assert njt.as_nested_tensor(x, jagged_dim=named) is x


def test_an_empty_list_takes_the_dtype_and_dims_of_the_others():
    edges = njt.nested_tensor([[[], []], [[0], [1]]], jagged_dim=2)
    assert (edges.dtype, edges.tolist()) == (torch.int64, [[[], []], [[0], [1]]])
    matrices = njt.nested_tensor([[], [[1, 2], [3, 4]], [[0.5]]], jagged_dim=(1, 2))
    assert matrices.tolist() == [[], [[1, 2], [3, 4]], [[0.5]]]


@pytest.mark.parametrize(
    ("named", "error", "message"),
    [
        (None, ValueError, r"two dims at most, .* sequence 2 has \[1, 2, 2\]"),
        ((2, 3), ValueError, r"only in dims \[2, 3\], but they also differ in dim 1"),
        (1, ValueError, r"in dim 2 of the batch: sequence 0 has shape \[3, 2, 2\] and sequence 1"),
        (0, ValueError, "must be from 1 to 3"),
        ((1, 4), ValueError, "must be from 1 to 3"),
        ((3, -1), ValueError, "names dim 3 twice"),
        ((1, 2, 3), TypeError, "an int or a pair"),
        (True, TypeError, "an int or a pair"),
    ],
)
def test_sequences_that_do_not_fit_are_named(named, error, message):
    parts = [torch.zeros(3, 2, 2), torch.zeros(3, 4, 5), torch.zeros(1, 2, 2)]
    with pytest.raises(error, match=rf"njt.nested_tensor\(.*{message}"):
        njt.nested_tensor(parts, jagged_dim=named)


def test_a_batch_must_agree_with_the_named_dims():
    with pytest.raises(ValueError, match=r"already ragged in dims \[1\]"):
        njt.as_nested_tensor(njt.nested_tensor([[[1]], [[2], [3]]]), jagged_dim=2)


@pytest.mark.filterwarnings("ignore::njt.PerformanceWarning")
@pytest.mark.parametrize("options", [{"size": (3, 1)}, {"scale_factor": 0.5}], ids=str)
def test_antialias_to_a_width_of_one(options):
    images = [torch.randn(2, height, width) for height, width in ((8, 3), (6, 7))]

    def resize(x):
        return torch.nn.functional.interpolate(x, mode="bilinear", antialias=True, **options)

    got = resize(njt.nested_tensor(images, jagged_dim=(2, 3)))
    torch.testing.assert_close(list(got), [resize(image[None])[0] for image in images])
