"""The op database: samples for every op, judged by dense PyTorch on each sequence.

To add an op, add a line to the table of its family: for a rule in `njt/ops/nn/conv.py`, that is
`opinfo/families/nn/conv.py`. `Op` in `entry.py` describes the fields, and `Batch` in `batches.py`
makes the tensors. Then:

    python -m opinfo.run --op NAME -v     run it
    python -m opinfo.docs                 bring docs/ops.md up to date
"""

import os
from importlib import import_module
from pkgutil import walk_packages

# Aten calls print their warnings from C++ (the variance of one element), which buries the report.
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

from . import families
from .entry import Op

# The sections of docs/ops.md, each with the families, or the folders of them, that it covers.
SECTIONS = {
    "Pointwise ops": "pointwise",
    "Factories and random ops": "factories random",
    "Conversions": "conversions",
    "Reductions": "reductions",
    "Scans and sorting": "scans linear_scan sorting unique grouping",
    "Indexing and assignment": "indexing",
    "Shapes": "shapes",
    "Products and linear algebra": "linalg",
    "Fourier transforms, differences and integrals": "fft stft calculus",
    "Activations, softmax and dropout": "nn.activation nn.softmax nn.dropout",
    "Layers": "nn",
    "Losses and distances": "nn.loss nn.ctc_loss nn.distance",
    "Attention": "attention",
    "Two levels": "two_level",
    "Attributes and structure": "autograd properties",
}
_PREFIX = f"{families.__name__}."
FAMILIES = [
    module.name.removeprefix(_PREFIX)
    for module in walk_packages(families.__path__, _PREFIX)
    if not module.ispkg
]


def _load(family: str) -> list[Op]:
    ops = import_module(_PREFIX + family).OPS
    for op in ops:
        op.family = family
    return ops


OPS = [op for family in FAMILIES for op in _load(family)]


def ops_by_section() -> dict[str, list[Op]]:
    """A family that `SECTIONS` does not name goes with its folder."""
    titles = {name: title for title, names in SECTIONS.items() for name in names.split()}
    sections: dict[str, list[Op]] = {title: [] for title in SECTIONS}
    for op in OPS:
        sections[titles.get(op.family) or titles[op.folder]].append(op)
    return sections
