"""`torch.ops.njt.padded_attention`: PyTorch's dense fused attention on a few classes of length.

It serves what no varlen kernel takes, on any device. Backward runs each block's forward again, so
no padded copy and no bias outlives its block.
"""

import contextlib
from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor

from njt._torch.autograd import saved_tensors_hooks
from njt._torch.dispatch import with_transforms
from njt.kernels.attention import export, flops
from njt.kernels.attention import sinks as sink_math
from njt.kernels.attention.blocks import fused_blocks
from njt.kernels.attention.inputs import Incoming, Inputs
from njt.kernels.attention.ops import needs_grad, refuse_second_derivative, save_nothing
from njt.kernels.attention.options import SCORE_OPTION_COUNT, SCORES_SCHEMA, Options
from njt.kernels.attention.padded_block import Operands, PaddedBlock, varies_with_distance
from njt.kernels.common.batch_cache import MOST_KEPT, once_for_batch
from njt.kernels.common.dtypes import without_autocast
from njt.kernels.common.host_lengths import read_lengths
from njt.kernels.common.launch_classes import Footprint
from njt.kernels.common.slots import Packer
from njt.kernels.common.vmap import vmap_by_looping
from njt.kernels.define import TensorSpec, define_op

# With `per_pair`, the argument `key_bias` holds a pair bias.
_OPERANDS = (
    "Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets, Tensor? alibi_slopes, "
    f"Tensor? key_bias, Tensor? sinks, Tensor? host_seed, {SCORES_SCHEMA}, bool learns_bias, "
    "bool per_pair=False"
)
_SLOPES, _BIAS, _SINKS, _TENSOR_COUNT, _LEARNS_BIAS = 5, 6, 7, 9, -2  # among those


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
    pair_bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The output of `differentiable_attention`, without a soft cap, and with one bias at most."""
    if key_bias is not None and pair_bias is not None:
        raise ValueError("padded_attention takes key_bias or pair_bias, not both")
    bias = key_bias if pair_bias is None else pair_bias
    seed = torch.randint(2**62, (1,), device="cpu") if options.dropout_p else None
    operands = q, k, v, q_offsets, k_offsets, alibi_slopes, bias, sinks, seed
    flags = needs_grad(bias, sinks), pair_bias is not None
    return _forward(*operands, *options[:SCORE_OPTION_COUNT], *flags)


def _inputs(args: tuple) -> Inputs:
    q, k, v, q_offsets, k_offsets, slopes, bias, sinks, seed, *options, _, per_pair = args
    inputs = Inputs(
        q, k, v, q_offsets, k_offsets, None, slopes, bias, seed, Options(*options), sinks
    )
    return inputs._replace(key_bias=None, pair_bias=bias) if per_pair else inputs


def _bias_heads(inputs: Inputs, learns_bias: bool) -> int:
    """For how many heads a block has a bias, or a gradient of one, that varies with the query."""
    if not (learns_bias or varies_with_distance(inputs) or inputs.pair_bias is not None):
        return 0
    is_shared = inputs.alibi_slopes is None and inputs.sinks is None and not learns_bias
    is_shared = is_shared and (inputs.key_bias is None or inputs.key_bias.shape[1] == 1)
    is_shared = is_shared and (inputs.pair_bias is None or inputs.pair_bias.shape[0] == 1)
    return 1 if is_shared else inputs.q.shape[1]


def _blocks(inputs: Inputs, learns_bias: bool) -> Iterator[PaddedBlock]:
    (q, _, v, *offsets), options = inputs[:5], inputs.options
    if not (q.shape[1] and v.shape[2]) or options.dropout_p == 1:
        return
    has_pairs, bias_heads = inputs.pair_bias is not None, _bias_heads(inputs, learns_bias)
    biases = inputs.alibi_slopes, inputs.key_bias, inputs.pair_bias, inputs.sinks
    is_causal = options.right == 0 and options.left < 0 and all(x is None for x in biases)
    width = q.shape[1] * max(q.shape[2], v.shape[2])
    # A fused kernel stores no scores, but takes about as long as it would to move them once.
    footprint = Footprint.about(2 * width * q.itemsize, q.shape[1] * q.itemsize)

    def plan() -> list[PaddedBlock]:
        lengths = read_lengths(offsets[0]), read_lengths(offsets[1])
        is_plain = is_causal and torch.equal(*lengths)
        heads = 0 if is_plain else bias_heads
        blocks = fused_blocks(*lengths, options, width, heads, footprint, keeps_whole=has_pairs)
        return [PaddedBlock(block, lengths, q.device, is_plain, has_pairs) for block in blocks]

    window = options.left, options.right, options.bottom_right
    key = "attention", window, is_causal, has_pairs, width, bias_heads, footprint
    blocks = once_for_batch(offsets, key, plan, _is_small)[::-1]
    if inputs.pair_bias is not None:
        described = sum(block.cells.real_count for block in blocks if block.cells)
        if described != (count := inputs.pair_bias.shape[1]):
            raise ValueError(f"the offsets describe {described} cells, not {count}")
    while blocks:  # unless the plan is kept, a block's indices go before the next one's are made
        yield blocks.pop()


def _is_small(blocks: list[PaddedBlock]) -> bool:
    every = (slots for block in blocks for slots in (block.rows, block.columns, block.cells))
    return sum(prod(slots.shape) for slots in every if slots is not None) <= MOST_KEPT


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
            module.set_rng_state(seeded_state(device, int(inputs.seed)), *where)
        yield


def seeded_state(device: torch.device, seed: int) -> Tensor:
    """The simulated device replaces this, since Python cannot give a device a generator."""
    return torch.Generator(device).manual_seed(seed).get_state()


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Autograd within the op, unseen by the caller's checkpoint or other saved-tensor hooks."""
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if saved_tensors_hooks() is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*[Tensor.detach] * 2))
        stack.enter_context(with_transforms())
        stack.enter_context(torch.enable_grad())
        yield


