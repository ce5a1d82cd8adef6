"""`varlen_attention` and its relatives: attention with the options that SDPA lacks.

Each public function checks its options in code that Dynamo can follow, and then hands plain
arguments to a graph op.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from njt.attention.call import Call
from njt.attention.choice import Choice, attend, explain
from njt.attention.operands import Operands, pack_operands
from njt.attention.pages import pack_paged_operands
from njt.attention.sdpa import check_dropout, masked_call
from njt.attention.statistics import AuxOutput, AuxRequest, requested, with_aux
from njt.core.autograd.link import to_packed, wrap
from njt.core.compile.graph_op import graph_op
from njt.core.errors import explaining
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor
from njt.kernels.attention.options import SCHEMA, Options
from njt.kernels.common.dtypes import autocast_operand

Causal = bool | Literal["top_left", "bottom_right"]
Window = tuple[int | None, int | None]


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: Causal = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    return_aux: AuxRequest | None = None,
    sinks: Tensor | None = None,
    page_table: Tensor | None = None,
    key_lengths: Any = None,
) -> Tensor | tuple[Tensor, AuxOutput]:
    """Compute attention within each sequence. A query that sees no key gives zeros.

    Args:
        q: Queries, of shape `(B, H, j, D)`. They may be dense.
        k: Keys, of shape `(B, Hkv, j', D)`, where `Hkv` divides `H`.
        v: Values, of shape `(B, Hkv, j', Dv)`. Keys and values may both be dense.
        causal: True or "top_left" hides later keys, and lines up the first query with the first
            key. "bottom_right" lines up the last ones, as decoding needs. The same alignment
            holds for `window` and `alibi_slopes`.
        scale: The factor on `q . k`. The default is `1 / sqrt(D)`.
        window: `(left, right)`. Query `i` sees keys `i - left` to `i + right`, both included.
            None or -1 means no limit on that side.
        softcap: Each score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: `(H,)` or `(B, H)`. `slope * |i - j|` is subtracted from each score, after
            the soft cap. Slopes that require grad send the call to the slow math backend.
        dropout_p: The chance of dropping each weight. It applies even outside training, and
            follows `torch.manual_seed`. Different backends draw different masks.
        return_aux: If given, the result is `(out, AuxOutput)`.
        sinks: `(H,)`. One more score in every row's softmax, whose value vector is zero.
        page_table: `(B, pages)` integers. `k` and `v` are then dense pools of shape
            `(all pages, page size, Hkv, D)`. Each row lists a sequence's pages, in order.
        key_lengths: With `page_table`, each sequence's number of keys. Keep it on the CPU, so that
            the host does not wait for a GPU.

    Returns:
        A tensor of shape `(B, H, j, Dv)`, which is dense if `q` is.

    Examples:
        >>> q = njt.nested_tensor([torch.randn(2, n, 8) for n in (3, 500)], jagged_dim=2)
        >>> njt.varlen_attention(q, q, q, causal=True, window=(128, 0)).shape == q.shape
        True
    """
    options = _options(causal, scale, window, softcap, dropout_p, return_aux)
    if key_lengths is not None and not isinstance(key_lengths, Tensor):
        key_lengths = torch.as_tensor(key_lengths, device="cpu")
    results = _separate(q, k, v, alibi_slopes, sinks, page_table, key_lengths, *options)
    return with_aux(results, return_aux)


def varlen_attention_qkvpacked(
    qkv: Tensor,
    *,
    causal: Causal = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    return_aux: AuxRequest | None = None,
    sinks: Tensor | None = None,
) -> Tensor | tuple[Tensor, AuxOutput]:
    """Compute self-attention on a jagged `(B, j, 3, H, D)` tensor. The result is `(B, j, H, D)`.

    The options are those of `varlen_attention`, and the aux outputs are `(B, H, j)`. On a CPU,
    backward writes the three gradients straight into one buffer.

    Examples:
        >>> qkv = njt.nested_tensor([torch.randn(n, 3, 2, 8) for n in (3, 5)])
        >>> njt.varlen_attention_qkvpacked(qkv, causal=True)[1].shape
        torch.Size([5, 2, 8])
    """
    options = _options(causal, scale, window, softcap, dropout_p, return_aux)
    return with_aux(_packed(qkv, alibi_slopes, sinks, *options), return_aux)


def explain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    causal: Causal = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    return_aux: AuxRequest | None = None,
    sinks: Tensor | None = None,
    page_table: Tensor | None = None,
    key_lengths: Any = None,
) -> Choice:
    """Say which backend would run an attention call, and why the earlier backends would not.

    It takes the arguments of `varlen_attention`, and the mask of `F.scaled_dot_product_attention`.
    Print the result, or read its `backend` and `declined`.

    Examples:
        >>> q = njt.nested_tensor([torch.randn(2, n, 8) for n in (3, 5)], jagged_dim=2)
        >>> njt.explain_attention(q, q, q, causal=True).backend
        'native'
    """
    options = _options(causal, scale, window, softcap, dropout_p, return_aux)
    call = _call(q, k, v, page_table, key_lengths, options, attn_mask)[1]
    return explain(_with_biases(call, alibi_slopes, sinks))


def _options(
    causal: Causal,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
    dropout_p: float,
    return_aux: AuxRequest | None,
) -> Options:
    if causal not in (False, True, "top_left", "bottom_right"):
        raise ValueError(f'causal must be a bool, "top_left" or "bottom_right", got {causal!r}')
    left = right = -1
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise TypeError(f"window must be a pair (left, right), got {window!r}")
        left, right = (-1 if side is None else side for side in window)
        if not (isinstance(left, int) and isinstance(right, int) and left >= -1 and right >= -1):
            raise ValueError(f"each side of window must be at least 0, -1 or None, got {window}")
    if softcap is not None and not 0 <= softcap < math.inf:
        raise ValueError(f"softcap must be positive, got {softcap}")
    check_dropout(dropout_p)
    lse, max_scores = requested(return_aux)
    right = 0 if causal else right
    bottom_right = causal == "bottom_right"
    return Options(scale, left, right, bottom_right, softcap or 0.0, dropout_p, lse, max_scores)


def _call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    page_table: Tensor | None,
    key_lengths: Any,
    options: Options,
    attn_mask: Tensor | None = None,
) -> tuple[Operands, Call]:
    if page_table is None and key_lengths is None:
        operands = pack_operands(q, k, v, grouped=True)
        return operands, masked_call(operands, options, attn_mask)
    operands, table = pack_paged_operands(q, k, v, page_table, key_lengths)
    call = masked_call(operands, options, attn_mask)
    if table is not None:
        call = call._replace(page_table=table, page_size=k.shape[1])
    return operands, call


def _with_biases(call: Call, slopes: Tensor | None, sinks: Tensor | None) -> Call:
    if sinks is not None:
        if not sinks.is_floating_point() or sinks.shape != call.q.shape[1:2]:
            raise RuntimeError(
                f"sinks must be floating, of shape ({call.q.shape[1]},), got {sinks.dtype} of "
                f"shape {tuple(sinks.shape)}"
            )
        call = call._replace(sinks=sinks)
    if slopes is None:
        return call
    count, heads = call.queries.count, call.q.shape[1]
    if not slopes.is_floating_point() or slopes.shape not in ((heads,), (count, heads)):
        raise RuntimeError(
            f"alibi_slopes must be floating, of shape ({heads},) or ({count}, {heads}), got "
            f"{slopes.dtype} of shape {tuple(slopes.shape)}"
        )
    return call._replace(alibi_slopes=slopes)


@explaining("njt.varlen_attention", shown=3)
def _run_separate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    sinks: Tensor | None,
    page_table: Tensor | None,
    key_lengths: Tensor | None,
    *options: Any,
) -> list[Tensor]:
    operands, call = _call(q, k, v, page_table, key_lengths, Options(*options))
    call = _with_biases(call, slopes, sinks)
    return [operands.restore(result) for result in attend(call) if result is not None]


@explaining("njt.varlen_attention_qkvpacked", shown=1)
def _run_packed(
    qkv: Tensor, slopes: Tensor | None, sinks: Tensor | None, *options: Any
) -> list[Tensor]:
    fits = isinstance(qkv, JaggedTensor) and qkv.ndim == 5 and qkv._layout.dims == (1,)
    if not fits or qkv.size(2) != 3 or not qkv.is_floating_point():
        raise RuntimeError("qkv must be a floating jagged tensor of shape (B, j, 3, H, D)")
    data, layout = to_packed(qkv)  # type: ignore[arg-type]
    together = autocast_operand(data.squeeze(0))
    (q, k, v), queries = together.unbind(1), layout.ragged
    call = Call(q, k, v, queries, queries, Options(*options), qkv=together)
    out, *statistics = attend(_with_biases(call, slopes, sinks))
    restore = Operands(q, k, v, queries, queries, None, (q.shape[1],), None).restore
    aux = [restore(statistic) for statistic in statistics if statistic is not None]
    return [wrap(out.unsqueeze(0), Layout(queries, 1)), *aux]


_separate = graph_op(
    f"varlen_attention(Tensor q, Tensor k, Tensor v, Tensor? alibi_slopes, Tensor? sinks, "
    f"Tensor? page_table, Tensor? key_lengths, {SCHEMA}) -> Tensor[]",
    _run_separate,
)
_packed = graph_op(
    f"varlen_attention_qkvpacked(Tensor qkv, Tensor? alibi_slopes, Tensor? sinks, {SCHEMA}"
    ") -> Tensor[]",
    _run_packed,
)
