"""Rules for matrix products and linear algebra."""

from njt.ops.linalg import (  # noqa: F401
    cdist,
    diagonal,
    einsum,
    factorizations,
    matmul,
    norm,
    vecdot,
)
