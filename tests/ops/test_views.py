"""A change to a view reaches its base, or raises."""

import pytest
import torch

import njt
from tests.support import LONG, assert_sequences, every_storage, make_batch, on_each


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.unfold(1, 2, 2),
        lambda x: x.unflatten(1, (2, -1))[:, 0],
        lambda x: x[:, 2:].unflatten(1, (-1, 2)),
        lambda x: x[..., 1:].diagonal(dim1=1, dim2=2),
    ],
)
def test_a_change_that_would_not_reach_the_base_raises(view):
    x = njt.nested_tensor([torch.ones(4, 3), torch.ones(6, 3)])
    with pytest.raises(RuntimeError, match="would not reach its base"):
        view(x).zero_()
    assert view(x).clone().zero_().sum() == 0


VIEWS = {
    "slice": lambda x: x[:, 1:],
    "steps": lambda x: x[:, ::2, 1::2],
    "slice of a slice": lambda x: x[:, 1:][:, :-1, None][:, ::2],
    "piece": lambda x: x.tensor_split(2, 1)[1],
}


@every_storage
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_change_to_a_view_reaches_the_batch(storage, view):
    x, parts, roots = make_batch(storage, grad=True)
    view(x).mul_(3)
    for part in parts:
        view(part[None]).mul_(3)
    assert_sequences(x, parts, roots)


@every_storage
def test_sequences_and_slices_of_the_batch_are_views(storage):
    x, parts, _ = make_batch(storage)
    x[2].add_(1)
    x[::2][-1].add_(2)
    x[1:3].add_(4)
    x.chunk(2)[0].add_(8)
    for sequence in x:
        sequence.mul_(2)
    assert_sequences(x, [2 * (part + n) for part, n in zip(parts, (8, 12, 13, 0, 2))])


@pytest.mark.parametrize("storage", ["packed", "gaps", "pairs", "sliced pairs"])
def test_diagonals_and_lines_of_matrices_are_views(storage):
    def change(x):
        x.diagonal(1, 1, 2).mul_(3)
        x[:, :, 0].add_(1)
        return x

    x, parts, roots = make_batch(storage, LONG, grad=True)
    assert_sequences(change(x), on_each(change, parts), roots)
