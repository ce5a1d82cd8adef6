"""`torch.ops.njt.padded_attention`: PyTorch's dense fused attention on a few classes of length.

It serves what no varlen kernel takes, on any device. Backward runs each block's forward again, so
no padded copy and no bias outlives its block.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.kernels.attention import export, flops
from njt.kernels.attention import sinks as sink_math
from njt.kernels.attention.blocks import Block, fused_blocks
from njt.kernels.attention.inputs import Incoming, Inputs
from njt.kernels.attention.ops import needs_grad, refuse_second_derivative, save_nothing
from njt.kernels.attention.options import SCORE_OPTION_COUNT, SCORES_SCHEMA, Options
from njt.kernels.common.dtypes import without_autocast
from njt.kernels.common.host_lengths import read_lengths
from njt.kernels.common.streams import upload
from njt.kernels.common.vmap import vmap_by_looping
from njt.kernels.define import TensorSpec, define_op

_OPERANDS = (
    "Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets, Tensor? alibi_slopes, "
    f"Tensor? key_bias, Tensor? sinks, Tensor? host_seed, {SCORES_SCHEMA}, bool learns_bias"
)
_SLOPES, _KEY_BIAS, _SINKS, _TENSOR_COUNT = 5, 6, 7, 9  # among those


def padded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    options: Options,
    *,
    alibi_slopes: Tensor | None = None,
    key_bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The output of `attention`, without a soft cap."""
    seed = torch.randint(2**62, (1,), device="cpu") if options.dropout_p else None
    operands = q, k, v, q_offsets, k_offsets, alibi_slopes, key_bias, sinks, seed
    return _forward(*operands, *options[:SCORE_OPTION_COUNT], needs_grad(key_bias, sinks))


def _inputs(args: tuple) -> Inputs:
    q, k, v, q_offsets, k_offsets, slopes, bias, sinks, seed, *options, _ = args
    return Inputs(q, k, v, q_offsets, k_offsets, None, slopes, bias, seed, Options(*options), sinks)


class _Padded:
    """One block. Padding repeats its sequence's last row, so no other sequence's NaN is read."""

    def __init__(self, inputs: Inputs, block: Block, is_plainly_causal: bool) -> None:
        self.inputs, self.is_plainly_causal = inputs, is_plainly_causal
        self.members = upload(block.members, inputs.q.device)
        self.q_rows, self.i, self.is_query, heights = self._side(inputs.q_offsets, block.rows)
        self.k_rows, self.j, self.is_key, widths = self._side(inputs.k_offsets, block.columns)
        self.diagonal = self.i + widths - heights if inputs.options.bottom_right else self.i

    def _side(self, offsets: Tensor, span: range) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        starts = offsets[self.members, None]
        lengths = offsets[self.members + 1, None] - starts
        positions = torch.arange(span.start, span.stop, device=offsets.device)[None]
        return starts + positions.minimum(lengths - 1), positions, positions < lengths, lengths

    def operands(self) -> list[Tensor]:
        """q, k and v as (members, rows, heads, size), then the biases that have a gradient."""
        q, k, v = self.inputs[:3]
        bias, sinks = self.inputs.key_bias, self.inputs.sinks
        optional = [None if bias is None else bias[self.k_rows], sinks]
        return [q[self.q_rows], k[self.k_rows], v[self.k_rows], *optional]  # type: ignore[list-item]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if q.shape[1] != k.shape[1]:  # not every fused kernel takes groups beside a mask
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        options: dict[str, Any] = {
            "dropout_p": self.inputs.options.dropout_p,
            "scale": self.inputs.score_scale,
        }
        if options["scale"] <= 0:  # some kernels scale after they mask
            q, options["scale"] = q * options["scale"], 1.0
        if self.is_plainly_causal:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, **options).transpose(
                1, 2
            )
        bias = self._bias(key_bias)
        if sinks is not None:
            shape = *q.shape[:2], bias.shape[2]
            bias = torch.cat([bias.expand(*shape, -1), sinks[:, None, None].expand(*shape, 1)], 3)
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        # A shift changes no weight. It keeps the largest biases exact in half precision.
        highest = bias.detach().amax(3, keepdim=True)
        blind = highest == -math.inf
        bias = (bias - highest).masked_fill(blind, 0).to(q.dtype)
        out = F.scaled_dot_product_attention(q, k, v, bias, **options)
        return out.masked_fill(blind, 0).transpose(1, 2)

    def _bias(self, key_bias: Tensor | None) -> Tensor:
        """(members, heads or 1, rows or 1, columns)"""
        inputs, visible = self.inputs, self.is_key[:, None, None]
        bias = inputs.q.new_zeros((), dtype=inputs.accumulator)
        if key_bias is not None:
            bias = key_bias.mT[:, :, None].to(bias.dtype)
        if _bias_heads(inputs):
            distance = (self.j[:, None] - self.diagonal[..., None])[:, None]
            visible = visible & inputs.in_window(distance)
            if (slopes := inputs.alibi_slopes) is not None:
                slopes = slopes[self.members] if slopes.ndim == 2 else slopes
                bias = bias - slopes[..., None, None].to(bias.dtype) * distance.abs()
        return torch.where(visible, bias, -math.inf)


