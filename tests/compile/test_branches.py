"""A branch on the length is that of each sequence alone, or raises."""

import pytest
import torch
from torch.testing import assert_close

import njt

CONDITIONS = {
    "L == 1": lambda x: x.shape[1] == 1,
    "1 != L": lambda x: 1 != x.size(1),  # noqa: SIM300
    "2 * L == 2": lambda x: 2 * x.shape[1] == 2,
    "L in": lambda x: x.shape[1] in (1, 9),
    "shape": lambda x: x.shape[1:] == (1, 2),
    "L": lambda x: x.shape[1],
    "not L": lambda x: not x.shape[1],
    "bool(L)": lambda x: bool(x.shape[1]),
    "L and": lambda x: x.shape[1] and x.shape[2],
}
if torch.__version__ < "2.13":  # Dynamo's own `bool` asserts that a size is of no subclass
    del CONDITIONS["bool(L)"]


def branching(condition):
    return lambda x: x.sum(1) + 1 if condition(x) else x.sum(1) - 1


def batch(lengths):
    return njt.nested_tensor([torch.randn(n, 2) for n in lengths], jagged_dim=1)


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
@pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)
def test_a_branch_that_only_some_sequences_take_raises(condition, backend):
    fn = run = branching(condition)
    if backend:
        run = torch.compile(fn, backend=backend, fullgraph=True)
    x = batch((3, 5, 2))
    assert_close(run(x), torch.cat([fn(part[None]) for part in x.unbind()]))
    with pytest.raises(RuntimeError, match="lengths"):
        run(batch((1, 0, 7)))


@pytest.mark.parametrize("lengths", [(1, 1, 1), (0, 0, 0), (2, 4, 3)])
@pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)
def test_a_branch_that_all_sequences_take(condition, lengths):
    fn, x = branching(condition), batch(lengths)
    expected = torch.cat([fn(part[None]) for part in x.unbind()])
    assert_close(fn(x), expected)
    assert_close(torch.compile(fn, backend="aot_eager")(x), expected)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_stock_modules_take_lengths_that_equal_their_sizes(backend):
    layer = torch.nn.TransformerEncoderLayer(2, 1, 4, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    x = batch((1, 2, 3, 4))
    run = torch.compile(model, backend=backend) if backend else model
    assert_close(run(x).unbind(), [model(part[None])[0] for part in x.unbind()])
