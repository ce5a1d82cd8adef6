import numpy as np
import pytest
import torch
from torch.testing import assert_close

import njt
from tests.support import (
    LAYOUTS,
    LENGTHS,
    assert_like_dense,
    assert_sequences,
    gapped,
    offsets_of,
    packed,
    sequences,
)

from_jagged = njt.nested_tensor_from_jagged


def test_nested_tensor_copies_and_drops_history():
    parts = [part.requires_grad_() for part in sequences()]
    x = njt.nested_tensor(parts, layout=torch.jagged)
    assert not x.requires_grad
    x.zero_()
    assert_close(parts, sequences())
    y = njt.nested_tensor(parts, dtype=torch.float32, requires_grad=True)
    assert y.is_leaf and y.requires_grad
    assert_sequences(y, [part.float() for part in parts])


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_the_dim_that_differs_is_ragged(dim):
    parts = [part.movedim(0, dim) for part in sequences(LENGTHS, 3, 4)]
    x = njt.nested_tensor(parts)
    assert [isinstance(size, int) for size in x.shape] == [at != dim + 1 for at in range(4)]
    assert_sequences(x, parts)
    assert_close(x.values(), torch.cat(parts, dim))
    assert_sequences(from_jagged(x.values(), x.offsets(), jagged_dim=dim + 1), parts)


@pytest.mark.parametrize(
    ("lists", "dtype"),
    [
        ([[1, 2], [], [3]], torch.int64),
        ([[], [[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]]], torch.float32),
        ([[[1], [2]], [[3, 4], [5, 6]]], torch.int64),
        ([[True], [False, True]], torch.bool),
        ([[], []], torch.float32),
        ([], torch.float32),
    ],
)
def test_from_python_lists(lists, dtype):
    x = njt.nested_tensor(lists)
    assert (x.tolist(), x.dtype, len(x)) == (lists, dtype, len(lists))


def test_from_numpy():
    arrays = [np.arange(3.0)[::-1], np.ones(1)]
    assert njt.nested_tensor(arrays).tolist() == [[2, 1, 0], [1]]
    assert from_jagged(np.arange(3), np.array([0, 1, 3], np.int32)).tolist() == [[0], [1, 2]]


def test_sequences_without_features():
    assert njt.nested_tensor(sequences((2, 3), 0)).lengths().tolist() == [2, 3]


def test_from_a_dense_batch():
    dense = torch.randn(2, 3, 4)
    x = njt.as_nested_tensor(dense)
    assert_sequences(x, dense.unbind())
    assert x.values().data_ptr() == dense.data_ptr()


@pytest.mark.parametrize(
    ("offsets", "lengths", "expected"),
    [
        ([0, 2, 6], None, [[0, 1], [2, 3, 4, 5]]),
        (None, [2, 4], [[0, 1], [2, 3, 4, 5]]),
        (None, [2, 1], [[0, 1], [2]]),
        ([1, 2, 4], None, [[1], [2, 3]]),
        ([0, 3, 6], [1, 2], [[0], [3, 4]]),
        ([0, 3, 6], [3, 3], [[0, 1, 2], [3, 4, 5]]),
        ([4], None, []),
    ],
)
def test_from_values(offsets, lengths, expected):
    values = torch.arange(6)
    x = from_jagged(values, offsets, lengths)
    assert x.tolist() == (x + 0).tolist() == expected
    assert x.lengths().tolist() == [len(part) for part in expected]
    assert x.numel() == sum(map(len, expected))
    assert x.values().data_ptr() == values.data_ptr()
    assert from_jagged(x.values(), x.offsets(), x.lengths()).tolist() == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"offsets": [0, 4, 3, 6]},
            ValueError,
            r"decrease, but offsets\[2\] is 3 and offsets\[1\] is 4",
        ),
        ({"offsets": [-1, 6]}, ValueError, r"negative, but offsets\[0\] is -1"),
        ({"offsets": [0, 2, 7]}, ValueError, r"offsets\[2\] is 7 and there are 6 rows"),
        ({"offsets": [0.0, 6.0]}, TypeError, "must be integers, got torch.float32"),
        ({"offsets": [[0, 6]]}, ValueError, r"must be 1-D, got shape \[1, 2\]"),
        ({"offsets": []}, ValueError, "must not be empty"),
        ({}, ValueError, "give offsets, lengths or both"),
        ({"offsets": [0, 3, 6], "lengths": [1, -2]}, ValueError, r"lengths\[1\] is -2"),
        (
            {"offsets": [0, 3, 6], "lengths": [4, 1]},
            ValueError,
            "sequence 0 starts at 0 with length 4",
        ),
        ({"offsets": [0, 3, 6], "lengths": [1]}, ValueError, "1 lengths need 2 offsets, got 3"),
        ({"lengths": [2**62] * 4}, ValueError, r"lengths\[0\] is 4611686018427387904"),
        (
            {"offsets": [0, 2, 6], "max_seqlen": 3},
            ValueError,
            "max_seqlen=3, but sequence 1 has length 4",
        ),
        (
            {"offsets": [0, 2, 6], "min_seqlen": 3},
            ValueError,
            "min_seqlen=3, but sequence 0 has length 2",
        ),
        ({"offsets": [0, 6], "jagged_dim": 0}, ValueError, "jagged_dim must be"),
    ],
)
def test_bad_structures_are_refused(arguments, error, message):
    with pytest.raises(error, match=rf"njt.nested_tensor_from_jagged\(dense\[6\].*{message}"):
        from_jagged(torch.arange(6), **arguments)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (torch.zeros(3, 4, dtype=torch.int64), "sequence 1 has torch.int64"),
        (torch.zeros(3, 4, device="meta"), "sequence 1 has meta"),
        (torch.zeros(3), "one ndim"),
        (torch.zeros(()), "sequence 1 has none"),
    ],
)
def test_bad_lists_are_refused(other, message):
    with pytest.raises(ValueError, match=message):
        njt.nested_tensor([torch.zeros(2, 4), other])


