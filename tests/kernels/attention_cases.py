"""Dense attention in float64 on each sequence, and the cases that are compared with it."""

import itertools
import math

import torch

from njt.kernels import attention as kernels
from njt.kernels.common import native

KERNELS = [*native.instruction_sets(), "reference"]
if "avx512_bf16" in KERNELS:  # it runs the other's code for all but tiles of bfloat16
    KERNELS.remove("avx512")
# Relative to the largest expected value. Outputs are rounded once, and backward reads them.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)])


def with_keywords(kernel):
    """`kernel`, taking its options as `dense` does."""

    def call(*args, window=(-1, -1), **keywords):
        names = "q k v q_offsets k_offsets k_lengths alibi_slopes key_bias pair_bias".split()
        tensors = {name: value for name, value in keywords.items() if name in names}
        options = {name: value for name, value in keywords.items() if name not in names}
        options = kernels.Options(left=window[0], right=window[1], **options)
        return kernel(*args, options=options, **tensors)

    return call


attention = with_keywords(kernels.attention)
attention_qkvpacked = with_keywords(kernels.attention_qkvpacked)
differentiable_attention = with_keywords(kernels.differentiable_attention)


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
