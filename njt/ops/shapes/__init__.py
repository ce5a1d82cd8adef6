"""Rules that change a shape, or the order of the elements."""

from njt.ops.shapes import (  # noqa: F401
    alias,
    cat,
    expand,
    flip,
    repeat,
    reshape,
    split,
    squeeze,
    transpose,
    unfold,
)
