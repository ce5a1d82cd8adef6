"""Trials on the simulated device. Each checks values, gradients, waits and the host's lengths."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch

import njt
from njt.kernels.common.host_lengths import attached_to

from ..compare import Wrong
from ..entry import Op
from ..modes import Outcome, attempt, valid_samples
from ..operands import Pairs, Ragged, find_nested, map_nested
from ..sample import Sample
from ..trial import NotApplicable, Trial
from .allowed import ALWAYS, WITH_MAX_SEQLEN, Allowed
from .device import DEVICE, IN_BACKWARD, DeviceAssert, host_view, watching


@dataclass
class WatchedTrial(Trial):
    # What the host knows of the lengths: "known" is all, "vouched" a bound, "unread" nothing yet.
    origin: str = "known"
    waits: list[str] = field(default_factory=list)  # njt's
    dense_waits: int = 0  # of one dense call and its backward
    excuses: list[Allowed] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{super().label} <{self.origin}>"

    def prepare(self) -> Callable[[], Any]:
        calls: list[list[str]] = []

        def watched(*args: Any, **kwargs: Any) -> Any:
            with watching() as waits:
                calls.append(waits)
                result = self.variant.call(*args, **kwargs)
            for batch in find_nested(njt.JaggedTensor, result):
                _check_host_copy(batch, self.origin)
            return result

        def waits_of(run: Callable[[], Any]) -> tuple[Any, list[str]]:
            calls.clear()
            with watching() as others:
                result = run()
            return result, [wait for wait in others if wait.startswith(IN_BACKWARD)]

        variant = replace(self.variant, call=watched)
        op = replace(self.op)
        vars(op)["variants"] = [variant if v is self.variant else v for v in self.op.variants]
        trial = Trial(op, variant, self.sample, self.mode, self.device)
        try:
            compare, backward = waits_of(trial.prepare)
        except DeviceAssert as failure:
            raise NotApplicable("dense PyTorch refuses this call") from failure
        self.dense_waits = max(map(len, calls), default=0) + -(-len(backward) // (len(calls) or 1))

        def check() -> None:
            try:
                backward = waits_of(compare)[1]
            except DeviceAssert as failure:
                if not self._may_assert(str(failure)):
                    raise Wrong(f"a device assert, not an exception: {failure}") from failure
                return
            # A wait with no place in njt is the entry's own.
            self.waits = [wait for waits in calls for wait in waits if " at " in wait] + backward
            if self.sample.error is None and self.origin != "unread":
                self._check_waits()

        return check

    def _may_assert(self, message: str) -> bool:
        """Only where the fault is in data that the device alone holds."""
        # An index on the device is checked there, and is no reason to read the lengths.
        is_unread = self.origin == "unread" and "an index is out of range" in message
        is_unseen = self.origin == "vouched" or is_unread or self.sample.has_bad_index
        return self.sample.error is not None and is_unseen

    def _check_waits(self) -> None:
        if len(self.waits) <= self.dense_waits:
            return
        tables = ALWAYS + WITH_MAX_SEQLEN * (self.origin == "vouched")
        left = self.waits
        for allowed in tables:
            if excused := [wait for wait in left if allowed.covers(self.op, wait)]:
                self.excuses.append(allowed)
                left = [wait for wait in left if wait not in excused]
        if len(left) > self.dense_waits:
            listed = "; ".join(dict.fromkeys(left))
            raise Wrong(f"{len(left)} waits, and dense has {self.dense_waits}: {listed}")


def _check_host_copy(batch: Any, origin: str) -> None:
    layout = batch._layout
    if batch.device.type != DEVICE:
        return
    for ragged in {*map(layout.ragged_at, layout.dims), layout.blocks}:
        if ragged.offsets.device != batch.device:
            raise Wrong(f"the result's offsets are on {ragged.offsets.device}")
        offsets, told = host_view(ragged.offsets), attached_to(ragged.offsets)
        if ragged.is_on_host:
            if not torch.equal(ragged.host_offsets, offsets):
                raise Wrong(f"the host has the offsets {ragged.host_offsets}, not {offsets}")
            if told is None or not torch.equal(told.host_lengths, offsets.diff()):
                raise Wrong("the kernels are not told the result's lengths")
        elif origin == "known":
            raise Wrong("the host has lost the result's lengths")
        elif origin == "vouched" and ragged.is_readable:
            raise Wrong("the host has lost the bound on the result's lengths")
        if told is not None and (offsets.diff() > told.max_length_bound).any():
            raise Wrong(f"the bound {told.max_length_bound} is below a length of {offsets.diff()}")
    gaps = layout.gaps
    if gaps is not None and gaps.offsets is not None and gaps.is_on_host:
        if not torch.equal(gaps.host_offsets, host_view(gaps.offsets)):
            raise Wrong("the host and the device disagree on where the sequences start")
    elif gaps is not None and gaps.offsets is not None and origin == "known":
        raise Wrong("the host has lost where the result's sequences start")


def _from_origin(sample: Sample, origin: str) -> Sample | None:
    """The sample with each packed batch built that way, or None if it has none."""
    if origin == "known":
        return sample

    @cache
    def rebuilt(operand: Ragged) -> Ragged:
        return replace(operand, storage=replace(operand.storage, leaf=False, **{origin: True}))

    arguments = sample.args, sample.kwargs
    packed = [
        operand
        for operand in find_nested(Ragged, arguments)
        if not (operand.storage.gaps or operand.storage.margins)
    ]
    if not packed or find_nested(Pairs, arguments):
        return None
    args, kwargs = map_nested(
        lambda item: rebuilt(item) if isinstance(item, Ragged) and item in packed else item,
        arguments,
    )
    return replace(sample, args=args, kwargs=kwargs)


def run_watched(op: Op, count: int | None = None, matching: str = "") -> Iterator[Outcome]:
    """Every sample from every origin, or `count` of the kinds that tell most, drawn by seed."""
    first, *others = op.variants
    valid, errors = valid_samples(op), [s for s in op.samples() if s.error is not None]
    groups = [(first, samples, "known", count) for samples in (valid, errors)]
    groups += [(first, valid, "vouched", count), (first, errors, "unread", count)]
    if count is None:
        groups += [(first, errors, "vouched", None), (first, valid, "unread", None)]
        groups += [(first, valid_samples(op, dtype), "known", None) for dtype in op.dtypes[1:]]
        groups += [(v, valid, "known", 2) for v in others if v.kind not in ("aten", "out")]
    for variant, samples, origin, most in groups:
        samples = [s for s in (_from_origin(sample, origin) for sample in samples) if s]
        if most is not None:
            rng = random.Random(f"{op.name} {variant.spelling} {origin}")
            samples = rng.sample(samples, min(most, len(samples)))
        for sample in samples:
            for mode in ["errors"] if sample.error is not None else ["backward", "forward"]:
                trial = WatchedTrial(op, variant, sample, mode, DEVICE, origin)
                if matching in trial.label and (outcome := attempt(trial, mode == "errors")):
                    yield outcome
                    if outcome.status != "skipped":
                        break
