import dataclasses

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import njt
from tests.support.alone import assert_as_alone, gradients_of

LENGTHS = (1, 7, 3, 9, 1)


def branching(x):
    return x * 2 if x.shape[1] == 1 else x.cumsum(1) if x.shape[1] > 5 else -x


def sequences():
    return [torch.randn(n, 4, requires_grad=True) for n in LENGTHS]


def test_the_size_of_a_group_does_not_move_the_batch_dim():
    def doubled(x):
        return sum(torch.cat([x, x]).reshape(-1, 4).reshape(len(x), -1, 4).chunk(2))

    with pytest.raises(RuntimeError, match="size of a group"):
        njt.vectorize(doubled, split=True)(njt.nested_tensor([torch.ones(3, 4)] * 2))


@pytest.mark.parametrize("count", [1, 2, 20])
@pytest.mark.parametrize(
    "function", [lambda x: x - x.mean(), lambda x: x * x.detach().numpy().max().item()]
)
def test_sequences_of_one_length_stay_apart(function, count):
    given = [torch.randn(3, 4, requires_grad=True) for _ in range(count)]
    assert_as_alone(function, given, given, split=True)


@pytest.mark.parametrize(
    "function", [branching, lambda x: x * sum(range(x.shape[1])), lambda x: branching(x).sum(1)]
)
def test_groups_run_apart(function):
    given = sequences()
    assert_as_alone(function, given, given, split=True)


@dataclasses.dataclass
class Output:
    tokens: dict
    rest: tuple


class Cache:
    def __init__(self, keys):
        self.layers, self.name = [keys], "cache"


def test_results_are_joined_in_any_container():
    def forward(x, labels, *, rows):
        y = branching(x) + rows[:, None]
        loss = F.cross_entropy(y.view(-1, 4), labels.view(-1))
        return Output({"y": y, "flat": y.flatten(0, 1)}, (loss, y.sum(), None, Cache(y), x.size(1)))

    given, rows = sequences(), torch.randn(len(LENGTHS), 4)
    labels = [torch.tensor([1, -100, 2] * 3)[:n] for n in LENGTHS]
    batches = njt.as_nested_tensor(given), njt.nested_tensor(labels)
    got = njt.vectorize(forward, split=True, batched="rows")(*batches, rows=rows)
    wanted = [branching(x[None])[0] + row for x, row in zip(given, rows)]
    loss, total, nothing, cache, lengths = got.rest
    assert_close([list(got.tokens["y"]), list(cache.layers[0])], [wanted, wanted])
    assert_close(got.tokens["flat"], torch.cat(wanted))
    assert_close(loss, F.cross_entropy(torch.cat(wanted), torch.cat(labels)))
    assert_close(total, torch.cat(wanted).sum())
    assert nothing is None and lengths.tolist() == list(LENGTHS)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y.mean().exp(),
        lambda y: y.mean() / y.numel(),
        lambda y: y.mean().add_(y.sum()),
        lambda y: y.square().mean() + 0.1 * y.abs().sum() / y.numel(),
        lambda y: y.flatten(0, 1).std(0),
    ],
)
def test_a_loss_is_that_of_all_real_elements(loss):
    given = sequences()
    got = njt.vectorize(lambda x: loss(branching(x)), split=True)(njt.as_nested_tensor(given))
    wanted = loss(torch.cat([branching(x[None]) for x in given], 1))
    assert_close([got, *gradients_of([got], given)], [wanted, *gradients_of([wanted], given)])


def test_a_contrastive_loss_sees_the_sequences_of_all_groups():
    def loss(pooled):
        return F.cross_entropy(pooled @ pooled.T, torch.arange(pooled.shape[0]))

    given = sequences()
    got = njt.vectorize(lambda x: loss(branching(x).mean(1)), split=True)(
        njt.as_nested_tensor(given)
    )
    assert_close(got, loss(torch.cat([branching(x[None]).mean(1) for x in given])))


