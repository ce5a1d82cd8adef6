"""Compares a model under `njt.vectorize` with the model on each sample alone."""

import contextlib
import dataclasses
import sys
import traceback
from collections.abc import Callable

import torch

import njt
from tests.integrations.architectures import largest_error, results_of


def joined(values):
    """One argument for the whole batch, from each sample's own."""
    if not isinstance(values[0], torch.Tensor):
        return values[0]
    if len({x.shape for x in values}) == 1:
        return torch.cat(values)
    return njt.nested_tensor([x[0] for x in values])


@dataclasses.dataclass
class Case:
    """A model, and for each sample the keyword arguments that run it alone, as a batch of one."""

    model: torch.nn.Module
    samples: list[dict]
    # The arguments for all samples at once. By default, a tensor whose shapes differ is jagged.
    batch: dict | None = None
    # The tensors to compare, from what the model returns. Each has the batch in dim 0.
    outputs: Callable = lambda result: [result[0]]

    def alone(self):
        results = [self.outputs(self.model(**sample)) for sample in self.samples]
        return self._with_gradients([[x[0] for x in output] for output in zip(*results)])

    def together(self, *, strict=False, split=False):
        batch = self.batch or {k: joined([s[k] for s in self.samples]) for k in self.samples[0]}
        with njt.strict() if strict else contextlib.nullcontext():
            result = njt.vectorize(self.model, split=split)(**batch)
        return self._with_gradients([list(x.unbind()) for x in self.outputs(result)])

    def _with_gradients(self, outputs):
        """Lists of tensors, each of which is compared at its own scale."""
        _, gradients = results_of(self.model, [x for output in outputs for x in output])
        return [*outputs, gradients] if gradients else outputs


def attempt(case, expected, may_be_a_tie=True, **options):
    """One of right, refused and WRONG, and the reason."""
    try:
        results = case.together(**options)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.line for frame in frames if "transformers" in frame.filename]
        return "refused", f"{lines[-1:]} {str(error)[:300]!r}"
    errors = [largest_error(*pair) for pair in zip(results, expected, strict=True)]
    if all(error < 1e-3 for error in errors):
        return "right", ""
    if may_be_a_tie and case.batch is None and all(error < 1e-3 for error in errors[:-1]):
        # Where two values of a maximum lie one rounding apart, either may get the gradient.
        samples = [{key: nudged(x) for key, x in sample.items()} for sample in case.samples]
        case = dataclasses.replace(case, samples=samples)
        return attempt(case, case.alone(), may_be_a_tie=False, **options)
    return "WRONG", str(errors)


def nudged(x):
    is_inexact = isinstance(x, torch.Tensor) and x.is_floating_point()
    return x * (1 + 0.01 * torch.randn_like(x)) if is_inexact else x


def verdict(case, expected):
    """The words of an architecture's line, and the reasons."""
    word, reason = attempt(case, expected, strict=True)
    if word != "refused":
        return [word], [reason]
    word, second = attempt(case, expected)
    if word != "refused":
        return ["loop" if word == "right" else word], [reason, second]
    word, third = attempt(case, expected, split=True)
    return ["refused", word], [second, third]


def first_that_runs(group, kind):
    """A case and its results on each sample alone, or None if the stock model does not run."""
    for build in group.attempts(kind):
        try:
            torch.manual_seed(0)
            case = build()
            expected = case.alone()
            if not all(x.isfinite().all() for part in expected for x in part):
                raise ValueError("a result is not finite")
            if not all(any(x.any() for x in part) for part in expected):
                raise ValueError("a result is all zeros")
        except Exception as error:
            print(kind, repr(error)[:200], file=sys.stderr)
        else:
            return case, expected
    return None
