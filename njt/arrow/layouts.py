"""Arrow's types, and its many layouts of the same data."""

import math
from collections.abc import Sequence
from typing import Any

import torch

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
ARROW_NAMES = {getattr(torch, name): name for name in ["bool", *_INTEGERS]}
ARROW_NAMES |= {torch.float16: "halffloat", torch.float32: "float", torch.float64: "double"}
DTYPES = {name: dtype for dtype, name in ARROW_NAMES.items()}

# Their storage is numbers that do not mean themselves, such as periods, or flattened tensors.
_NOT_THEIR_STORAGE = ("pandas.", "arrow.variable_shape_tensor", "arrow.opaque", "ray.")


def pyarrow() -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise ImportError('this needs pyarrow: pip install "njt[arrow]"') from error
    return pyarrow


def is_list(kind: Any) -> bool:
    pa = pyarrow()
    views = (pa.ListViewType, pa.LargeListViewType)
    return isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType, *views))


def nested_by(numbers: Any, shape: Sequence[int]) -> Any:
    """The elements of a contiguous tensor of this shape, as `shape[0]` fixed-size lists."""
    pa = pyarrow()
    for dim in range(len(shape) - 1, 0, -1):
        kind = pa.list_(numbers.type, shape[dim])
        numbers = pa.Array.from_buffers(kind, math.prod(shape[:dim]), [None], children=[numbers])
    return numbers


def decoded(array: Any) -> Any:
    """The same data, with no coding or extension type at the outermost level."""
    pa, kind = pyarrow(), array.type
    if pa.types.is_dictionary(kind):
        return decoded(array.dictionary_decode())
    if pa.types.is_run_end_encoded(kind):
        from pyarrow.compute import run_end_decode

        return decoded(run_end_decode(array))
    if pa.types.is_map(kind):
        return array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    if not isinstance(kind, pa.BaseExtensionType):
        return array
    name = kind.extension_name
    if name.startswith(_NOT_THEIR_STORAGE):
        raise TypeError(f"a tensor cannot hold the type {kind}")
    if name == "arrow.fixed_shape_tensor" and kind.shape:
        return _from_tensors(array.storage, kind.shape, kind.permutation)
    if name == "arrow.bool8":
        return array.storage.cast(pa.bool_())
    if name.startswith("datasets.") and hasattr(kind, "shape"):
        return array.storage.cast(_with_sizes(kind.storage_type, [None, *kind.shape[1:]]))
    return decoded(array.storage)


def _from_tensors(storage: Any, shape: list[int], order: list[int] | None) -> Any:
    pa, count, size = pyarrow(), len(storage), math.prod(shape)
    numbers = storage.values.slice(storage.offset * size, count * size)
    if order and order != sorted(order):
        if [order[dim] for dim in order] != sorted(order):
            # Arrow's format defines it one way round, and pyarrow writes it the other.
            raise TypeError(
                f"cannot read a tensor type with the permutation {order}: it has two readings, "
                "because pyarrow and Arrow's specification apply it in opposite directions"
            )
        moved = torch.arange(count * size, device="cpu").view(count, *shape)
        moved = moved.permute(0, *(dim + 1 for dim in order))
        numbers, shape = numbers.take(moved.flatten().numpy()), list(moved.shape[1:])
    rows = nested_by(numbers, [count * shape[0], *shape[1:]])
    is_valid = storage.is_valid().buffers()[1] if storage.null_count else None
    return pa.Array.from_buffers(pa.list_(rows.type, shape[0]), count, [is_valid], children=[rows])


def _with_sizes(kind: Any, sizes: list[int | None]) -> Any:
    if not sizes:
        return kind
    size = -1 if sizes[0] is None else sizes[0]
    return pyarrow().list_(_with_sizes(kind.value_type, sizes[1:]), size)
