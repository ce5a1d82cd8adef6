"""Python loops over the batch."""

import itertools

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import njt
from tests.support.alone import LENGTH_SETS, assert_as_alone, gradients_of, is_served

WEIGHT = torch.randn(4, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)


def sequences(lengths=LENGTH_SETS[0]):
    return [torch.randn(n, 4, requires_grad=True) for n in lengths]


def log_probabilities(logits):
    """As TRL computes them, to save memory."""
    labels, picked = logits.argmin(-1), []
    for row, row_labels in zip(logits, labels, strict=True):
        picked.append(F.log_softmax(row, dim=-1).gather(-1, row_labels.unsqueeze(-1)).squeeze(-1))
    return torch.stack(picked) - torch.stack([torch.logsumexp(row, dim=-1) for row in logits])


def rotary_positions(x):
    """As Qwen-VL numbers the runs of text and of patches."""
    kinds, mask = (x[..., 0] > 0).long(), torch.ones(x.shape[:2])
    positions, ends = torch.zeros(3, x.shape[0], x.shape[1]), []
    for i, row in enumerate(x):
        runs = itertools.groupby(kinds[i][mask[i] == 1].tolist())
        own = torch.cat([torch.arange(len(list(run))).float() for _, run in runs])
        positions[..., i, mask[i] == 1] = own.expand(3, -1)
        ends.append(own.max() + 1 - len(row))
    return x * positions.sum(0)[..., None] + torch.tensor(ends)[:, None, None] * x


def assigned(x):
    out = torch.zeros_like(x)
    for i in range(x.shape[0]):
        out[i] = x[i].cumsum(0) / len(x[i])
        out[i, 1:] += x[i, :-1]
        out[i][0] *= 2
    return out


def changed_in_place(x):
    y = x * 2
    for i in range(len(x)):
        y[i].mul_(y[i].shape[0])
    return y.sum(1) + y[:, -1]


def through_a_buffer_of_rows(x):
    out = torch.zeros(len(x), 4)
    for i, row in enumerate(x):
        out[i] = row.mean(0)
    return x - out[:, None]


def through_buffers_of_each_sequence(x):
    out = torch.zeros(len(x), x.shape[1], 4)
    for i, row in enumerate(x):
        shifted, total = row.new_zeros(row.shape), torch.zeros(4)
        shifted[1:] = row[:-1]
        total += row[0]
        out[i] = shifted + total
    return out


def with_a_helper(x):
    def one(i):
        return x[i].flip(0) * x.mean(1)[i]

    return torch.stack([one(i) for i in range(len(x))])


def up_to_a_count(x):
    counts = (x[..., 0] > 0).sum(1).clamp(min=1)
    return torch.stack([x[i, : counts[i]].sum(0) * counts[i].item() for i in range(len(x))])


