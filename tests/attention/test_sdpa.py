"""F.scaled_dot_product_attention, against the same function on each sequence."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import njt
from tests.attention import dense
from tests.attention.dense import Operands

sdpa = F.scaled_dot_product_attention
Q_LENGTHS, K_LENGTHS = [5, 0, 1, 21, 3], [9, 2, 6, 12, 0]


def on_one(q, k, v, attn_mask=None, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return (sdpa(q.double(), k.double(), v.double(), attn_mask, **options),)


@pytest.mark.parametrize("k_lengths", [None, K_LENGTHS], ids=["self", "cross"])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.9}], ids=str)
@pytest.mark.parametrize("dtype", dense.TOLERANCE, ids=str)
def test_options_and_dtypes(k_lengths, options, dtype):
    operands = Operands(Q_LENGTHS, k_lengths, sizes=(8, 3), dtype=dtype)
    want = [on_one(*row, **options) for row in operands.each]
    operands.check([sdpa(*operands.jagged, **options)], want)


@pytest.mark.parametrize(
    ("shapes", "gqa"),
    [
        (((), (), ()), False),
        (((6,), (2,), (2,)), True),
        (((6,), (2,), (3,)), True),
        (((3,), (1,), (1,)), False),
        (((1,), (3,), (3,)), False),
        (((1,), (1,), (3,)), False),
        (((2, 3), (2, 3), (2, 3)), False),
        (((2, 3), (1, 3), (2, 1)), False),
        (((2, 4), (2, 2), (1, 2)), True),
    ],
    ids=str,
)
def test_dims_between_the_batch_and_the_sequence_broadcast(shapes, gqa):
    lengths = [4, 1, 6], [2, 5, 3], [2, 5, 3]
    lists = [dense.sequences(n, *shape, 4) for n, shape in zip(lengths, shapes)]
    got = sdpa(*(njt.as_nested_tensor(ts).movedim(1, -2) for ts in lists), enable_gqa=gqa)
    want = [on_one(*(t.movedim(0, -2) for t in row), enable_gqa=gqa)[0] for row in zip(*lists)]
    dense.assert_matches(got.unbind(), want, [t for ts in lists for t in ts])


@pytest.mark.parametrize("leading", [(5, 2), (1, 2), (2,), ()], ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_dense_queries_and_dense_keys(leading, is_causal):
    operands = Operands(Q_LENGTHS)
    x = torch.randn(*leading, 4, 8, dtype=torch.float64, requires_grad=True)
    each, (q, k, v) = x.expand(5, 2, 4, 8), operands.jagged
    pooled = sdpa(x, k, v, is_causal=is_causal)
    assert type(pooled) is torch.Tensor
    want = [on_one(a, *row[1:], is_causal=is_causal) for a, row in zip(each, operands.each)]
    operands.check([pooled], want, x)
    want = [on_one(row[0], a, a, is_causal=is_causal) for a, row in zip(each, operands.each)]
    operands.check([sdpa(q, x, x, is_causal=is_causal)], want, x)


def test_attention_across_a_regular_dim_treats_the_ragged_one_as_a_batch():
    operands = Operands([3, 0, 4], heads=(5, 5))
    got = sdpa(*(t.transpose(1, 2) for t in operands.jagged), is_causal=True)
    want = [on_one(*(t.transpose(0, 1) for t in row), is_causal=True) for row in operands.each]
    operands.check([got], want)


def mask_cases(q, k, v):
    """Masks made of the operands, so that the same code makes them for one sequence."""
    pairs = q[..., 1:3] @ v[..., :2].mT
    return {
        "key": k[..., :1].mT,
        "key, all heads": k[..., :1, :, :1].mT,
        "query": q[..., :1],
        "pair": pairs,
        "pair, all heads": pairs[..., :1, :, :],
        "pair, transposed": (v[..., :2] @ q[..., 1:3].mT).mT,
    }


def as_kind(mask, kind):
    if kind == "bool":
        return mask > 0.3
    return mask.masked_fill(mask < -0.3, -math.inf)


@pytest.mark.parametrize("kind", ["bool", "additive"])
@pytest.mark.parametrize("name", mask_cases(*torch.zeros(3, 1, 1, 3)))
@pytest.mark.parametrize("k_lengths", [None, K_LENGTHS], ids=["self", "cross"])
def test_jagged_masks(kind, name, k_lengths):
    def attend(function, q, k, v):
        return function(q, k, v, as_kind(mask_cases(q, k, v)[name], kind))

    operands = Operands(Q_LENGTHS, k_lengths)
    want = [attend(on_one, *row) for row in operands.each]
    operands.check([attend(sdpa, *operands.jagged)], want)


@pytest.mark.parametrize("kind", ["bool", "additive"])
@pytest.mark.parametrize("dense_side", ["queries", "keys"])
@pytest.mark.parametrize("name", ["key", "query", "pair"])
def test_masks_with_one_dense_side(kind, dense_side, name):
    operands = Operands(Q_LENGTHS)
    x = torch.randn(5, 2, 4, 8, dtype=torch.float64, requires_grad=True)

    def attend(function, x, q, k, v):
        q, k, v = (x, k, v) if dense_side == "queries" else (q, x, x)
        mask = {"key": k[..., :1].mT, "query": q[..., :1], "pair": q[..., 1:3] @ v[..., :2].mT}
        return function(q, k, v, as_kind(mask[name], kind))

    want = [attend(on_one, a, *row) for a, row in zip(x, operands.each)]
    operands.check([attend(sdpa, x, *operands.jagged)], want, x)


@pytest.mark.parametrize("shape", [(5, 2, 1, 1), (2, 1, 1), (1, 1)], ids=str)
def test_a_dense_mask_switches_whole_heads_or_sequences(shape):
    operands, mask = Operands(Q_LENGTHS), torch.rand(shape) > 0.4
    want = [on_one(*row, m) for row, m in zip(operands.each, mask.expand(5, 2, 1, 1))]
    operands.check([sdpa(*operands.jagged, mask)], want)


@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 3), (4, 1, 3, 3), (4, 2, 3, 3)])
def test_a_dense_mask_of_pairs_serves_sequences_of_its_length(shape):
    operands, mask = Operands([3] * 4), torch.rand(shape) > 0.4
    want = [on_one(*row, m) for row, m in zip(operands.each, mask.expand(4, 2, 3, 3))]
    operands.check([sdpa(*operands.jagged, mask)], want)


def test_a_key_mask_can_be_combined_with_is_causal():
    operands = Operands([6, 3, 9])
    q, k, v = operands.jagged
    want = [
        on_one(q, k, v, (k[..., :1].mT > 0) & torch.ones(len(q[0]), len(q[0])).tril().bool())
        for q, k, v in operands.each
    ]
    operands.check([sdpa(q, k, v, k[..., :1].mT > 0, is_causal=True)], want)


def test_operands_with_gaps_full_of_nan():
    padded = torch.randn(3, 7, 2, 4, dtype=torch.float64)
    starts, lengths = [1, 0, 4], [3, 7, 2]
    for b, (start, n) in enumerate(zip(starts, lengths)):
        padded[b, :start] = padded[b, start + n :] = math.nan
    padded.requires_grad_()
    x = njt.narrow(padded, 1, torch.tensor(starts), torch.tensor(lengths)).transpose(1, 2)
    each = [row[s : s + n].transpose(0, 1) for row, s, n in zip(padded, starts, lengths)]
    want = [on_one(t, t, t, t[..., :1].mT)[0] for t in each]
    dense.assert_matches(sdpa(x, x, x, x[..., :1].mT).unbind(), want, [padded])


def test_autocast_casts_as_it_does_for_dense():
    operands = Operands([5, 2], dtype=torch.float32)
    q, k, v = operands.jagged
    with torch.autocast("cpu", torch.bfloat16):
        got = sdpa(q, k.bfloat16(), v, k[..., :1].mT)
        assert got.dtype == sdpa(*operands.each[0]).dtype == torch.bfloat16
        assert sdpa(q.double(), k.double(), v.double()).dtype == torch.float64
    want = [on_one(q, k, v, k[..., :1].mT.double())[0] for q, k, v in operands.each]
    dense.assert_matches(got.unbind(), want, operands.leaves, torch.bfloat16)


def test_dropout_of_one_drops_everything():
    assert not sdpa(*Operands([5, 2]).jagged, dropout_p=1.0).values().any()


def test_the_math_backend_can_be_differentiated_twice():
    operands = Operands([4, 0, 3], [2, 3, 5])

    def gradients(outs):
        loss = sum(out.square().sum() for out in outs)
        return torch.autograd.grad(loss, operands.leaves, create_graph=True)

    with sdpa_kernel(SDPBackend.MATH):
        got = gradients(sdpa(*operands.jagged, is_causal=True).unbind())
    want = gradients([on_one(*row, is_causal=True)[0] for row in operands.each])
    dense.assert_matches(got, want, operands.leaves)


def test_the_output_merges_its_heads_without_a_copy():
    out = sdpa(*Operands([5, 2]).jagged).transpose(1, 2)
    assert out.is_contiguous()


@pytest.mark.parametrize("name", ["key", "pair"])
def test_compiled_with_a_mask(name):
    def attend(function, q, k, v):
        mask = k[..., :1].mT if name == "key" else q[..., 1:3] @ v[..., :2].mT
        return function(q, k, v, mask)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    operands = Operands(Q_LENGTHS, K_LENGTHS)
    operands.check([compiled(sdpa, *operands.jagged)], [attend(on_one, *r) for r in operands.each])


def test_bad_operands_are_named():
    q, k, v = Operands([2, 3], [4, 1], heads=(4, 2)).jagged
    other = Operands([4, 2]).jagged[0]
    cases = [
        ((q, k, v), {}, "enable_gqa"),
        ((k, k, other), {}, "sequence 1"),
        ((k, k, v.float()), {}, "dtype"),
        ((k, k[..., :4], v), {}, "last dim"),
        ((k, k, torch.zeros(2, 2, 4, 8).double()), {}, "key and value"),
        ((Operands([1, 2, 3]).jagged[0], k, v), {}, "sequences"),
        ((k.mT, k.mT, v.mT), {}, "ragged"),
        ((k, k, v, torch.ones(4, 4).bool()), {}, "attn_mask"),
        ((k, k, v, other[..., :1].mT), {}, "sequence 1"),
        ((k, k, v, k[..., :1].mT.long()), {}, "attn_mask"),
    ]
    for args, kwargs, message in cases:
        with pytest.raises((RuntimeError, ValueError, NotImplementedError), match=message):
            sdpa(*args, **kwargs)
