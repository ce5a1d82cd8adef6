"""Copies between packed values and a padded batch."""

from njt.kernels.padding.ops import from_padded, to_padded

__all__ = ["from_padded", "to_padded"]
