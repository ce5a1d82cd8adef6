"""The `torch.ops.njt.attention*` ops: kernels, fakes and derivatives.

There are two pairs of a forward and a backward op. They differ only in their operands: q, k and v
apart, or in one tensor whose gradient is then one tensor too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from njt._torch import autograd_kernel, reaches_kernel_unchanged
from njt.kernels import _attention_reference as reference
from njt.kernels import native
from njt.kernels._attention_problem import Problem
from njt.kernels._define import eager_function, require, without_autocast

Results = tuple[Tensor, ...]

_OPTIONS = (
    "Tensor? alibi_slopes, Tensor? key_bias, Tensor? seed, float? scale, SymInt left, "
    "SymInt right, bool bottom_right, float softcap, float dropout_p"
)
_KEY_BIAS = -8  # Its place among a problem's arguments.

_library = torch.library.Library("njt", "FRAGMENT")


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype, fake: bool) -> Tensor:
    if fake or not like.is_cpu:
        return like.new_empty(shape, dtype=dtype)
    return native.empty(shape, dtype)


def _native_operands(problem: Problem) -> tuple[Tensor | None, ...]:
    q, k, v, q_offsets, k_offsets, k_lengths, slopes, bias = problem[:8]
    if k_lengths is not None:
        k_lengths = k_lengths.contiguous()
    if slopes is not None:
        slopes = slopes.to(problem.accumulator).expand(q_offsets.shape[0] - 1, q.shape[1])
    if bias is not None:
        bias = bias.to(problem.accumulator).expand(-1, q.shape[1])
    return q, k, v, q_offsets.contiguous(), k_offsets.contiguous(), k_lengths, slopes, bias


def _run(name: str, problem: Problem, *tensors: Tensor | None) -> None:
    """Runs the forward or backward kernel, which fills the last of `tensors`."""
    if problem.q.is_cpu and native.available():
        kernel = native.C.attention_forward if name == "forward" else native.C.attention_backward
        operands = _native_operands(problem)
        kernel(
            *map(native.array, operands),
            int(problem.seed) if problem.seed is not None and problem.dropout_p else 0,
            problem.score_scale,
            *problem[-5:],
            *map(native.array, tensors),
            torch.get_num_threads(),
        )
        return
    with torch.no_grad(), without_autocast(problem.q.device.type):
        getattr(reference, name)(problem, *tensors)


class Attention:
    """Defines a forward op and its backward op, and calls the forward one.

    Args:
        name: The forward op's name.
        operands: The start of its schema.
        to_problem: Makes a `Problem` of the operands and options.
        to_qkv: Views the gradients of the leading operands as those of q, k and v.
        grads: How many leading operands have gradients.
    """

    def __init__(
        self,
        name: str,
        operands: str,
        to_problem: Callable[..., Problem],
        to_qkv: Callable[[Results], Results],
        grads: int,
    ) -> None:
        self.to_problem, self.to_qkv, self.grads = to_problem, to_qkv, grads
        self.tensor_count = operands.count("Tensor") + _OPTIONS.count("Tensor")
        self.call = _define(
            f"{name}({operands}, {_OPTIONS}, bool want_lse, bool want_max_scores)"
            " -> (Tensor, Tensor, Tensor)",
            self._forward,
            self._save,
            self._derivative,
        )
        self._call_backward = _define(
            f"{name}_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, "
            f"{operands}, {_OPTIONS}, bool want_bias_grad) -> ({'Tensor, ' * grads}Tensor)",
            self._backward,
            lambda ctx, inputs, output: None,
            _refuse_second_derivative,
        )

    def _forward(self, *args: Any, fake: bool = False) -> Results:
        problem, (want_lse, want_max_scores) = self.to_problem(*args[:-2]), args[-2:]
        problem.check()
        q, accumulator = problem.q, problem.accumulator
        rows, heads, _ = q.shape
        out = _empty(q, (rows, heads, problem.v.shape[2]), q.dtype, fake)
        lse = q.new_empty((rows if want_lse else 0, heads), dtype=accumulator)
        highest = q.new_empty((rows if want_max_scores else 0, heads), dtype=accumulator)
        if not fake:
            statistics = lse if want_lse else None, highest if want_max_scores else None
            _run("forward", problem, out, *statistics)
        return out, lse, highest

    def _backward(
        self,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        out: Tensor,
        lse: Tensor,
        *args: Any,
        fake: bool = False,
    ) -> Results:
        """The operands' gradients, and that of `key_bias` with a column for each head."""
        problem, want_bias_grad = self.to_problem(*args[:-1]), args[-1]
        problem.check()
        q, accumulator = problem.q, problem.accumulator
        rows, heads, _ = q.shape
        _check_results(q, (rows, heads, problem.v.shape[2]), q.dtype, grad_out, out)
        _check_results(q, (rows, heads), accumulator, grad_lse, lse)
        grads = tuple(_empty(q, operand.shape, q.dtype, fake) for operand in args[: self.grads])
        for_bias = q.new_empty(
            (problem.k.shape[0] if want_bias_grad else 0, heads), dtype=accumulator
        )
        if not fake:
            wanted = *self.to_qkv(grads), for_bias if want_bias_grad else None
            _run("backward", problem, grad_out, grad_lse, out, lse, *wanted)
        return *grads, for_bias

    def _save(self, ctx: Any, inputs: tuple, output: Results) -> None:
        out, lse, max_scores = output
        if ctx.needs_input_grad[self.tensor_count - 3]:
            raise RuntimeError(
                "attention: the fused kernel gives no gradient for alibi_slopes. Detach them, or "
                "use sdpa_kernel(SDPBackend.MATH)"
            )
        ctx.scalars, ctx.has_lse = inputs[self.tensor_count : -2], inputs[-2]
        ctx.save_for_backward(out, lse, *inputs[: self.tensor_count])
        ctx.mark_non_differentiable(*([max_scores] if ctx.has_lse else [lse, max_scores]))
        ctx.set_materialize_grads(False)

    def _derivative(
        self, ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        args = *tensors, *ctx.scalars
        if not ctx.has_lse:
            with torch.no_grad():
                lse, grad_lse = self.call(*args, True, False)[1], None
        if grad_out is None:
            grad_out = torch.zeros_like(out)
        bias_index = len(args) + _KEY_BIAS
        want_bias_grad = ctx.needs_input_grad[bias_index]
        *grads, for_bias = self._call_backward(grad_out, grad_lse, out, lse, *args, want_bias_grad)
        results: list[Tensor | None] = [*grads, *[None] * (len(args) + 2 - len(grads))]
        if want_bias_grad:
            bias = args[bias_index]
            results[bias_index] = for_bias.sum_to_size(bias.shape).to(bias.dtype)
        return tuple(results)


def _check_results(
    q: Tensor, shape: tuple[int, ...], dtype: torch.dtype, grad: Tensor | None, result: Tensor
) -> None:
    def message() -> str:
        got = [(t.dtype, tuple(t.shape), t.device) for t in (result, grad) if t is not None]
        return f"attention_backward: expected {dtype} of shape {shape} on {q.device}, got {got}"

    for tensor in (result,) if grad is None else (result, grad):
        require(tensor.dtype is dtype and tensor.device == q.device, message)
        require(tensor.ndim == len(shape), message)
        for size, expected in zip(tensor.shape, shape):
            require(size == expected, message)


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    raise RuntimeError(
        "attention: the fused kernel cannot be differentiated twice. Run the forward pass under "
        "torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
    )


def _define(
    schema: str, kernel: Callable[..., Any], save: Callable[..., None], derivative: Callable
) -> Callable[..., Results]:
    """Registers an op, and returns the function that calls it by the quickest correct route."""
    name = schema[: schema.index("(")]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(torch.ops.njt, name).default

    def batched(info: Any, dims: tuple, *args: Any) -> tuple[Results, tuple[int, ...]]:
        each = [
            op(*(arg if dim is None else arg.select(dim, index) for arg, dim in zip(args, dims)))
            for index in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*each))), (0,) * len(each[0])

    torch.library.register_fake(op, lambda *args: kernel(*args, fake=True), lib=_library)
    torch.library.register_vmap(op, batched, lib=_library)
    _library.impl(name, autograd_kernel(op, save, derivative), "Autograd", with_keyset=True)
    recorded = eager_function(name, kernel, save, derivative).apply

    def call(*args: Any) -> Any:
        tensors = tuple([arg for arg in args if isinstance(arg, Tensor)])
        if torch.compiler.is_compiling() or not reaches_kernel_unchanged(tensors):
            return op(*args)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return recorded(*args)
        return kernel(*args)

    return call


def packed_problem(qkv: Tensor, offsets: Tensor, *options: Any) -> Problem:
    def message() -> str:
        return f"attention: expected qkv of shape (T, 3, H, D), got {tuple(qkv.shape)}"

    require(qkv.ndim == 4 and qkv.shape[1] == 3, message)
    q, k, v = qkv.unbind(1)
    return Problem(q, k, v, offsets, offsets, None, *options)


separate = Attention(
    "attention",
    "Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets, Tensor? k_lengths",
    Problem,
    lambda grads: grads,
    grads=3,
).call

packed = Attention(
    "attention_qkvpacked",
    "Tensor qkv, Tensor offsets",
    packed_problem,
    lambda grads: grads[0].unbind(1),
    grads=1,
).call