def _bias_heads(inputs: Inputs) -> int:
    """For how many heads a block has a bias that varies with the query."""
    if inputs.alibi_slopes is None and inputs.options.left < 0 and inputs.options.right < 0:
        return 0
    is_shared = inputs.alibi_slopes is None and inputs.sinks is None
    is_shared = is_shared and (inputs.key_bias is None or inputs.key_bias.shape[1] == 1)
    return 1 if is_shared else inputs.q.shape[1]


def _blocks(inputs: Inputs, learns_bias: bool) -> Iterator[_Padded]:
    q, _, v = inputs[:3]
    if not (q.shape[1] and v.shape[2]) or inputs.options.dropout_p == 1:
        return
    lengths, options = (
        (read_lengths(inputs.q_offsets), read_lengths(inputs.k_offsets)),
        inputs.options,
    )
    has_bias = any(x is not None for x in (inputs.alibi_slopes, inputs.key_bias, inputs.sinks))
    # Then the kernel's own causal mask hides the padding too.
    is_plain = options.right == 0 and options.left < 0 and not has_bias and torch.equal(*lengths)
    width = q.shape[1] * max(q.shape[2], v.shape[2])
    bias_heads = 0 if is_plain else q.shape[1] if learns_bias else _bias_heads(inputs)
    for block in fused_blocks(*lengths, options, width, bias_heads):
        yield _Padded(inputs, block, is_plain)


@contextlib.contextmanager
def _repeatable(inputs: Inputs) -> Iterator[None]:
    """Forward and backward make the same calls from one seed, so they drop the same weights."""
    device = inputs.q.device
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_autocast(device.type))
        if device.type == "cuda" and torch.backends.cuda.cudnn_sdp_enabled():
            torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new shape
            stack.callback(torch.backends.cuda.enable_cudnn_sdp, True)
        if inputs.seed is not None:
            module: Any = torch if device.type == "cpu" else torch.get_device_module(device)
            where = () if device.type == "cpu" else (device,)
            stack.callback(module.set_rng_state, module.get_rng_state(*where), *where)
            state = torch.Generator(device).manual_seed(int(inputs.seed)).get_state()
            module.set_rng_state(state, *where)
        yield


def _attend(*args: Any) -> Tensor:
    inputs = _inputs(args)
    rows, heads, _ = inputs.q.shape
    out = inputs.q.new_zeros((rows + 1, heads, inputs.v.shape[2]))  # the last row takes the padding
    with _repeatable(inputs):
        for block in _blocks(inputs, args[-1]):
            # Backward must come to the same kernel, and which one runs depends on the gradients.
            result = (
                _with_gradient(block, args[-1])[0]
                if inputs.seed is not None
                else block.attend(*block.operands())
            )
            out[block.q_rows.where(block.is_query, rows)] = result
    return out[:rows]