def _recorded(block: PaddedBlock, inputs: Inputs, learns_bias: bool) -> tuple[Tensor, Operands]:
    """The block's output, and the leaves that it is recorded from."""
    with torch.no_grad():
        operands = block.operands(inputs)
        operands = operands._replace(sinks=None if inputs.sinks is None else inputs.sinks.clone())
    for leaf in operands if learns_bias else operands[:3]:
        if leaf is not None:
            leaf.requires_grad_()
    return block.attend(inputs, operands), operands


def _attend(*args: Any) -> Tensor:
    inputs, learns_bias = _inputs(args), args[_LEARNS_BIAS]
    out = Packer(inputs.q, (*inputs.q.shape[:2], inputs.v.shape[2]))
    with _repeatable(inputs):
        for block in _blocks(inputs, learns_bias):
            if inputs.seed is None:
                padded = block.attend(inputs, block.operands(inputs))
            else:  # backward must come to the same kernel, which depends on the gradients
                with _recording():
                    padded = _recorded(block, inputs, learns_bias)[0].detach()
            out.put(block.rows, block.rows.real_part(padded))
    return out.result()


def _differentiate(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    inputs, learns_bias = _inputs(args), args[_LEARNS_BIAS]
    shapes = [tuple(shape) for shape, _ in _backward_meta(grad, *args)]
    totals: list[Tensor | None] = [None] * len(shapes)
    with _repeatable(inputs):
        for block in _blocks(inputs, learns_bias):
            upstream = block.rows.take_with_zeros(grad)
            with _recording():
                out, operands = _recorded(block, inputs, learns_bias)
                leaves = {
                    at: x for at, x in enumerate(operands) if x is not None and x.requires_grad
                }
                parts = torch.autograd.grad(out, [*leaves.values()], upstream)
            places = block.rows, block.columns, block.columns, block.cells or block.columns, None
            for at, part in zip(leaves, parts):
                slots, total, dim = places[at], totals[at], int(places[at] is block.cells)
                part = part if slots is None else slots.real_part(part, dim)
                if slots is None:
                    total = part.to(inputs.accumulator) if total is None else total + part
                elif total is None and slots.is_everything:
                    total = part
                else:
                    total = part.new_zeros(shapes[at]) if total is None else total
                    total = total.to(inputs.accumulator) if block.shares_keys else total
                    total.index_add_(dim, slots.targets, part.to(total.dtype))
                totals[at] = total
    return tuple(grad.new_zeros(shape) if x is None else x for x, shape in zip(totals, shapes))


def _on_device(inputs: Inputs) -> Inputs:
    seed = None if inputs.seed is None else inputs.seed.to(inputs.q.device)
    return inputs._replace(seed=seed, options=inputs.options._replace(want_lse=True))


def _attend_in_core_aten(*args: Any) -> Tensor:
    return sink_math.forward(export.forward, _on_device(_inputs(args)))[0]


def _differentiate_in_core_aten(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    inputs = _on_device(_inputs(args))
    out, lse, _ = sink_math.forward(export.forward, inputs)
    *grads, for_bias = export.backward(inputs, Incoming(grad, None, out, lse), True)
    bias, sinks, nothing = args[_BIAS], inputs.sinks, grad.new_zeros(0)
    for_sinks = nothing if sinks is None else sink_math.gradient(sinks, grad, None, out, lse)
    return *grads, nothing if bias is None else for_bias.sum_to_size(bias.shape), for_sinks


def _forward_meta(*args: Any) -> TensorSpec:
    inputs = _inputs(args)
    inputs.check()
    if inputs.options.softcap:
        raise ValueError("padded_attention has no soft cap")
    return (*inputs.q.shape[:2], inputs.v.shape[2]), inputs.q.dtype


def _backward_meta(grad: Tensor, *args: Any) -> list[TensorSpec]:
    differentiable = *args[:3], args[_BIAS], args[_SINKS]
    return [((0,), grad.dtype) if x is None else (x.shape, x.dtype) for x in differentiable]


def _save(ctx: Any, args: tuple, output: Any) -> None:
    if ctx.needs_input_grad[_SLOPES]:
        raise RuntimeError("padded_attention gives no gradient for alibi_slopes")
    ctx.options = args[_TENSOR_COUNT:]
    ctx.save_for_backward(*args[:_TENSOR_COUNT])


def _derivative(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    args = *ctx.saved_tensors, *ctx.options
    grads = dict(zip((0, 1, 2, _BIAS, _SINKS), _backward(grad, *args)))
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
