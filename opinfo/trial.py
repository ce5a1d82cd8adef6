"""One sample, called in one way and in one mode: first densely, then through njt."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import njt

from . import routes
from .compare import Wrong, compare_results, compare_tensors, pair_up, pieces, pieces_like
from .entry import Op
from .operands import Binding, Dense, Ragged, Sequences, Storage, find_nested, map_nested
from .references import as_rectangles, each_sequence
from .sample import Inputs, Sample
from .variants import Variant

GRADIENT_ORDERS = {"backward": 1, "double_backward": 2, "compile": 1, "inductor": 1}
UPSTREAM = "the gradient of upstream"


class NotApplicable(Exception):
    """Dense PyTorch gives this trial no meaning."""


class Refused(Exception):
    """njt raised where the mode allows that."""


def _weights(tensors: list[Tensor], requires_grad: bool) -> list[Tensor]:
    """Upstream gradients: they weigh every element differently, and alike on both sides."""
    generator = torch.Generator().manual_seed(len(tensors))
    return [
        (torch.rand(t.shape, generator=generator) + 0.5)
        .to(t)
        .requires_grad_(requires_grad and (t.is_floating_point() or t.is_complex()))
        for t in tensors
    ]


def _differentiate(
    roots: list[Tensor], leaves: list[Tensor], weights: list[Tensor], create_graph: bool
) -> list[Tensor | None]:
    live = [(root, weight) for root, weight in zip(roots, weights) if root.requires_grad]
    if not live:
        return [None] * len(leaves)
    outputs, upstream = zip(*live)
    return list(
        torch.autograd.grad(outputs, leaves, upstream, allow_unused=True, create_graph=create_graph)
    )


def _gradients(roots: list[Tensor], inputs: Inputs, order: int) -> dict[str, Tensor]:
    """Named gradients of the given order, each laid out as its operand's buffer."""
    leaves = {
        f"operand {i}" + (f", parameter {k}" if len(bound.leaves) > 1 else ""): (leaf, bound)
        for i, bound in enumerate(inputs.operands)
        for k, leaf in enumerate(bound.leaves)
        if leaf.requires_grad
    }
    tensors = [leaf for leaf, _ in leaves.values()]

    def as_buffers(grads: list[Tensor | None]) -> list[Tensor]:
        return [
            torch.zeros_like(bound.as_buffer(leaf)) if grad is None else bound.as_buffer(grad)
            for grad, (leaf, bound) in zip(grads, leaves.values())
        ]

    weights = _weights(roots, requires_grad=order == 2)
    first = as_buffers(_differentiate(roots, tensors, weights, create_graph=order == 2))
    if order == 1:
        return {f"the gradient of {name}": grad for name, grad in zip(leaves, first)}
    # The upstream gradients are leaves too, which gives linear ops a second derivative to check.
    roots = [root for root, weight in zip(roots, weights) if weight.requires_grad]
    weights = [weight for weight in weights if weight.requires_grad]
    second = _differentiate(first, tensors + weights, _weights(first, False), create_graph=False)
    named = {f"the second gradient of {name}": g for name, g in zip(leaves, as_buffers(second))}
    for i, (root, grad) in enumerate(zip(roots, second[len(tensors) :])):
        grad = torch.zeros_like(root) if grad is None else grad
        named[f"{UPSTREAM} {i}"] = grad.where(root.isfinite(), torch.nan)
    return named


def _dense_gradients(roots: list[Tensor], inputs: Inputs, order: int) -> dict[str, Tensor]:
    try:
        return _gradients(roots, inputs, order)
    except RuntimeError as error:
        if "not implemented" in str(error):
            raise NotApplicable("dense PyTorch has no such derivative") from error
        raise


def _out_operand(result: Any, storage: Storage) -> Any:
    """A tensor of the result's shape, holding other values."""
    if isinstance(result, Tensor):
        return Dense(torch.ones_like(result, device="cpu"))
    if not isinstance(result, Sequences) or not result.parts:
        raise NotApplicable("the result has no tensor to receive it")
    parts = [torch.ones_like(part, device="cpu") for part in result.parts]
    ragged = [d for d in range(result.first.dim()) if len({p.size(d) for p in parts}) > 1]
    if not ragged:
        return Dense(torch.stack(parts), batch_dim=0)
    if len(ragged) > 1:
        raise NotApplicable("the result has two ragged dims")
    lengths = tuple(part.size(ragged[0]) for part in parts)
    return Ragged(torch.cat(parts, ragged[0]), lengths, ragged[0] + 1, storage)


