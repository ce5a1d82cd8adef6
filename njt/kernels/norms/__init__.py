"""Normalisation within each sequence of packed values."""

from njt.kernels.norms.ops import segment_group_norm

__all__ = ["segment_group_norm"]
