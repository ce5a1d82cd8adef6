"""Attention, as a function and inside PyTorch's stock transformer modules."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import njt
from opinfo.batches import MISMATCH, NONEMPTY_STORAGES, STORAGES, Batch
from opinfo.entry import FLOATS, WIDE_FLOATS, Op, Skip
from opinfo.operands import B, J, K, Storage
from opinfo.references import each_sequence
from opinfo.sample import Sample, call
from opinfo.variants import as_given

TOKENS = (B, J, 8)
FUNCTION: dict[str, Any] = {"dtypes": WIDE_FLOATS, "layouts": STORAGES}
FAST_PATH = Skip(
    "the dense layer's fused path overlooks CPU autocast, so its dtype is not its usual one",
    r"Encoder\w*\(\)\.eval.*float32",
    ("autocast",),
)
MODULE: dict[str, Any] = {"call": as_given, "dtypes": WIDE_FLOATS, "layouts": NONEMPTY_STORAGES}
FUSED: dict[str, Any] = {
    "dtypes": WIDE_FLOATS[:1],
    "layouts": NONEMPTY_STORAGES,
    "differentiable": False,
}


def qkv(b: Batch, keys: Any = None, heads: int = 2, shared: int = 2, width: int = 4) -> list[Any]:
    return [
        b.jagged((B, heads, J, 4)),
        b.other((B, shared, J, 4), lengths=keys),
        b.jagged((B, shared, J, width), lengths=keys),
    ]


def sdpa(b: Batch) -> Iterator[Sample]:
    yield call(*qkv(b))
    yield call(*qkv(b), is_causal=True)
    yield call(*qkv(b, b.other_lengths), scale=0.3)
    yield call(*qkv(b, b.other_lengths), is_causal=True)
    if b.thorough:
        yield call(*qkv(b, heads=6), enable_gqa=True)
        yield call(*qkv(b, width=7))
        x = b.jagged(TOKENS)
        yield call(x, x, x).labelled("no head dim")
        keep = b.each(lambda n: (torch.arange(n) % 2 == 0).view(1, 1, n), dim=3)
        yield call(*qkv(b), attn_mask=keep)
        yield call(*qkv(b), attn_mask=b.jagged((B, 2, 1, J), grad=False))
        bias = b.jagged((B, 2, J, K), storage=Storage(), grad=False)
        yield call(*qkv(b, b.other_lengths), attn_mask=bias)
        q, k, v = qkv(b)
        yield call(b.dense((B, 2, 3, 4)), k, v).labelled("dense queries")
        yield call(q, b.dense((B, 2, 3, 4)), b.dense((B, 2, 3, 4))).labelled("dense keys")
        long = [b.jagged((B, 1, J, 24), lengths=(1, 131, 40)) for _ in range(3)]
        yield call(*long, is_causal=True).labelled("long")
    if b.plain:
        q, k, _ = qkv(b)
        yield call(q, k, b.mismatched((B, 2, J, 4))).raises(MISMATCH)
        yield call(*qkv(b, heads=6)).raises()


def sdpa_by_math(*args: Any, **kwargs: Any) -> Any:
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def plain_attention(
    q: Any, k: Any, v: Any, causal: bool = False, scale: Any = None, softcap: Any = None
) -> Any:
    k, v = (t.repeat_interleave(q.size(1) // t.size(1), 1) for t in (k, v))
    scores = q @ k.mT * (scale or q.size(-1) ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ v


def by(dense_twin: Any) -> Any:
    """A reference for njt's own functions, which take no dense input."""
    return lambda op, args, kwargs: each_sequence(dense_twin, args, kwargs)


def varlen(b: Batch) -> Iterator[Sample]:
    yield call(*qkv(b)).using(by(plain_attention))
    yield call(*qkv(b, b.other_lengths), causal=True, scale=0.3).using(by(plain_attention))
    yield call(*qkv(b, heads=4), softcap=1.5).using(by(plain_attention))


def qkvpacked(b: Batch) -> Iterator[Sample]:
    def dense_twin(packed: Any, **kwargs: Any) -> Any:
        return plain_attention(*packed.transpose(1, 3).unbind(2), **kwargs).transpose(1, 2)

    for causal in (False, True):
        yield call(b.jagged((B, J, 3, 2, 4)), causal=causal).using(by(dense_twin))


