"""One architecture of the multimodal sweep for each thing that such models do."""

import pytest

from tests.integrations.modalities import multimodal
from tests.integrations.modalities.verdicts import attempt, first_that_runs


@pytest.mark.parametrize(
    "kind",
    [
        "qwen2_5_vl",  # loops over the batch, and makes a list as long as the prompt
        "gemma3",  # builds a mask under vmap
        "qwen3_5",  # solves triangular systems
    ],
)
def test_jagged_prompts_get_what_they_get_alone(kind):
    assert attempt(*first_that_runs(multimodal, kind), strict=True) == ("right", "")
