"""A few architectures of the audio sweep, each of which needs a mechanism of its own."""

import pytest
import transformers

from tests.integrations.modalities import audio
from tests.integrations.modalities.verdicts import attempt, first_that_runs

# DAC returns a loss of the whole batch, and Mimi pads by tensors. Encodec has the batch in dim 1.
OPTIONS = {"dac": {"strict": True}, "mimi_encoder": {"strict": True}, "encodec": {"split": True}}


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_codec_gives_each_clip_what_it_gives_alone(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers does not have it")
    assert attempt(*first_that_runs(audio, kind), **OPTIONS[kind]) == ("right", "")
