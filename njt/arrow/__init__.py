"""Conversions to and from Arrow's list arrays, which also store values and offsets."""

from njt.arrow import writing  # noqa: F401  for its rule
from njt.arrow.reading import from_arrow

__all__ = ["from_arrow"]

from_arrow.__module__ = __name__  # which pickles name
