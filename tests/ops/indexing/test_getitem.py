"""`x[key]` and `x[key] = value`: mixed keys, masks and errors."""

import random

import pytest
import torch

import njt
from tests.support import (
    LONG,
    WITH_EMPTY,
    assert_sequences,
    every_storage,
    make_batch,
    on_each,
    packed,
)

ALL = slice(None)


def random_item(rng):
    bounds = [None, None, -9, -2, -1, 0, 1, 2, 9]
    return rng.choice([
        ALL, None, rng.randrange(-2, 2), [0, -1], torch.tensor([[1], [0]]), torch.tensor(-1),
        slice(rng.choice(bounds), rng.choice(bounds), rng.choice([None, 2, 3])),
        slice(rng.choice(bounds), rng.choice(bounds)),
    ])  # fmt: skip


def random_keys(count):
    """Keys that leave the batch dim whole, and first."""
    rng = random.Random(0)
    for _ in range(count):
        key = (rng.choice([ALL, ...]), *(random_item(rng) for _ in range(rng.randint(1, 3))))
        if torch.empty(11, 5, 5, 5)[key].shape[0] == 11:
            yield key


@every_storage
@pytest.mark.parametrize("lengths", [WITH_EMPTY, LONG])
def test_any_key_reads_what_it_reads_in_each_sequence(storage, lengths):
    x, parts, roots = make_batch(storage, lengths, grad=True)
    for key in random_keys(50):
        try:
            expected = on_each(lambda part, key=key: part[key], parts)
        except IndexError:
            with pytest.raises(IndexError, match=r"sequence \d"):
                x[key]
        else:
            if all(part.numel() for part in expected) or lengths is LONG:
                assert_sequences(x[key], expected, roots)


@every_storage
def test_any_key_writes_what_it_writes_in_each_sequence(storage):
    for key in random_keys(30):

        def scale(tensor, key=key):
            tensor[key] = tensor[key] * 3 + 1
            return tensor

        x, parts, roots = make_batch(storage, LONG, grad=True)
        assert_sequences(scale(x), on_each(scale, parts), roots)


@every_storage
@pytest.mark.parametrize(
    "key", [slice(1, None), slice(-4, -1), slice(None, None, 2), slice(3, 1), [4, -1, 1, 0]]
)
def test_a_key_in_the_batch_dim_picks_sequences(storage, key):
    x, parts, roots = make_batch(storage, grad=True)
    chosen = [parts[i] for i in torch.arange(len(parts))[key]]
    assert_sequences(x[key], chosen, roots)
    assert_sequences(x[key, 1:, ..., :2], [part[1:, ..., :2] for part in chosen], roots)


@every_storage
def test_tensors_pick_a_position_in_each_chosen_sequence(storage):
    x, parts, roots = make_batch(storage, grad=True)
    chosen, positions = torch.tensor([4, 0, 2, 0]), torch.tensor([1, -1, 2, 0])
    for between in ((), (ALL,), (ALL, ALL)):
        expected = [parts[i][(*between, at)] for i, at in zip(chosen, positions)]
        assert_sequences(x[(chosen, *between, positions)], expected, roots)
    # The empty sequence is not chosen, so it needs no first element.
    assert_sequences(x[chosen, 0, 0], [parts[i][0, 0] for i in chosen], roots)


@every_storage
def test_a_jagged_mask_gives_the_concatenation(storage):
    x, parts, roots = make_batch(storage, grad=True)
    assert_sequences(x[x > 0][None], [torch.cat([part[part > 0] for part in parts])], roots)
    rows = [
        torch.nn.functional.pad((p > 0).nonzero(), (1, 0), value=i) for i, p in enumerate(parts)
    ]
    assert torch.equal((x > 0).nonzero(), torch.cat(rows))
    assert_sequences(x.masked_select(x > 0), [part[part > 0] for part in parts], roots)
    x[x > 0] = -x[x > 0]
    assert_sequences(x, [-part.abs() for part in parts], roots)


def test_jagged_positions_index_within_each_sequence():
    x, parts, roots = make_batch("gaps", LONG, grad=True)
    positions = [torch.tensor(at, dtype=torch.int64) for at in ([3, -1], [], [0, 4, 4], [-8])]
    key = torch.arange(4)[:, None], packed(positions)
    assert_sequences(x[key], [part[at] for part, at in zip(parts, positions)], roots)
    table = torch.randn(4, 8, 2)
    assert_sequences(table[key], [row[at] for row, at in zip(table, positions)])


def test_jagged_ids_write_into_a_table():
    ids = njt.nested_tensor([torch.tensor([0, 2, 2]), torch.tensor([3])])
    assert torch.zeros(4).index_put((ids,), torch.tensor(1.0), True).tolist() == [1, 0, 2, 1]
    table = torch.zeros(4, 2)
    table[ids, 1] = ids * 2.0
    assert table.tolist() == [[0, 0], [0, 0], [0, 4], [0, 6]]


def test_the_size_of_a_ragged_dim_can_bound_a_slice():
    x, parts, _ = make_batch("packed", LONG)
    size = x[:, ::2].size(1)
    for got in (x[:, :size], x.narrow(1, 0, size)):
        assert_sequences(got, [part[: (len(part) + 1) // 2] for part in parts])


def test_a_dense_value_fills_a_slice_of_equal_lengths():
    x, parts, _ = make_batch("packed", LONG)
    value = torch.randn(4, 2, 4, 3, dtype=torch.float64)
    x[:, -2:] = value
    assert_sequences(x, [torch.cat([part[:-2], row]) for part, row in zip(parts, value)])


def test_overlapping_assignment_reads_before_it_writes():
    x, parts, _ = make_batch("packed")
    x[:, 1:] = x[:, :-1]
    assert_sequences(x, [torch.cat([part[:1], part[:-1]]) for part in parts])


def test_a_leaf_cannot_be_assigned_to():
    x = njt.nested_tensor([torch.ones(2), torch.ones(3)], requires_grad=True)
    for key in (0, (ALL, 0), (ALL, slice(1, None)), x > 0):
        with pytest.raises(RuntimeError, match="leaf"):
            x[key] = 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x[5], "index 5 is out of range for a batch of 5 sequences"),
        (lambda x: x[[0, -6]], "index -6 is out of range for a batch of 5 sequences"),
        (lambda x: x[:, 3], "index 3 is out of range for sequence 0: dim 1 has size 3"),
        (lambda x: x[:, ::-1], "use flip"),
        (lambda x: x[None], "batch dim must stay first"),
        (lambda x: x[:, :, [0], None, [0]], "batch dim must stay first"),
        (lambda x: x[torch.zeros(2, 2, dtype=torch.int64)], "two batch dims"),
        (lambda x: x[:, x.positions()], "use gather"),
        (lambda x: x[x.padding_mask()], "as long as each sequence"),
        (lambda x: x[torch.ones(4, dtype=torch.bool)], "the mask has size 4"),
        (lambda x: x[0, 0, 0, 0, 0], "too many indices"),
        (lambda x: x[0.5], "must be an integer"),
        (lambda x: x["a"], "str is not an index"),
        (lambda x: torch.stack([x, x]), "use cat"),
    ],
)
def test_a_bad_key_is_explained(call, message):
    with pytest.raises((IndexError, RuntimeError, ValueError), match=message):
        call(make_batch("packed")[0])


def test_contains_looks_at_real_elements_only():
    x = njt.nested_tensor([[1, 2], [3, 4, 5]])[:, 1:]
    assert 4 in x
    assert 3 not in x
