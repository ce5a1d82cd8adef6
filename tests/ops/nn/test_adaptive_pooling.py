"""Adaptive pooling along the ragged dim, over random options."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import njt
from tests.support import assert_per_sequence
from tests.support.windows import TRIALS, signals

pytestmark = pytest.mark.usefixtures("strict_and_seeded")


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("kind", ["avg", "max"])
def test_adaptive_pooling(rng, kind, rank):
    for _ in range(TRIALS // 3):
        options = {"return_indices": True} if kind == "max" else {}
        call = getattr(F, f"adaptive_{kind}_pool{rank}d")
        x = signals(rng, rank).detach().round().requires_grad_()
        sizes = [rng.choice([1, 2, 3, 8, *[None] * (rank - 1)]) for _ in range(rank)]
        assert_per_sequence(partial(call, output_size=sizes, **options), x)


class PlanesAsOnCuda(TorchDispatchMode):
    """CUDA's kernel finds each plane of a contiguous input by the stride of the channels."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._adaptive_avg_pool2d.default and args[0].is_contiguous():
            x, step = args[0], args[0].stride(1)
            args = x.as_strided(x.shape, (x.size(1) * step, *x.stride()[1:])), *args[1:]
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("shape", [(6,), (1,), (1, 6), (5, 6)])
def test_ragged_channels_have_strides_that_cuda_reads_right(shape):
    parts = [torch.randn(n, *shape) for n in (3, 1, 4)]
    pool = partial(getattr(F, f"adaptive_avg_pool{len(shape)}d"), output_size=4)
    with PlanesAsOnCuda():
        got = pool(njt.nested_tensor(parts))
    torch.testing.assert_close(list(got.unbind()), [pool(part[None])[0] for part in parts])
