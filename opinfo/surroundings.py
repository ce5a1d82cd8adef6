"""Modes that put an op into the surroundings of a real program.

Each function runs a trial's dense side, and returns the check of njt against it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from . import routes
from .compare import (
    Wrong,
    compare_results,
    compare_tensors,
    is_jagged,
    pair_up,
    pieces,
    pieces_like,
)
from .operands import Binding, Pairs, Ragged, Sequences, find_nested
from .references import each_sequence, real_elements, real_elements_then_split
from .sample import Inputs
from .trial import NotApplicable, Refused, Trial

Check = Callable[[], Any]

# Against the dense op on the packed values. Padding the skewed lengths would cost over 40.
MOST_MEMORY_FACTOR = 10


def _paired_pieces(got: Any, expected: Any) -> list[tuple[Tensor, Tensor]]:
    pairs = [pair for pair in pair_up(got, expected) if pieces(pair[1])]
    return [
        pair for found, wanted in pairs for pair in zip(pieces_like(found, wanted), pieces(wanted))
    ]


def _dense(trial: Trial, binding: Binding) -> Any:
    inputs = trial.sample.bind_dense(binding)
    return trial.sample.reference(trial.variant.call, inputs.args, inputs.kwargs)


def _jagged(trial: Trial, inputs: Inputs) -> Any:
    return routes.eager(trial.variant.call, trial.sample)(inputs)


def _followed_by(trial: Trial, then: Callable[[Any, list[Tensor]], None], mode: str) -> Trial:
    """The trial in `mode`, with `then(results, arguments)` after each call."""
    if trial.sample.reference not in (each_sequence, real_elements, real_elements_then_split):
        raise NotApplicable("this reference does not make the call on real values")

    def call(*args: Any, **kwargs: Any) -> Any:
        result = trial.variant.call(*args, **kwargs)
        then(find_nested(Tensor, result), find_nested(Tensor, (args, kwargs)))
        return result

    return replace(trial, variant=replace(trial.variant, call=call), mode=mode)


def autocast(trial: Trial) -> Check:
    """The dtypes are those of dense, and the values are as close as bfloat16 allows."""
    binding = Binding(trial.device, mutable=trial.variant.mutates)
    with torch.autocast(trial.device, torch.bfloat16):
        expected = _dense(trial, binding)

    def check() -> None:
        inputs = trial.sample.bind_jagged(binding)
        with torch.autocast(trial.device, torch.bfloat16):
            got = _jagged(trial, inputs)
        compare_results(got, expected, values=False)
        for found, wanted in () if trial.op.holds else _paired_pieces(got, expected):
            if wanted.is_floating_point():  # indices differ where bfloat16 makes ties
                compare_tensors(found, wanted, "the result", via=[torch.bfloat16])

    return check


def hook(trial: Trial) -> Check:
    """A hook on the result outlives a change in place to it."""

    def hook_and_change(results: list[Tensor], arguments: list[Tensor]) -> None:
        for result in (result for result in results if result.requires_grad):
            is_dense_side = not any(map(is_jagged, arguments))
            if is_dense_side and (result._is_view() or any(result is arg for arg in arguments)):
                raise NotApplicable("dense PyTorch drops the hook of a view")
            result.register_hook(lambda gradient: None if gradient is None else gradient * -2)
            result.mul_(3)

    backward = _followed_by(trial, hook_and_change, "backward").prepare()

    def check() -> None:
        try:
            backward()
        except RuntimeError as error:
            if "inplace operation" not in str(error) and "in-place operation" not in str(error):
                raise
            raise Refused("backward needs the result, or it is the input") from None

    return check


def write(trial: Trial) -> Check:
    """Where the dense result is a view, a write to a jagged one reaches the input, or raises."""

    def change(results: list[Tensor], arguments: list[Tensor]) -> None:
        if not any(map(is_jagged, arguments)):
            memory = {argument.untyped_storage().data_ptr() for argument in arguments}
            if not all(r._is_view() and r.untyped_storage().data_ptr() in memory for r in results):
                raise NotApplicable("the dense result is no view")
            if any(result is argument for result in results for argument in arguments):
                raise NotApplicable("whether the op returns its input depends on the layout")
        elif not all(map(is_jagged, results)):
            raise Refused("one position of each sequence is a dense copy")
        for result in results:
            try:
                result.mul_(2)
            except RuntimeError as error:
                raise Refused(str(error)) from None

    if trial.variant.mutates or trial.sample.reference is not each_sequence:
        raise NotApplicable("this reference does not follow writes")
    changing = _followed_by(trial, change, "forward")
    return replace(changing, variant=replace(changing.variant, mutates=True)).prepare()


def forward_mode(trial: Trial) -> Check:
    """`no_grad` leaves tangents alone."""
    operands = find_nested(Ragged | Pairs, (trial.sample.args, trial.sample.kwargs))
    if any(isinstance(operand, Pairs) or operand.storage.leaf for operand in operands):
        raise NotApplicable("these batches are not built from their values")
    binding = Binding(trial.device, mutable=trial.variant.mutates, dual=True)

    def tangent(tensor: Tensor) -> Tensor:
        found = forward_ad.unpack_dual(tensor).tangent
        found = torch.zeros_like(tensor) if found is None else found
        return found.where(tensor.isfinite(), torch.nan) if found.is_floating_point() else found

    with torch.no_grad(), forward_ad.dual_level():
        expected = _dense(trial, binding)
        tangents = [tangent(p) for _, result in pair_up(expected, expected) for p in pieces(result)]

    def check() -> None:
        with torch.no_grad(), forward_ad.dual_level():
            try:
                got = _jagged(trial, trial.sample.bind_jagged(binding))
            except NotImplementedError as error:
                if "jvp" not in str(error) and "forward AD" not in str(error):
                    raise
                raise Refused("a kernel has no forward-mode derivative") from None
            found = [tangent(piece) for piece, _ in _paired_pieces(got, expected)]
        for mine, wanted in zip(found, tangents, strict=True):
            undefined = wanted.isnan()
            compare_tensors(
                mine.masked_fill(undefined, 0), wanted.masked_fill(undefined, 0), "the tangent"
            )

    return check


def anomaly(trial: Trial) -> Check:
    """An empty sequence puts no NaN into backward, not even one that reaches no gradient."""
    dense = trial.sample.bind_dense(Binding(trial.device))
    if not any(0 in batch.lengths for batch in find_nested(Sequences, (dense.args, dense.kwargs))):
        raise NotApplicable("no sequence is empty")
    with torch.autograd.detect_anomaly():
        backward = replace(trial, mode="backward").prepare()

    def check() -> None:
        with torch.autograd.detect_anomaly():
            backward()

    return check


class _LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        for tensor in find_nested(Tensor, (result, args)):
            if type(tensor) is Tensor and tensor.layout is torch.strided:
                self.size = max(self.size, tensor.untyped_storage().nbytes())
        return result


def _largest_tensor(call: Callable[[], Any]) -> tuple[int, int]:
    """The bytes of the largest tensor in forward and backward, and those of the results."""
    with _LargestTensor() as seen:
        results = find_nested(Tensor, call())
        totals = [result.sum().real for result in results if result.requires_grad]
        if totals:
            sum(totals).backward()
    return seen.size, sum(result.nbytes for result in results)


def memory(trial: Trial) -> Check:
    """On skewed lengths, no tensor is much larger than in the dense op on the packed values."""
    binding = Binding(trial.device, trial.op.differentiable, trial.variant.mutates)
    _dense(trial, Binding(trial.device, mutable=trial.variant.mutates))  # which may refuse a length
    dense = trial.sample.bind_dense(binding)
    allowed, _ = _largest_tensor(
        lambda: real_elements(trial.variant.call, dense.args, dense.kwargs)
    )

    def check() -> None:
        inputs = trial.sample.bind_jagged(binding)
        largest, results = _largest_tensor(lambda: _jagged(trial, inputs))
        if largest > MOST_MEMORY_FACTOR * max(allowed, results):
            raise Wrong(f"a tensor has {largest} bytes, and the dense op's largest {allowed}")

    return check


MODES = {mode.__name__: mode for mode in (autocast, hook, write, forward_mode, anomaly, memory)}
