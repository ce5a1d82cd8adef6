"""`torch.ops.njt.cuda_attention` and its backward: PyTorch's varlen kernels, made safe to compile.

PyTorch's own derivative formulas drop arguments, and some of its kernels have no fake.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from njt._torch.attention import efficient_attention_forward
from njt._torch.dispatch import has_kernel
from njt._torch.symbolic import is_traced
from njt.kernels.attention import cuda_launch, export, flops, reference
from njt.kernels.attention import sinks as sink_math
from njt.kernels.attention.cuda_adapters import Launch, Triple
from njt.kernels.attention.inputs import Incoming, Inputs
from njt.kernels.attention.ops import Results, needs_grad, refuse_second_derivative, save_nothing
from njt.kernels.attention.options import Options
from njt.kernels.common.dtypes import without_autocast
from njt.kernels.common.vmap import vmap_by_looping
from njt.kernels.define import TensorSpec, define_op

_LAUNCH_SCHEMA = (
    "SymInt max_q, SymInt max_k, str kernel, float scale, int left, int right, float dropout_p, "
    "bool unpaired"
)
_SINKS = -3  # among the arguments of forward
_DEVICE_TYPES = ("cuda", "cpu")  # a CPU has the kernels only if someone has registered stand-ins
# The launch follows the longest length, so Inductor must leave it out of a CUDA graph.
_PLANS_ON_HOST = torch.Tag.cudagraph_unsafe


def cuda_attention(
    q: Tensor, k: Tensor, v: Tensor, launch: Launch, sinks: Tensor | None = None
) -> Results:
    """As `attention`, for options that `launch.kernel` has. There is no backward with gaps."""
    options = launch.options
    # The compiler merges equal calls, which would share a dropout mask, unless an input is random.
    nonce = torch.rand((), device=q.device) if options.dropout_p and is_traced(q) else None
    out, lse, _ = _forward(
        *(q, k, v, launch.q_offsets, launch.k_offsets, launch.k_lengths, nonce),
        *(launch.max_q, launch.max_k, launch.kernel, options.scale_for(int(q.shape[2]))),
        *(options.left, options.right, options.dropout_p, launch.unpaired),
        options.want_lse or needs_grad(q, k, v, sinks),
        *(sinks, launch.page_table, launch.page_size),
    )
    return out, _swap_infinity(lse).mT if options.want_lse else None, None


def _launch(
    q_offsets: Tensor,
    k_offsets: Tensor,
    k_lengths: Tensor | None,
    max_q: int,
    max_k: int,
    kernel: str,
    scale: float,
    left: int,
    right: int,
    dropout_p: float,
    unpaired: bool,
    want_lse: bool = False,
) -> Launch:
    """Builds a launch from the ops' arguments."""
    bottom_right = kernel == "flash"
    options = Options(scale, left, right, bottom_right, dropout_p=dropout_p, want_lse=want_lse)
    return Launch(kernel, q_offsets, k_offsets, k_lengths, max_q, max_k, unpaired, options)


def _inputs(q: Tensor, k: Tensor, v: Tensor, launch: Launch, state: Tensor | None = None) -> Inputs:
    """The same call, for njt's own attention. Its seed stands in for the kernel's RNG state."""
    k_lengths = None if launch.k_lengths is None else launch.k_lengths.long()
    seed = state[:1] if state is not None and launch.options.dropout_p else None
    offsets = launch.q_offsets.long(), launch.k_offsets.long()
    inputs = Inputs(q, k, v, *offsets, k_lengths, None, None, seed, launch.options)
    return inputs._replace(page_table=launch.page_table, page_size=launch.page_size)


def _swap_infinity(lse: Tensor) -> Tensor:
    """For a row that sees no key, the kernels have +inf and njt has -inf."""
    return lse.masked_fill(lse == math.inf, -math.inf)


# Forward


def _forward_arguments(args: tuple) -> tuple[Tensor, Tensor, Tensor, Launch]:
    q, k, v, q_offsets, k_offsets, k_lengths, _nonce, *options, _sinks, table, page_size = args
    launch = _launch(q_offsets, k_offsets, k_lengths, *options)
    return (
        q,
        k,
        v,
        launch if table is None else launch._replace(page_table=table, page_size=page_size),
    )


def _forward_meta(*args: Any) -> list[TensorSpec]:
    q, _, v, launch = _forward_arguments(args)
    return _specs(q, v, launch)


def _specs(q: Tensor, v: Tensor, launch: Launch) -> list[TensorSpec]:
    rows, heads, _ = q.shape
    return [
        ((rows, heads, v.shape[2]), q.dtype),
        ((heads, rows if launch.options.want_lse else 0), torch.float32),
        ((2 if launch.options.dropout_p else 0,), torch.int64),
    ]


def _has_kernels(q: Tensor) -> bool:
    return q.is_cuda or has_kernel(efficient_attention_forward, q.device.type)


def _forward_on_cuda(specs: list[TensorSpec], *args: Any) -> Triple | None:
    if not _has_kernels(args[0]):
        return None
    with torch.no_grad(), without_autocast(args[0].device.type):
        return _with_sinks(_run_kernel, *args)


def _run_kernel(q: Tensor, k: Tensor, v: Tensor, launch: Launch) -> Triple:
    if not cuda_launch.is_vacuous(q, k, launch):
        return cuda_launch.forward(q, k, v, launch)
    out, lse, state = (q.new_zeros(shape, dtype=dtype) for shape, dtype in _specs(q, v, launch))
    return out, lse.fill_(math.inf), state


