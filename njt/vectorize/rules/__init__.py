"""The rules. Each gives every sequence what the call gives on it alone, or gives a batch total."""

from njt.vectorize.rules import (  # noqa: F401
    bands,
    decompositions,
    distributed,
    factories,
    fallback,
    folded,
    images,
    indexing,
    linalg,
    masks,
    nn,
    packed_sequences,
    pointwise,
    questions,
    reductions,
    scores,
    shapes,
)
