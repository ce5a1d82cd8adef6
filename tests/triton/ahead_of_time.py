"""Compiles what the self-test launches for a GPU that is not there, and prints the shared memory.

python -m tests.triton.ahead_of_time SM FAMILY DTYPE [REGIME HEAD_SIZE] [--first N]
"""

import argparse
import itertools
import re
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from njt.kernels.attention.triton import configs
from njt.kernels.common import triton_switch
from njt.selftest import attention_checks, compare, row_checks


def compile_only(sm):
    """From now on, a launch on CPU tensors only compiles its kernel."""
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
        get_current_device=lambda: sm,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def build(kernel, *args, warmup, **options):
        built = run(kernel, *args, warmup=True, **options)
        print(built.name, built.metadata.shared)

    triton.JITFunction.run, configs.capability = build, lambda device: divmod(sm, 10)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("sm", type=int)
    parser.add_argument("case", nargs="+")
    parser.add_argument("--first", type=int)
    arguments = parser.parse_args()
    family, dtype, *rest = arguments.case
    if family == "attention":
        checks = attention_checks.checks(getattr(torch, dtype), rest[0], int(rest[1]))
        # These need the most shared memory.
        checks = (each for each in checks if re.search("every option|cached", each.label))
    else:
        checks = row_checks.checks(family, getattr(torch, dtype))
    compile_only(arguments.sm)
    with triton_switch.forced(triton_switch.EVERYTHING):
        for check in itertools.islice(checks, arguments.first):
            compare.launch(check.definition, list(check.args))