def _with_contiguous_out(call: Callable[..., Any], *args: Any, out: Any, **kwargs: Any) -> Any:
    """Some of CUDA's kernels, such as that of `avg_pool2d`, ignore the strides of `out`."""
    staged = map_nested(Tensor.contiguous, out)
    result = call(*args, out=staged, **kwargs)
    for target, written in zip(find_nested(Tensor, out), find_nested(Tensor, staged)):
        if written is not target:
            target.resize_(written.shape).copy_(written)
    return result


def _is_view(result: Any, inputs: Inputs) -> bool:
    def memory(value: Any) -> set[int]:
        tensors = (getattr(tensor, "_data", tensor) for tensor in find_nested(Tensor, value))
        return {t.untyped_storage()._cdata for t in tensors if t.layout is torch.strided}

    return bool(memory(result) & memory((inputs.args, inputs.kwargs)))


def _is_uneven(inputs: Inputs) -> bool:
    batches = find_nested(Sequences, (inputs.args, inputs.kwargs))
    return all(len(set(batch.lengths)) > 1 for batch in batches)


@dataclass
class Trial:
    op: Op
    variant: Variant
    sample: Sample
    mode: str
    device: str = "cpu"

    @property
    def label(self) -> str:
        return f"{self.variant.spelling} {self.sample.name}"

    def prepare(self) -> Callable[[], Any]:
        """Run the dense side, and return the check of njt against it."""
        if self.sample.error is not None:
            return self.check_error
        order = GRADIENT_ORDERS.get(self.mode, 0)
        order = order if self.op.differentiable and not self.op.holds else 0
        sample = self._with_out() if self.variant.kind == "out" else self.sample
        binding = Binding(self.device, order > 0, self.variant.mutates)
        self._check_signature(sample)
        dense = sample.bind_dense(binding)
        call = self.variant.call
        call = partial(_with_contiguous_out, call) if self.variant.kind == "out" else call
        expected = sample.reference(call, dense.args, dense.kwargs)
        results = [wanted for _, wanted in pair_up(expected, expected)]
        roots = [piece for result in results for piece in pieces(result)]
        gradients = {}
        if order and any(root.requires_grad for root in roots):
            gradients = _dense_gradients(roots, dense, order)
        elif self.mode in ("backward", "double_backward"):
            raise NotApplicable("no result is differentiable")
        first_route = routes.choose(self.mode, self.variant, sample, self.device)

        def check(route: routes.Route = first_route) -> None:
            with route.context():
                inputs = sample.bind_jagged(binding)
                with contextlib.nullcontext() if self.op.per_sequence else njt.strict():
                    got = route.call(inputs)
                self._check_results(got, expected, inputs, dense)
                if gradients:
                    self._check_gradients(got, expected, inputs, gradients, order)
            if route.for_views and _is_view(got, inputs):
                check(route.for_views)

        return check

    def _check_signature(self, sample: Sample) -> None:
        """Most references try the variant themselves; for the others, ask on padded tensors."""
        if self.variant is self.op.variants[0] or sample.reference is each_sequence:
            return
        if self.variant.mutates and self.variant.kind != "out" and not self.op.mutates:
            raise NotApplicable("this reference does not follow writes")
        dense = sample.bind_dense(Binding(self.device))
        args, kwargs = as_rectangles(dense.args, dense.kwargs)
        self.variant.call(*args, **kwargs)

    def _with_out(self) -> Sample:
        sample = self.sample
        dense = sample.bind_dense(Binding(self.device))
        if sample.reference is not each_sequence or sample.stays_jagged or not _is_uneven(dense):
            raise NotApplicable("the result's ragged dim cannot be told from its sizes")
        result = sample.reference(self.variant.call, dense.args, dense.kwargs)
        turn = len(sample.name)
        storage = Storage(transposed=turn % 3 == 1, gaps=turn % 2 == 1)
        out = map_nested(lambda item: _out_operand(item, storage), result)
        out = tuple(out) if isinstance(out, list) else out
        return replace(sample, kwargs={**sample.kwargs, "out": out})

    def _check_results(self, got: Any, expected: Any, inputs: Inputs, dense: Inputs) -> None:
        uneven = (
            self.sample.reference is each_sequence
            and not self.sample.stays_jagged
            and _is_uneven(dense)
        )
        compare_results(got, expected, values=not self.op.holds, uneven=uneven)
        if self.variant.returns_self and got is not inputs.args[0]:
            raise Wrong("an in-place op did not return its first argument")
        if self.op.holds:
            found = [p for pair in pair_up(got, expected) for p in pieces_like(*pair)]
            elements = torch.cat([piece.detach().flatten() for piece in found])
            if elements.numel() and not self.op.holds(elements):
                raise Wrong(f"the values are not what the op promises: {elements[:6].tolist()}")
            if self.variant.mutates:
                return
        for i, (mine, theirs) in enumerate(zip(inputs.operands, dense.operands)):
            for found_buffer, wanted in zip(mine.contents(), theirs.contents(), strict=True):
                compare_tensors(found_buffer, wanted, f"after the call, the buffer of operand {i}")

    def _check_gradients(
        self, got: Any, expected: Any, inputs: Inputs, gradients: dict[str, Tensor], order: int
    ) -> None:
        roots = []
        for found, wanted in pair_up(got, expected):
            if wanted_pieces := pieces(wanted):
                if any(p.requires_grad and p.numel() for p in wanted_pieces) > found.requires_grad:
                    raise Wrong("the result is cut off from autograd")
                roots += pieces_like(found, wanted)
        with njt.strict():
            found_gradients = _gradients(roots, inputs, order)
        via = {gradient.dtype for gradient in gradients.values()}
        for name, wanted in gradients.items():
            # Where dense PyTorch's formula gives NaN there is no gradient to agree with.
            found = found_gradients[name]
            if found.shape == wanted.shape:
                found = found.masked_fill(wanted.isnan(), torch.nan)
                wanted = wanted.masked_fill(wanted.isnan(), torch.nan)
            compare_tensors(found, wanted, name, via if name.startswith(UPSTREAM) else ())

    def check_error(self) -> Exception:
        """The call must raise, say the right thing and change nothing."""
        binding = Binding(self.device, mutable=self.variant.mutates)
        inputs = self.sample.bind_jagged(binding)
        before = [[t.clone() for t in bound.contents()] for bound in inputs.operands]
        try:
            with njt.strict():
                routes.eager(self.variant.call, self.sample)(inputs)
        except (RuntimeError, ValueError, IndexError, TypeError) as raised:
            error = raised
        else:
            raise Wrong("the call did not raise")
        if not re.search(self.sample.error or "", str(error)):
            raise AssertionError(f"the message does not match {self.sample.error!r}: {error}")
        for i, (bound, buffers) in enumerate(zip(inputs.operands, before)):
            for found, wanted in zip(bound.contents(), buffers):
                compare_tensors(found, wanted, f"after the error, the buffer of operand {i}")
        return error

    def dense_compiles(self) -> bool:
        """Whether PyTorch compiles this call, and its backward, on dense dynamic tensors."""
        differentiable = self.op.differentiable and not self.op.holds
        dense = self.sample.bind_dense(Binding(self.device, differentiable, self.variant.mutates))
        args, kwargs = as_rectangles(dense.args, dense.kwargs)
        try:
            self.variant.call(*args, **kwargs)
        except Exception:
            return True  # it has no dense twin, so the compiler cannot be blamed
        # The size of an empty batch is a plain 0, by which some of PyTorch's formulas divide.
        dynamic = all(find_nested(Sequences, (dense.args, dense.kwargs)))
        if not dynamic and differentiable and not self.variant.mutates:
            for tensor in find_nested(Tensor, args)[:1]:  # no sequence passed the flag on to it
                tensor.requires_grad_(tensor.is_floating_point())
        route = routes.compiled(self.variant.call, Sample((), {}), "aot_eager", dynamic)
        with contextlib.suppress(Exception), route.context():
            result = route.call(Inputs(args, kwargs, []))
            if self.variant.mutates and getattr(result, "requires_grad", False):
                result.sum().backward()  # it may have saved the input that it then changed
            return True
        return False