def test_only_the_jagged_layout():
    with pytest.raises(ValueError, match="layout must be"):
        njt.nested_tensor(sequences(), layout=torch.strided)


def test_changing_indices_afterwards_changes_nothing():
    offsets, lengths = torch.tensor([0, 3, 6]), torch.tensor([1, 2])
    for x, expected in (
        (from_jagged(torch.arange(6), offsets), [3, 12]),
        (from_jagged(torch.arange(6), offsets, lengths), [0, 7]),
        (from_jagged(torch.arange(6), lengths=lengths), [0, 3]),
    ):
        for indices in (offsets, lengths, x.offsets(), x.lengths(), x.positions().values()):
            indices.numpy()[1] = 1
        assert x.sum(1).tolist() == expected
        assert x.positions().tolist() == [list(range(len(part))) for part in x.tolist()]


@pytest.mark.parametrize("dim", [1, 2])
def test_narrow(dim):
    dense = torch.randn(3, 5, 5, dtype=torch.float64, requires_grad=True)
    starts, lengths = [0, -3, 5], [5, 2, 0]
    x = njt.narrow(dense, dim, torch.tensor(starts), torch.tensor(lengths))
    expected = [row.narrow(dim - 1, *window) for row, *window in zip(dense, starts, lengths)]
    assert_sequences(x, expected)
    assert_close(
        torch.autograd.grad(x.square().sum(), dense),
        torch.autograd.grad(sum(part.square().sum() for part in expected), dense),
    )


def test_narrow_is_a_view_and_stays_within_each_row():
    cache = torch.zeros(2, 3)
    njt.narrow(cache, 1, 1, torch.tensor([2, 1])).fill_(1)
    assert cache.tolist() == [[0, 1, 1], [0, 1, 0]]
    with pytest.raises(ValueError, match="row 0 of 3 has start 2 and length 2"):
        njt.narrow(cache, 1, 2, torch.tensor([2, 1]))


def test_masked_select():
    dense = torch.arange(12).view(2, 2, 3)
    x = njt.masked_select(dense, dense % 5 > 1)
    assert x.tolist() == [row[row % 5 > 1].tolist() for row in dense.view(4, 3)]
    assert njt.masked_select(dense[0], torch.tensor([True, False, True])).tolist() == [
        [0, 2],
        [3, 5],
    ]


@pytest.mark.parametrize("build", LAYOUTS)
def test_padding_and_back(build):
    x = build(sequences())
    expected = torch.nn.utils.rnn.pad_sequence(sequences(), True, 7.0)
    assert_close(x.to_padded_tensor(7.0), expected)
    assert_close(x.mT.to_padded_tensor(7.0), expected.mT)
    larger = torch.nn.functional.pad(expected, (0, 1, 0, 2, 0, 3), value=7.0)
    assert_close(njt.to_padded_tensor(x, 7.0, larger.shape), larger)
    assert x.padding_mask().tolist() == [[at < n for at in range(5)] for n in LENGTHS]
    for back in (
        lambda x: njt.from_padded(x.to_padded_tensor(), x.lengths()),
        lambda x: njt.from_padded(x.to_padded_tensor(), mask=x.padding_mask()),
        lambda x: njt.from_padded(x.mT.to_padded_tensor(), list(LENGTHS), jagged_dim=2).mT,
    ):
        assert_like_dense(back, torch.clone, build=build)


