"""Chooses the trials of an op in a mode, runs them and tells how each ended."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from njt._torch.dynamo import COMPILES_TRACKED_CHANGES_TO_INPUTS

from . import surroundings
from .batches import SKEWED_LENGTHS
from .compare import Wrong
from .entry import ExpectedFailure, Op, Skip
from .sample import Sample
from .trial import NotApplicable, Refused, Trial
from .variants import Variant

EAGER_MODES = ("forward", "backward", "double_backward", "dispatch", "errors", *surroundings.MODES)
COMPILE_MODES = ("compile", "inductor")
FAILURES = ("wrong", "raised", "bad sample", "unexpected pass")
# Every sample runs on the op's first form. Each other form takes this many, drawn by seed.
SAMPLES_PER_VARIANT = {"forward": 4, "backward": 2, "dispatch": 8}
MOST_DRAWS = 60
SAMPLES_ON_SKEWED_LENGTHS = 4


@dataclass
class Outcome:
    trial: Trial
    status: str  # one of FAILURES, or "passed", "skipped" or "expected failure"
    message: str = ""
    error: BaseException | None = None

    @property
    def failed(self) -> bool:
        return self.status in FAILURES

    def __str__(self) -> str:
        return f"{self.status}: {self.trial.label}: {self.message}"


def devices() -> list[str]:
    return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def modes_of(op: Op) -> list[str]:
    """The eager modes that mean something for this op."""
    modes = ["forward", "errors", "write", "memory"]
    if op.dtypes[0].is_floating_point:
        modes.append("autocast")
    if op.differentiable and not op.holds:
        modes += ["backward", "double_backward", "hook", "forward_mode", "anomaly"]
    if any(variant.kind == "aten" for variant in op.variants):
        modes.append("dispatch")
    return modes


def _first_line(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)  # the compiler wraps what a backend raises
    text = next(iter(str(error).strip().splitlines()), "")
    return text if isinstance(error, Wrong) else f"{type(error).__name__}: {text}"


def _judge(trial: Trial, check: Callable[[], Any]) -> Outcome:
    try:
        check()
    except Refused as error:
        return Outcome(trial, "skipped", str(error))
    except Wrong as error:
        return Outcome(trial, "wrong", _first_line(error), error)
    except Exception as error:
        optional_out = trial.variant.kind == "out" and not trial.op.requires_out
        if optional_out and isinstance(error, NotImplementedError):
            return Outcome(trial, "skipped", "out= is refused")
        if trial.mode in COMPILE_MODES and "which a graph cannot do" in str(error):
            return Outcome(trial, "skipped", "this op reads the lengths, and breaks the graph")
        if not COMPILES_TRACKED_CHANGES_TO_INPUTS and "cannot compile a change in place" in str(
            error
        ):
            return Outcome(trial, "skipped", "this torch breaks the graph at a change to an input")
        if trial.mode in COMPILE_MODES and not trial.dense_compiles():
            return Outcome(trial, "skipped", "PyTorch cannot compile the dense op")
        return Outcome(trial, "raised", _first_line(error), error)
    return Outcome(trial, "passed")


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """By default cuDNN rounds float32 to TF32 in some algorithms, which it picks by the shapes."""
    allowed, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed


def _precise_reference(trial: Trial) -> contextlib.AbstractContextManager:
    """For one sequence cuDNN picks a recurrent kernel whose float32 gradients are off by 6e-5."""
    is_off = (trial.op.family, trial.device, trial.mode) == ("nn.rnn", "cuda", "backward")
    return torch.backends.cudnn.flags(enabled=False) if is_off else contextlib.nullcontext()


def attempt(trial: Trial, required: bool = False, dense_only: bool = False) -> Outcome | None:
    """Run a trial. None if dense PyTorch refuses it, unless it is `required` to take it."""
    if trial.op.is_cpu_only and trial.device != "cpu":
        return None
    marks = [mark for mark in trial.op.marks if mark.applies(trial.mode, trial.label)]
    if skip := next((mark for mark in marks if isinstance(mark, Skip)), None):
        return Outcome(trial, "skipped", skip.reason)
    if trial.sample.error is not None and trial.sample.has_bad_index and trial.device == "cuda":
        return Outcome(trial, "skipped", "CUDA asserts this, which ends the process")
    with warnings.catch_warnings(), _without_tf32():
        warnings.simplefilter("ignore")  # deprecated aliases, statistics of nothing
        try:
            with _precise_reference(trial):
                check = surroundings.MODES.get(trial.mode, type(trial).prepare)(trial)
        except NotApplicable:
            return None
        except Exception as error:
            return Outcome(trial, "bad sample", _first_line(error), error) if required else None
        if dense_only:
            return Outcome(trial, "passed")
        outcome = _judge(trial, check)
    if expected := next((mark for mark in marks if isinstance(mark, ExpectedFailure)), None):
        status = "expected failure" if outcome.failed else "unexpected pass"
        return Outcome(trial, status, expected.reason)
    return outcome


def _drawn(op: Op, variant: Variant, samples: list[Sample]) -> list[Sample]:
    rng = random.Random(f"{op.name} {variant.spelling}")
    return rng.sample(samples, min(len(samples), MOST_DRAWS))


def valid_samples(op: Op, dtype: torch.dtype | None = None) -> list[Sample]:
    return [sample for sample in op.samples(dtype) if sample.error is None]


def run_op(
    op: Op, mode: str, device: str = "cpu", *, dense_only: bool = False, matching: str = ""
) -> Iterator[Outcome]:
    """Run the op's trials in one mode. `dense_only` runs the references and leaves njt out."""

    def run(variant: Variant, samples: Iterable[Sample], required: bool) -> Iterator[Outcome]:
        for sample in samples:
            trial = Trial(op, variant, sample, mode, device)
            if matching in trial.label and (outcome := attempt(trial, required, dense_only)):
                yield outcome

    first, *others = op.variants
    samples = valid_samples(op)
    if mode == "errors":
        for variant in op.variants if op.is_refused else [first]:
            yield from run(variant, (s for s in op.samples() if s.error is not None), True)
        return
    if mode == "memory":
        skewed = [s for s in op.samples_with_lengths(SKEWED_LENGTHS) if s.error is None]
        yield from islice(run(first, _drawn(op, first, skewed), False), SAMPLES_ON_SKEWED_LENGTHS)
        return
    if mode == "autocast":
        samples = [s for s in op.samples_in_every_layout(torch.bfloat16) if s.error is None]
        samples += valid_samples(op, torch.float32)
    if mode in surroundings.MODES:
        yield from run(first, samples, False)
        return
    if mode == "dispatch":
        others = [variant for variant in op.variants if variant.kind == "aten"]
    else:
        yield from run(first, samples, required=device == "cpu")
    if mode == "forward":
        for dtype in op.dtypes[1:]:
            yield from run(first, valid_samples(op, dtype), False)
    if mode == "backward":
        others = [variant for variant in others if variant.kind != "out"]
        for dtype in {torch.float32, torch.complex128}.intersection(op.dtypes[1:]):
            yield from run(first, valid_samples(op, dtype), False)
    if count := SAMPLES_PER_VARIANT.get(mode):
        for variant in others:
            yield from islice(run(variant, _drawn(op, variant, samples), False), count)


