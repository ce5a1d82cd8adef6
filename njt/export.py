"""Exporting a program that runs without njt."""

from collections.abc import Callable
from typing import Any

import torch


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    """For `ExportedProgram.run_decompositions`: PyTorch's table, and njt's ops in core ATen."""
    from njt.kernels.decompositions import decompositions

    table: Any = torch.export.default_decompositions()
    table.update(decompositions())
    return table
