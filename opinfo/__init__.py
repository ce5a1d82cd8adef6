"""The op database: samples for every op, judged by dense PyTorch on each sequence.

To add an op, add a line to the table of its family in `opinfo/families/`. `Op` in `entry.py`
describes the fields, and `Batch` in `batches.py` makes the tensors. Then:

    python -m opinfo.run --op NAME -v     run it
    python -m opinfo.docs                 bring docs/ops.md up to date
"""

import os
from importlib import import_module

# Aten calls print their warnings from C++ (the variance of one element), which buries the report.
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

from .entry import Op

FAMILIES = {
    "pointwise": "Pointwise ops",
    "factories": "Factories, conversions and random ops",
    "reductions": "Reductions",
    "along": "Ops along a dim",
    "indexing": "Indexing and assignment",
    "shapes": "Shapes",
    "products": "Products",
    "linalg": "Linear algebra, Fourier transforms and integrals",
    "layers": "Layers",
    "losses": "Losses",
    "attention": "Attention",
    "methods": "Attributes and structure",
}


def _load(family: str) -> list[Op]:
    ops = import_module(f"{__name__}.families.{family}").OPS
    for op in ops:
        op.family = family
    return ops


OPS = [op for family in FAMILIES for op in _load(family)]