@pytest.mark.parametrize(
    "function",
    [
        log_probabilities,
        rotary_positions,
        assigned,
        changed_in_place,
        through_a_buffer_of_rows,
        through_buffers_of_each_sequence,
        with_a_helper,
        up_to_a_count,
        lambda x: torch.stack([row @ WEIGHT for row in x.unbind(0)]).softmax(1),
        lambda x: torch.stack([row @ row.T for row in x]).softmax(-1).amax(1),
        lambda x: x + torch.stack([row.sum(0) for row in x])[:, None],
        lambda x: x + torch.stack([row.flip(0) for row in x], 1).transpose(0, 1),
        lambda x: x + torch.cat([row[None] * 2 for row in x]),
        lambda x: x + torch.cat([row.cumsum(0) for row in x]).view(x.shape),
        lambda x: x + pad_sequence([row.tanh() for row in x], batch_first=True),
        lambda x: x * torch.tensor([row.max() for row in x.detach()])[:, None, None],
        lambda x: x + torch.stack([torch.arange(len(row)) for row in x])[..., None],
        lambda x: torch.stack([row / x.shape[1] + torch.arange(x.shape[1])[:, None] for row in x]),
        lambda x: torch.stack([torch.cat([WEIGHT.T, row]) for row in x]),
        lambda x: torch.stack([sum(token * at for at, token in enumerate(row)) for row in x]),
        lambda x: torch.stack([x.transpose(0, 1)[:, i] for i in range(len(x))]),
        lambda x: torch.stack([x[i] * 2 for i in torch.arange(x.shape[0])]),
        lambda x: torch.stack([x[i] * 2 for i in numpy.arange(len(x))]),
        lambda x: torch.stack([x.select(0, i) for i in range(len(x))]),
        lambda x: x + torch.stack([torch.from_numpy(r.numpy().cumsum(0)) for r in x.detach()]),
        lambda x: x / torch.tensor([len(row) for row in x])[:, None, None],
        lambda x: x / x.new_tensor([row.max().item() for row in x.detach()])[:, None, None],
        lambda x: x * torch.cat([torch.arange(len(row)) for row in x]).view(*x.shape[:2], 1),
        lambda x: pad_sequence([torch.arange(len(row) * 1.0) for row in x], True).mean(1),
        lambda x: torch.stack([row[:3] if len(row) > 3 else row for row in x]),
        lambda x: torch.stack([row if row.sum() > 0 else -row for row in x]),
        lambda x: torch.stack([x[i : i + 1].mean(1)[0] for i in range(len(x))]),
        lambda x: x * all(row.isfinite().all() for row in x),
        lambda x: sum(x + x[0] * step for step in range(2)),  # a constant 0 is each sequence
    ],
)
def test_a_loop_gives_what_each_sequence_gives_alone(function):
    for lengths in LENGTH_SETS:
        given = sequences(lengths)
        assert_as_alone(function, given, [WEIGHT, *given])
    with torch.inference_mode():
        assert_as_alone(function, [torch.randn(n, 4) for n in LENGTH_SETS[0]])


def written_to_the_next(x):
    out = torch.zeros(x.shape[0], x.shape[1], 4)
    for i in range(len(x)):
        out[i] = x[(i + 1) % len(x)].mean(0)
    return out


def added_to_the_next(x):
    y = x.clone()
    for i in range(len(x)):
        y[i].add_(x[(i + 1) % len(x)].mean(0))
    return y


def with_a_running_total(x):
    total, rows = 0, []
    for row in x:
        total += row.sum(0)
        rows.append(row + total[:1])
    return torch.stack(rows)


def with_a_view_of_a_running_total(x):
    total = x.unbind()[0].sum(0)
    view = total[:]
    for row in x.unbind()[1:]:
        total += row.sum(0)
    return x + torch.stack([view, *[row.sum(0) for row in x][1:]])[:, None]


def against_the_first(x):
    first = x[0].mean(0)
    return torch.stack([row - first for row in x])


def with_a_state_that_goes_on(x):
    state, rows = torch.zeros(4), []
    for row in x:
        state = state + row.mean(0)
        rows.append(state)
    return torch.stack(rows)


def padded_by_hand(x):
    longest = max(len(row) for row in x)
    return torch.stack([F.pad(row, (0, 0, 0, longest - len(row))) for row in x]).mean(1)


def through_a_buffer_that_is_used_again(x):
    buffer, rows = torch.zeros(4), []
    for row in x:
        rows.append(row + buffer)
        buffer.copy_(row[-1])
    return torch.stack(rows)


def through_a_shared_buffer(x):
    buffer = torch.zeros(4)
    for row in x:
        buffer += row.sum(0)
    return x + buffer


