"""njt.flex_attention: the tiles that a CPU runs, and the FlexAttention route that a GPU takes."""

import math
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, noop_mask
from torch.utils._python_dispatch import TorchDispatchMode

import njt
from njt.attention import choice, facts
from njt.attention.flex import blocks, fused, intervals, plan
from njt.core.structure.ragged import Ragged
from njt.kernels.common import native
from tests.attention import dense
from tests.attention.dense import Operands

Q_LENGTHS, K_LENGTHS = [5, 0, 150, 17, 16, 3], [9, 2, 140, 17, 19, 0]
BOTH = njt.AuxRequest(lse=True, max_scores=True)


def reference(operands, score_mod=None, mask_mod=None, scale=None):
    """For functions that also work on whole grids of indices."""

    def on(b):
        def modify(scores, h, i, j):
            scores = score_mod(scores, b, h, i, j) if score_mod else scores
            return scores.masked_fill(~mask_mod(b, h, i, j), -math.inf) if mask_mod else scores

        return modify

    return [dense.attention(*row, on(b), scale) for b, row in enumerate(operands.each)]


def check(operands, score_mod=None, mask_mod=None, leaves=(), flex=njt.flex_attention, scale=None):
    out, aux = flex(*operands.jagged, score_mod, mask_mod, scale=scale, return_aux=BOTH)
    operands.check([out, *aux], reference(operands, score_mod, mask_mod, scale), *leaves)


MODS = {
    "neither": (None, None),
    "every index": (lambda s, b, h, i, j: s * (1 + b) + (h + 1) * (i - 2 * j) / 64, None),
    "ignores the score": (lambda s, b, h, i, j: s * 0 + (i * j % 3), None),
    "causal": (None, lambda b, h, i, j: i >= j),
    "rows that see nothing": (None, lambda b, h, i, j: (i > j + b) & (i - j < 9 + h)),
    "hidden by its score": (lambda s, b, h, i, j: torch.where(i > j, s, -math.inf), None),
    "hashed": (None, lambda b, h, i, j: (i * 2654435761 + (j + b + h) * 2**31) % 7 < 3),
    "no limit": (None, lambda b, h, i, j: i - j <= sys.maxsize),
    "a limit that overflows": (None, lambda b, h, i, j: j <= i + (sys.maxsize - 3)),
    "both": (lambda s, b, h, i, j: 2 * torch.tanh(s / 2), lambda b, h, i, j: (i + j) % 3 != 0),
}


