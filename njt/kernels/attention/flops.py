"""The FLOPs of attention, as PyTorch counts them: no discount for a causal mask or a window."""

import torch

from njt._torch.functorch import outside_transforms
from njt._torch.symbolic import is_traced
from njt.kernels.attention.inputs import Inputs
from njt.kernels.common.host_lengths import attached_to


def forward(inputs: Inputs) -> int:
    return _per_feature(inputs) * (inputs.q.shape[2] + inputs.v.shape[2])


def backward(inputs: Inputs) -> int:
    """It computes the scores again, then the gradients of the weights, v, q and k."""
    return _per_feature(inputs) * (3 * inputs.q.shape[2] + 2 * inputs.v.shape[2])


def _per_feature(inputs: Inputs) -> int:
    return 2 * inputs.q.shape[1] * _pairs(inputs)


def _pairs(inputs: Inputs) -> int:
    """How many queries and keys share a sequence. Without the lengths, the most that can."""
    q_offsets, k_offsets, k_lengths = inputs.q_offsets, inputs.k_offsets, inputs.k_lengths
    if not any(offsets.is_meta or is_traced(offsets) for offsets in (q_offsets, k_offsets)):
        k_lengths = k_offsets.diff() if k_lengths is None else k_lengths
        return int((q_offsets.diff().long() * k_lengths).sum())
    queries, keys = attached_to(q_offsets), attached_to(k_offsets)
    if queries is not None and keys is not None and queries.is_on_host and keys.is_on_host:
        with outside_transforms():
            return int((queries.host_lengths * keys.host_lengths).sum())
    q_rows, k_rows = inputs.q.shape[0], inputs.key_count
    most = q_rows * k_rows
    for rows, other_side in (q_rows, keys), (k_rows, queries):
        if other_side is not None:
            most = torch.sym_min(most, rows * other_side.max_length_bound)
    return most
