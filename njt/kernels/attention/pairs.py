"""`torch.ops.njt.pair_attention`: fused attention with a bias for each query and key.

A mask such as -1e9 may cover all the keys of a query, and a log-sum-exp would then round their
count away. So forward keeps each query's highest score and its sum of weights apart.
"""

from typing import Any

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.kernels.attention import cpu, export, flops
from njt.kernels.attention.differentiable import attend_to_all_scores
from njt.kernels.attention.inputs import Incoming, Inputs, draw_seed
from njt.kernels.attention.ops import check_results, refuse_second_derivative, save_nothing
from njt.kernels.attention.options import SCORE_OPTION_COUNT, SCORES_SCHEMA, Options
from njt.kernels.common import native
from njt.kernels.common.native_calls import as_rows, if_built
from njt.kernels.common.vmap import vmap_by_looping
from njt.kernels.define import TensorSpec, define_op

_OPERANDS = (
    "Tensor q, Tensor k, Tensor v, Tensor pair_bias, Tensor q_offsets, Tensor k_offsets, "
    f"Tensor? seed, {SCORES_SCHEMA}"
)
_TENSOR_COUNT, _GRAD_COUNT = 7, 4


def pair_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pair_bias: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    options: Options,
) -> Tensor:
    """The output of `differentiable_attention`, without ever holding the scores.

    Args:
        pair_bias: (H or 1, cells), added last: each sequence's (Lq, Lk) block in row-major order.
    """
    if pair_bias.dtype is not q.dtype:
        pair_bias = pair_bias.to(torch.promote_types(q.dtype, torch.float32))
    if is_traced(pair_bias) or pair_bias.stride(1) != 1:  # or backward would copy it again
        pair_bias = pair_bias.contiguous()
    seed = draw_seed(options.dropout_p, q)
    operands = q, k, v, pair_bias, q_offsets, k_offsets, seed
    return _forward(*operands, *options[:SCORE_OPTION_COUNT])[0]


def _inputs(args: tuple) -> Inputs:
    q, k, v, bias, q_offsets, k_offsets, seed, *options = args
    operands = q, k, v, q_offsets, k_offsets
    return Inputs(*operands, None, None, None, seed, Options(*options), pair_bias=bias)


def _parsed(args: tuple) -> tuple[Inputs, Incoming, Tensor, bool]:
    """The backward op's arguments. The highest scores stand in the place of the lse."""
    grad, out, highest, totals, *operands, want_bias_grad = args
    return _inputs(tuple(operands)), Incoming(grad, None, out, highest), totals, want_bias_grad


def _forward_meta(*args: Any) -> list[TensorSpec]:
    inputs = _inputs(args)
    inputs.check()
    q, bias = inputs.q, args[3]
    if bias.dtype not in (q.dtype, inputs.accumulator):
        raise RuntimeError(
            f"attention: pair_bias must be {q.dtype} or {inputs.accumulator}, got {bias.dtype}"
        )
    statistic = q.shape[:2], inputs.accumulator
    return [((*q.shape[:2], inputs.v.shape[2]), q.dtype), statistic, statistic]


def _backward_meta(*args: Any) -> list[TensorSpec]:
    """The gradient of the bias has a row for each head."""
    grad, out, highest, totals, q, k, v, bias, *_, want_bias_grad = args
    result, (shape, accumulator), _ = _forward_meta(*args[4:-1])
    check_results(tuple(result[0]), q.dtype, grad, out)
    check_results(tuple(shape), accumulator, totals, highest)
    bias_shape = q.shape[1], bias.shape[1] if want_bias_grad else 0
    return [*((x.shape, x.dtype) for x in (q, k, v)), (bias_shape, accumulator)]


def _pattern(inputs: Inputs) -> cpu.Pattern:
    assert inputs.pair_bias is not None
    return cpu.Pattern(pair_bias=as_rows(inputs.pair_bias).expand(inputs.q.shape[1], -1))


