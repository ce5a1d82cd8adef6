"""Cumulative ops and sorting along the ragged dim of packed values."""

from njt.kernels.scans.ops import segment_argscan, segment_argsort, segment_recurrence, segment_scan

__all__ = ["segment_argscan", "segment_argsort", "segment_recurrence", "segment_scan"]
