"""Where a scope opens, and what becomes of its values outside it."""

import functools
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import njt
from tests.support.alone import assert_as_alone

LENGTHS = (3, 5, 4)  # their number divides their sum


def sequences():
    return [torch.randn(n, 4, requires_grad=True) for n in LENGTHS]


def pooled(x):
    return x.flatten(0, 1).tanh().view(x.shape[0], -1, 4).mean(1)


class Encoder(nn.Module):
    def encode(self, x):
        return pooled(x)


def yielding(x):
    scale = yield pooled(x)
    yield pooled(x) * (scale or 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda given: njt.vectorize(Encoder()).encode(njt.as_nested_tensor(given)),
        lambda given: njt.vectorize(lambda o: pooled(o.x))(
            types.SimpleNamespace(x=njt.as_nested_tensor(given))
        ),
        lambda given: njt.vectorize(lambda parts: pooled(njt.as_nested_tensor(parts)))(given),
        lambda given: list(njt.vectorize(yielding)(njt.as_nested_tensor(given)))[1],
        lambda given: next(njt.vectorize(lambda: yielding(njt.as_nested_tensor(given)))()),
        lambda given: (
            njt.vectorize(lambda x: types.SimpleNamespace(y=pooled(x)))(
                njt.as_nested_tensor(given)
            ).y
        ),
    ],
)
def test_a_scope_opens_for_every_way_to_a_batch(call):
    given = sequences()
    result = call(given)
    assert type(result) is torch.Tensor
    assert_close(result, torch.stack([x.tanh().mean(0) for x in given]))


def test_a_call_with_no_batch_sees_no_mode():
    assert not njt.vectorize(lambda x: torch.overrides.has_torch_function([x]))(torch.ones(2))


def test_a_length_outside_its_scope_is_no_number():
    kept, x = [], njt.as_nested_tensor(sequences())

    def in_a_thread(x):
        length = x.shape[1]
        with ThreadPoolExecutor(1) as threads:
            return threads.submit(lambda: x / length).result()

    njt.vectorize(lambda x: kept.append(x.shape[1]))(x)
    for use in (
        lambda: torch.ones(3) / kept[0],
        lambda: x * kept[0],
        lambda: torch.zeros(kept[0]),
        lambda: njt.vectorize(lambda x: x * kept[0])(x),
        lambda: njt.vectorize(in_a_thread)(x),
        lambda: njt.vectorize(lambda x: (lambda n: njt.map(lambda row: row / n, x))(x.shape[1]))(x),
    ):
        with pytest.raises((RuntimeError, TypeError), match="length"):
            use()


@pytest.mark.parametrize("grad", [False, True])
def test_what_a_hook_keeps_serves_as_a_plain_tensor(grad):
    layer, seen, given = nn.Linear(4, 4), [], sequences()
    layer.register_forward_hook(lambda *call: seen.extend([call[2].mean(1), call[2].sum()]))
    with torch.set_grad_enabled(grad):
        njt.vectorize(layer)(njt.as_nested_tensor(given))
    rows = [F.linear(x, layer.weight, layer.bias) for x in given]
    assert_close(
        [x + 0 for x in seen], [torch.stack([x.mean(0) for x in rows]), torch.cat(rows).sum()]
    )
    assert grad or set(map(type, seen)) == {torch.Tensor}


def test_a_size_is_a_key_that_no_other_call_shares():
    made = []

    @functools.lru_cache(maxsize=8)
    def table(length):
        made.append(length)
        return torch.arange(length)[:, None] / length

    for given in sequences(), [torch.randn(4, 4) for _ in range(3)]:
        table.cache_clear()
        table(4)
        assert_as_alone(lambda x: x + table(x.shape[1]) * table(x.shape[1]), given)
    assert sum(type(length) is not int for length in made) == 2


@pytest.mark.parametrize("split", [False, True])
def test_a_cache_may_drop_a_length_that_it_has_held(split):
    table = functools.lru_cache(maxsize=1)(lambda length: torch.arange(length).cos().sum())

    def with_tables(x):
        return x * table(x.shape[1] + 1) + table(x.shape[1] + 2)

    assert_as_alone(with_tables, sequences(), split=split)


@pytest.mark.parametrize("find", [lambda n: n in {3, 5}, lambda n: {3: 2}.get(n, 1)])
def test_a_length_is_not_missed_in_a_table_of_ints(find):
    with pytest.raises(RuntimeError, match="looked up"):
        njt.vectorize(lambda x: x * find(x.shape[1]))(njt.as_nested_tensor(sequences()))


