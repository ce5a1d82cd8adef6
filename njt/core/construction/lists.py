"""Python lists, and the rows of data frames, as dense tensors."""

import itertools
import sys
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

if TYPE_CHECKING:
    from numpy import ndarray


def checked_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    """`torch.as_tensor` with a check. PyTorch silently makes `[[], [1, 2]]` a `(2, 0)` tensor."""
    if isinstance(data, list) and not torch.compiler.is_dynamo_compiling() and _holds_arrays(data):
        data = sys.modules["numpy"].array(data)  # PyTorch would read them number by number
    tensor = torch.as_tensor(data, dtype=dtype, device=device)
    if isinstance(data, (list, tuple)) and tensor.ndim > 1 and tensor.numel() == 0:
        level = [data]
        for dim, size in enumerate(tensor.shape):
            for item in level:
                if len(item) != size:
                    raise ValueError(f"the lists at dim {dim} have lengths {size} and {len(item)}")
            level = [*itertools.chain(*level)]
    return tensor


def _holds_arrays(data: object) -> bool:
    while isinstance(data, list) and data:
        if not isinstance(data[0], list):
            return all(_is_a(item, "numpy", "ndarray") for item in data)
        data = data[0]
    return False


def are_alike_arrays(rows: list) -> bool:
    """Whether all are NumPy's own arrays of numbers, and differ at most in their first size."""
    if set(map(type, rows)) != {getattr(sys.modules.get("numpy"), "ndarray", None)}:
        return False
    forms = {(row.dtype, row.ndim, row.shape[1:]) for row in rows}
    return len(forms) == 1 and rows[0].ndim > 0 and rows[0].dtype.kind in "biufc"


def plain_row(row: object) -> object:
    """A row of polars or pandas, or an array of objects, as lists and arrays of numbers."""
    if _is_a(row, "numpy", "ndarray"):
        array = cast("ndarray", row)
        return [*map(plain_row, array)] if array.dtype.hasobject and array.ndim else array
    if _is_a(row, "polars", "Series"):
        return row.to_list()  # type: ignore[attr-defined]
    if _is_a(row, "pandas", "Series"):
        return plain_row(row.to_numpy())  # type: ignore[attr-defined]
    return row


def _is_a(value: object, library: str, name: str) -> bool:
    """`isinstance` for an optional library.

    If that is not imported, the value cannot be from it.
    """
    return isinstance(value, getattr(sys.modules.get(library), name, ()))
