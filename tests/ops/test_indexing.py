"""What the op database cannot say about indexing: views, mixed keys, errors and cost."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import njt
from tests.ops.sequences import LENGTHS, LONG, STORAGES, assert_holds, batch_of, each, make

ALL = slice(None)
every_storage = pytest.mark.parametrize("storage", STORAGES)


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
@pytest.mark.parametrize("lengths", [LENGTHS, LONG])
def test_any_key_reads_what_it_reads_in_each_sequence(storage, lengths):
    x, parts, roots = make(storage, lengths, grad=True)
    for key in random_keys(50):
        try:
            expected = each(lambda part, key=key: part[key], parts)
        except IndexError:
            with pytest.raises(IndexError, match=r"sequence \d"):
                x[key]
        else:
            if all(part.numel() for part in expected) or lengths is LONG:
                assert_holds(x[key], expected, roots)


@every_storage
def test_any_key_writes_what_it_writes_in_each_sequence(storage):
    for key in random_keys(30):

        def scale(tensor, key=key):
            tensor[key] = tensor[key] * 3 + 1
            return tensor

        x, parts, roots = make(storage, LONG, grad=True)
        assert_holds(scale(x), each(scale, parts), roots)


@every_storage
@pytest.mark.parametrize(
    "key", [slice(1, None), slice(-4, -1), slice(None, None, 2), slice(3, 1), [4, -1, 1, 0]]
)
def test_a_key_in_the_batch_dim_picks_sequences(storage, key):
    x, parts, roots = make(storage, grad=True)
    picked = [parts[i] for i in torch.arange(len(parts))[key]]
    assert_holds(x[key], picked, roots)
    assert_holds(x[key, 1:, ..., :2], [part[1:, ..., :2] for part in picked], roots)


@every_storage
def test_tensors_pick_a_place_in_each_chosen_sequence(storage):
    x, parts, roots = make(storage, grad=True)
    chosen, places = torch.tensor([4, 0, 2, 0]), torch.tensor([1, -1, 2, 0])
    for between in ((), (ALL,), (ALL, ALL)):
        expected = [parts[i][(*between, at)] for i, at in zip(chosen, places)]
        assert_holds(x[(chosen, *between, places)], expected, roots)
    # The empty sequence is not chosen, so it needs no first element.
    assert_holds(x[chosen, 0, 0], [parts[i][0, 0] for i in chosen], roots)


@every_storage
def test_a_jagged_mask_gives_the_concatenation(storage):
    x, parts, roots = make(storage, grad=True)
    assert_holds(x[x > 0][None], [torch.cat([part[part > 0] for part in parts])], roots)
    rows = [
        torch.nn.functional.pad((p > 0).nonzero(), (1, 0), value=i) for i, p in enumerate(parts)
    ]
    assert torch.equal((x > 0).nonzero(), torch.cat(rows))
    assert_holds(x.masked_select(x > 0), [part[part > 0] for part in parts], roots)
    x[x > 0] = -x[x > 0]
    assert_holds(x, [-part.abs() for part in parts], roots)


def test_jagged_positions_index_within_each_sequence():
    x, parts, roots = make("gaps", LONG, grad=True)
    positions = [torch.tensor(at, dtype=torch.int64) for at in ([3, -1], [], [0, 4, 4], [-8])]
    key = torch.arange(4)[:, None], batch_of(positions)
    assert_holds(x[key], [part[at] for part, at in zip(parts, positions)], roots)
    dense = torch.randn(4, 8, 2)
    assert_holds(dense[key], [row[at] for row, at in zip(dense, positions)])


def test_jagged_ids_write_into_a_table():
    ids = njt.nested_tensor([torch.tensor([0, 2, 2]), torch.tensor([3])])
    assert torch.zeros(4).index_put((ids,), torch.tensor(1.0), True).tolist() == [1, 0, 2, 1]
    table = torch.zeros(4, 2)
    table[ids, 1] = ids * 2.0
    assert table.tolist() == [[0, 0], [0, 0], [0, 4], [0, 6]]


def test_the_size_of_a_ragged_dim_can_bound_a_slice():
    x, parts, _ = make("packed", LONG)
    size = x[:, ::2].size(1)
    for got in (x[:, :size], x.narrow(1, 0, size)):
        assert_holds(got, [part[: (len(part) + 1) // 2] for part in parts])


def test_a_dense_value_fills_a_slice_of_equal_lengths():
    x, parts, _ = make("packed", LONG)
    value = torch.randn(4, 2, 4, 3, dtype=torch.float64)
    x[:, -2:] = value
    assert_holds(x, [torch.cat([part[:-2], row]) for part, row in zip(parts, value)])


# Views

VIEWS = {
    "slice": lambda x: x[:, 1:],
    "steps": lambda x: x[:, ::2, 1::2],
    "slice of a slice": lambda x: x[:, 1:][:, :-1, None][:, ::2],
    "piece": lambda x: x.tensor_split(2, 1)[1],
}


@every_storage
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_change_to_a_view_reaches_the_batch(storage, view):
    x, parts, roots = make(storage, grad=True)
    view(x).mul_(3)
    for part in parts:
        view(part[None]).mul_(3)
    assert_holds(x, parts, roots)


@every_storage
def test_sequences_and_slices_of_the_batch_are_views(storage):
    x, parts, _ = make(storage)
    x[2].add_(1)
    x[::2][-1].add_(2)
    x[1:3].add_(4)
    x.chunk(2)[0].add_(8)
    for sequence in x:
        sequence.mul_(2)
    assert_holds(x, [2 * (part + n) for part, n in zip(parts, (8, 12, 13, 0, 2))])


@pytest.mark.parametrize("storage", ["packed", "gaps", "pairs", "sliced pairs"])
def test_diagonals_and_lines_of_matrices_are_views(storage):
    def change(x):
        x.diagonal(1, 1, 2).mul_(3)
        x[:, :, 0].add_(1)
        return x

    x, parts, roots = make(storage, LONG, grad=True)
    assert_holds(change(x), each(change, parts), roots)


def test_overlapping_assignment_reads_before_it_writes():
    x, parts, _ = make("packed")
    x[:, 1:] = x[:, :-1]
    assert_holds(x, [torch.cat([part[:1], part[:-1]]) for part in parts])


def test_a_leaf_cannot_be_assigned_to():
    x = njt.nested_tensor([torch.ones(2), torch.ones(3)], requires_grad=True)
    for key in (0, (ALL, 0), (ALL, slice(1, None)), x > 0):
        with pytest.raises(RuntimeError, match="leaf"):
            x[key] = 0


# Errors

ONES = torch.ones(3, dtype=torch.int64)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[:, 1],
        lambda x: x[:, -2],
        lambda x: x[:, [0, 1]],
        lambda x: x[torch.arange(3), ONES],
        lambda x: x.__setitem__((ALL, 1), 0.0),
        lambda x: x.index_select(1, ONES),
        lambda x: x.index_fill_(1, ONES, 0.0),
        lambda x: x.index_add_(1, ONES, torch.ones(3, 3)),
        lambda x: x.gather(1, ONES[:, None]),
        lambda x: x.gather(1, torch.tensor([[0], [-1], [0]])),
        lambda x: x.scatter_(1, ONES[:, None], 0.0),
        lambda x: x.narrow(1, 1, 1),
        lambda x: x.unfold(1, 2, 2),
        lambda x: x.chunk(2, 1),
        lambda x: torch.zeros(4)[x.long() % 4 + 9 * (x == 4)],
    ],
)
def test_a_short_sequence_is_named_and_nothing_changes(call):
    rows = [[1.0, 2.0, 3.0], [4.0], [5.0, 6.0]]
    x = njt.nested_tensor(rows)
    with pytest.raises((IndexError, RuntimeError), match="sequence 1"):
        call(x)
    assert x.tolist() == rows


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
        call(make("packed")[0])


# Cost


class LargestResult(TorchDispatchMode):
    """The most elements that one op has written, and how many ops there were."""

    largest = calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls += 1
        if type(result) is torch.Tensor and not op.is_view:
            self.largest = max(self.largest, result.numel())
        return result


@every_storage
def test_one_sequence_costs_the_same_in_any_batch(storage):
    x = make(storage, LONG * 25)[0]
    x[0]
    with LargestResult() as seen:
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
        x = batch_of([torch.ones(500), *[torch.ones(2)] * count])
        with LargestResult() as seen:
            call(x)
        assert seen.largest <= 3 * x.numel()
        calls.append(seen.calls)
    assert calls[0] == calls[1]
