"""Exporting a program that runs without njt."""

import math
import weakref
from collections.abc import Callable
from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor

from njt._torch.symbolic import ASSERT_OP
from njt.kernels.define import DEFINITIONS


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    """A table for `ExportedProgram.run_decompositions` that rewrites njt's ops as core ATen ops.

    It includes PyTorch's default table. The decomposed program runs without njt.

    Examples:
        >>> class Sum(torch.nn.Module):
        ...     def forward(self, values, offsets):
        ...         return njt.nested_tensor_from_jagged(values, offsets).sum(1)
        >>> inputs = njt.nested_tensor([[1.0, 2.0], [4.0]]).packed()
        >>> program = torch.export.export(Sum(), inputs)
        >>> program.run_decompositions(njt.decomposition_table()).module()(*inputs)
        tensor([3., 4.])
    """
    table: Any = torch.export.default_decompositions()
    table.update({op: definition.decomposition for op, definition in DEFINITIONS.items()})
    table[torch.ops.aten.linalg_vector_norm.default] = _vector_norm
    checks = _Checks()
    table.update({ASSERT_OP: checks.note, torch.ops.aten.alias.default: checks.depend})
    return table


class _Checks:
    """Makes each dense result of njt depend on the checks before it.

    ONNX drops assertions, and all else that no output needs. But it raises on an index that is out
    of range. These run once changes in place are gone from the graph, so a view may become a copy.
    """

    def __init__(self) -> None:
        self._passed: weakref.WeakKeyDictionary[object, Tensor] = weakref.WeakKeyDictionary()

    def note(self, holds: Tensor, message: str) -> NotImplementedType:
        if message.startswith("njt"):
            earlier, holds = self._passed.get(_trace()), holds.reshape(()).to("cpu", torch.bool)
            self._passed[_trace()] = holds if earlier is None else earlier & holds
        return NotImplemented  # which keeps the assertion

    def depend(self, x: Tensor) -> Tensor | NotImplementedType:
        passed = self._passed.get(_trace())
        if passed is None:
            return NotImplemented
        one = passed.new_ones(1, dtype=torch.int64).index_select(0, (~passed).long()[None])[0]
        if x.dtype in (torch.float64, torch.float32, torch.float16, torch.int64, torch.int32):
            return x * one.to(x.dtype)
        if x.dtype is torch.bool:
            return x & one.bool()
        return x.unsqueeze(0).index_select(0, (one - 1).to(x.device)[None]).squeeze(0)


def _trace() -> object:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    return get_proxy_mode()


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