@pytest.mark.parametrize("name", MODS)
def test_mods_see_each_sequence_from_its_start(name):
    check(Operands(Q_LENGTHS, K_LENGTHS, heads=(4, 2), sizes=(8, 5)), *MODS[name], scale=0.4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_narrower_dtypes(dtype):
    check(Operands(Q_LENGTHS, dtype=dtype), *MODS["both"])


def test_small_tiles_give_the_same(monkeypatch):
    monkeypatch.setattr(plan, "TILE_CELLS", 64)
    check(Operands([20, 19, 18, 3]), *MODS["rows that see nothing"])


def test_gradients_reach_captured_tensors():
    table = torch.randn(2, 300, dtype=torch.float64, requires_grad=True)
    log_gain = torch.randn(6, dtype=torch.float64, requires_grad=True)
    gain = log_gain.exp()

    def score_mod(s, b, h, i, j):
        return s * gain[b] + table[h, i - j + 150] + table[..., 0][h] + table[1, j]

    check(Operands(Q_LENGTHS, K_LENGTHS), score_mod, leaves=(table, log_gain))


def test_mods_are_functions_of_scalars():
    operands = Operands([4, 3, 6])
    codes = torch.randn(3, 6, 5, dtype=torch.float64, requires_grad=True)
    out = njt.flex_attention(*operands.jagged, lambda s, b, h, i, j: s + codes[b][i] @ codes[b, j])
    want = reference(operands, lambda s, b, h, i, j: s + (codes[b, i] * codes[b, j]).sum(-1))
    operands.check([out], want, codes)


def test_mods_get_only_positions_that_exist():
    lengths = [13, 16, 14]  # these share a tile
    starts, flat = torch.tensor([0, 13, 29]), torch.randn(43, dtype=torch.float64)
    check(Operands(lengths), lambda s, b, h, i, j: s + flat[starts[b] + i] * flat[starts[b] + j])


def test_backward_is_not_misled_by_a_variable_that_has_moved_on():
    operands, gains = Operands([4, 7]), torch.rand(2, 2, dtype=torch.float64, requires_grad=True)
    outs, want = [], []
    for layer in range(2):

        def score_mod(s, b, h, i, j):
            return s * gains[layer][h] * (layer + 1)  # noqa: B023

        outs.append(njt.flex_attention(*operands.jagged, score_mod))
        want.append([row[0] for row in reference(operands, score_mod)])
    operands.check(outs, list(zip(*want)), gains)


ARRAY_READERS = {
    "converted inside": lambda array: lambda j: torch.as_tensor(array)[j],
    "copied inside": lambda array: lambda j: torch.tensor(array)[j],
    "shared outside": lambda array: (lambda t: lambda j: t[j])(torch.from_numpy(array)),
    "from_numpy inside": lambda array: lambda j: torch.from_numpy(array).expand(2, -1)[1, j],
}


def check_an_array_that_is_refilled(reader, flex):
    operands, array = Operands([4, 7]), np.linspace(-1, 2, 7)
    read, table = ARRAY_READERS[reader](array), torch.tensor(array)
    out = flex(*operands.jagged, lambda s, b, h, i, j: s * read(j), lambda b, h, i, j: read(j) < 1)
    array[:] = array[::-1].copy()
    mods = lambda s, b, h, i, j: s * table[j], lambda b, h, i, j: table[j] < 1
    operands.check([out], reference(operands, *mods))


@pytest.mark.parametrize("reader", ARRAY_READERS)
def test_backward_reads_an_array_as_it_was(reader):
    check_an_array_that_is_refilled(reader, njt.flex_attention)


def test_a_score_that_is_nan_where_it_is_hidden_does_no_harm():
    operands, earlier = Operands([6, 5]), lambda b, h, i, j: i >= j
    out = njt.flex_attention(
        *operands.jagged, lambda s, b, h, i, j: s * (i - j).double().sqrt(), earlier
    )
    want = reference(operands, lambda s, b, h, i, j: s * (i - j).abs().double().sqrt(), earlier)
    operands.check([out], want)


class Footprint(TorchDispatchMode):
    ops = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.ops += 1
        if type(result) is torch.Tensor:
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


def footprint(lengths):
    values = torch.randn(sum(lengths), 1, 4, requires_grad=True)
    x = njt.nested_tensor_from_jagged(values, torch.tensor([0, *lengths]).cumsum(0))
    x = x.transpose(1, 2)
    with Footprint() as seen:
        njt.flex_attention(x, x, x, *MODS["both"]).values().sum().backward()
    return seen


def test_memory_is_bounded_for_a_long_sequence():
    assert footprint([2000]).largest <= 4 * plan.TILE_CELLS < 4 * 2000**2 / 3


def test_short_sequences_are_not_visited_one_by_one():
    assert footprint([3, 8, 7] * 300).ops == footprint([3, 8, 7] * 3).ops


@pytest.mark.parametrize(
    ("mods", "error", "message"),
    [
        ((None, lambda b, h, i, j: i - j), ValueError, "mask_mod must give bool"),
        ((lambda s, b, h, i, j: s + torch.ones(2), None), ValueError, "must return a scalar"),
        ((lambda s, b, h, i, j: s if i > j else -s, None), RuntimeError, "control flow"),
        ((None, torch.ones(3)), TypeError, "mask_mod must be a function"),
    ],
)
def test_bad_mods_are_refused(mods, error, message):
    with pytest.raises(error, match=message):
        njt.flex_attention(*Operands([2, 3]).jagged, *mods)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", ["every index", "rows that see nothing", "hashed"])
def test_the_gpu_route_s_forward_on_the_cpu(monkeypatch, name):
    monkeypatch.setattr(facts, "gpu_capability", lambda device: (9, 0))
    with torch.no_grad():
        operands = Operands(Q_LENGTHS, K_LENGTHS, (4, 2), (8, 5), dtype=torch.float32)
        request = njt.AuxRequest(lse=True)
        out, aux = njt.flex_attention(*operands.jagged, *MODS[name], return_aux=request)
        operands.check([out, aux.lse], reference(operands, *MODS[name]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", MODS)
def test_the_gpu_route(name):
    operands = Operands(Q_LENGTHS, K_LENGTHS, (4, 2), dtype=torch.float16, device="cuda")
    check(operands, *MODS[name])


@pytest.mark.parametrize("window", [None, 100])
def test_the_block_mask_is_the_one_that_pytorch_finds_by_looking_at_every_score(window):
    queries, keys = (
        Ragged.from_lengths(torch.tensor(lengths))
        for lengths in ([300, 0, 84, 5, 520, 30], [128, 200, 400, 1, 590, 100])
    )

    def shown(b, h, row, column):
        near = (queries.positions[row] - keys.positions[column]).abs() < (window or 999) * (
            1 + 2 * h
        )
        return (queries.ids[row] == keys.ids[column]) & near

    def grid(counts, indices, width):
        listed = (torch.arange(indices.shape[3]) < counts[..., None]).int()
        return (
            listed.new_zeros(*counts.shape, width)
            .scatter_add(3, indices.long(), listed)
            .expand(1, 2, -1, -1)
        )

    def grids(mask):
        height, width = mask.kv_num_blocks.shape[2], mask.q_num_blocks.shape[2]
        partial, full = (
            grid(mask.kv_num_blocks, mask.kv_indices, width),
            grid(mask.full_kv_num_blocks, mask.full_kv_indices, width),
        )
        assert torch.equal(partial.mT, grid(mask.q_num_blocks, mask.q_indices, height))
        assert torch.equal(full.mT, grid(mask.full_q_num_blocks, mask.full_q_indices, height))
        return partial + full, full

    visited, full = grids(
        blocks.block_mask(queries, keys, shown, 2, window and blocks._any_and_all)
    )
    needed, whole = grids(create_block_mask(shown, 1, 2, queries.total, keys.total, "cpu"))
    assert torch.equal(full, whole) and whole.any()
    assert (visited >= needed).all() and visited.max() == 1
    # Without a search, those of keys whose sequence has no queries may be visited.
    assert (visited - needed).sum() <= (0 if window else 4)


def test_the_block_mask_grows_with_the_sequences_and_not_with_the_square_of_the_total():
    ragged, looked_at = Ragged.from_lengths(torch.full((4000,), 250)), []

    def search(mask, heads, rows, columns, ends):
        looked_at.append(len(rows))
        return torch.ones(2, heads, len(rows), dtype=torch.bool)

    mask = blocks.block_mask(ragged, ragged, noop_mask, 1, search)
    assert mask.kv_indices.shape[3] == mask.q_indices.shape[3] == 5
    assert sum(looked_at) <= 5 * mask.kv_indices.shape[2]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_gpu_route_looks_up_only_keys_that_exist(monkeypatch):
    monkeypatch.setattr(facts, "gpu_capability", lambda device: (9, 0))
    operands = Operands([3, 3, 0], [5, 0, 0], dtype=torch.float32)
    keep, starts = torch.tensor([1, 0, 1, 1, 0]).bool(), operands.jagged[1].offsets()
    mods = None, lambda b, h, i, j: keep[starts[b] + j]
    with torch.no_grad():
        operands.check([njt.flex_attention(*operands.jagged, *mods)], reference(operands, *mods))


@pytest.mark.parametrize("use", [lambda t, i, j: t.sum(), lambda t, i, j: t[i] * t[j]])
def test_what_inductor_cannot_learn_is_learned_on_tiles(monkeypatch, use):
    monkeypatch.setattr(facts, "gpu_capability", lambda device: (9, 0))
    operands, table = Operands([3, 5], dtype=torch.float32), torch.rand(5, requires_grad=True)
    want = [dense.attention(*row, lambda s, h, i, j: s * use(table, i, j)) for row in operands.each]
    got = njt.flex_attention(*operands.jagged, lambda s, b, h, i, j: s * use(table, i, j))
    operands.check([got], want, table)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("seed", range(6))
def test_varlen_options_through_flex(seed):
    with torch.no_grad():  # PyTorch has no backward on a CPU
        operands, options = dense.random_case(seed, [torch.float32])
    options |= {"max_scores": False, "softcap": 1.5}
    flex_only = choice.Choice("flex", ())
    with torch.no_grad(), mock.patch.object(choice, "choose", lambda *_: flex_only):
        operands.check_varlen(**options)


def test_a_captured_jagged_tensor_is_refused_with_a_way_out_that_works():
    operands, documents = (
        Operands([5, 4]),
        [torch.tensor([0, 0, 1, 1, 1]), torch.tensor([0, 1, 1, 2])],
    )
    ids = njt.nested_tensor(documents)
    with pytest.raises(NotImplementedError, match=r"values\[starts\[b\] \+ i\]"):
        njt.flex_attention(*operands.jagged, None, lambda b, h, i, j: ids[b, i] == ids[b, j])
    values, starts = ids.values(), ids.offsets()
    check(operands, None, lambda b, h, i, j: values[starts[b] + i] == values[starts[b] + j])


def test_dense_queries_over_keys_with_gaps():
    cache = torch.randn(2, 6, 2, 8, dtype=torch.float64, requires_grad=True)
    q = torch.randn(2, 2, 3, 8, dtype=torch.float64, requires_grad=True)
    k = njt.narrow(cache, 1, 1, torch.tensor([2, 5])).transpose(1, 2)
    got = njt.flex_attention(q, k, k, lambda s, b, h, i, j: s * (i - j))
    each = [cache[b, 1 : 1 + n].transpose(0, 1) for b, n in enumerate([2, 5])]
    want = [dense.attention(a, x, x, lambda s, h, i, j: s * (i - j))[0] for a, x in zip(q, each)]
    dense.assert_matches(list(got), want, [q, cache])


def test_a_batch_with_no_scores_gives_zeros():
    check(Operands([3, 0], [0, 2]), *MODS["both"])


def test_the_meta_device_gives_shapes():
    q, k, v = (x.to("meta") for x in Operands([3, 5], sizes=(8, 4)).jagged)
    out, aux = njt.flex_attention(q, k, v, *MODS["both"], return_aux=BOTH)
    assert out.shape == v.shape and aux.lse.shape == q.shape[:3]


def kernel_calls(monkeypatch):
    """The pattern of each forward call that reaches the C++ kernel."""
    calls, forward = [], fused.cpu.forward
    monkeypatch.setattr(
        fused.cpu, "forward", lambda *args: calls.append(args[-1]) or forward(*args)
    )
    return calls


DOCUMENTS = torch.arange(700) // 37
PREFIXES = torch.tensor([3, 0, 70, 2, 30, 1])
INTERVALS = {
    "causal": lambda b, h, i, j: i >= j,
    "strictly causal": lambda b, h, i, j: i > j,
    "window": lambda b, h, i, j: i.new_ones((), dtype=torch.bool) & (j <= i) & (j > i - 3),
    "both sides": lambda b, h, i, j: (i - j).abs() <= 2,
    "far ahead": lambda b, h, i, j: j > i + 15,
    "nothing": lambda b, h, i, j: (i > j) & (j > i),
    "chunks": lambda b, h, i, j: i // 5 >= j // 5,
    "steep": lambda b, h, i, j: i + i >= j,
    "by sequence": lambda b, h, i, j: i + b >= j,
    "prefix": lambda b, h, i, j: (i >= j) | (j < PREFIXES[b]),
    "documents": lambda b, h, i, j: (DOCUMENTS[i] == DOCUMENTS[j]) & (i >= j),
    "idle documents": lambda b, h, i, j: (DOCUMENTS[i] == DOCUMENTS[j]) & (DOCUMENTS[i] % 3 == 1),
}
NO_INTERVALS = {
    "dilated": lambda b, h, i, j: (i - j) % 2 == 0,
    "sinks": lambda b, h, i, j: (i - j).abs().lt(3) | (j < 2),
    "by head": lambda b, h, i, j: i - j <= h,
    "falling": lambda b, h, i, j: i + j < 20,
    "idle rows": lambda b, h, i, j: (i >= j) & (i % 4 != 2),
}
needs_kernels = pytest.mark.skipif(not native.available(), reason="needs the C++ kernels")


@needs_kernels
@pytest.mark.parametrize("name", INTERVALS | NO_INTERVALS)
def test_intervals_take_one_call_of_the_kernel_and_other_masks_go_by_tiles(name, monkeypatch):
    calls = kernel_calls(monkeypatch)
    check(Operands(Q_LENGTHS, K_LENGTHS), None, (INTERVALS | NO_INTERVALS)[name])
    if name in INTERVALS:
        assert [call.pair_bias for call in calls] == [None]
    else:
        assert calls and all(call.pair_bias is not None for call in calls)


@pytest.mark.parametrize("isa", ["reference", *native.instruction_sets()])
@pytest.mark.parametrize("name", ["strictly causal", "idle documents", "far ahead", "sinks"])
@pytest.mark.parametrize("heads", [(2, 2), (6, 2)], ids=str)
def test_masks_and_biases_where_the_kernel_splits_the_keys(isa, name, heads):
    operands = Operands([600, 1, 2, 30], [650, 40, 3, 530], heads, dtype=torch.float32)
    mask, table = (INTERVALS | NO_INTERVALS)[name], torch.randn(6, 9, requires_grad=True)
    with native.use(isa):
        check(operands, None, mask)
        check(operands, lambda s, b, h, i, j: s + table[h, (i - j) % 9], mask, leaves=[table])


@needs_kernels
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("score_mod", "is_bias"),
    [
        (lambda s, b, h, i, j: s, True),
        (lambda s, b, h, i, j: 1.5 + s, True),
        (lambda s, b, h, i, j: s - (h + 1) * (i - j).abs() / 8 + b, True),
        (lambda s, b, h, i, j: torch.where(i > j, s + j / 8, s - 1), True),
        (lambda s, b, h, i, j: s.where((i + j) % 3 > 0, -math.inf), True),
        (lambda s, b, h, i, j: s.masked_fill(i < j, -math.inf), True),
        (lambda s, b, h, i, j: s + s, False),
        (lambda s, b, h, i, j: 1 - s, False),
        (lambda s, b, h, i, j: j / 8 - s, False),
        (lambda s, b, h, i, j: torch.add(j / 8, s, alpha=2), False),
        (lambda s, b, h, i, j: torch.where(i > j, s, -3.0), False),
        (lambda s, b, h, i, j: torch.where(s > 0, s, -math.inf), False),
        (lambda s, b, h, i, j: s.masked_fill(i < j, 0.0), False),
        (lambda s, b, h, i, j: (s + 1).mul_(2), False),
    ],
)
def test_only_a_score_mod_that_adds_a_bias_takes_the_kernel(score_mod, is_bias, dtype, monkeypatch):
    calls = kernel_calls(monkeypatch)
    check(Operands([7, 0, 40, 33], [9, 2, 35, 36], dtype=dtype), score_mod)
    assert bool(calls) == is_bias


def test_any_score_mod_keeps_to_the_intervals():
    check(Operands([300, 5, 290]), lambda s, b, h, i, j: s.tanh(), INTERVALS["idle documents"])


def test_intervals_are_searched_once_and_never_stale(monkeypatch):
    searches, search = [], intervals._by_search
    monkeypatch.setattr(intervals, "_by_search", lambda *a: searches.append(1) or search(*a))
    operands, prefixes = Operands([9, 6]), torch.tensor([4, 2])

    def mask(extra):
        return lambda b, h, i, j: (i >= j) | (j < prefixes[b] + extra)

    check(operands, None, mask(0))
    check(operands, None, mask(0))
    assert len(searches) == 1
    check(operands, None, mask(1))
    prefixes.numpy()[0] = 7  # which no version counter sees
    check(operands, None, mask(1))
    check(Operands([6, 9]), None, mask(1))
    assert len(searches) == 4


def test_the_output_may_be_changed_in_place():
    operands = Operands([4, 7])
    out = njt.flex_attention(*operands.jagged, *MODS["causal"]).add_(1)
    operands.check([out], [(row[0] + 1,) for row in reference(operands, *MODS["causal"])])


def test_the_functions_may_change_their_arguments_in_place():
    gain = torch.randn(2, dtype=torch.float64, requires_grad=True)

    def score_mod(s, b, h, i, j):
        j += 3
        s *= gain[h]
        s += j % 5
        return s

    def mask_mod(b, h, i, j):
        j <<= 1
        return (i + j) % 3 > 0

    operands = Operands([300, 7, 40])
    want = reference(
        operands,
        lambda s, b, h, i, j: s * gain[h] + (j + 3) % 5,
        lambda b, h, i, j: (i + 2 * j) % 3 > 0,
    )
    operands.check([njt.flex_attention(*operands.jagged, score_mod, mask_mod)], want, gain)