def multihead(b: Batch) -> Iterator[Sample]:
    def layer(**options: Any) -> nn.Module:
        return nn.MultiheadAttention(8, 2, batch_first=True, dtype=b.dtype, **options)

    x, memory = b.jagged(TOKENS), b.other(TOKENS, lengths=b.other_lengths)
    yield call(layer(), x, x, x, need_weights=False)
    yield call(layer().eval(), x, x, x, need_weights=False)
    yield call(layer(), x, memory, memory, need_weights=False)
    if b.thorough:
        yield call(layer(), x, memory, memory)
        narrow = b.other((B, J, 3), lengths=b.other_lengths)
        yield call(layer(vdim=3, bias=False), x, memory, narrow, need_weights=False)


def layer_options(b: Batch) -> dict[str, Any]:
    return {"dropout": 0.0, "batch_first": True, "norm_first": not b.plain, "dtype": b.dtype}


def encoder(b: Batch) -> Iterator[Sample]:
    layer = nn.TransformerEncoderLayer(8, 2, 16, **layer_options(b))
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=b.plain)
    yield call(model.train(b.thorough), b.jagged(TOKENS))


def decoder(b: Batch) -> Iterator[Sample]:
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16, **layer_options(b)), 1)
    yield call(model.train(b.thorough), b.jagged(TOKENS), b.other(TOKENS, lengths=b.other_lengths))


def fused_attention(b: Batch) -> Iterator[Sample]:
    """Only a stock module in a compiled graph may call this, since it drops `is_causal`."""
    x, weights = b.jagged(TOKENS), map(b.dense, [(24, 8), (24,), (8, 8), (8,)])
    yield call(x, x, x, 8, 2, *weights, need_weights=False).raises("no rule")


def fused_encoder_layer(b: Batch) -> Iterator[Sample]:
    """It drops `is_causal` too, so only a stock module in a compiled graph may call it."""
    attention = map(b.dense, [(24, 8), (24,), (8, 8), (8,)])
    norms_and_linears = map(b.dense, [*[(8,)] * 4, (16, 8), (16,), (8, 16), (8,)])
    sample = call(b.jagged(TOKENS), 8, 2, *attention, True, True, 1e-5, *norms_and_linears)
    yield sample.raises("no rule")


def inference(b: Batch) -> Iterator[Sample]:
    """Compiled, these reach the two fused ops above."""
    x = b.jagged(TOKENS)
    yield call(nn.TransformerEncoderLayer(8, 2, 16, **layer_options(b)).eval(), x)
    attention = nn.MultiheadAttention(8, 2, batch_first=True, dtype=b.dtype)
    yield call(attention.eval(), x, x, x, need_weights=False)


def left_aligned(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(TOKENS), b.each(lambda n: torch.arange(n) < 2, dim=1))
    late = b.each(lambda n: torch.arange(n) > 0, dim=1)
    yield call(b.jagged(TOKENS), late).gives(lambda x, mask: False)


FUSED_ONCE = Skip(
    "the fused kernel has no second derivative: use `sdpa_kernel(SDPBackend.MATH)`",
    modes=("double_backward",),
)

OPS = [
    Op("scaled_dot_product_attention", sdpa, dtypes=FLOATS, layouts=STORAGES, marks=[FUSED_ONCE]),
    Op("", sdpa, title="attention on the math backend", call=sdpa_by_math, **FUNCTION,
       note="under `sdpa_kernel(SDPBackend.MATH)`, which allows double backward"),
    Op("varlen_attention", varlen, title="njt.varlen_attention", call=njt.varlen_attention,
       marks=[FUSED_ONCE], **FUNCTION),
    Op("varlen_attention_qkvpacked", qkvpacked, title="njt.varlen_attention_qkvpacked",
       call=njt.varlen_attention_qkvpacked, marks=[FUSED_ONCE], **FUNCTION),
    Op("multi_head_attention_forward", multihead, title="nn.MultiheadAttention", **MODULE),
    Op("_native_multi_head_attention", fused_attention, **FUSED),
    Op("_transformer_encoder_layer_fwd", fused_encoder_layer, **FUSED),
    Op("_nested_tensor_from_mask_left_aligned", left_aligned, **FUSED),
    Op("", encoder, title="nn.TransformerEncoder", marks=[FAST_PATH], **MODULE),
    Op("", inference, title="stock attention in inference", differentiable=False, marks=[FAST_PATH],
       **MODULE),
    Op("", decoder, title="nn.TransformerDecoder", **MODULE),
]  # fmt: skip
