"""Joins samples into a batch, field by field."""

import itertools
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from njt.core.construction import nested_tensor_from_jagged
from njt.data.records import fields_of, is_record, record_like, without_pandas


def collate(
    samples: Sequence[Any],
    *,
    dense: Collection[str | int] = (),
    dtypes: Mapping[str | int, torch.dtype] | None = None,
) -> Any:
    """Join samples into a batch, as the `collate_fn` of a `DataLoader`.

    A field's type alone decides what it becomes, so that every batch has the same form. Tensors,
    arrays and lists become jagged along their first dim. Numbers and 0-d tensors become a dense
    vector. Dicts, tuples and dataclasses are joined field by field. Anything else, such as text or
    a list of words, is kept in a list.

    Args:
        samples: The samples of one batch.
        dense: Fields of a fixed size, to stack. Each is a key, a place in a tuple, or a path such
            as "user.age".
        dtypes: The dtypes of some fields. Python lists have none of their own: without this, a
            field whose lists are all empty is int64.
    """
    if len(samples) == 0:
        raise ValueError("njt.data.collate: there are no samples to tell the batch's fields")
    collator = _Collator([dense] if isinstance(dense, (str, int)) else dense, dtypes or {})
    batch = collator.join(list(samples), "")
    if unknown := sorted((collator.dense | set(collator.dtypes)) - set(collator.fields)):
        raise ValueError(
            f"njt.data.collate: the samples have no field {unknown[0]!r}, only {collator.fields}"
        )
    return batch


class _Collator:
    def __init__(self, dense: Collection[Any], dtypes: Mapping[Any, torch.dtype]) -> None:
        self.dense = set(map(str, dense))
        self.dtypes = {str(path): dtype for path, dtype in dtypes.items()}
        self.fields: list[str] = []

    def join(self, items: list[Any], path: str) -> Any:
        try:
            items = [without_pandas(item, at) for at, item in enumerate(items)]
            kind = _same_for_all([*map(_kind, items)], "is")
            if kind != "a record":
                self.fields.append(path)
                return self._join_values(items, kind, path)
            records = [*map(fields_of, items)]
            _same_for_all([record.keys() for record in records], "has")
        except (TypeError, ValueError, RuntimeError) as error:
            where = f"in the field {path!r}, " if path else ""
            raise ValueError(f"njt.data.collate: {where}{error}") from None
        prefix = f"{path}." if path else ""
        joined = {
            key: self.join([record[key] for record in records], f"{prefix}{key}")
            for key in records[0]
        }
        return record_like(items[0], joined)

    def _join_values(self, items: list[Any], kind: str, path: str) -> Any:
        dtype = self.dtypes.get(path)
        if kind == "a number":
            if all(isinstance(item, (int, float)) for item in items) and dtype is not None:
                return torch.tensor(items, dtype=dtype)
            return default_collate(items).to(dtype=dtype)
        if kind != "a sequence" or not all(map(_is_numeric, items)):
            return items
        values, lengths = _end_to_end(items, dtype), [len(item) for item in items]
        if path in self.dense:
            return values.unflatten(0, (len(items), _same_for_all(lengths, "has length")))
        return nested_tensor_from_jagged(values, lengths=lengths)


def _kind(item: Any) -> str:
    if is_record(item):
        return "a record"
    if isinstance(item, (list, range)) or getattr(item, "ndim", 0) > 0:
        return "a sequence"
    return "a number" if _is_numeric(item) else "not numeric"


def _is_numeric(item: Any) -> bool:
    if isinstance(item, (list, tuple)):
        return not item or _is_numeric(item[0])
    if isinstance(item, (Tensor, range, numbers.Complex)):
        return True
    return getattr(getattr(item, "dtype", None), "kind", "O") in "biufc"


def _same_for_all(facts: list[Any], verb: str) -> Any:
    for at, fact in enumerate(facts):
        if fact != facts[0]:
            raise ValueError(f"sample 0 {verb} {facts[0]} but sample {at} {verb} {fact}")
    return facts[0]


def _end_to_end(sequences: list[Any], dtype: torch.dtype | None) -> Tensor:
    if all(isinstance(sequence, (list, range)) for sequence in sequences):
        # Converted together, so that an empty list takes the others' dtype and shape.
        elements = [*itertools.chain(*sequences)]
        if not elements:
            return torch.empty(0, dtype=dtype or torch.int64)
        if getattr(elements[0], "ndim", 0):
            return torch.stack([_as_tensor(element, dtype) for element in elements])
        return torch.tensor(elements, dtype=dtype)
    tensors = [_as_tensor(sequence, dtype) for sequence in sequences]
    # `torch.tensor([])` says nothing about the dtype or shape of the elements it lacks.
    model = next((tensor for tensor in tensors if tensor.shape != (0,)), tensors[0])
    tensors = [model[:0] if tensor.shape == (0,) else tensor for tensor in tensors]
    _same_for_all([tensor.dtype for tensor in tensors], "has")
    _same_for_all([list(tensor.shape[1:]) for tensor in tensors], "has elements of shape")
    return torch.cat(tensors)


def _as_tensor(sequence: Any, dtype: torch.dtype | None) -> Tensor:
    flags = getattr(sequence, "flags", None)
    if flags is not None and (not flags.writeable or min(sequence.strides, default=0) < 0):
        sequence = sequence.copy()  # PyTorch refuses read-only and reversed arrays
    return torch.as_tensor(sequence, dtype=dtype)
