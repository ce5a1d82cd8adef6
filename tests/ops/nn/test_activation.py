"""`glu`."""

import torch.nn.functional as F

from tests.support import LONG, assert_along_every_dim


def test_glu_along_every_dim():
    assert_along_every_dim(lambda x, dim: F.glu(x.repeat_interleave(2, dim), dim), LONG)
