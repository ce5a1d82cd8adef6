"""An Arrow column as a batch. Each level of lists is read from the numbers outward."""

import ctypes
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from njt.arrow.layouts import DTYPES, decoded, is_list, pyarrow
from njt.arrow.sources import as_chunked_array
from njt.core.construction import nested_tensor_from_jagged
from njt.core.errors import public

_CANNOT_SHARE = (
    "copy=False cannot share booleans, or values that are in several chunks, coded, out of order, "
    "misaligned or filled in"
)


@public
def from_arrow(
    array: Any,
    *,
    nulls: Literal["error", "empty"] | float = "error",
    jagged_dim: int | Sequence[int] | None = None,
    copy: bool = True,
) -> Any:
    """Convert a column of lists to a batch, with one sequence for each row.

    Inner lists of one size become a feature dim, and inner lists of varying sizes become a second
    level. A struct, a map or a table gives a dict of batches. Dictionary coding, run-end coding
    and extension types are decoded. A column with no type gets the default dtype.

    Text, times, decimals and a third ragged level raise. So does a tensor type whose permutation
    is not its own inverse, because pyarrow and Arrow's specification read those differently.

    Args:
        array: A `pyarrow` array, chunked array or table, a column of pandas or `datasets`, or
            anything else that exports Arrow data, as polars and Awkward do.
        nulls: "error" raises at the first null, and names its row. "empty" reads a null list as an
            empty one. A number does that too, and also replaces null numbers and null inner lists
            of a fixed size. A NaN inside a pandas row is not a null.
        jagged_dim: 1 for one level, or (1, 2) for two, whatever the inner sizes happen to be.
        copy: False shares the values with Arrow, or raises if it cannot. A change in place then
            changes the column for everyone, and in a mapped file it may crash the process.

    Examples:
        >>> import pyarrow as pa
        >>> njt.from_arrow(pa.array([[1, None], None, [3]]), nulls=0).tolist()
        [[1, 0], [], [3]]
    """
    pa = pyarrow()
    if not (
        nulls in ("error", "empty") if isinstance(nulls, str) else isinstance(nulls, numbers.Real)
    ):
        raise ValueError(f'nulls must be "error", "empty" or a number, got {nulls!r}')
    dims = list(jagged_dim) if isinstance(jagged_dim, (tuple, list)) else [jagged_dim]
    if dims not in ([None], [1], [1, 2]):
        raise ValueError(f"jagged_dim must be 1 or (1, 2), got {jagged_dim!r}")
    try:
        column = as_chunked_array(array)
        chunks = [chunk for chunk in column.chunks if len(chunk)] or [pa.nulls(0, column.type)]
        levels = None if jagged_dim is None else len(dims)
        return _Reader(chunks, nulls, levels, copy is not False).read(chunks, [])
    except (pa.ArrowException, OverflowError) as error:
        kind = TypeError if isinstance(error, (TypeError, NotImplementedError)) else ValueError
        raise kind(f"pyarrow cannot convert it: {str(error).splitlines()[0]}") from error