@pytest.mark.parametrize(
    "function",
    [
        written_to_the_next,
        added_to_the_next,
        with_a_running_total,
        with_a_view_of_a_running_total,
        against_the_first,
        through_a_buffer_that_is_used_again,
        through_a_shared_buffer,
        with_a_state_that_goes_on,
        padded_by_hand,
        lambda x: x / max(len(row) for row in x),
        lambda x: x[:, : min(row.shape[0] for row in x)],
        lambda x: x / max(row.abs().max().item() for row in x.mean(1)),
        lambda x: x * any(row.abs().sum() > 0 for row in x.mean(1)),
        lambda x: x / len(x.unbind()[0]),
        lambda x: x / next(iter(x)).shape[0],
        lambda x: x / list(x)[-1].numel(),
        lambda x: x * len(x.unbind()[0].tolist()),
        lambda x: x * len(x.unbind()[0].unbind()),
        lambda x: x - x.unbind()[0].mean(),
        lambda x: x - sum(row.mean() for row in x),
        lambda x: x + torch.stack([row.mean(0) for row in x][::-1])[:, None],
        lambda x: torch.stack(list(x)[::-1]),
    ],
)
def test_one_sequence_does_not_reach_another(function):
    assert not is_served(function, sequences())


def test_a_number_that_a_loop_collects_is_refused_without_gradients_too():
    with torch.no_grad(), pytest.raises(RuntimeError, match="collected sizes or values"):
        njt.vectorize(lambda x: x / max(map(len, x.unbind())))(njt.as_nested_tensor(sequences()))


def test_under_split_the_longest_of_the_lengths_in_a_loop_is_each_sequence_s_own():
    assert_as_alone(lambda x: x / max(len(row) for row in x), sequences(), split=True)


def test_a_loss_that_a_loop_adds_up_is_that_of_all_sequences():
    def loss_of(x):
        loss = 0
        for row in x:
            loss += (row @ WEIGHT).square().mean()
        return loss / len(x)

    given = sequences()
    got, expected = njt.vectorize(loss_of)(njt.as_nested_tensor(given)), loss_of(given)
    assert_close(got, expected)
    assert_close(*(gradients_of([loss], [WEIGHT, *given]) for loss in (got, expected)))


def test_sequences_are_returned_as_plain_tensors():
    given = sequences()
    rows, second = njt.vectorize(lambda x: ([row * 2 for row in x], x[1]))(
        njt.as_nested_tensor(given)
    )
    assert {type(x) for x in (*rows, second)} == {torch.Tensor}
    assert_close([*rows, second], [*(x * 2 for x in given), given[1]])


@pytest.mark.parametrize("split", [False, True])
def test_features_of_all_images_are_dealt_out_by_a_running_offset(split):
    def with_features(x, features):
        out, start = x.clone(), 0
        for i in range(len(x)):
            places = (x[i, :, 0] > 0).nonzero()[:, 0]
            out[i, places] = features[start : start + len(places)]
            start += len(places)
        return out

    given = sequences()
    features = [torch.randn(int((x[:, 0] > 0).sum()), 4) for x in given]
    got = njt.vectorize(with_features, split=split)(
        njt.as_nested_tensor(given), torch.cat(features)
    )
    assert_close(
        list(got.unbind()), [with_features(x[None], f)[0] for x, f in zip(given, features)]
    )


def test_images_keep_both_of_their_sizes():
    def resized(x):
        return torch.stack([F.avg_pool2d(image, 2) * image.shape[-1] for image in x]).mean((2, 3))

    images = [torch.randn(3, *sides, requires_grad=True) for sides in ((4, 6), (8, 2), (6, 6))]
    assert_as_alone(resized, images, images)


def test_a_list_as_long_as_the_sequence_serves_as_far_as_all_lengths_reach():
    def with_defaults(x):
        defaults = iter([2] * x.shape[1])
        return x * next(defaults) * next(defaults)

    assert_as_alone(with_defaults, sequences())


@pytest.mark.parametrize(
    "use", [sum, len, lambda ones: torch.tensor(ones).sum(), lambda ones: ones == [1] * 5]
)
def test_any_other_use_of_such_a_list_needs_groups(use):
    def scaled(x):
        return x * use([1] * x.shape[1])

    assert not is_served(scaled, sequences())
    assert_as_alone(scaled, sequences(), split=True)
