"""The op database under `torch.compile(fullgraph=True)`, forward and backward.

By default a seeded subset runs. `--compile-all` runs every sample on aot_eager, and
`--inductor-tenth` three samples each of a seeded tenth of the entries on Inductor.
"""

import random

import pytest

from opinfo import OPS, ops_by_section
from opinfo.modes import devices, failure_report, run_op, run_some

OPS_PER_SECTION = 4
ON_INDUCTOR = ("mul", "mean", "layer_norm")


def subset():
    for section in ops_by_section().values():
        ops = [op for op in section if not op.is_refused]
        # Each op draws its own lot, so a new entry displaces at most one other.
        yield from sorted(ops, key=lambda op: random.Random(op.seed).random())[:OPS_PER_SECTION]


def tenth():
    ops = [op for op in OPS if not op.is_refused]
    return sorted(ops, key=lambda op: random.Random(op.seed).random())[-round(len(OPS) / 10) :]


def pytest_generate_tests(metafunc):
    if metafunc.function is test_inductor:
        is_tenth = metafunc.config.getoption("--inductor-tenth")
        ops = tenth() if is_tenth else [op for op in OPS if op.name in ON_INDUCTOR]
    else:
        ops = OPS if metafunc.config.getoption("--compile-all") else list(subset())
    metafunc.parametrize("op", ops, ids=[f"{op.family}-{op.name}" for op in ops])
    metafunc.parametrize("device", devices())


def check(outcomes):
    outcomes = list(outcomes)
    if not outcomes:
        pytest.skip("no sample was drawn")
    if report := failure_report(outcomes):
        pytest.fail(report, pytrace=False)
    if all(outcome.status == "skipped" for outcome in outcomes):
        pytest.skip(outcomes[0].message)


def test_aot_eager(op, device, request):
    everything = request.config.getoption("--compile-all")
    check(run_op(op, "compile", device) if everything else run_some(op, "compile", 1, device))


def test_inductor(op, device, request):
    count = 3 if request.config.getoption("--inductor-tenth") else 1
    check(run_some(op, "inductor", count, device))
