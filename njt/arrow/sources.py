"""The columns of other libraries, as Arrow's. A library that is not imported has made none."""

import sys
from typing import Any

from torch import Tensor

from njt.arrow.layouts import is_list, pyarrow


def as_chunked_array(column: Any) -> Any:
    pa = pyarrow()
    if _is_a(column, "pandas", "DataFrame"):
        fields = [as_chunked_array(field) for _, field in column.items()]
        column = pa.table(fields, names=[*map(str, column.columns)])
    elif _is_a(column, "pandas", "Series"):
        column = _from_objects(column.tolist()) if column.dtype == object else pa.array(column)
    elif _is_a(column, "datasets", "Column"):
        column = _from_dataset(column)
    if isinstance(column, pa.ChunkedArray):
        return column
    if not isinstance(column, pa.Array):
        if not (hasattr(column, "__arrow_c_array__") or hasattr(column, "__arrow_array__")):
            if hasattr(column, "__arrow_c_stream__"):
                return pa.chunked_array(column)
            raise TypeError(f"expected an Arrow array or a column, got {type(column).__name__}")
        return as_chunked_array(pa.array(column))
    return pa.chunked_array([column])


def _is_a(value: Any, library: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def _from_dataset(column: Any) -> Any:
    """Reads a column through its data set, since the table ignores `shuffle`, `select` and
    transforms.
    """
    source = column
    path: list[str] = []
    while _is_a(source, "datasets", "Column"):
        source, path = source.source, [source.column_name, *path]
    if source.format["type"] == "custom":
        return _from_objects(list(column))
    from pyarrow.compute import struct_field

    found = source.with_format("arrow", columns=path[:1])[:][path[0]]
    return struct_field(found, path[1:]) if path[1:] else found


def _from_objects(rows: list[Any]) -> Any:
    """Left to itself, pyarrow takes a NaN from pandas for a null, and a dtype from an empty row."""
    pa = pyarrow()
    rows = [None if isinstance(row, float) and row != row else row for row in rows]  # no row
    array = pa.array([_plain(row, False) for row in rows], from_pandas=False)
    element = array.type
    while is_list(element):
        element = element.value_type
    if pa.types.is_null(element):  # all are empty, so their dtype is all there is to go by
        array = pa.array([_plain(row, True) for row in rows], from_pandas=False)
    return pa.array(rows, pa.list_(pa.null())) if pa.types.is_null(array.type) else array


def _plain(value: Any, keep_empty: bool) -> Any:
    """`value` in the terms that pyarrow takes: None, dicts, lists, and arrays of one dim."""
    if isinstance(value, dict):
        return {key: _plain(field, keep_empty) for key, field in value.items()}
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    if _is_a(value, "numpy.ma", "MaskedArray"):
        return value.tolist()
    if _is_a(value, "numpy", "ndarray"):
        if value.ndim == 0:
            return value[()]
        if value.ndim == 1 and value.dtype != object:
            return value if len(value) or keep_empty else []
    elif not isinstance(value, (list, tuple)):
        return None if value is getattr(sys.modules.get("pandas"), "NA", None) else value
    elif set(map(type, value)) <= {int, float, bool}:
        return value
    return [_plain(item, keep_empty) for item in value]
