"""The rule for `F.multi_head_attention_forward`, through which the stock modules reach attention.

With `batch_first=True` a module swaps its inputs' first two dims before the call, and those of the
output after it. Masks and weights stay batch-first.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.attention.call import Call
from njt.attention.choice import attend
from njt.attention.masks import BandMask, to_bias
from njt.attention.operands import shared
from njt.attention.sdpa import check_dropout
from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, rule
from njt.core.structure.checks import first_failure
from njt.core.structure.grid import Grid
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, require
from njt.core.tensor import JaggedTensor
from njt.kernels.attention.options import Options
from njt.kernels.common.dtypes import autocast_to_float32
from njt.kernels.products import pair_apply, pair_product
from njt.kernels.products.dense import linear
from njt.kernels.segments import segment_softmax

_HIDING_BIAS = -9984.0  # -1e4, the mildest in common use, as bfloat16 rounds it
_NOT_CAUSAL = (
    "is_causal=True says that attn_mask is the fixed causal mask, but it is another mask. Leave "
    "is_causal out, and pass a jagged mask of shape (B, j, j) or (B, H, j, j)"
)


class _Input(NamedTuple):
    tokens: Tensor  # (rows, features)
    sequences: Ragged
    length: Size | None  # if it was dense

    @classmethod
    def of(cls, name: str, x: Tensor) -> "_Input":
        if x.ndim != 3:
            raise RuntimeError(f"{name} must have a batch, a length and a feature dim")
        if not isinstance(x, JaggedTensor):
            length, count, _ = x.shape
            return cls(
                x.transpose(0, 1).flatten(0, 1), Ragged.uniform(count, length, x.device), length
            )
        data, layout = to_packed(x)
        if not layout.sequence_first or layout.dims != (1,):
            raise RuntimeError("jagged inputs must be (B, j, E), to a module with batch_first=True")
        return cls(data.squeeze(0), layout.ragged, None)


@rule("F.multi_head_attention_forward")
def _multi_head_attention_forward(
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if static_k is not None or static_v is not None:
        raise NotImplementedError("static_k and static_v are dense; pass them as key and value")
    dropout_p = dropout_p if training else 0.0
    check_dropout(dropout_p)
    queries = _Input.of("query", query)
    keys = queries if key is query else _Input.of("key", key)
    values = keys if value is key else _Input.of("value", value)
    q_ragged, width = queries.sequences, queries.tokens.shape[1]
    keys.sequences.require_same(values.sequences)
    require(q_ragged.count == keys.sequences.count, lambda: "query and key differ in batch size")
    if width != embed_dim_to_check or width % num_heads:
        raise RuntimeError(
            f"query must have {embed_dim_to_check} features, in {num_heads} heads, and has {width}"
        )

    qkv = None
    head_shape = num_heads, width // num_heads
    if keys is queries and values is queries and not use_separate_proj_weight:
        assert in_proj_weight is not None
        qkv = linear(queries.tokens, in_proj_weight, in_proj_bias).unflatten(1, (3, *head_shape))
        q, k, v = qkv.unbind(1)
    else:
        separate = q_proj_weight, k_proj_weight, v_proj_weight
        matrices = separate if use_separate_proj_weight else _thirds(in_proj_weight)
        q, k, v = (
            _project(x.tokens, matrix, bias).unflatten(1, head_shape)
            for x, matrix, bias in zip((queries, keys, values), matrices, _thirds(in_proj_bias))
        )

    # As in the dense function, the hint replaces the mask only where nothing else needs one.
    hint_suffices = key_padding_mask is None and not need_weights
    causal = is_causal and (hint_suffices or not isinstance(attn_mask, (JaggedTensor, BandMask)))
    options = Options(right=0 if causal else -1, dropout_p=dropout_p)
    call = Call(q, k, v, q_ragged, shared(q_ragged, keys.sequences), options, qkv=qkv)
    # Without gradients the dense module may take its fast path, which reads the mask in any case.
    if causal and attn_mask is not None and not (hint_suffices and q.requires_grad):
        _require_causal(call, attn_mask, hides_more=key_padding_mask is not None)
    call = _with_masks(call, key_padding_mask, None if causal else attn_mask)
    if bias_k is not None or bias_v is not None or add_zero_attn:
        if causal and not hint_suffices:
            call = _with_causal_mask_as_bias(call)  # which leaves the extra keys visible
        call = _with_extra_keys(call, bias_k, bias_v, add_zero_attn)

    weights = None
    if need_weights:
        grid = Grid.of(call.queries, call.keys)
        out, cells = _attend_with_weights(call, grid)
        cells = cells.mean(0) if average_attn_weights else cells
        key_count = None
        if keys.length is not None:
            key_count = keys.length + (bias_k is not None) + bool(add_zero_attn)
        weights = _as_batch(cells, grid, queries.length, key_count)
    else:
        out = attend(call)[0]
    out = linear(out.flatten(1), out_proj_weight, out_proj_bias)
    if queries.length is not None:
        return out.unflatten(0, (q_ragged.count, queries.length)).transpose(0, 1), weights
    return wrap(out.unsqueeze(0), Layout(q_ragged, 1, sequence_first=True)), weights


def _thirds(parameter: Tensor | None) -> tuple[Tensor | None, ...]:
    return (None,) * 3 if parameter is None else parameter.chunk(3)


def _project(tokens: Tensor, matrix: Tensor | None, bias: Tensor | None) -> Tensor:
    if matrix is None:
        raise RuntimeError("a projection's weight is missing")
    return linear(tokens, matrix, bias)


def _with_masks(call: Call, key_padding_mask: Tensor | None, attn_mask: Tensor | None) -> Call:
    def bias_of(mask: Tensor, heads: tuple[Size, ...]) -> tuple[Tensor | None, Tensor | None]:
        # Here True hides a key, and in scaled_dot_product_attention it shows one.
        mask = ~mask if mask.dtype is torch.bool else mask
        return to_bias(mask, call.q, call.queries, call.keys, heads)

    key_bias = pair_bias = None
    if key_padding_mask is not None:
        if key_padding_mask.ndim != 2:
            raise RuntimeError("key_padding_mask must have a batch and a length dim")
        key_bias = bias_of(key_padding_mask.unsqueeze(1), ())[0]
    if isinstance(attn_mask, BandMask):
        call = attn_mask.applied_to(call)
    elif attn_mask is not None:
        if not isinstance(attn_mask, JaggedTensor):
            raise RuntimeError(
                "a dense attn_mask cannot fit sequences of different lengths. If it is the causal "
                "mask, pass is_causal=True (tgt_is_causal=True to a decoder) and leave it out if "
                "you like. Otherwise pass a jagged one, of shape (B, j, j) or (B, H, j, j)"
            )
        per_key, pair_bias = bias_of(attn_mask, () if attn_mask.ndim == 3 else (call.q.shape[1],))
        if per_key is not None:
            key_bias = per_key if key_bias is None else key_bias + per_key
    return call._replace(key_bias=key_bias, pair_bias=pair_bias)


def _later_keys(grid: Grid) -> Tensor:
    return grid.lines.positions > grid.major.positions.index_select(0, grid.major_rows)


def _require_causal(call: Call, mask: Tensor | BandMask, hides_more: bool) -> None:
    """Raise unless `is_causal=True` means the same as `mask`."""
    if isinstance(mask, BandMask):
        if (mask.left, mask.right) != (-1, 0) or mask.alibi_slopes is not None:
            raise RuntimeError(_NOT_CAUSAL)
        return
    if mask.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(_NOT_CAUSAL)
    if isinstance(mask, JaggedTensor):
        per_key, pairs = (masked := _with_masks(call, None, mask)).key_bias, masked.pair_bias
        grid = Grid.of(call.queries, call.keys, None if pairs is None else pairs.shape[1])
        bias = pairs if per_key is None else per_key.index_select(0, grid.minor_rows).mT
        assert bias is not None
        later = _later_keys(grid)
    else:
        bias = torch.where(mask, -math.inf, 0.0) if mask.dtype is torch.bool else mask
        later = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).triu(1)
    # A finite bias hides a key only from a query that sees another.
    hidden = bias <= (-math.inf if hides_more else _HIDING_BIAS)
    if first_failure(torch.where(later, hidden, bias == 0), _NOT_CAUSAL) is not None:
        raise RuntimeError(_NOT_CAUSAL)


def _with_causal_mask_as_bias(call: Call) -> Call:
    hidden = _later_keys(Grid.of(call.queries, call.keys))
    bias = call.q.new_zeros(hidden.shape).masked_fill(hidden, -math.inf)[None]
    return call._replace(options=call.options._replace(right=-1), pair_bias=bias)


def _lengthened(sequences: Ragged, extra: int) -> tuple[Ragged, Tensor]:
    """Each sequence with `extra` more rows, and where those lie in `cat([rows, extra rows])`."""
    longer = sequences.affine(1, extra)
    beyond = longer.positions - sequences.lengths.index_select(0, longer.ids)
    own = longer.rows_from(sequences.offsets)
    return longer, torch.where(beyond < 0, own, sequences.total + beyond)


def _with_extra_keys(
    call: Call, bias_k: Tensor | None, bias_v: Tensor | None, add_zero_attn: bool
) -> Call:
    """Append the learned key and value, and then the zero ones, to each sequence."""
    if (bias_k is None) != (bias_v is None):
        raise RuntimeError("bias_k and bias_v must be given together")
    extra = (bias_k is not None) + bool(add_zero_attn)
    keys, order = _lengthened(call.keys, extra)

    def extended(rows: Tensor, order: Tensor, learned: Tensor | None = None) -> Tensor:
        shape = 1, *rows.shape[1:]
        more = [] if learned is None else [learned.to(rows.dtype).reshape(shape)]
        more += [rows.new_zeros(shape)] * (extra - len(more))
        return torch.cat([rows, *more]).index_select(0, order)

    key_bias, pair_bias = call.key_bias, call.pair_bias
    if key_bias is not None:
        key_bias = extended(key_bias, order)
    if pair_bias is not None:
        lines = Grid.of(call.queries, call.keys, pair_bias.shape[1]).lines
        pair_bias = extended(pair_bias.mT, _lengthened(lines, extra)[1]).mT
    k, v = extended(call.k, order, bias_k), extended(call.v, order, bias_v)
    return call._replace(k=k, v=v, keys=keys, key_bias=key_bias, pair_bias=pair_bias, qkv=None)


def _attend_with_weights(call: Call, grid: Grid) -> tuple[Tensor, Tensor]:
    """The output, and the (H, cells) weights. A row that is all hidden is NaN, as in the module."""
    q, k, v = call[:3]
    offsets = call.queries.offsets, call.keys.offsets
    scores = pair_product(q * int(q.shape[2]) ** -0.5, k, *offsets, grid.total).mT
    if call.key_bias is not None:
        scores = scores + call.key_bias.index_select(0, grid.minor_rows).to(q.dtype)
    if call.pair_bias is not None:
        scores = scores + call.pair_bias.mT.to(q.dtype)
    if call.options.right == 0:
        scores = scores.masked_fill(_later_keys(grid)[:, None], -math.inf)
    scores = autocast_to_float32("softmax.int", scores)
    weights = F.dropout(segment_softmax(scores, grid.lines.offsets), call.options.dropout_p).mT
    return pair_apply(weights.to(v.dtype), v, *offsets, call.queries.total), weights


def _as_batch(cells: Tensor, grid: Grid, queries: Size | None, keys: Size | None) -> Tensor:
    """(..., cells) as (B, ..., queries, keys), where a size of None is ragged."""
    dim = cells.ndim
    if keys is not None:
        return wrap(cells.unflatten(-1, (grid.major.total, keys))[None], Layout(grid.major, dim))
    if queries is not None:
        by_key = cells.index_select(-1, grid.transposing_order)
        data = by_key.unflatten(-1, (grid.minor.total, queries)).mT[None]
        return wrap(data, Layout(grid.minor, dim + 1))
    return wrap(cells[None, ..., None], Layout.of_grid(grid, dim, dim + 1))
