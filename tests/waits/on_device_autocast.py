"""The op database under CUDA's autocast, against dense PyTorch. `test_waits.py` runs this file."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import njt
from njt._torch.dispatch import has_autocast_kernel
from njt.core.rules import rule_names
from opinfo import FAMILIES, OPS
from opinfo.modes import attempt, failure_report, modes_of, run_op
from opinfo.operands import Dense, Size, find_nested
from opinfo.references import each_sequence
from opinfo.waits import autocast
from opinfo.waits.device import DEVICE
from tests.waits.support import batch

autocast.install()


@pytest.fixture(autouse=True)
def without_fused_layers():
    """The dense layers leave their fused path under CUDA's autocast, and under no other."""
    torch.backends.mha.set_fastpath_enabled(False)
    yield
    torch.backends.mha.set_fastpath_enabled(True)


def test_the_lists_are_those_of_cuda():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    names = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    missing = {name for name in names if not has_autocast_kernel(name, DEVICE)}
    with_a_rule = {name for name in missing if name.partition(".")[0] in rule_names()}
    assert with_a_rule == {"binary_cross_entropy"}  # which autocast refuses


def vectorized(trial):
    """The trial with its call inside `njt.vectorize`, if that leaves its meaning as it is."""
    arguments = trial.sample.args, trial.sample.kwargs
    has_rows = any(operand.batch_dim is not None for operand in find_nested(Dense, arguments))
    if trial.sample.reference is not each_sequence or has_rows or find_nested(Size, arguments):
        return None

    def call(*args, **kwargs):
        is_jagged = find_nested(njt.JaggedTensor, (args, kwargs))
        dense = lambda *args, **kwargs: trial.variant.call(*args, **kwargs)  # noqa: E731
        return (njt.vectorize(dense) if is_jagged else dense)(*args, **kwargs)

    return replace(trial, variant=replace(trial.variant, call=call))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_op_database(family):
    reports, count = [], 0
    for op in OPS:
        if op.family != family or "autocast" not in modes_of(op):
            continue
        outcomes = list(run_op(op, "autocast", DEVICE))
        trials = filter(None, (vectorized(outcome.trial) for outcome in outcomes[::3]))
        # A scope refuses some calls that a batch takes.
        outcomes += [o for o in map(attempt, trials) if o and o.status != "raised"]
        reports.append(failure_report(outcomes))
        count += len(outcomes)
    if any(reports):
        pytest.fail("\n".join(filter(None, reports)), pytrace=False)
    if not count:
        pytest.skip("autocast means nothing for these ops")


def test_sums_and_positions_do_not_round():
    with torch.autocast(DEVICE, torch.float16):
        x = batch([torch.full((n,), 30.0, dtype=torch.float16) for n in (3000, 4)])
        assert x.sum(1).tolist() == [90_000, 120]
        assert (x / 30).cumsum(1)[0].tolist() == [*range(1, 3001)]


def ramp(x):
    """`(T,)`, which has no batch dim."""
    return torch.arange(x.shape[1], device=x.device).to(x.dtype) / 8


IDIOMS = {
    "sum": lambda x: x[..., 0] * ramp(x).sum(),
    "mean": lambda x: x[..., 0] * ramp(x).mean(),
    "prod": lambda x: ramp(x).prod()[None],
    "norm": lambda x: ramp(x).norm()[None],
    "softmax": lambda x: ramp(x).softmax(0)[None],
    "cumsum": lambda x: ramp(x).cumsum(0)[None],
    "logsumexp": lambda x: ramp(x).logsumexp(0)[None],
    "dot": lambda x: ramp(x).dot(ramp(x))[None],
    "dot in float32": lambda x: ramp(x).float().dot(ramp(x))[None],
    "mv": lambda x: torch.outer(ramp(x), ramp(x)).float().mv(ramp(x))[None],
    "vector @": lambda x: ramp(x).float() @ x,
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[1:]),
    "baddbmm": lambda x: torch.baddbmm(ramp(x).float(), x, x.mT),
    "scores": lambda x: (x @ x.mT).softmax(-1),
    "attention": lambda x: (x @ x.mT / 2).softmax(-1) @ x,
    "weights of heads": lambda x: (x[:, None] @ x[:, None].mT / 2).softmax(-1),
    "heads": lambda x: (x[:, None] @ x[:, None].mT / 2).softmax(-1) @ x[:, None],
    "power of the length": lambda x: x * x.shape[1] ** -0.5,
    "length as exponent": lambda x: x.cos() ** x.shape[1],
    "pool": lambda x: F.avg_pool1d(x.mT, x.shape[1]),
    "addcmul": lambda x: torch.addcmul(x, x.float(), x, value=x.shape[1]),
    "linspace": lambda x: torch.linspace(0, 1, x.shape[1], device=x.device, dtype=x.dtype)[None],
    "time first": lambda x: x.transpose(0, 1).log_softmax(0).sum(0),
}


@pytest.mark.parametrize("idiom", IDIOMS.values(), ids=IDIOMS)
def test_the_rules_of_vectorize(idiom):
    parts = [torch.randn(n, 4).bfloat16() for n in (3, 7, 5)]
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = [idiom(part.to(DEVICE)[None])[0].cpu() for part in parts]
        got = [part.cpu() for part in njt.vectorize(idiom)(batch(parts)).unbind()]
    assert_close(got, expected, atol=5e-2, rtol=5e-2)


def test_grid_sample_keeps_bfloat16_and_rounds_only_its_result():
    images = [torch.randn(2, height, 4).bfloat16() for height in (3, 9)]
    grid = (torch.rand(2, 3, 5, 2) * 2 - 1).bfloat16()
    x = njt.nested_tensor(images, jagged_dim=2).to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = F.grid_sample(x, grid.to(DEVICE), align_corners=False)
    wanted = [
        F.grid_sample(image[None].float(), points[None].float(), align_corners=False)
        for image, points in zip(images, grid)
    ]
    assert_close(found.cpu(), torch.cat(wanted).bfloat16())
