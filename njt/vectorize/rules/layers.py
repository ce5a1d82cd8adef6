"""Attention, recurrent layers, losses, and layers whose first dim is a batch of its own."""

from typing import Any

import torch

from njt.core import rules as jagged_rules
from njt.core.tensor import JaggedTensor
from njt.vectorize import notes
from njt.vectorize.calls import DECLINED, Call, leaves, mapped, rule
from njt.vectorize.notes import is_plain
from njt.vectorize.numbers import is_literally, whole
from njt.vectorize.per_sequence import (
    PerSequence,
    as_batch,
    broadcastable,
    common_axis,
    count_among,
    differs,
    finished,
    for_each,
    from_a_layer,
    has_length,
)

_SDPA_ARGUMENTS = "query key value attn_mask dropout_p is_causal".split()


def sdpa_arguments(call: Call) -> dict[str, Any]:
    return dict(zip(_SDPA_ARGUMENTS, call.args), **call.kwargs)


def attend(arguments: dict[str, Any], count: Any, band: Any = None) -> Any:
    """`scaled_dot_product_attention`, with `band` in the place of its mask if that is given."""
    operands = [arguments.pop(name) for name in _SDPA_ARGUMENTS[:3]]
    mask, ndim = arguments.pop("attn_mask", None), max(x.ndim for x in operands)
    axis = common_axis(operands, ndim)
    if band is None and mask is not None:
        band = broadcastable(mask, count, ndim, axis)
    stacks = [for_each(broadcastable(x, count, ndim, axis), count) for x in operands]
    function: Any = torch.nn.functional.scaled_dot_product_attention
    if not any(isinstance(x, JaggedTensor) for x in stacks):
        return finished(function(*stacks, band, **arguments), axis)
    return finished(jagged_rules.RULES[function][0](function, *stacks, band, **arguments), axis)


@rule("scaled_dot_product_attention")
def _sdpa(call: Call) -> Any:
    arguments = sdpa_arguments(call)
    if has_length(call.found):
        return DECLINED
    return attend(arguments, count_among(call.found))


@rule("multi_head_attention_forward lstm gru rnn_tanh rnn_relu ctc_loss")
def time_first(call: Call) -> Any:
    """njt's own rules take `(T, B, ...)` for these."""
    mask = call.kwargs.get("attn_mask")

    def ordinary(x: Any) -> Any:
        if x is mask and isinstance(x, PerSequence):
            return x.stack()  # from (T, T) or (B * H, T, T)
        if (
            isinstance(x, PerSequence)
            and x.axis is None
            and not is_literally(x.alone_sizes()[0], 1)
        ):
            raise NotImplementedError("this operand needs a batch dim")
        return as_batch(x)

    native = Call(call.op, mapped(ordinary, call.args), mapped(ordinary, call.kwargs))
    result = native.run_on(whole)
    notes.follow(native, [x for x in leaves([result]) if is_plain(x)])
    return result if call.name == "ctc_loss" else from_a_layer(result, call.name)


_POOLS = [
    f"{kind}_pool{dims}d{suffix}"
    for kind in ("avg", "max", "lp", "adaptive_avg", "adaptive_max")
    for dims in (1, 2, 3)
    for suffix in ("", "_with_indices")
]


@rule(*_POOLS, "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
@rule("interpolate group_norm instance_norm batch_norm dropout1d dropout2d prelu pixel_shuffle")
def _with_a_batch_of_one(call: Call) -> Any:
    """Such as a convolution over a table of positions, whose shape is `(1, D, T)`."""
    x = call.args[0]
    if not isinstance(x, PerSequence) or x.axis is not None or any(map(differs, call.found[1:])):
        return DECLINED
    if x.ndim < 3 or not is_literally(x.alone_sizes()[0], 1) or call.kwargs.get("training"):
        return DECLINED
    result = call.op(as_batch(x), *call.args[1:], **call.kwargs)
    return finished(mapped(lambda y: y.unsqueeze(1), result), None)


@rule("mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy")
@rule("binary_cross_entropy_with_logits")
def _elementwise_loss(call: Call) -> Any:
    tensors, count = call.tensors, count_among(call.found)
    ndim = max(x.ndim for x in tensors)
    axis, reduction = common_axis(tensors, ndim), call.kwargs.get("reduction", "mean")
    if has_length(call.found) or (axis is None and reduction != "none"):
        return DECLINED
    stacks = {id(x): for_each(broadcastable(x, count, ndim, axis), count) for x in tensors}
    native = Call(
        call.op,
        *(mapped(lambda x: stacks.get(id(x), x), each) for each in (call.args, call.kwargs)),
    )
    result = native.run_on(whole)
    if reduction == "none":
        return finished(result, axis)
    notes.follow(native, [result])
    return result
