"""`python -m njt.selftest`, and the switch that its outcome sets."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import njt
from njt.kernels.common import triton_switch
from njt.kernels.common.triton_switch import EVERYTHING, IS_INTERPRETED, NOTHING, Outcome

DEVICE = torch.device("cpu") if IS_INTERPRETED else torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("NJT_TRITON", "")
    triton_switch.stored_outcome.cache_clear()
    yield
    triton_switch.stored_outcome.cache_clear()


def test_a_wrong_kernel_and_a_crash_each_fail_alone(tmp_path):
    package = shutil.copytree(Path(njt.__file__).parent, tmp_path / "njt")
    for name, right, wrong in (
        ("padding", "position < rows", "position <= rows"),
        ("scans", "    out = x.new_empty(x.shape)", "    out = __import__('os').abort()"),
    ):
        source = package / "kernels" / name / "triton.py"
        assert source.read_text().count(right) == 1
        source.write_text(source.read_text().replace(right, wrong))
    # The finder of an editable install goes before PYTHONPATH, and would give the right kernels.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, importlib.machinery\nsys.meta_path.insert(0, importlib.machinery.PathFinder)"
    )
    command = [sys.executable, "-m", "njt.selftest", "--only", "(copy|scan|reduce) int64"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert "| copy int64 | FAILED: to_padded" in done.stdout
    assert "| scan int64 | FAILED: it crashed" in done.stdout
    (stored,) = (tmp_path / "cache" / "njt").iterdir()
    assert json.loads(stored.read_text())["passed"] == ["reduce int64"]
    assert triton_switch.current_outcome(DEVICE) == NOTHING  # it was about other kernels


@pytest.mark.parametrize(
    ("outcome", "flag", "runs"),
    [
        (None, "", False),
        (None, "1", True),
        (EVERYTHING, "", True),
        (EVERYTHING, "0", False),
        (EVERYTHING._replace(lost=frozenset(["reduce"])), "", False),
        (Outcome(frozenset(["reduce float16", "scan float32"])), "", False),
    ],
)
def test_only_kernels_that_passed_and_won_run(monkeypatch, launches, outcome, flag, runs):
    if outcome is not None:
        triton_switch.store_outcome(DEVICE, outcome)
    monkeypatch.setenv("NJT_TRITON", flag)
    assert njt.nested_tensor([[1.0, 2.0], [4.0]], device=DEVICE).sum(1).tolist() == [3, 4]
    assert bool(launches) == runs


def test_an_outcome_holds_for_one_version_and_survives_damage(monkeypatch):
    path = triton_switch.store_outcome(DEVICE, EVERYTHING)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "9.9")
        assert triton_switch.current_outcome(DEVICE) == NOTHING
    triton_switch.stored_outcome.cache_clear()
    path.write_text(path.read_text()[:50])
    assert triton_switch.current_outcome(DEVICE) == NOTHING


def test_a_flag_that_means_nothing_is_refused(monkeypatch):
    monkeypatch.setenv("NJT_TRITON", "yes")
    with pytest.raises(ValueError, match="NJT_TRITON must be 0, 1 or unset"):
        triton_switch.current_outcome(DEVICE)


def test_every_group_passes(request):
    if not request.config.getoption("--triton-all"):
        pytest.skip("needs --triton-all")
    done = subprocess.run([sys.executable, "-m", "njt.selftest"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "not timed: " not in done.stdout.partition("Slower than")[0]
    assert triton_switch.current_outcome(DEVICE).passed >= EVERYTHING.passed - {triton_switch.TMA}
