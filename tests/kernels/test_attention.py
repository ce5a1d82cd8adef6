"""Every backend of the attention kernel against float64 dense attention on each sequence."""

import itertools
import math
import random

import pytest
import torch

from njt.kernels import native
from njt.kernels.attention import attention, attention_qkvpacked, differentiable_attention

KERNELS = [*native.instruction_sets(), "reference"]
# Relative to the largest expected value. Outputs are rounded once, and backward reads them.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@pytest.fixture(params=[*KERNELS, "differentiable"])
def attend(request):
    torch.manual_seed(0)
    if request.param == "differentiable":
        yield differentiable_attention
    else:
        with native.use(request.param):
            yield attention


@pytest.fixture(params=KERNELS)
def kernel(request):
    torch.manual_seed(0)
    with native.use(request.param):
        yield


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)])


def dense(
    q, k, v, q_offsets, k_offsets, *, k_lengths=None, factors=None, pair_bias=None, **options
):
    """The output, lse and max_scores. `factors` (Tq, H, longest Lk) stands for dropout."""
    left, right = options.get("window", (-1, -1))
    heads, results, cell = q.shape[1], [], 0
    for b in range(len(q_offsets) - 1):
        rows, start = slice(q_offsets[b], q_offsets[b + 1]), k_offsets[b]
        keys = slice(start, k_offsets[b + 1] if k_lengths is None else start + k_lengths[b])
        keyed = [x[keys].repeat_interleave(heads // x.shape[1], 1) for x in (k, v)]
        scores = torch.einsum("ihd,jhd->hij", q[rows], keyed[0])
        scores = scores * options.get("scale", max(q.shape[2], 1) ** -0.5)
        _, height, width = scores.shape
        i, j = torch.arange(height)[:, None], torch.arange(width)
        if options.get("bottom_right"):
            i = i + width - height
        if cap := options.get("softcap"):
            scores = cap * torch.tanh(scores / cap)
        if (slopes := options.get("alibi_slopes")) is not None:
            scores = scores - (slopes[b] if slopes.ndim == 2 else slopes)[:, None, None] * abs(
                i - j
            )
        if (bias := options.get("key_bias")) is not None:
            scores = scores + bias[keys].T[:, None]
        if pair_bias is not None:
            scores = scores + pair_bias[:, cell : cell + height * width].unflatten(
                1, (height, width)
            )
            cell += height * width
        hidden = ((j < i - left) & (left >= 0)) | ((j > i + right) & (right >= 0))
        scores = scores.masked_fill(hidden, -math.inf)
        blind = (scores == -math.inf).all(-1)
        finite = scores.masked_fill(blind[..., None], 0)
        weights = finite.softmax(-1).masked_fill(blind[..., None], 0)
        if factors is not None:
            weights = weights * factors[rows, :, :width].transpose(0, 1)
        out = torch.einsum("hij,jhd->ihd", weights, keyed[1])
        highest = torch.nn.functional.pad(scores, (0, 1), value=-math.inf).amax(-1)
        results.append((out, finite.logsumexp(-1).masked_fill(blind, -math.inf).T, highest.T))
    return [torch.cat(parts) for parts in zip(*results)]


def dropout_factors(attend, q, k, q_offsets, k_offsets, k_lengths, p, seed):
    """Reads the mask off a call with equal scores whose values mark their positions."""
    lengths = k_offsets.diff() if k_lengths is None else k_lengths
    v = torch.zeros(*k.shape[:2], max(lengths.tolist()))
    for start, length in zip(k_offsets, lengths):
        v[start : start + length, :, :length] = torch.eye(length)[:, None]
    torch.manual_seed(seed)
    blank = [torch.zeros(*x.shape[:2], 1) for x in (q, k)]
    out = attend(*blank, v, q_offsets, k_offsets, k_lengths=k_lengths, dropout_p=p)[0]
    return (out != 0).double() / (1 - p)


def assert_close(actual, expected, dtype, name=""):
    finite = expected[expected.isfinite()]
    size = max(1, finite.abs().max().item()) if finite.numel() else 1
    torch.testing.assert_close(
        actual.double(),
        expected,
        rtol=0,
        atol=TOLERANCE[dtype] * size,
        equal_nan=True,
        msg=lambda text: f"{name}: {text}",
    )


LAYOUTS = {
    "contiguous": lambda x: x,
    "heads first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "features first": lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    "sliced": lambda x: torch.cat([x * math.nan, x, x * math.nan], 2).tensor_split(3, 2)[1],
}


def check(
    attend,
    q_lengths=(5, 0, 70, 1, 19, 2, 133),
    k_lengths=None,
    *,
    heads=(2, 2),
    sizes=(20, 20),
    dtype=torch.float32,
    layout="contiguous",
    gaps=False,
    slopes=None,
    bias=None,
    **options,
):
    """Compares the three results and every gradient, which flow from the output and from lse."""
    k_lengths = q_lengths if k_lengths is None else k_lengths
    q_offsets = offsets_of(q_lengths)
    k_offsets = offsets_of(length + 3 * gaps for length in k_lengths) + 2 * gaps
    rows, keys = sum(q_lengths), int(k_offsets[-1]) + gaps
    shapes = (rows, heads[0], sizes[0]), (keys, heads[1], sizes[0]), (keys, heads[1], sizes[1])
    leaves = {name: torch.randn(shape).to(dtype) for name, shape in zip("qkv", shapes)}
    if bias is not None:
        values = torch.randn(keys, heads[0] if bias == "per head" else 1)
        leaves["key_bias"] = values.masked_fill(torch.rand_like(values) < 0.3, -math.inf).to(dtype)
    if gaps:
        options["k_lengths"] = torch.tensor(k_lengths)
        unused = torch.ones(keys, dtype=torch.bool)
        for start, length in zip(k_offsets, k_lengths):
            unused[start : start + length] = False
        for name in leaves.keys() - {"q"}:
            leaves[name][unused] = math.nan
    if slopes is not None:
        shape = (len(q_lengths), heads[0]) if slopes == "per sequence" else (heads[0],)
        options["alibi_slopes"] = torch.randint(1, 16, shape) / 64
    options |= {"q_offsets": q_offsets, "k_offsets": k_offsets}
    factors = None
    if p := options.get("dropout_p"):
        where = q_offsets, k_offsets, options.get("k_lengths")
        factors = dropout_factors(attend, leaves["q"], leaves["k"], *where, p, seed=7)

    exact = {name: x.detach().double().requires_grad_() for name, x in leaves.items()}
    expected = dense(**exact, **options, factors=factors)
    leaves |= {name: LAYOUTS[layout](leaves[name]) for name in "qkv"}
    for leaf in leaves.values():
        leaf.requires_grad_()
    incoming = [torch.randn(x.shape).to(dtype) for x in expected[:2]]
    torch.manual_seed(7)
    actual = attend(**leaves, **options, want_lse=True, want_max_scores=True)

    accumulator = torch.promote_types(dtype, torch.float32)
    assert [x.dtype for x in actual] == [dtype, accumulator, accumulator]
    assert actual[0].is_contiguous() and not actual[2].requires_grad
    for name, got, want in zip(("out", "lse", "max_scores"), actual, expected):
        assert_close(got, want, got.dtype, name)
    flowing = [LAYOUTS[layout](incoming[0]), incoming[1].to(accumulator)]
    grads = torch.autograd.grad(actual[:2], list(leaves.values()), flowing)
    wanted = torch.autograd.grad(expected[:2], list(exact.values()), [x.double() for x in incoming])
    for name, got, want in zip(leaves, grads, wanted):
        assert got.dtype is dtype
        assert_close(got, want, dtype, f"gradient of {name}")


CROSS = {"q_lengths": (3, 0, 90, 1, 7, 40, 2), "k_lengths": (150, 4, 21, 77, 0, 40, 1)}
DECODING = {"q_lengths": (1, 1, 1, 1, 1), "k_lengths": (301, 1, 0, 17, 64), "bottom_right": True}
OPTIONS = {
    "plain": {},
    "causal": {"window": (-1, 0)},
    "scale": {"scale": -0.37},
    "zero scale": {"scale": 0.0, "window": (-1, 0)},
    "window": {"window": (9, 3)},
    "left window": {"window": (40, -1)},
    "diagonal": {"window": (0, 0)},
    "huge window": {"window": (2**40, 2**62)},
    "softcap": {"softcap": 1.5},
    "slopes": {"slopes": "per head"},
    "slopes per sequence": {"slopes": "per sequence", **CROSS, "bottom_right": True},
    "bias": {"bias": "per head"},
    "shared bias": {"bias": "shared", "window": (-1, 0)},
    "dropout": {"dropout_p": 0.3},
    "cross": CROSS,
    "cross causal": {**CROSS, "window": (-1, 0)},
    "cross window": {**CROSS, "window": (2, 0)},
    "bottom right": {**CROSS, "window": (-1, 0), "bottom_right": True},
    "gaps": {**CROSS, "gaps": True, "bias": "shared"},
    "grouped heads": {"heads": (6, 2)},
    "one key head": {"heads": (3, 1), "bias": "per head"},
    "value size": {"sizes": (7, 83)},
    "tiny sequences": {
        "q_lengths": (1, 2, 3, 4, 0, 4, 1, 5, 2),
        "heads": (4, 4),
        "sizes": (32, 32),
    },
    "decoding": {**DECODING, "gaps": True, "window": (-1, 0)},
    "grouped decoding": {**DECODING, "heads": (8, 2), "window": (100, 0), "slopes": "per head"},
    "long": {"q_lengths": (1100,), "heads": (1, 1), "sizes": (16, 16)},
    "long causal": {"q_lengths": (1100, 3), "heads": (1, 1), "sizes": (8, 8), "window": (-1, 0)},
    **{name: {"layout": name, "sizes": (32, 19)} for name in list(LAYOUTS)[1:]},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_matches_dense(attend, name):
    check(attend, **OPTIONS[name])


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("size", [1, 16, 33, 64, 256])
def test_each_dtype_and_head_size_matches_dense(attend, dtype, size):
    check(attend, (67, 3, 1, 18), sizes=(size, size), dtype=dtype, window=(-1, 0))


def random_case(seed):
    rng = random.Random(seed)
    count, kv_heads = rng.randint(1, 5), rng.randint(1, 3)

    def lengths():
        return [rng.randint(0, rng.choice([1, 4, 20, 70, 200])) for _ in range(count)]

    def sometimes(value, otherwise=None):
        return value if rng.random() < 0.35 else otherwise

    size = rng.choice([3, 16, 24, 32, 65])
    return {
        "q_lengths": lengths(),
        "k_lengths": sometimes(None, lengths()),
        "heads": (kv_heads * rng.choice([1, 1, 2, 5]), kv_heads),
        "sizes": (size, sometimes(rng.randint(1, 70), size)),
        "dtype": rng.choice([torch.float32, *TOLERANCE]),
        "layout": sometimes(rng.choice(list(LAYOUTS)), "contiguous"),
        "gaps": sometimes(True, False),
        "slopes": sometimes(rng.choice(["per head", "per sequence"])),
        "bias": sometimes(rng.choice(["per head", "shared"])),
        "window": (sometimes(rng.randint(0, 90), -1), rng.choice([-1, 0, rng.randint(1, 40)])),
        "bottom_right": sometimes(True, False),
        "softcap": sometimes(2.0, 0.0),
        "dropout_p": sometimes(0.25, 0.0),
    }


@pytest.mark.parametrize("seed", range(40))
def test_random_combinations_match_dense(attend, seed):
    check(attend, **random_case(seed))


def test_packed_operands_match_dense(kernel):
    offsets, options = offsets_of([37, 0, 2, 90]), {"window": (20, 0), "softcap": 3.0}
    qkv = torch.randn(129, 3, 2, 24, requires_grad=True)
    bias = torch.randn(129, 2, requires_grad=True)
    exact = [x.detach().double().requires_grad_() for x in (qkv, bias)]
    out = attention_qkvpacked(qkv, offsets, key_bias=bias, **options)[0]
    expected = dense(*exact[0].unbind(1), offsets, offsets, key_bias=exact[1], **options)[0]
    incoming = torch.randn_like(out)
    assert_close(out, expected, torch.float32)
    grads = torch.autograd.grad(out, (qkv, bias), incoming)
    for got, want in zip(grads, torch.autograd.grad(expected, exact, incoming.double())):
        assert_close(got, want, torch.float32)
