"""A change to a view reaches its base, or raises."""

import pytest
import torch
from torch.testing import assert_close

import njt
from njt.core.autograd import link
from njt.core.views import mutation
from tests.support import (
    LONG,
    Square,
    assert_like_dense,
    assert_same,
    assert_sequences,
    every_storage,
    make_batch,
    offsets_of,
    on_each,
    packed,
    sequences,
)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.unfold(1, 2, 2),
        lambda x: x[..., 1:].diagonal(dim1=1, dim2=2),
    ],
)
def test_a_change_that_would_not_reach_the_base_raises(view):
    x = njt.nested_tensor([torch.ones(4, 3), torch.ones(6, 3)])
    with pytest.raises(RuntimeError, match="would not reach its base"):
        view(x).zero_()
    assert view(x).clone().zero_().sum() == 0


COPIES = {
    "flattened slice": lambda x: x[:, 2:].flatten(1),
    "its slice": lambda x: x[:, 2:].flatten(1)[:, 1::2],
    "twice over": lambda x: x[:, 2:].flatten(1)[:, 8:].unflatten(1, (-1, 4)),
    "reshaped slice": lambda x: x[:, :-2].reshape(len(x), -1, 4),
    "halves": lambda x: x.unflatten(1, (2, -1))[:, 0],
    "pairs of a slice": lambda x: x[:, 2:].unflatten(1, (-1, 2)),
    "pairs of every other": lambda x: x[:, ::2].unflatten(1, (-1, 1, 2)),
}
EVEN = (4, 8, 12)


@pytest.mark.parametrize("view", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("order", ["view", "base", "view base view"])
def test_a_copy_that_stands_for_a_view_keeps_in_step(view, order):
    def fn(x):
        tensors = {"base": x * 1}
        tensors["view"] = view(tensors["base"])
        for name in order.split():
            tensors[name].mul_(3).add_(1)
        return tensors["base"] + tensors["view"].square().flatten(1).sum(1)[:, None, None]

    assert_like_dense(fn, lengths=EVEN)
    with torch.inference_mode():
        assert_sequences(fn(packed(sequences(EVEN))), on_each(fn, sequences(EVEN)))


def test_heads_that_became_sequences_write_through():
    parts = [part.unflatten(1, (2, 4)).transpose(0, 1).contiguous() for part in sequences()]
    x = njt.nested_tensor(parts)
    x.flatten(0, 1)[1::2].mul_(3)
    assert_sequences(x, [part * torch.tensor([1, 3])[:, None, None] for part in parts])


def test_a_copy_in_dense_pytorch_stays_one():
    def fn(x):
        y = x * 1
        y.mT.flatten(1).mul_(3)
        y[:, ::2].flatten(1).mul_(5)
        return y

    assert_like_dense(fn, lengths=EVEN)


def test_windows_follow_their_base():
    def fn(x):
        y = x * 1
        windows = y.unfold(1, 2, 2)
        y.mul_(3)
        return windows * 1

    assert_like_dense(fn, lengths=EVEN)


@pytest.mark.parametrize("foreign", [torch.clone, Square.apply])
def test_each_of_many_views_can_be_changed(foreign):
    def fn(x):
        y = x.repeat(1, 1, 12)
        columns = [y[..., at] for at in range(96)]
        whole = y.mT
        for at, column in enumerate(columns):
            column.mul_(at)
        return foreign(y) + foreign(whole.mT) + foreign(columns[0] + columns[5])[..., None]

    assert_like_dense(fn)


def test_a_view_that_has_stopped_listening_is_right_or_refused():
    y = packed([part.requires_grad_() for part in sequences()]).repeat(1, 1, 12)
    columns = [y[..., at] for at in range(96)]
    for column in columns:
        column.mul_(2)
    with pytest.raises(RuntimeError, match="pass a clone"):
        Square.apply(columns[0]).sum().backward()


def test_changing_each_of_many_views_takes_linear_work(monkeypatch):
    notes = []
    monkeypatch.setattr(mutation, "note_change", lambda x: notes.append(link.note_change(x)))
    counts = []
    for width in (100, 800):
        for column in packed(sequences(LONG, width)).unbind(-1):
            column.mul_(2)
        counts.append(len(notes))
        notes.clear()
    assert counts[1] < 16 * counts[0]


@pytest.mark.parametrize("piece", [lambda x: x[:, :-1], lambda x: x[::2], lambda x: x[:, 1:].mT])
def test_packed_of_a_slice_drops_the_rest(piece):
    x = packed(sequences())
    values, offsets = piece(x).packed()
    dim = int(values.shape[1] != 8)
    assert_close(values, torch.cat(piece(x).unbind(), dim))
    assert offsets.tolist() == offsets_of(part.shape[dim] for part in piece(x)).tolist()


@every_storage
def test_packed_has_the_real_elements_alone(storage):
    x, parts, roots = make_batch(storage, grad=True)
    values, offsets = x.packed()
    assert values.numel() == x.numel() and offsets[-1] in values.shape
    total = sum(part.square().sum() for part in parts)
    assert_same([(values.square().sum(), total)], roots)


def test_minus_one_at_the_batch_and_ragged_dims_keeps_both():
    assert_like_dense(lambda x: x.view(-1, -1, 2, 4), lambda x: x.unflatten(2, (2, 4)))
    assert_like_dense(lambda x: x.mT.reshape(-1, 8, -1), lambda x: x.mT)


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


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_to_a_sequence_of_a_flattened_slice(mode):
    def fn(x):
        y = x * 2
        for at in range(len(y)):
            y[:, 1:].flatten(1)[at][::2] = 7
            y[:, :-1].flatten(1).select(0, at).mul_(3)
        with torch.no_grad():
            for sequence in y[:, 1:].flatten(1):
                sequence.add_(1)
        return y

    with mode():
        assert_sequences(fn(packed(sequences())), on_each(fn, sequences()))


def test_a_copy_that_is_read_in_inference_mode_keeps_its_gradient():
    def fn(x):
        y = x * 1
        flat = y[:, 1:].flatten(1)
        y.mul_(2)
        with torch.inference_mode():
            flat.sum()
        return flat

    assert_like_dense(fn)


def test_a_detached_copy_of_a_leaf_writes_through():
    x = packed(sequences()).detach().requires_grad_()
    x[:, 1:].flatten(1).detach().mul_(2)
    assert_sequences(x.detach(), [torch.cat([part[:1], part[1:] * 2]) for part in sequences()])


@pytest.mark.parametrize("is_jagged", [False, True])
def test_an_expanded_batch_follows_its_base_and_refuses_a_write(is_jagged):
    x, rows = packed(sequences((3, 1, 2))), torch.randn(3, 1, 8, dtype=torch.float64)
    base = njt.nested_tensor(list(rows)) if is_jagged else rows.clone()
    expanded = base.expand_as(x)
    own = expanded.contiguous().mul_(3)
    with pytest.raises(RuntimeError, match="would not reach its base"):
        expanded.zero_()
    base.neg_()
    assert_close(list(expanded), [-row.expand_as(part) for row, part in zip(rows, x)])
    assert_close(list(own), [3 * row.expand_as(part) for row, part in zip(rows, x)])
