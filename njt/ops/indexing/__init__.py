"""Rules that read or write elements by index."""

from njt.ops.indexing import (  # noqa: F401
    gather,
    getitem,
    index_select,
    masked_select,
    select,
)