def _forward_on_cpu(specs: list[TensorSpec], *args: Any) -> tuple[Tensor, ...]:
    inputs = _inputs(args)
    out, highest, totals = (native.empty(*spec) for spec in specs)
    inputs = inputs._replace(options=inputs.options._replace(want_max_scores=True))
    cpu.forward(inputs, out, highest, highest, _pattern(inputs), totals)
    return out, highest, totals


def _backward_on_cpu(specs: list[TensorSpec], *args: Any) -> tuple[Tensor, ...]:
    inputs, incoming, totals, want_bias_grad = _parsed(args)
    *grads, for_bias = (native.empty(*spec) for spec in specs)
    if inputs.options.left >= 0 or inputs.options.right >= 0:
        for_bias.zero_()  # the kernel skips the cells outside the window
    pattern, for_pairs = _pattern(inputs), for_bias if want_bias_grad else None
    cpu.backward(
        inputs, incoming, *grads, None, pattern=pattern, for_pairs=for_pairs, totals=totals
    )
    return *grads, for_bias


def _forward_in_core_aten(*args: Any) -> tuple[Tensor, ...]:
    return export.forward_with_totals(_inputs(args))


def _backward_in_core_aten(*args: Any) -> tuple[Tensor, ...]:
    inputs, incoming, totals, want_bias_grad = _parsed(args)
    # Every gradient is linear in that of the output, which can so take the weights' divisor.
    grad = incoming.grad_out / torch.where(totals == 0, 1, totals)[..., None]
    *grads, for_bias = export.backward(inputs, incoming._replace(grad_out=grad), True)
    return *grads, for_bias if want_bias_grad else for_bias[:, :0]


def _save(ctx: Any, args: tuple, output: tuple[Tensor, ...]) -> None:
    ctx.options = args[_TENSOR_COUNT:]
    ctx.save_for_backward(*output, *args[:_TENSOR_COUNT])
    ctx.mark_non_differentiable(*output[1:])


def _derivative(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    out, highest, totals, *tensors = ctx.saved_tensors
    args, needed = (*tensors, *ctx.options), ctx.needs_input_grad[:_GRAD_COUNT]
    grads: list[Tensor | None]
    if torch.is_grad_enabled():
        grads = _with_a_graph(grad, args, needed)
    else:
        *grads, for_bias = _backward(grad, out, highest, totals, *args, needed[3])
        bias = tensors[3]
        grads.append(for_bias.sum_to_size(bias.shape).to(bias.dtype) if needed[3] else None)
    return *grads, *[None] * (len(args) - _GRAD_COUNT)


def _with_a_graph(grad: Tensor, args: tuple, needed: tuple[bool, ...]) -> list[Tensor | None]:
    """Gradients that have derivatives of their own, as dense attention's do with a learned mask."""
    own = [x.view_as(x) for x in args[:_GRAD_COUNT]]  # one of them may depend on another
    out = attend_to_all_scores(_inputs((*own, *args[_GRAD_COUNT:])))[0].to(grad.dtype)
    wanted = [x for x, is_needed in zip(own, needed) if is_needed]
    found = iter(torch.autograd.grad(out, wanted, grad, create_graph=True))
    return [next(found) if is_needed else None for is_needed in needed]


_forward = define_op(
    f"pair_attention({_OPERANDS}) -> (Tensor, Tensor, Tensor)",
    meta=_forward_meta,
    reference=_forward_in_core_aten,
    kernels={"cpu": if_built(_forward_on_cpu)},
    decomposition=_forward_in_core_aten,
    flops=lambda *args: flops.forward(_inputs(args)),
    vmap=vmap_by_looping,
    save=_save,
    backward=_derivative,
)
_backward = define_op(
    "pair_attention_backward(Tensor grad, Tensor out, Tensor highest, Tensor totals, "
    f"{_OPERANDS}, bool want_bias_grad) -> (Tensor, Tensor, Tensor, Tensor)",
    meta=_backward_meta,
    reference=_backward_in_core_aten,
    kernels={"cpu": if_built(_backward_on_cpu)},
    decomposition=_backward_in_core_aten,
    flops=lambda *args: flops.backward(_parsed(args)[0]),
    vmap=vmap_by_looping,
    save=save_nothing,
    backward=refuse_second_derivative,
)
