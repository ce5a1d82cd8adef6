"""Exporting a program that runs without njt."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.kernels.define import DEFINITIONS


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    """For `ExportedProgram.run_decompositions`: PyTorch's table, and njt's ops in core ATen."""
    table: Any = torch.export.default_decompositions()
    table.update({op: definition.decomposition for op, definition in DEFINITIONS.items()})
    table[torch.ops.aten.linalg_vector_norm.default] = _vector_norm
    return table


def _vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """PyTorch's table leaves this op, which `F.normalize` calls, although it is not core."""
    x, dims = x.to(dtype).abs(), list(range(x.ndim)) if dim is None else dim
    if math.isinf(ord):
        return x.amax(dims, keepdim) if ord > 0 else x.amin(dims, keepdim)
    if ord == 0:
        return (x != 0).sum(dims, keepdim, dtype=x.dtype)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide.pow(ord).sum(dims, keepdim).pow(1 / ord).to(x.dtype)
