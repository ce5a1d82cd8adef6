import pytest
import torch

from tests.support import packed, sequences


@pytest.mark.parametrize("quantile", [torch.quantile, torch.nanquantile])
def test_autocast_widens_a_quantile(quantile):
    parts = sequences((2, 5, 3), dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        wanted = torch.stack([quantile(part, 0.3, 0) for part in parts])
        torch.testing.assert_close(quantile(packed(parts), 0.3, 1), wanted)