def _with_gradient(block: _Padded, learns_bias: bool) -> tuple[Tensor, Any]:
    given = dict(enumerate(block.operands()))
    present = {
        at: operand
        for at, operand in given.items()
        if operand is not None and (at < 3 or learns_bias)
    }
    return torch.func.vjp(lambda some: block.attend(*(given | some).values()), present)[:2]


def _differentiate(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    inputs = _inputs(args)
    totals = [
        grad.new_zeros(shape, dtype=inputs.accumulator) for shape, _ in _backward_meta(grad, *args)
    ]
    with _repeatable(inputs):
        for block in _blocks(inputs, args[-1]):
            upstream = grad[block.q_rows].masked_fill_(~block.is_query[..., None, None], 0)
            for at, part in _with_gradient(block, args[-1])[1](upstream)[0].items():
                if at == len(totals) - 1:
                    totals[at] += part
                else:  # padding adds zeros
                    rows = block.k_rows if at else block.q_rows
                    totals[at].index_add_(
                        0, rows.flatten(), part.flatten(0, 1).to(totals[at].dtype)
                    )
    return tuple(totals)


def _on_device(inputs: Inputs) -> Inputs:
    seed = None if inputs.seed is None else inputs.seed.to(inputs.q.device)
    return inputs._replace(seed=seed, options=inputs.options._replace(want_lse=True))


def _attend_in_core_aten(*args: Any) -> Tensor:
    return sink_math.forward(export.forward, _on_device(_inputs(args)))[0]


def _differentiate_in_core_aten(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    inputs = _on_device(_inputs(args))
    out, lse, _ = sink_math.forward(export.forward, inputs)
    *grads, for_bias = export.backward(inputs, Incoming(grad, None, out, lse), True)
    bias, sinks, nothing = inputs.key_bias, inputs.sinks, grad.new_zeros(0)
    for_sinks = nothing if sinks is None else sink_math.gradient(sinks, grad, None, out, lse)
    return *grads, nothing if bias is None else for_bias.sum_to_size(bias.shape), for_sinks


def _forward_meta(*args: Any) -> TensorSpec:
    inputs = _inputs(args)
    inputs.check()
    if inputs.options.softcap:
        raise ValueError("padded_attention has no soft cap")
    return (*inputs.q.shape[:2], inputs.v.shape[2]), inputs.q.dtype


def _backward_meta(grad: Tensor, *args: Any) -> list[TensorSpec]:
    differentiable = *args[:3], args[_KEY_BIAS], args[_SINKS]
    return [((0,), grad.dtype) if x is None else (x.shape, x.dtype) for x in differentiable]


def _save(ctx: Any, args: tuple, output: Any) -> None:
    if ctx.needs_input_grad[_SLOPES]:
        raise RuntimeError("padded_attention gives no gradient for alibi_slopes")
    ctx.options = args[_TENSOR_COUNT:]
    ctx.save_for_backward(*args[:_TENSOR_COUNT])


def _derivative(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    args = *ctx.saved_tensors, *ctx.options
    grads = dict(zip((0, 1, 2, _KEY_BIAS, _SINKS), _backward(grad, *args)))
    return tuple(grads[at] if ctx.needs_input_grad[at] else None for at in range(len(args)))


_forward = define_op(
    f"padded_attention({_OPERANDS}) -> Tensor",
    meta=_forward_meta,
    reference=_attend,
    kernels={},
    decomposition=_attend_in_core_aten,
    flops=lambda *args: flops.forward(_inputs(args)),
    vmap=vmap_by_looping,
    save=_save,
    backward=_derivative,
    tags=(torch.Tag.cudagraph_unsafe,),
)
_backward = define_op(
    f"padded_attention_backward(Tensor grad, {_OPERANDS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    meta=_backward_meta,
    reference=_differentiate,
    kernels={},
    decomposition=_differentiate_in_core_aten,
    flops=lambda grad, *args: flops.backward(_inputs(args)),
    vmap=vmap_by_looping,
    save=save_nothing,
    backward=refuse_second_derivative,
    tags=(torch.Tag.cudagraph_unsafe,),
)
