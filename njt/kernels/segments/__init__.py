"""Reductions, broadcast and softmax along the ragged dim of packed values."""

from njt.kernels.segments.ops import (
    segment_argreduce,
    segment_broadcast,
    segment_reduce,
    segment_softmax,
)

__all__ = ["segment_argreduce", "segment_broadcast", "segment_reduce", "segment_softmax"]
