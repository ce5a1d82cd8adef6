"""Takes a sample that has fields apart, and makes a batch of the same type."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Mapping
from typing import Any

from njt._torch.tensors import pin_memory


def is_record(item: Any) -> bool:
    return isinstance(item, (Mapping, tuple)) or dataclasses.is_dataclass(type(item))


def fields_of(record: Any) -> Mapping[Any, Any]:
    if isinstance(record, Mapping):
        return record
    if isinstance(record, tuple):
        return dict(zip(getattr(record, "_fields", itertools.count()), record))
    names = [field.name for field in dataclasses.fields(record)]
    # And what `__post_init__` has added, but not what a cached property has.
    names += [name for name in getattr(record, "__dict__", ()) if not _is_cached(record, name)]
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def _is_cached(record: Any, name: str) -> bool:
    return isinstance(getattr(type(record), name, None), functools.cached_property)


def record_like(model: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(model, Mapping):
        return fields
    if isinstance(model, tuple):
        return getattr(model, "_make", tuple)(fields.values())
    return dataclass_batch(type(model), fields)


def dataclass_batch(kind: type, fields: dict[str, Any]) -> Any:
    """Builds a dataclass without `__init__`, which each sample has run. Pickles name this."""
    batch: Any = object.__new__(kind if hasattr(kind, "pin_memory") else _pinnable(kind))
    for name, value in fields.items():
        object.__setattr__(batch, name, value)  # it may be frozen
    return batch


@functools.cache
def _pinnable(kind: type) -> type:
    """`DataLoader` pins a dataclass only through a method, and the user's class is not ours."""

    def pinned(batch: Any) -> Any:
        return dataclass_batch(kind, pin_memory(fields_of(batch)))

    def reduce(batch: Any, protocol: int) -> Any:
        return dataclass_batch, (kind, fields_of(batch))

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__slots__": ()}
    return type(kind.__name__, (kind,), names | {"pin_memory": pinned, "__reduce_ex__": reduce})


def without_pandas(item: Any, at: int) -> Any:
    """A Series as an array if it is numeric, as a dict if it is a table's row, else as a list."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(item, pandas.Series):
        return item
    if pandas.api.types.is_numeric_dtype(item):
        if pandas.api.types.is_extension_array_dtype(item) and item.hasnans:
            raise ValueError(f"sample {at} has a missing value, which a tensor cannot hold")
        return item.to_numpy()
    return item.to_dict() if len(item) and item.index.inferred_type == "string" else item.tolist()
