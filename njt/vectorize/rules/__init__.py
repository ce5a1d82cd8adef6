"""The rules for calls that have a per-sequence value, or that move the batch dim."""

from njt.vectorize.rules import (  # noqa: F401
    bands,
    decompositions,
    dims,
    factories,
    fallback,
    indexing,
    layers,
    lazy_masks,
    pointwise,
    products,
    questions,
    shapes,
)
