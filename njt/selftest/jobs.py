"""The pieces of work. Each runs in a process of its own, so that a crash is one failure."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from njt.kernels.common import triton_switch
from njt.kernels.common.triton_switch import DTYPES, EVERYTHING, NOTHING, TMA, Outcome, group_name
from njt.selftest import attention_checks, compare, row_checks, timing

_MINUTES_EACH = 15


class Job(NamedTuple):
    """Checks that `group` needs to pass, or, with a `workload`, a timing of some tile variants."""

    group: str
    family: str
    dtype: str
    regime: str = ""
    head_size: int = 0
    variants: tuple[str, ...] = ()
    workload: int | None = None


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def variant_group(workload: timing.Workload, variant: str) -> str:
    return f"tiles for {tile_key(workload)}: {variant}"


def tile_key(workload: timing.Workload) -> str:
    return f"{workload.name.split()[1]} {max(workload.shape[-1], 64)} {workload.dtype.itemsize}"


def variants_on(device: torch.device) -> tuple[str, ...]:
    has_tma = device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9
    return ("table, no TMA", "half steps, no TMA", *("table", "half steps") * has_tma)


def checking_jobs(device: torch.device) -> Iterator[Job]:
    """Attention must pass without TMA, which is a group of its own."""
    for size in reversed(attention_checks.HEAD_SIZES):  # the slowest to compile go first
        for dtype in DTYPES["attention"]:
            for regime in attention_checks.REGIMES:
                case = "attention", _name(dtype), regime, size
                yield Job(group_name("attention", dtype), *case, ("table, no TMA",))
                if "table" in variants_on(device) and dtype is timing.HALF and regime != "decode":
                    yield Job(TMA, *case, ("table",))
    for workload in timing.WORKLOADS:
        for variant in variants_on(device)[1::2] if workload.has_variants else ():
            regime, width, _ = tile_key(workload).split()
            case = "attention", _name(workload.dtype), regime, int(width)
            yield Job(variant_group(workload, variant), *case, (variant,))
    for family, dtypes in DTYPES.items():
        for dtype in dtypes if family != "attention" else ():
            yield Job(group_name(family, dtype), family, _name(dtype))


def in_own_process(todo: list[Job], device: torch.device) -> Any:
    """What `perform` gives for each. A failure is a RuntimeError with the process's last words."""
    command = [sys.executable, "-m", "njt.selftest.jobs", str(device), json.dumps(todo)]
    environment = {**os.environ, triton_switch.FLAG: "0", "OMP_NUM_THREADS": "2"}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=60 * _MINUTES_EACH
        )
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"it had not finished after {_MINUTES_EACH} minutes") from None
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2][:300]
        raise RuntimeError(
            last_words if done.returncode == 1 else f"it crashed with status {done.returncode}"
        )
    return json.loads(done.stdout.splitlines()[-1])


def _with_variant(key: str, variant: str) -> Outcome:
    return EVERYTHING._replace(tiles=((key, variant),))


def perform(job: Job, device: torch.device) -> Any:
    """The number of checks that passed, or the seconds of the default route and of each variant."""
    torch.manual_seed(0)
    dtype = getattr(torch, job.dtype)
    if job.workload is not None:
        workload, times = timing.WORKLOADS[job.workload], []
        step = timing.step_of(workload, device)
        key = tile_key(workload) if workload.family == "attention" else ""
        for outcome in NOTHING, *(_with_variant(key, variant) for variant in job.variants):
            with triton_switch.forced(outcome):
                times.append(timing.seconds(step, device))
        return times

    # New tensors are then filled with NaN, which shows what a kernel leaves unwritten.
    torch.use_deterministic_algorithms(True, warn_only=True)
    if job.family == "attention":
        checks = attention_checks.checks(dtype, job.regime, job.head_size)
        outcome = _with_variant(f"{job.regime} {job.head_size} {dtype.itemsize}", job.variants[0])
    else:
        checks, outcome = row_checks.checks(job.family, dtype), EVERYTHING
    passed = 0
    with triton_switch.forced(outcome):
        for check in checks:
            try:
                compare.run(check, device)
            except Exception as error:
                sys.exit(f"{check.label}: {type(error).__name__}: {' '.join(str(error).split())}")
            passed += 1
    return passed


if __name__ == "__main__":
    _device = torch.device(sys.argv[1])
    with torch.cuda.device(_device if _device.type == "cuda" else -1):
        print(json.dumps([perform(Job(*job), _device) for job in json.loads(sys.argv[2])]))