def test_padding_two_ragged_dims():
    a, b = sequences(LENGTHS, 3, 4), sequences((3, 1, 2, 4), 3, 4)
    scores = packed(a).transpose(1, 2) @ packed(b).permute(0, 2, 3, 1)
    expected = torch.zeros(4, 3, 5, 4, dtype=torch.float64)
    for block, left, right in zip(expected, a, b):
        block[:, : len(left), : len(right)] = torch.einsum("ihd,jhd->hij", left, right)
    for order in ((0, 1, 2, 3), (0, 3, 1, 2), (0, 2, 1, 3), (0, 3, 2, 1)):
        assert_close(scores.permute(order).to_padded_tensor(), expected.permute(order))


def test_padding_never_cuts_a_sequence():
    with pytest.raises(RuntimeError, match="sequence 1 has length 5"):
        packed(sequences()).to_padded_tensor(0, (4, 4, 8))


@pytest.mark.parametrize("dims", [(2, 3), (1, 3), (-2, 1)])
def test_from_padded_takes_a_rectangle_anywhere(dims):
    padded, mask = (
        torch.randn(3, 6, 6, 6, requires_grad=True),
        torch.zeros(3, 6, 6, dtype=torch.int),
    )
    boxes = [(slice(2), slice(5)), (slice(3, 6), slice(1, 3)), (slice(0), slice(0))]
    first, second = sorted(dim % 4 - 1 for dim in dims)
    expected = []
    for at, box in enumerate(boxes):
        mask[at][box] = 1
        key = [dict(zip((first, second), box)).get(dim, slice(None)) for dim in range(3)]
        expected.append(padded[at][tuple(key)])
    images = njt.from_padded(padded, mask=mask, jagged_dim=dims)
    assert_sequences(images, expected)
    losses = images.square().sum(), sum(x.square().sum() for x in expected)
    assert_close(*(torch.autograd.grad(loss, padded) for loss in losses))


def test_from_padded_refuses_what_is_no_rectangle():
    padded, mask = torch.randn(2, 3, 2, 2), torch.tensor([[[1, 1], [0, 0]], [[1, 1], [1, 0]]])
    with pytest.raises(ValueError, match=r"rectangle.*sequence 1"):
        njt.from_padded(padded, mask=mask, jagged_dim=(2, 3))
    with pytest.raises(ValueError, match=r"must have shape \[2, 2, 2\]"):
        njt.from_padded(padded, mask=mask[:, :1], jagged_dim=(2, 3))
    with pytest.raises(ValueError, match="need a mask"):
        njt.from_padded(padded, [1, 2], jagged_dim=(2, 3))


def test_left_padding():
    mask = torch.tensor([[0, 1, 1], [0, 0, 1]])
    assert njt.from_padded(torch.arange(6).view(2, 3), mask=mask).tolist() == [[1, 2], [5]]
    with pytest.raises(ValueError, match=r"lengths\[1\] is 4 and there is room for 3"):
        njt.from_padded(mask, [1, 4])


@pytest.mark.parametrize("build", LAYOUTS)
def test_to_torch_and_back(build):
    x = build(sequences()).mT
    nested = x.to_torch()
    assert nested.is_nested and nested.values().data_ptr() == x.values().data_ptr()
    assert_sequences(nested, [part.T for part in sequences()])
    assert njt.from_torch(nested).is_contiguous() == x.is_contiguous()
    assert_like_dense(lambda x: njt.from_torch(x.mT.to_torch()), lambda x: x.mT, build=build)


def test_batches_of_one_structure_combine_in_torch_nested():
    x = packed(sequences())
    assert_sequences(x.to_torch() + (x * 2).to_torch(), [3 * part for part in sequences()])


def test_unbind_gives_views():
    for x in (packed(sequences()), gapped(sequences())):
        x.unbind()[1].zero_()
        assert_sequences(x, [part * (at != 1) for at, part in enumerate(sequences())])


def test_empty_batch():
    x = from_jagged(torch.zeros(0, 4), offsets_of([]))
    assert (len(x), x.max_length(), x.unbind(), x.tolist()) == (0, 0, (), [])
    assert x.sin().amax(1).shape == (0, 4)
    assert x.to_padded_tensor().shape == (0, 0, 4)


def test_the_structure_follows_to_the_meta_device():
    x = gapped(sequences()).to("meta")
    assert x.offsets().is_meta and x.lengths().is_meta and x.max_length() == 5
    assert (x + torch.zeros_like(packed(sequences()), device="meta")).sum(1).shape == (4, 8)
    with pytest.raises(RuntimeError, match="lengths differ"):
        x + packed(sequences((5, 2, 0, 3))).to("meta")
