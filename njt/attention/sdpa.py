"""The rule for `F.scaled_dot_product_attention`."""

from typing import Any

import torch
from torch import Tensor

from njt.attention.call import Call
from njt.attention.choice import attend
from njt.attention.masks import BandMask, to_bias
from njt.attention.operands import Operands, pack_operands
from njt.core.autograd.link import packed_values_as, to_packed, wrap
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor
from njt.kernels.attention.options import Options


def check_dropout(dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")


def masked_call(operands: Operands, options: Options, attn_mask: Tensor | BandMask | None) -> Call:
    q, k, v, queries, keys, key_starts, heads, _ = operands
    key_bias = pair_bias = None
    if isinstance(attn_mask, BandMask):
        return attn_mask.applied_to(masked_call(operands, options, None))
    if attn_mask is not None:
        key_bias, pair_bias = to_bias(attn_mask, q, queries, keys, heads)
    return Call(q, k, v, queries, keys, options, None, key_bias, pair_bias, key_starts)


@rule("scaled_dot_product_attention")
def _scaled_dot_product_attention(
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    check_dropout(dropout_p)
    if isinstance(query, JaggedTensor) and max(query._layout.dims) < query.ndim - 2:
        operands = key, value, attn_mask
        options = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return _at_each_position(query, operands, dropout_p=dropout_p, **options)
    packed = pack_operands(query, key, value, enable_gqa)
    call = masked_call(
        packed, Options(scale, right=0 if is_causal else -1, dropout_p=dropout_p), attn_mask
    )
    return packed.restore(attend(call)[0])


def _at_each_position(query: JaggedTensor, others: tuple, **options: Any) -> Tensor:
    """Attention whose ragged dim is one of its batch dims, as in (B, j, patches, D)."""
    data, layout = to_packed(query)
    refusal = RuntimeError(
        "query is not ragged in its second-to-last dim, as it would be in (B, H, j, D). The other "
        "operands must then be ragged in the same dim as query, or broadcast along both that dim "
        "and the batch dim"
    )

    def lined_up(x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        if isinstance(x, JaggedTensor):
            if x.ndim != data.ndim or sorted(x._layout.dims) != sorted(layout.dims):
                raise refusal
            return packed_values_as(x, layout)
        sizes = (1,) * (data.ndim - x.ndim) + tuple(x.shape)
        if x.ndim > data.ndim or any(sizes[dim] != 1 for dim in (0, *layout.dims)):
            raise refusal
        return x

    operands: Any = map(lined_up, others)
    return wrap(
        torch.nn.functional.scaled_dot_product_attention(data, *operands, **options), layout
    )
