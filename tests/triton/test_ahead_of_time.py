"""The interpreter accepts code that the compiler refuses, and knows nothing of shared memory."""

import itertools
import os
import subprocess
import sys

import pytest

SHARED_KIB = {80: 163, 86: 99, 90: 227}  # the most that one program may have
CASES = [
    *(
        f"attention {dtype} {regime} {size}"
        for dtype, regime, size in itertools.product(
            ["bfloat16", "float32"], ["short", "long", "decode"], [64, 128, 256]
        )
    ),
    *(f"{family} bfloat16" for family in ["reduce", "softmax", "scan", "copy", "product"]),
    "product float32",
]
QUICK = {
    (90, "attention bfloat16 short 64"),
    (86, "attention bfloat16 decode 128"),
    (80, "softmax bfloat16"),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("sm", SHARED_KIB)
def test_it_compiles_within_shared_memory(request, sm, case):
    everything = request.config.getoption("--triton-all")
    if not everything and (sm, case) not in QUICK:
        pytest.skip("needs --triton-all")
    command = [sys.executable, "-m", "tests.triton.ahead_of_time", str(sm), *case.split()]
    command += [] if everything else ["--first", "2"]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    kernels = [line.split() for line in done.stdout.splitlines()]
    assert kernels and [name for name, used in kernels if int(used) > SHARED_KIB[sm] * 1024] == []
