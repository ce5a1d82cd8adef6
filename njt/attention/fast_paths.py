"""Rules for the private ops behind the stock modules' inference fast path.

The modules leave that path for any tensor with a `__torch_function__`, but Dynamo tells them that a
jagged tensor has none. So in a compiled graph they call these ops, and never pass on `is_causal`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from njt._torch import dynamo
from njt.core.autograd.link import to_packed
from njt.core.rules import Op, deny, rule
from njt.core.tensor import JaggedTensor

# In place of `mask_type`, the ops' last argument, which the mask's number of dims makes redundant.
_CAUSAL, _NOT_CAUSAL = -1, -2


def _is_causal(op: Op, mask_type: int | None) -> bool:
    """Read `is_causal` from the module's frame, and leave it in the graph for later passes."""
    if mask_type in (_CAUSAL, _NOT_CAUSAL):
        return mask_type == _CAUSAL
    call = dynamo.current_call(op)
    if call is None:
        raise deny()
    node, local = call
    causal = bool(local("is_causal"))
    node.update_arg(len(node.args) - 1, _CAUSAL if causal else _NOT_CAUSAL)
    return causal


@rule("_native_multi_head_attention")
def _self_attention(
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    causal = _is_causal(op, mask_type)
    hides_keys = mask is not None and mask.ndim == 2
    x = query.transpose(0, 1)  # only self-attention takes the fast path
    out, weights = F.multi_head_attention_forward(
        x,
        x,
        x,
        width,
        heads,
        in_weight,
        in_bias,
        bias_k=None,
        bias_v=None,
        add_zero_attn=False,
        dropout_p=0.0,
        out_proj_weight=out_weight,
        out_proj_bias=out_bias,
        key_padding_mask=mask if hides_keys else None,
        need_weights=need_weights,
        attn_mask=None if hides_keys else mask,
        average_attn_weights=average_weights,
        is_causal=causal and (mask is None or hides_keys),
    )
    return out.transpose(0, 1), weights


@rule("_transformer_encoder_layer_fwd")
def _encoder_layer(
    op: Op,
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    gain_1: Tensor,
    shift_1: Tensor,
    gain_2: Tensor,
    shift_2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    mask_type = _CAUSAL if _is_causal(op, mask_type) else _NOT_CAUSAL

    def attend(x: Tensor) -> Tensor:
        parameters = in_weight, in_bias, out_weight, out_bias
        return _self_attention(
            op, x, x, x, width, heads, *parameters, mask, False, True, mask_type
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = F.gelu if use_gelu else torch.relu
        return F.linear(activation(F.linear(x, up_weight, up_bias)), down_weight, down_bias)

    for block, gain, shift in (attend, gain_1, shift_1), (feed_forward, gain_2, shift_2):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), gain, shift, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), gain, shift, eps)
    return x


@rule("_nested_tensor_from_mask_left_aligned")
def _is_left_aligned(op: Op, t: Tensor, mask: Tensor) -> bool:
    """nn.TransformerEncoder asks this of its padding mask before it turns down its fast path."""
    if not isinstance(mask, JaggedTensor) or mask.ndim != 2:
        raise RuntimeError("the src_key_padding_mask of a jagged batch must be jagged, as (B, j)")
    data, layout = to_packed(mask)
    resumes = data[0, 1:] & ~data[0, :-1] & (layout.ragged.positions[1:] > 0)
    return not resumes.any()
