"""Tests and times njt on this machine's GPU, in under eight minutes, and writes a report.

It uses the installed torch, transformers, pytest and pytest-xdist, and no network.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
JOBS = min(14, os.cpu_count() or 1)
PYTEST = "-m pytest -q --tb=short --disable-warnings --dist worksteal -p no:benchmark"
ABOUT = """
import torch
print("torch", torch.__version__, "on", torch.cuda.get_device_name(), end=", ")
import transformers
print("transformers", transformers.__version__)
"""


class Part(NamedTuple):
    title: str
    seconds: int
    arguments: list[str]  # for Python


PARTS = [
    Part("The machine", 20, ["-c", ABOUT]),
    Part(
        "The default route",
        140,
        shlex.split(
            f"{PYTEST} -n {JOBS} tests/attention tests/gpu/test_uploads.py "
            "tests/kernels/test_grouped_products.py "
            "tests/ops/database/test_entries.py "
            # PyTorch compiles each special function on first use, which takes many seconds.
            "-k '(gpu or cuda) and not (stand-ins or special_ or gamma "
            "or test_double_backward or test_dispatch "
            "or (test_surroundings and not autocast))'"
        ),
    ),
    Part(
        "vectorize and unpad against stock",
        75,
        shlex.split(f"{PYTEST} -n {min(JOBS, 6)} tests/gpu/test_real_sizes.py"),
    ),
    Part("Their speed", 60, shlex.split("-m benchmarks.gpu_models --device cuda")),
    Part("The Triton self-test", 180, shlex.split(f"-m njt.selftest --jobs {JOBS}")),
]


def run(part, report):
    """Its output goes straight to the file, so a crash or a hang loses none of it."""
    report.write(f"## {part.title}\n\n```\n")
    report.flush()
    settings = {"NJT_TRITON": "0", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    start = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-u", *part.arguments],
        cwd=ROOT,
        env=os.environ | settings,
        stdout=report,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        status = process.wait(part.seconds)
        verdict = f"FAILED with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        verdict = "STOPPED at its time limit"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its workers too, which hold the GPU's memory
        process.wait()
    outcome = f"{part.title}: {verdict}, after {time.monotonic() - start:.0f} s"
    report.write(f"\n```\n\n{outcome}\n\n")
    print(outcome, flush=True)
    return verdict == "passed"


def write_report(parts, path):
    """Whether all parts passed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("# njt on a GPU\n\n")
    print(f"Writing {path}", flush=True)
    with path.open("a") as report:
        return all([run(part, report) for part in parts])  # noqa: C419 (no part may be skipped)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-report.md")
    sys.exit(not write_report(PARTS, parser.parse_args().out))