def run_some(op: Op, mode: str, count: int, device: str = "cpu") -> Iterator[Outcome]:
    """Run `count` samples, drawn by seed, on the op's first form."""
    first = op.variants[0]
    trials = (Trial(op, first, s, mode, device) for s in _drawn(op, first, valid_samples(op)))
    return islice(filter(None, map(attempt, trials)), count)


def covered_names(op: Op) -> set[str]:
    """The rule names that the op's forward test really calls."""
    if op.is_refused:
        return {variant.name for variant in op.variants}
    names = set()
    for variant in op.variants:
        if variant.name not in names:
            drawn = _drawn(op, variant, valid_samples(op))
            trials = (Trial(op, variant, sample, "forward") for sample in drawn)
            outcomes = (attempt(trial, dense_only=True) for trial in trials)
            if any(outcome and outcome.status == "passed" for outcome in outcomes):
                names.add(variant.name)
    return names


def failure_report(outcomes: Iterable[Outcome]) -> str:
    """Every failing sample by name, or an empty string."""
    outcomes = list(outcomes)
    failures = [str(outcome) for outcome in outcomes if outcome.failed]
    if not failures:
        return ""
    trial = outcomes[0].trial
    command = f"python -m opinfo.run --op '{trial.op.name}' --mode {trial.mode} --traceback"
    return "\n".join([f"{len(failures)} of {len(outcomes)} samples fail ({command})", *failures])
