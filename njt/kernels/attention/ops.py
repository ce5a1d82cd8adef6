"""`torch.ops.njt.attention`, `attention_qkvpacked`, and their backward ops.

The two pairs differ only in their operands: q, k and v apart, or in one tensor whose gradient is
then one tensor too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.kernels.attention import cpu, export, flops, reference
from njt.kernels.attention import sinks as sink_math
from njt.kernels.attention.inputs import Incoming, Inputs, draw_seed
from njt.kernels.attention.options import SCHEMA, SCORE_OPTION_COUNT, SCORES_SCHEMA, Options
from njt.kernels.common import native
from njt.kernels.common.native_calls import if_built
from njt.kernels.common.sizes import require
from njt.kernels.common.triton_switch import late_kernel
from njt.kernels.common.vmap import vmap_by_looping
from njt.kernels.define import TensorSpec, define_op

Results = tuple[Tensor, Tensor | None, Tensor | None]  # out, and lse and max scores if wanted

_PLAIN = Options()
_OPTION_COUNT = len(Options._fields)

_triton_forward = late_kernel("attention", "attention.triton.ops.forward")
_triton_backward = late_kernel("attention", "attention.triton.ops.backward")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    options: Options = _PLAIN,
    *,
    k_lengths: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    key_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int = 0,
) -> Results:
    """Fused attention, in memory linear in the tokens. It can be differentiated once.

    A query that sees no key gives zeros, and -inf for its `lse` and `max_scores`. The dropout mask
    depends only on PyTorch's seed and each weight's coordinates.

    Args:
        q, k, v: (Tq, H, D), (Tk, Hkv, D) and (Tk, Hkv, Dv), with any strides. Hkv divides H.
        q_offsets, k_offsets: int64 (B + 1). Those of q run from 0 to Tq.
        k_lengths: int64 (B), for keys with gaps. Rows in gaps are never read.
        alibi_slopes: (H) or (B, H). They get no gradient, and must not ask for one.
        key_bias: (Tk, H) or (Tk, 1). -inf hides a key.
        sinks: (H), a score that joins each row's softmax and `lse`, and has no value.
        page_table: int64, flat. Keys are numbered as if its pages of `page_size` rows of k and v
            lay end to end, and `k_offsets` uses those numbers. Such a call has no gradient.

    Returns:
        The contiguous output (Tq, H, Dv), then `lse` and `max_scores`: (Tq, H), in float32, or
        float64 for float64. `max_scores` has no gradient.
    """
    operands = q, k, v, q_offsets, k_offsets, k_lengths
    trains = needs_grad(q, k, v, key_bias, sinks)
    trailing = sinks, page_table, page_size
    return _call(_separate, operands, trains, alibi_slopes, key_bias, options, *trailing)


def attention_qkvpacked(
    qkv: Tensor,
    offsets: Tensor,
    options: Options = _PLAIN,
    *,
    alibi_slopes: Tensor | None = None,
    key_bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Results:
    """`attention` of (T, 3, H, D) with itself. Backward writes one gradient of that shape."""
    trains = needs_grad(qkv, key_bias, sinks)
    return _call(_packed, (qkv, offsets), trains, alibi_slopes, key_bias, options, sinks)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _call(
    op: Callable[..., Any],
    operands: tuple,
    trains: bool,
    alibi_slopes: Tensor | None,
    key_bias: Tensor | None,
    options: Options,
    *trailing: Any,
) -> Results:
    seed = draw_seed(options.dropout_p, operands[0])
    scores = options[:SCORE_OPTION_COUNT]
    keeps_lse = options.want_lse or trains  # or backward has to compute it again
    out, lse, max_scores = op(
        *(*operands, alibi_slopes, key_bias, seed),
        *(*scores, keeps_lse, options.want_max_scores, *trailing),
    )
    return out, lse if options.want_lse else None, max_scores if options.want_max_scores else None


class _OpPair:
    """A forward op and its backward op, on q, k and v apart."""

    name = "attention"
    operands = "Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets, Tensor? k_lengths"
    trailing = "Tensor? sinks=None, Tensor? page_table=None, int page_size=0"  # forward only
    grad_count = 3  # how many leading operands have gradients

    def __init__(self) -> None:
        tensors = f"{self.operands}, Tensor? alibi_slopes, Tensor? key_bias, Tensor? seed"
        self.tensor_names = [argument.split()[1] for argument in tensors.split(",")]
        self.tensor_count = len(self.tensor_names)
        self.forward = define_op(
            f"{self.name}({tensors}, {SCHEMA}, {self.trailing}) -> (Tensor, Tensor, Tensor)",
            meta=self._forward_meta,
            reference=lambda *args: sink_math.forward(reference.forward, self.inputs(args)),
            kernels={"cpu": if_built(self._forward_on_cpu)},
            triton=lambda specs, *args: _triton_forward(specs, args[0], self.inputs(args)),
            decomposition=lambda *args: sink_math.forward(export.forward, self.inputs(args)),
            flops=lambda *args: flops.forward(self.inputs(args)),
            vmap=vmap_by_looping,
            save=self._save,
            backward=self._derivative,
        )
        self.backward = define_op(
            f"{self.name}_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, "
            f"{tensors}, {SCORES_SCHEMA}, bool want_bias_grad)"
            f" -> ({'Tensor, ' * self.grad_count}Tensor)",
            meta=self._backward_meta,
            reference=lambda *args: self.to_operands(reference.backward(*self._parsed(args))),
            kernels={"cpu": if_built(self._backward_on_cpu)},
            triton=lambda specs, *args: _triton_backward(specs, args[0], *self._parsed(args)[:2]),
            decomposition=lambda *args: self.to_operands(export.backward(*self._parsed(args))),
            flops=lambda *args: flops.backward(self._parsed(args)[0]),
            vmap=vmap_by_looping,
            save=save_nothing,
            backward=refuse_second_derivative,
        )

    def inputs(self, args: tuple) -> Inputs:
        """Builds `Inputs` from the forward op's arguments."""
        first, last = self.tensor_count, self.tensor_count + _OPTION_COUNT
        return Inputs(*args[:first], Options(*args[first:last]), *args[last:])  # type: ignore[call-arg]

    def to_qkv(self, grads: list[Tensor]) -> tuple[Tensor, ...]:
        """The gradients of the operands, viewed as those of q, k and v."""
        return tuple(grads)

    def to_operands(self, grads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The backward op's results, from the gradients of q, k, v and `key_bias`."""
        return grads

    def _parsed(self, args: tuple) -> tuple[Inputs, Incoming, bool]:
        """The backward op's arguments."""
        grad_out, grad_lse, out, lse, *forward_args, want_bias_grad = args
        return (
            self.inputs(tuple(forward_args)),
            Incoming(grad_out, grad_lse, out, lse),
            want_bias_grad,
        )

    def _forward_meta(self, *args: Any) -> list[TensorSpec]:
        inputs = self.inputs(args)
        inputs.check()
        q, options, accumulator = inputs.q, inputs.options, inputs.accumulator
        rows, heads, _ = q.shape
        return [
            ((rows, heads, inputs.v.shape[2]), q.dtype),
            ((rows if options.want_lse else 0, heads), accumulator),
            ((rows if options.want_max_scores else 0, heads), accumulator),
        ]

    def _forward_on_cpu(self, specs: list[TensorSpec], *args: Any) -> tuple[Tensor, ...]:
        def attend(inputs: Inputs) -> tuple[Tensor, ...]:
            out, (_, accumulator), max_scores = specs
            lse = inputs.q.shape[0] * inputs.options.want_lse, inputs.q.shape[1]
            results = native.empty(*out), native.empty(lse, accumulator), native.empty(*max_scores)
            cpu.forward(inputs, *results)
            return results

        inputs = self.inputs(args)
        if inputs.sinks is None:
            return attend(inputs)
        with torch.no_grad():
            return sink_math.forward(attend, inputs)

    def _backward_meta(self, *args: Any) -> list[TensorSpec]:
        """The operands' gradients, and that of `key_bias` with a column for each head."""
        inputs, incoming, want_bias_grad = self._parsed(args)
        inputs.check()
        q, accumulator = inputs.q, inputs.accumulator
        rows, heads, _ = q.shape
        check_results((rows, heads, inputs.v.shape[2]), q.dtype, incoming.grad_out, incoming.out)
        check_results((rows, heads), accumulator, incoming.grad_lse, incoming.lse)
        operands = args[len(incoming) : len(incoming) + self.grad_count]
        bias_shape = inputs.k.shape[0] if want_bias_grad else 0, heads
        return [*((operand.shape, q.dtype) for operand in operands), (bias_shape, accumulator)]

    def _backward_on_cpu(self, specs: list[TensorSpec], *args: Any) -> tuple[Tensor, ...]:
        inputs, incoming, want_bias_grad = self._parsed(args)
        *grads, for_bias = [native.empty(*spec) for spec in specs]
        cpu.backward(inputs, incoming, *self.to_qkv(grads), for_bias if want_bias_grad else None)
        return *grads, for_bias

    def _save(self, ctx: Any, args: tuple, output: tuple[Tensor, ...]) -> None:
        out, lse, max_scores = output
        if ctx.needs_input_grad[self.tensor_names.index("alibi_slopes")]:
            raise RuntimeError(
                "attention: the fused kernel gives no gradient for alibi_slopes. Detach them, or "
                "use sdpa_kernel(SDPBackend.MATH)"
            )
        inputs = self.inputs(args)
        if inputs.page_table is not None:
            raise RuntimeError("attention: paged keys have no gradient")
        ctx.options, ctx.argument_count = inputs.options, len(args)
        ctx.save_for_backward(out, lse, inputs.sinks, *args[: self.tensor_count])
        ctx.mark_non_differentiable(*([max_scores] if ctx.options.want_lse else [lse, max_scores]))
        ctx.set_materialize_grads(False)

    def _derivative(
        self, ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        out, lse, sinks, *tensors = ctx.saved_tensors
        args, sinks_at = (*tensors, *ctx.options[:SCORE_OPTION_COUNT]), len(tensors) + _OPTION_COUNT
        if not ctx.options.want_lse:
            with torch.no_grad():
                trailing = (sinks, None, 0)[: ctx.argument_count - sinks_at]
                lse, grad_lse = self.forward(*args, True, False, *trailing)[1], None
        if grad_out is None:
            grad_out = torch.zeros_like(out)
        bias_at = self.tensor_names.index("key_bias")
        want_bias_grad = ctx.needs_input_grad[bias_at]
        *grads, for_bias = self.backward(grad_out, grad_lse, out, lse, *args, want_bias_grad)
        results = grads + [None] * (ctx.argument_count - len(grads))
        if want_bias_grad:
            bias = tensors[bias_at]
            results[bias_at] = for_bias.sum_to_size(bias.shape).to(bias.dtype)
        if ctx.needs_input_grad[sinks_at]:
            results[sinks_at] = sink_math.gradient(sinks, grad_out, grad_lse, out, lse)
        return tuple(results)


class _PackedOpPair(_OpPair):
    name = "attention_qkvpacked"
    operands = "Tensor qkv, Tensor offsets"
    trailing = "Tensor? sinks=None"
    grad_count = 1

    def inputs(self, args: tuple) -> Inputs:
        qkv, offsets, slopes, bias, seed, *rest = args
        require(
            qkv.ndim == 4 and qkv.shape[1] == 3,
            lambda: f"attention: expected qkv of shape (T, 3, H, D), got {tuple(qkv.shape)}",
        )
        q, k, v = qkv.unbind(1)
        options, trailing = Options(*rest[:_OPTION_COUNT]), rest[_OPTION_COUNT:]
        return Inputs(q, k, v, offsets, offsets, None, slopes, bias, seed, options, *trailing)

    def to_qkv(self, grads: list[Tensor]) -> tuple[Tensor, ...]:
        return grads[0].unbind(1)

    def to_operands(self, grads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        *for_qkv, for_bias = grads
        return torch.stack(for_qkv, 1), for_bias


def check_results(
    shape: tuple[int, ...], dtype: torch.dtype, grad: Tensor | None, result: Tensor
) -> None:
    def message() -> str:
        got = [(t.dtype, tuple(t.shape)) for t in (result, grad) if t is not None]
        return f"attention_backward: expected {dtype} of shape {shape}, got {got}"

    for tensor in (result,) if grad is None else (result, grad):
        require(tensor.dtype is dtype and tensor.ndim == len(shape), message)
        for size, expected in zip(tensor.shape, shape):
            require(size == expected, message)


def save_nothing(ctx: Any, args: tuple, output: Any) -> None:
    pass


def refuse_second_derivative(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    raise RuntimeError(
        "attention: the fused kernel cannot be differentiated twice. Run the forward pass under "
        "torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
    )


_separate = _OpPair().forward
_packed = _PackedOpPair().forward
