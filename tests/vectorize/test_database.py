"""Replays the op database inside a scope, on each kind of value. A call is right, or refused."""

import collections
import dataclasses
import os
import random
import warnings

import pytest
import torch
from torch.testing import assert_close

import njt
from njt.core.scope import thread
from opinfo import FAMILIES, OPS
from opinfo.modes import attempt
from opinfo.operands import B, Binding, J, K, Rows, Sequences, find_nested, map_nested
from opinfo.references import each_sequence
from opinfo.trial import Trial
from tests.support.alone import REFUSALS, gradients_of

SAMPLES = 1000 if os.environ.get("NJT_PROPERTY_MINUTES") else 3
FAMILIES = [
    name for name in FAMILIES if name.split(".")[0] not in ("two_level", "autograd", "properties")
]
TOKENS = [2, 1, 3]
# From a batch with a dense row for each token, to a value of each kind.
KINDS = {
    "rows": lambda x: x[:, 0],
    "tokens": lambda x: x.flatten(0, 1),
    "batch * heads": lambda x: x[:, [0, -1]].flatten(0, 1),
    "heads * batch": lambda x: torch.cat([x[:, 0], x[:, -1]]),
    "total": lambda x: torch.stack(list(x[:, 0])),
}
_FIRST, _LAST = [0, 2, 3], [1, 2, 5]
ROWS_OF = {
    "rows": _FIRST,
    "tokens": list(range(6)),
    "batch * heads": [0, 1, 2, 2, 3, 5],
    "heads * batch": _FIRST + _LAST,
    "total": _FIRST,
}


def trials(family):
    for op in (op for op in OPS if op.family == family and not op.is_refused):
        samples = list(op.samples())
        for sample in random.Random(op.name).sample(samples, min(len(samples), SAMPLES)):
            yield Trial(op, op.variants[0], sample, "forward")


def without_a_batch_dim(x):
    return x[0][None] if isinstance(x, njt.JaggedTensor) else x


@pytest.mark.parametrize(
    "change", [lambda x: x, without_a_batch_dim], ids=["batch", "no batch dim"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_sequences_of_different_lengths(family, change):
    for trial in trials(family):
        if trial.sample.error is not None or trial.sample.reference is not each_sequence:
            continue
        dense = trial.sample.bind_dense(Binding("cpu"))
        if change is without_a_batch_dim and (
            trial.variant.mutates or find_nested(Rows, (dense.args, dense.kwargs))
        ):
            continue

        def call(*args, op=trial.variant.call, **kwargs):
            batches = find_nested(njt.JaggedTensor, (args, kwargs))
            if not batches:
                return op(*args, **kwargs)

            def inside(first, args, kwargs):
                sizes = dict(zip(map(id, outer_shape), first.shape))
                swap = lambda x: sizes.get(id(x), x) if isinstance(x, torch.SymInt) else change(x)  # noqa: E731
                args, kwargs = map_nested(swap, (args, kwargs))
                return op(*args, **kwargs)

            outer_shape = batches[0].shape
            return njt.vectorize(inside)(batches[0], args, kwargs)

        variant = dataclasses.replace(trial.variant, call=call)
        outcome = attempt(
            dataclasses.replace(
                trial, variant=variant, mode="backward" if trial.op.differentiable else "forward"
            )
        )
        if outcome is None or "its size does not depend on the lengths" in outcome.message:
            continue  # a size that is a length for the scope makes a dim ragged
        assert outcome.status != "wrong" or trial.op.name == "item", str(
            outcome
        )  # that is a tensor
        if outcome.status == "raised":
            assert isinstance(outcome.error, REFUSALS), str(outcome)


def tokens_like(operand):
    """Six rows that differ, each like the operand of the first sequence."""
    row = operand.row(0).detach()
    if not (row.is_floating_point() or row.is_complex()):
        return torch.cat([row] * 6)
    return torch.cat([row * (1 - at / 20) for at in range(6)]).requires_grad_()


def judge(trial, kind):
    inputs = trial.sample.bind_dense(Binding("cpu"))
    arguments = inputs.args, inputs.kwargs
    operands = find_nested(Sequences | Rows, arguments)
    if not operands or not isinstance(operands[0], Sequences) or trial.op.holds:
        return None
    values = {id(x): tokens_like(x) for x in operands}
    leaves = [x for x in values.values() if x.requires_grad and trial.op.differentiable]
    is_alone = []

    def call(given):
        first = given[id(operands[0])]
        sizes = {id(B): 0, id(J): operands[0].dim, id(K): -1}
        args, kwargs = map_nested(
            lambda x: first.shape[sizes[id(x)]] if id(x) in sizes else given.get(id(x), x),
            arguments,
        )
        return find_nested(torch.Tensor, [trial.variant.call(*args, **kwargs)])

    def inside(batches):
        result = call({key: KINDS[kind](x).clone() for key, x in batches.items()})
        is_alone.append(thread.scope.reads_as_alone)
        return result

    def outcome(results):
        roots = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]
        return [*results, *gradients_of(roots, leaves)]

    try:
        wanted = outcome(call({key: x[ROWS_OF[kind]] for key, x in values.items()}))
    except (*REFUSALS, AttributeError, AssertionError):  # the sample needs a jagged tensor
        return None
    inputs = trial.sample.bind_dense(Binding("cpu"))  # layers have state
    try:
        got = njt.vectorize(inside)(
            {key: njt.as_nested_tensor(list(x.split(TOKENS))) for key, x in values.items()}
        )
    except REFUSALS:
        return "refused"
    if is_alone != [True] and not any(isinstance(x, njt.JaggedTensor) for x in got):
        assert_close(
            outcome(got),
            wanted,
            rtol=1e-4,
            atol=1e-5,
            equal_nan=True,
            msg=lambda text: f"{trial.label}: {text}",
        )
    return "right"


@pytest.mark.parametrize("kind", KINDS)
def test_rows_and_tokens_give_what_the_dense_batch_gives(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        verdicts = collections.Counter(
            judge(trial, kind) for name in FAMILIES for trial in trials(name)
        )
    assert verdicts["right"] > 10 * verdicts["refused"]
