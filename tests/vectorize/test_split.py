import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import njt
from tests.support.alone import assert_as_alone

LENGTHS = (1, 7, 3, 9, 1)


def branching(x):
    return x * 2 if x.shape[1] == 1 else x.cumsum(1) if x.shape[1] > 5 else -x


def sequences():
    return [torch.randn(n, 4, requires_grad=True) for n in LENGTHS]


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
    got = njt.vectorize(forward, split=True)(*batches, rows=rows)
    wanted = [branching(x[None])[0] + row for x, row in zip(given, rows)]
    loss, total, nothing, cache, lengths = got.rest
    assert_close([list(got.tokens["y"]), list(cache.layers[0])], [wanted, wanted])
    assert_close(got.tokens["flat"], torch.cat(wanted))
    assert_close(loss, F.cross_entropy(torch.cat(wanted), torch.cat(labels)))
    assert_close(total, torch.cat(wanted).sum())
    assert nothing is None and lengths.tolist() == list(LENGTHS)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: branching(x).sum() / len(x), "cannot join"),
        (lambda x: branching(x).mean() / x.numel(), "cannot join"),
        (lambda x: branching(x).mean().add_(x.sum()), "cannot join"),
        (lambda x: branching(x).mean().exp(), "cannot join"),
        (lambda x: (x, int(x.shape[1])), "cannot join"),
        (lambda x: (x,) * min(int(x.shape[1]), 2), "not alike"),
        (lambda x: branching(x.add_(1)), "in place"),
        (lambda x: x.add_(x.shape[1] > 1), "in place"),
    ],
)
def test_what_cannot_be_joined_is_refused(function, message):
    with pytest.raises(RuntimeError, match=message):
        njt.vectorize(function, split=True)(njt.nested_tensor([torch.randn(n) for n in LENGTHS]))