def _run_own(attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, launch: Launch) -> Triple:
    state = q.new_zeros(0, dtype=torch.int64)
    if launch.options.dropout_p:
        state = torch.randint(2**62, (2,), device=q.device)
    out, lse, _ = attend(_inputs(q, k, v, launch, state))
    return out, lse.masked_fill(lse == -math.inf, math.inf).mT, state


def _with_sinks(run: Callable[..., Triple], *args: Any) -> Triple:
    (q, k, v, launch), sinks = _forward_arguments(args), args[_SINKS]
    if sinks is None:
        return run(q, k, v, launch)
    out, lse, state = run(q, k, v, launch._replace(options=launch.options._replace(want_lse=True)))
    out, lse = sink_math.absorb(out, _swap_infinity(lse).mT, sinks)
    lse = lse.masked_fill(lse == -math.inf, math.inf).mT
    return (
        out.contiguous(),
        lse.contiguous() if launch.options.want_lse else lse.new_empty((len(lse), 0)),
        state,
    )


def _save(ctx: Any, args: tuple, output: Triple) -> None:
    q, k, v, q_offsets, k_offsets, k_lengths, _nonce, *ctx.options, want_lse, sinks, _, _ = args
    if k_lengths is not None or not want_lse:
        raise RuntimeError("cuda_attention: backward needs want_lse, and keys without gaps")
    ctx.argument_count = len(args)
    ctx.save_for_backward(sinks, q, k, v, *output, q_offsets, k_offsets)
    ctx.set_materialize_grads(False)


def _derivative(
    ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    sinks, q, k, v, out, lse, *rest = ctx.saved_tensors
    grad = torch.zeros_like(out) if grad is None else grad
    grads, for_sinks = _backward(grad, grad_lse, q, k, v, out, lse, *rest, *ctx.options), None
    if ctx.needs_input_grad[ctx.argument_count + _SINKS]:
        by_row = None if grad_lse is None else grad_lse.mT
        for_sinks = sink_math.gradient(sinks, grad, by_row, out, _swap_infinity(lse).mT)
    return *grads, *[None] * (ctx.argument_count - len(grads) + _SINKS), for_sinks, None, None


_forward = define_op(
    "cuda_attention(Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets, "
    f"Tensor? k_lengths, Tensor? nonce, {_LAUNCH_SCHEMA}, bool want_lse, Tensor? sinks=None, "
    "Tensor? page_table=None, int page_size=0) -> (Tensor, Tensor, Tensor)",
    meta=_forward_meta,
    reference=partial(_with_sinks, partial(_run_own, reference.forward)),
    kernels=dict.fromkeys(_DEVICE_TYPES, _forward_on_cuda),
    decomposition=partial(_with_sinks, partial(_run_own, export.forward)),
    flops=lambda *args: flops.forward(_inputs(*_forward_arguments(args))),
    vmap=vmap_by_looping,
    save=_save,
    backward=_derivative,
    tags=(torch.Tag.nondeterministic_seeded, _PLANS_ON_HOST),
)


# Backward


def _backward_arguments(args: tuple) -> tuple[Tensor, Tensor, Tensor, Incoming, Tensor, Launch]:
    grad, grad_lse, q, k, v, out, lse, state, q_offsets, k_offsets, *options = args
    launch = _launch(q_offsets, k_offsets, None, *options)
    return q, k, v, Incoming(grad, grad_lse, out, lse), state, launch


def _backward_meta(*args: Any) -> list[TensorSpec]:
    q, k, v, *_ = _backward_arguments(args)
    return [(x.shape, x.dtype) for x in (q, k, v)]


def _backward_on_cuda(specs: list[TensorSpec], *args: Any) -> Triple | None:
    q, k, v, incoming, state, launch = _backward_arguments(args)
    if not _has_kernels(q):
        return None
    if cuda_launch.is_vacuous(q, k, launch):
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    return cuda_launch.backward(q, k, v, incoming, state, launch)


def _backward_by(differentiate: Callable[..., Any], *args: Any) -> Triple:
    q, k, v, (grad, grad_lse, out, lse), state, launch = _backward_arguments(args)
    by_row = Incoming(grad, None if grad_lse is None else grad_lse.mT, out, _swap_infinity(lse).mT)
    return differentiate(_inputs(q, k, v, launch, state), by_row, want_bias_grad=False)[:3]


def _backward_flops(*args: Any) -> int:
    q, k, v, *_, launch = _backward_arguments(args)
    return flops.backward(_inputs(q, k, v, launch))


_backward = define_op(
    "cuda_attention_backward(Tensor grad, Tensor? grad_lse, Tensor q, Tensor k, Tensor v, "
    "Tensor out, Tensor lse, Tensor state, Tensor q_offsets, Tensor k_offsets, "
    f"{_LAUNCH_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    meta=_backward_meta,
    reference=partial(_backward_by, reference.backward),
    kernels=dict.fromkeys(_DEVICE_TYPES, _backward_on_cuda),
    decomposition=partial(_backward_by, export.backward),
    flops=_backward_flops,
    vmap=vmap_by_looping,
    save=save_nothing,
    backward=refuse_second_derivative,
    tags=(_PLANS_ON_HOST,),
)
