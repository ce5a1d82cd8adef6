"""The rules for batches with two levels. Dynamo follows them, so only graph ops touch internals."""

from njt.ops.two_level import (  # noqa: F401
    autograd,
    conversions,
    dims,
    indexing,
    layers,
    reductions,
    shapes,
)
