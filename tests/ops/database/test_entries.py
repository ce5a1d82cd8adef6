"""Every entry of the op database, in every eager mode, against dense PyTorch."""

import pytest

from opinfo import FAMILIES, OPS, surroundings
from opinfo.modes import devices, failure_report, modes_of, run_op


def entries(mode):
    return pytest.mark.parametrize(
        ("op", "device"),
        [
            pytest.param(op, device, id=f"{op.family}-{op.name}-{device}")
            for op in OPS
            if mode in modes_of(op)
            for device in devices()
        ],
    )


def check(op, mode, device):
    outcomes = list(run_op(op, mode, device))
    if report := failure_report(outcomes):
        pytest.fail(report, pytrace=False)
    return outcomes


@entries("forward")
def test_forward(op, device):
    outcomes = check(op, "forward", device) + check(op, "errors", device)
    if device != "cpu" and not outcomes:
        pytest.skip("dense PyTorch has this op on the CPU alone")
    assert any(outcome.status == "passed" for outcome in outcomes)


@entries("backward")
def test_backward(op, device):
    assert check(op, "backward", device), "a differentiable op needs backward samples"


@entries("double_backward")
def test_double_backward(op, device):
    outcomes = check(op, "double_backward", device)
    if all(outcome.status == "skipped" for outcome in outcomes):
        pytest.skip(outcomes[0].message if outcomes else "dense PyTorch has no second derivative")


@entries("dispatch")
def test_dispatch(op, device):
    if not check(op, "dispatch", device):
        pytest.skip("no sample fits the aten signature")


@pytest.mark.parametrize("mode", surroundings.MODES)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("device", devices())
def test_surroundings(family, mode, device):
    ops = [op for op in OPS if op.family == family and mode in modes_of(op)]
    outcomes = [outcome for op in ops for outcome in check(op, mode, device)]
    if not any(outcome.status == "passed" for outcome in outcomes):
        pytest.skip(outcomes[0].message if outcomes else "this mode means nothing for these ops")
