"""The FLOPs of attention, as PyTorch counts them: no discount for a causal mask or a window."""

from njt._torch.symbolic import is_traced
from njt.kernels.attention.inputs import Inputs


def forward(inputs: Inputs) -> int:
    return _per_feature(inputs) * (inputs.q.shape[2] + inputs.v.shape[2])


def backward(inputs: Inputs) -> int:
    """It computes the scores again, then the gradients of the weights, v, q and k."""
    return _per_feature(inputs) * (3 * inputs.q.shape[2] + 2 * inputs.v.shape[2])


def _per_feature(inputs: Inputs) -> int:
    return 2 * inputs.q.shape[1] * _pairs(inputs)


def _pairs(inputs: Inputs) -> int:
    """How many queries and keys share a sequence. All may, if the lengths cannot be read."""
    q_offsets, k_offsets = inputs.q_offsets, inputs.k_offsets
    if any(offsets.is_meta or is_traced(offsets) for offsets in (q_offsets, k_offsets)):
        return inputs.q.shape[0] * inputs.k.shape[0]
    k_lengths = k_offsets.diff() if inputs.k_lengths is None else inputs.k_lengths
    return int((q_offsets.diff().long() * k_lengths).sum())