def recurrence(x):
    state, states = torch.zeros(x.shape[0], 4), []
    for t in range(x.shape[1]):
        state = (state + x[:, t]).tanh()
        states.append(state)
    return torch.stack(states, 1)


@pytest.mark.parametrize(
    "function",
    [
        recurrence,
        lambda x: torch.stack([row.cumsum(0) for row in x]),
        lambda x: x + torch.from_numpy(numpy.arange(x.shape[1]))[:, None],
        lambda x: x.as_strided((len(x), x.shape[1], 2), (x.stride(0), 4, 2)),
        lambda x: x * (1.0 / x.numel()),
        lambda x: x * {1: 2.0}.get(x.shape[1], 3.0),
        lambda x: branching(x) / len(x),
    ],
)
def test_what_runs_in_a_loop_runs(function):
    given = sequences()
    assert_as_alone(function, given, given, split=True)


def test_sequences_of_equal_sizes_run_as_one_dense_batch():
    given, seen = [torch.randn(n, 4) for n in (3, 6) * 20], []

    def forward(x):
        seen.append((type(x), *x.shape[:2]))
        return recurrence(x)

    assert_as_alone(lambda x: forward(x), given, split=True)
    assert {(torch.Tensor, 20, 3), (torch.Tensor, 20, 6)} <= {
        x for x in seen if x[0] is torch.Tensor
    }


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, torch.std])
def test_lists_and_losses_of_a_loop_are_joined(reduce):
    given = sequences()

    def forward(x):
        states = recurrence(x)
        return reduce(states[:, -1].sum(1)), states.transpose(0, 1)[-1:]

    loss, last = njt.vectorize(forward, split=True)(njt.as_nested_tensor(given))
    wanted = torch.cat([recurrence(x[None])[:, -1] for x in given])
    assert_close([loss, last], [reduce(wanted.sum(1)), wanted[None]])

    def decode(x, names):
        return [(name, row.argmax(1).tolist()) for name, row in zip(names, recurrence(x))]

    names = list("abcde")
    got = njt.vectorize(decode, split=True, batched="names")(njt.as_nested_tensor(given), names)
    assert got == [decode(x[None], [name])[0] for x, name in zip(given, names)]


def test_an_argument_with_as_many_rows_as_sequences_must_be_named():
    given, table = sequences(), torch.randn(len(LENGTHS), 4)
    x = njt.as_nested_tensor(given)

    def forward(x, table):
        return branching(x) @ table.T

    with pytest.raises(RuntimeError, match=r"'table'.*shared= or in batched="):
        njt.vectorize(forward, split=True)(x, table)
    got = njt.vectorize(forward, split=True, shared="table")(x, table)
    assert_close(list(got), [forward(each[None], table)[0] for each in given])
    with pytest.raises(TypeError, match="no argument 'tables'"):
        njt.vectorize(forward, shared="tables")


CACHE = torch.zeros(8, 9)


def write_to_the_cache(x):
    CACHE[: len(x), : x.shape[1]] = x
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: branching(x).sum() / len(x), "cannot join"),
        (lambda x: (x,) * min(int(x.shape[1]), 2), "not alike"),
        (lambda x: branching(x.add_(1)), "in place"),
        (lambda x: x.add_(x.shape[1] > 1), "in place"),
        (lambda x: F.batch_norm(branching(x)[:, None], None, None, training=True), "batch norm"),
        (
            lambda x: F.batch_norm(x[:, None] * int(x.shape[1]), None, None, training=True),
            "batch norm",
        ),
        (lambda x: write_to_the_cache(branching(x)), "a tensor that it keeps"),
        (lambda x: write_to_the_cache(x * int(x.shape[1])), "a tensor that it keeps"),
    ],
)
def test_what_cannot_be_joined_is_refused(function, message):
    with pytest.raises(RuntimeError, match=message):
        njt.vectorize(function, split=True)(njt.nested_tensor([torch.randn(n) for n in LENGTHS]))
    assert not CACHE.any()
