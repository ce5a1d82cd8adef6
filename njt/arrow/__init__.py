"""Conversions to and from Arrow's list arrays, which also store values and offsets."""

from njt.arrow.reading import from_arrow
from njt.arrow.writing import to_arrow

__all__ = ["from_arrow", "to_arrow"]

from_arrow.__module__ = __name__  # which pickles name
