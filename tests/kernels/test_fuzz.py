"""A few rounds of the sanitizers' fuzzer, on the usual build."""

import pytest

from njt.kernels.common import native
from tests.sanitize.fuzz_kernels import CASES, run_round


@pytest.mark.skipif(not native.instruction_sets(), reason="the C++ kernels are not built")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_random_calls_agree_with_the_reference_and_bad_offsets_raise(case):
    for repeat in range(3):
        assert run_round(CASES.index(case) + repeat * len(CASES)) == case.__name__