class _Reader:
    """`above` holds the lengths of each level of lists around some chunks, from the rows inward."""

    def __init__(self, chunks: list[Any], nulls: Any, levels: int | None, copy: bool) -> None:
        self.source, self.nulls, self.levels, self.copy = chunks[0], nulls, levels, copy

    def read(self, chunks: list[Any], above: list[Tensor]) -> Any:
        """A tensor or a batch with an entry for each element of the chunks, or a dict of those."""
        chunks = [*map(decoded, chunks)]
        kind = chunks[0].type
        if pyarrow().types.is_struct(kind):
            return self._fields(chunks, above)
        if is_list(kind):
            return self._lists(chunks, above)
        if not above:
            raise TypeError(f"expected a column of lists, got the type {_one_line(kind)}")
        if self.levels == 2 and len(above) == 1:
            raise TypeError(
                f"jagged_dim=(1, 2) needs lists of lists, got lists of {_one_line(kind)}"
            )
        return self._numbers(chunks, above)

    def _fields(self, chunks: list[Any], above: list[Tensor]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        # Unlike field(), flatten() hands the struct's nulls down.
        for field, *parts in zip(chunks[0].type, *(chunk.flatten() for chunk in chunks)):
            if field.name in fields:
                raise ValueError(f"two fields are named {field.name!r}")
            try:
                fields[field.name] = self.read(parts, above)
            except (TypeError, ValueError) as error:
                error.args = (f"in the field {field.name!r}, {error}",)
                raise
        return fields

    def _lists(self, chunks: list[Any], above: list[Tensor]) -> Any:
        pa = pyarrow()
        is_ragged = not above or (self.levels == 2 and len(above) == 1)
        size = None if is_ragged else getattr(chunks[0].type, "list_size", None)
        missing = self._missing(chunks, above, needs_number=size is not None)
        counts = (chunk.value_lengths().cast(pa.int64()).fill_null(0) for chunk in chunks)
        lengths = torch.cat([_as_tensor(count, torch.int64, False) for count in counts])
        if size is None and not is_ragged:
            size = self._one_size(lengths, above)
            missing = None  # these are empty lists now

        def divide(values: Any) -> Any:
            if size is None:
                return nested_tensor_from_jagged(values, lengths=lengths)
            if missing is None:
                return values.unflatten(0, (len(lengths), size))
            filled = self._filled(values.new_empty(len(lengths), size, *values.shape[1:]), missing)
            present = values.unflatten(0, (int((~missing).sum()), size))
            filled.numpy()[~missing.numpy()] = present.numpy()
            return filled

        return _map(divide, self.read([chunk.flatten() for chunk in chunks], [*above, lengths]))

    def _one_size(self, lengths: Tensor, above: list[Tensor]) -> int | None:
        """The size of all these inner lists, or None if they are the second level."""
        size = int(lengths[0]) if len(lengths) else 0
        if bool((lengths == size).all()):
            return size
        if len(above) == 1 and self.levels is None:
            return None
        at = int((lengths != size).nonzero()[0])
        limit = "jagged_dim is 1" if self.levels == 1 else "only the first two levels can be ragged"
        raise ValueError(
            f"{limit}, but row {_place(at, above)[0]} holds a list of {int(lengths[at])} where row "
            f"{_place(0, above)[0]} holds one of {size}"
        )

    def _numbers(self, chunks: list[Any], above: list[Tensor]) -> Tensor:
        pa, kind = pyarrow(), chunks[0].type
        if str(kind) not in DTYPES and not pa.types.is_null(kind):
            raise TypeError(
                f"the lists must hold numbers, booleans or lists of them, got {_one_line(kind)}. "
                "Convert the column with cast()"
            )
        missing = self._missing(chunks, above, needs_number=True)
        if pa.types.is_null(kind):  # what Arrow infers when there is no number
            values = torch.empty(sum(map(len, chunks)), device="cpu")
        else:
            values = self._joined(chunks, DTYPES[str(kind)])
        return values if missing is None else self._filled(values.clone(), missing)

    def _joined(self, chunks: list[Any], dtype: torch.dtype) -> Tensor:
        if dtype is torch.bool:
            chunks = [chunk.cast(pyarrow().uint8()) for chunk in chunks]  # Arrow packs them in bits
        if not self.copy and (len(chunks) > 1 or not self._is_shared(chunks[0], dtype)):
            raise ValueError(_CANNOT_SHARE)
        if len(chunks) == 1:
            return _as_tensor(chunks[0], dtype, self.copy)
        return torch.cat([_as_tensor(chunk, dtype, False) for chunk in chunks])

    def _is_shared(self, chunk: Any, dtype: torch.dtype) -> bool:
        if len(chunk) == 0:
            return True
        start = chunk.buffers()[1].address
        addresses = (buffer.address for buffer in self.source.buffers() if buffer is not None)
        return start in addresses and start % dtype.itemsize == 0

    def _missing(self, chunks: list[Any], above: list[Tensor], needs_number: bool) -> Tensor | None:
        """Where the nulls are, if there are any. Raises unless the policy takes them."""
        if not any(chunk.null_count for chunk in chunks):
            return None
        flags = (chunk.is_null().cast(pyarrow().uint8()) for chunk in chunks)
        missing = torch.cat([_as_tensor(flag, torch.bool, False) for flag in flags])
        if self.nulls == "error" or (self.nulls == "empty" and needs_number):
            row, position = _place(int(missing.nonzero()[0]), above)
            what = f"holds a null at position {position}" if above else "is null"
            cure = "a number as nulls" if needs_number else 'nulls="empty"'
            raise ValueError(f"row {row} {what}. To allow that, pass {cure}")
        return missing

    def _filled(self, values: Tensor, missing: Tensor) -> Tensor:
        if not self.copy:
            raise ValueError(_CANNOT_SHARE)
        if not _holds(values.dtype, self.nulls):
            raise ValueError(f"nulls={self.nulls} does not fit the column's {values.dtype}")
        values.numpy()[missing.numpy()] = self.nulls  # PyTorch cannot fill every unsigned dtype
        return values


def _holds(dtype: torch.dtype, number: Any) -> bool:
    if dtype.is_floating_point:
        return not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    least, most = (
        (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    return least <= number <= most and number == int(number)


def _place(index: int, above: list[Tensor]) -> tuple[int, int]:
    """The row of an element of the innermost lists, and its position in that row."""
    position = 0
    for lengths in reversed(above):
        outer = int(torch.searchsorted(lengths.cumsum(0), index, right=True))
        index, position = outer, index - int(lengths[:outer].sum())
    return index, position


def _map(function: Callable[[Any], Any], values: Any) -> Any:
    if isinstance(values, dict):
        return {name: _map(function, field) for name, field in values.items()}
    return function(values)


def _one_line(kind: Any) -> str:
    return " ".join(str(kind).split())


def _as_tensor(array: Any, dtype: torch.dtype, copy: bool) -> Tensor:
    if len(array) == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    buffer = array.buffers()[1]
    # By address, because PyTorch warns of a buffer that is read-only.
    memory = (ctypes.c_char * buffer.size).from_address(buffer.address)
    vars(memory)["owner"] = buffer  # alive for as long as the tensor
    raw = torch.frombuffer(
        memory,
        dtype=torch.uint8,
        count=len(array) * dtype.itemsize,
        offset=array.offset * dtype.itemsize,
    )
    if copy or raw.data_ptr() % dtype.itemsize:
        raw = raw.clone()
    return raw.view(dtype)
