"""The kernels as `define_op` takes them. Each gives None for a case that it leaves to others."""

from torch import Tensor

from njt.kernels.attention.inputs import Incoming, Inputs
from njt.kernels.attention.regimes import MOST_HEAD_SIZE, MOST_TOKENS
from njt.kernels.attention.triton import launch
from njt.kernels.define import TensorSpec


def _takes(inputs: Inputs) -> bool:
    q, _, v = inputs[:3]
    fits = max(q.shape[2], v.shape[2]) <= MOST_HEAD_SIZE
    fits = fits and max(q.shape[0], inputs.key_count) <= MOST_TOKENS
    return fits and q.numel() > 0 and v.numel() > 0


def forward(specs: list[TensorSpec], q: Tensor, inputs: Inputs) -> tuple[Tensor, ...] | None:
    if not _takes(inputs):
        return None
    out, *statistics = (q.new_empty(shape, dtype=dtype) for shape, dtype in specs)
    launch.forward(inputs, out, *(x if len(x) else None for x in statistics))
    return out, *statistics


def backward(
    specs: list[TensorSpec], q: Tensor, inputs: Inputs, incoming: Incoming
) -> tuple[Tensor, ...] | None:
    """With one gradient before that of `key_bias`, q, k and v are the parts of one tensor."""
    if not _takes(inputs):
        return None
    *grads, for_bias = (q.new_empty(shape, dtype=dtype) for shape, dtype in specs)
    for_q, for_k, for_v = grads[0].unbind(1) if len(grads) == 1 else grads
    launch.backward(inputs, incoming, for_q, for_k, for_v, for_bias if len(for_bias) else None)
    return *grads, for_bias