def test_batched_rows_meet_the_length_and_unnamed_ones_are_not_guessed():
    given, scales = sequences(), torch.randn(3)
    x = njt.as_nested_tensor(given)

    def forward(x, scales):
        return (scales[:, None] * torch.arange(x.shape[1])).sum(1)

    got = njt.vectorize(forward, batched="scales")(x, scales)
    assert_close(
        got, torch.cat([forward(each[None], scale[None]) for each, scale in zip(given, scales)])
    )
    with pytest.raises(RuntimeError, match="shared= or batched="):
        njt.vectorize(forward)(x, scales)
    with pytest.raises(ValueError, match="has 2 rows for 3 sequences"):
        njt.vectorize(forward, batched="scales")(x, scales[:2])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (1.0 / x.numel()),
        lambda x: x / len(x.flatten(0, 1)),
        lambda x: x - x[x > -9].mean(),
        lambda x: x - x.mean().item(),
        lambda x: x.clone().sub_(x.mean()),
        lambda x: x + (x > 0).nonzero()[:, 1].sum(),
        lambda x: x + (x > 0).nonzero()[:, 1].max().item(),
        lambda x: x * x.flatten().argsort()[0],
        lambda x: x + torch.ones(4) * x.long().unique()[-1],
        lambda x: torch.full_like(x, x.long().unique()[-1]),
        lambda x: x + x.long().unique().unbind()[-1],
        lambda x: x + torch.arange(9.0)[x.long().unique()[-1]],
        lambda x: x * (x.long() == x.long().flatten().topk(1).values[0]),
        lambda x: x.flatten(0, 1).cumsum(0).view(x.shape),
        lambda x: (lambda rows: (rows[:, :2].sub_(x.mean()), rows)[1])(x.sum(1)),
        lambda x: (lambda buffer: (buffer[:2].add_(x.mean()), x - buffer)[1])(torch.zeros(4)),
    ],
)
def test_a_value_of_the_whole_batch_enters_no_sequence_s_result(function):
    with pytest.raises(RuntimeError, match=r"all sequences|all tokens|sequence by sequence"):
        njt.vectorize(function)(njt.nested_tensor(sequences()))


def test_a_loop_over_all_groups_may_use_each_one_s_number():
    def numbered(x):
        groups, result = x.argmax(-1, keepdim=True), torch.zeros_like(x)
        for group in groups.unique():
            result = result + (groups == group) * x * (group + 1)
        return result

    given = sequences()
    got = njt.vectorize(numbered)(njt.nested_tensor(given))
    assert_close(list(got), [numbered(x[None])[0] for x in given])


def test_code_that_mixes_on_purpose_mixes_the_real_elements():
    given, norm = sequences(), nn.BatchNorm1d(4)

    def forward(x):
        rows = x.mean(1)
        centred = (x - x.mean()).square().mean()
        return rows @ rows.T, centred, norm(x.flatten(0, 1)).view(x.shape), x.sum() / x.numel()

    matrix, centred, normed, mean = njt.vectorize(forward)(njt.as_nested_tensor(given))
    rows, tokens = torch.stack([x.mean(0) for x in given]), torch.cat(given)
    assert_close([matrix, centred, mean], [rows @ rows.T, tokens.var(correction=0), tokens.mean()])
    assert_close(torch.cat(list(normed)), norm(tokens))


def test_the_gradient_of_a_sum_is_each_sequence_s_own():
    def forces(x):
        rows = x.mean(1)
        energy = (rows.sin().sum(1) * x.square().sum((1, 2))).sum()
        by_token, by_row = torch.autograd.grad(energy, (x, rows), create_graph=True)
        return by_token + by_row[:, None]

    given = sequences()
    assert_as_alone(forces, given, given)


def test_a_mask_buffer_that_changes_through_its_data_is_read_again():
    bias = torch.zeros(8, 8)

    def forward(x):
        return (x @ x.mT + bias[: x.shape[1], : x.shape[1]]).softmax(-1) @ x

    assert_as_alone(forward, sequences())
    bias.data.normal_()
    assert_as_alone(forward, sequences())


def test_a_kernel_cannot_go_by_the_address_of_a_batch():
    with pytest.raises(RuntimeError, match="strides"):
        njt.vectorize(lambda x: x.data_ptr())(njt.as_nested_tensor(sequences()))


def test_a_pooled_result_that_the_call_also_used_gets_all_of_its_gradient():
    def pooled(x):
        means = x.mean(1)
        return means.exp(), means

    sequences, found = [torch.randn(n, 3, requires_grad=True) for n in (4, 2)], []
    dense = torch.stack([x.mean(0) for x in sequences])[:, None]
    for used, means in njt.vectorize(pooled)(njt.as_nested_tensor(sequences)), pooled(dense):
        means.retain_grad()
        (used.sum() + means.sin().sum()).backward()
        found.append(means.grad)
    torch.testing.assert_close(*found)


def test_flattened_tokens_that_the_call_also_used_refuse_to_give_part_of_their_gradient():
    def flattened(x):
        flat = x.flatten(0, 1).sin()
        return flat.exp(), flat

    x = njt.nested_tensor([torch.randn(n, 3) for n in (4, 2)], requires_grad=True)
    last, flat = njt.vectorize(flattened)(x)
    loss = last.sum() + flat.sum()
    assert torch.autograd.grad(loss, last, retain_graph=True)[0].eq(1).all()
    with pytest.raises(RuntimeError, match="not get all of their gradient"):
        torch.autograd.grad(loss, flat)
