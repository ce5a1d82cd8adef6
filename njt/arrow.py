"""Conversions to and from Arrow's list arrays, which also store values and offsets."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from njt.core.autograd import to_packed
from njt.core.construction import nested_tensor_from_jagged
from njt.core.errors import public
from njt.core.tensor import JaggedTensor

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_ARROW_NAMES = {getattr(torch, name): name for name in ["bool", *_INTEGERS]}
_ARROW_NAMES |= {torch.float16: "halffloat", torch.float32: "float", torch.float64: "double"}
_DTYPES = {name: dtype for dtype, name in _ARROW_NAMES.items()}


def _pyarrow() -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise ImportError('this needs pyarrow: pip install "njt[arrow]"') from error
    return pyarrow


@public
def from_arrow(array: Any, *, copy: bool | None = None) -> JaggedTensor:
    """The batch that an Arrow list array or column holds, with one sequence per row.

    Fixed-size lists inside the rows become further dims. A null is an error that names its row.

    Args:
        array: A `pyarrow` array or chunked array, or another library's column that exports one.
        copy: By default the values are shared, unless they are booleans, in several chunks or in
            read-only memory, such as a mapped file. False shares read-only memory too, and a
            write to it may then crash the process; it raises if nothing can be shared. True copies.
    """
    pa = _pyarrow()
    if isinstance(array, pa.Array) or hasattr(array, "__arrow_c_array__"):
        array = pa.chunked_array([array if isinstance(array, pa.Array) else pa.array(array)])
    elif not isinstance(array, pa.ChunkedArray):
        if not hasattr(array, "__arrow_c_stream__"):
            raise TypeError("expected an Arrow array or chunked array")
        array = pa.chunked_array(array)
    shape, dtype = _element_type(pa, array.type)

    values, lengths, first_row = [], [], 0
    chunks = [chunk for chunk in array.chunks if len(chunk)] or [pa.array([], array.type)]
    if copy is False and (len(chunks) > 1 or dtype is torch.bool):
        raise ValueError("copy=False cannot share booleans, or values in several chunks")
    for chunk in chunks:
        leaves, chunk_lengths = _flatten(pa, chunk, shape, first_row)
        if dtype is torch.bool:
            leaves = leaves.cast(pa.uint8())  # Arrow packs them into bits
        flat = _as_tensor(leaves, dtype, copy if len(chunks) == 1 else False)
        values.append(flat.view(int(chunk_lengths.sum()), *shape))
        lengths.append(chunk_lengths)
        first_row += len(chunk)
    joined = values[0] if len(values) == 1 else torch.cat(values)
    return nested_tensor_from_jagged(joined, lengths=torch.cat(lengths))


def _element_type(pa: Any, column_type: Any) -> tuple[list[int], torch.dtype]:
    if not isinstance(column_type, (pa.ListType, pa.LargeListType, pa.FixedSizeListType)):
        raise TypeError(f"expected one column of lists, got the type {column_type}")
    shape, element = [], column_type.value_type
    while isinstance(element, pa.FixedSizeListType):
        shape.append(element.list_size)
        element = element.value_type
    if pa.types.is_null(element):  # what Arrow infers when every list is empty
        return shape, torch.get_default_dtype()
    if str(element) not in _DTYPES:
        raise TypeError(
            f"the lists must hold numbers, booleans or fixed-size lists of them, got {element}. "
            "Convert the column with cast()"
        )
    return shape, _DTYPES[str(element)]


def _flatten(pa: Any, chunk: Any, shape: list[int], first_row: int) -> tuple[Any, Tensor]:
    """The numbers of a chunk in one array, and the length of each of its rows."""
    if chunk.null_count:
        raise ValueError(f"row {first_row + chunk.is_null().index(True).as_py()} is null")
    lengths = _as_tensor(chunk.value_lengths().cast(pa.int64()), torch.int64, None)
    level = chunk
    for depth in range(len(shape) + 1):
        level = level.flatten()
        if level.null_count:
            element = level.is_null().index(True).as_py() // math.prod(shape[:depth])
            row = int(torch.searchsorted(lengths.cumsum(0), element, right=True))
            position = element - int(lengths[:row].sum())
            raise ValueError(f"row {first_row + row} holds a null at position {position}")
    return level, lengths


def _as_tensor(numbers: Any, dtype: torch.dtype, copy: bool | None) -> Tensor:
    if len(numbers) == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    buffer = numbers.buffers()[1]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        # The memoryview keeps Arrow's memory alive for as long as the tensor.
        raw = torch.frombuffer(
            memoryview(buffer),
            dtype=torch.uint8,
            count=len(numbers) * dtype.itemsize,
            offset=numbers.offset * dtype.itemsize,
        )
    aligned = raw.data_ptr() % dtype.itemsize == 0
    if copy or not aligned or (copy is None and not buffer.is_mutable):
        raw = raw.clone()
    return raw.view(dtype)


def to_arrow(x: JaggedTensor) -> Any:
    pa = _pyarrow()
    call = f"to_arrow() of jagged{list(x.shape)}"
    if x._layout.dims != (1,) or x._layout.sequence_first:
        raise RuntimeError(f"{call}: dim 1 must be the only ragged dim")
    if x.dtype not in _ARROW_NAMES:
        raise TypeError(f"{call}: Arrow has no type for {x.dtype}")
    data, layout = to_packed(x.detach())  # type: ignore[arg-type]
    shape = data.shape[1:]
    array = pa.array(data.contiguous().view(-1).numpy(force=True))
    for dim in range(len(shape) - 1, 0, -1):
        kind = pa.list_(array.type, shape[dim])
        array = pa.Array.from_buffers(kind, shape[:dim].numel(), [None], children=[array])
    offsets = pa.array(layout.ragged.offsets.to("cpu", copy=True).numpy())
    return pa.LargeListArray.from_arrays(offsets, array)
