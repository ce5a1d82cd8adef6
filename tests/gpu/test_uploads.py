"""Copies to a GPU that do not wait."""

import pytest
import torch

from njt.kernels.common.streams import upload

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_pinned_source_may_be_refilled_at_once():
    source, device = torch.arange(64).pin_memory(), torch.device("cuda")
    upload(source, device)  # a first allocation may wait
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    copy = upload(source, device)
    source.zero_()
    assert copy.tolist() == [*range(64)]
