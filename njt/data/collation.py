"""Joins samples into a batch, field by field."""

import contextlib
import itertools
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from njt.core.construction import as_nested_tensor, nested_tensor_from_jagged
from njt.core.construction.lists import checked_tensor
from njt.core.tensor import JaggedTensor
from njt.core.two_level.tensor import TwoLevelTensor
from njt.data.records import fields_of, is_record, record_like, without_pandas


def collate(
    samples: Sequence[Any],
    *,
    dense: Collection[str | int] = (),
    dtypes: Mapping[str | int, torch.dtype] | None = None,
    jagged_dims: Mapping[str | int, int | Sequence[int]] | int | Sequence[int] | None = None,
) -> Any:
    """Join samples into a batch, as the `collate_fn` of a `DataLoader`.

    A field's type decides what it becomes, so a batch whose lengths happen to be equal is jagged
    too.

    - Tensors, arrays, Series and lists become jagged in the dims that differ, or else in the first.
    - Lists of sequences that differ in length become a `TwoLevelTensor`.
    - Numbers and 0-dim tensors become a dense vector.
    - Dicts, tuples, dataclasses and pandas rows are joined field by field. A dataclass becomes a
      subclass that `DataLoader` can pin, and its `__post_init__` does not run again.
    - Anything else, such as text or a list of words, is kept in a list.

    Args:
        samples: The samples of one batch.
        dense: Fields of a fixed size, which are stacked. Name a field by its key, by its place in
            a tuple, or by a path such as "user.age".
        dtypes: The dtypes of some fields. Without one, a field whose lists are all empty is int64.
        jagged_dims: The ragged dims of some fields, so that every batch has the same form: (2, 3)
            for images, 2 for a `(2, E)` edge index, or (1, 2) for documents. If the samples have
            no fields, pass just the dims.

    Examples:
        >>> batch = njt.data.collate([{"ids": [5, 6, 7], "age": 30}, {"ids": [8], "age": 41}])
        >>> batch["ids"].tolist(), batch["age"]
        ([[5, 6, 7], [8]], tensor([30, 41]))
    """
    if len(samples) == 0:
        raise ValueError(
            "njt.data.collate: there are no samples, so the batch's fields are unknown"
        )
    if not isinstance(jagged_dims, Mapping):
        jagged_dims = {} if jagged_dims is None else {"": jagged_dims}
    dense = [dense] if isinstance(dense, (str, int)) else dense
    collator = _Collator(dense, dtypes or {}, jagged_dims)
    batch = collator.join(list(samples), "")
    if unknown := sorted({*collator.dense, *collator.dtypes, *collator.dims} - {*collator.fields}):
        raise ValueError(
            f"njt.data.collate: the samples have no field {unknown[0]!r}, only {collator.fields}"
        )
    return batch


class _Collator:
    def __init__(
        self, dense: Collection[Any], dtypes: Mapping[Any, torch.dtype], dims: Mapping[Any, Any]
    ) -> None:
        self.dense = set(map(str, dense))
        self.dtypes = {str(path): dtype for path, dtype in dtypes.items()}
        self.dims = {str(path): named for path, named in dims.items()}
        self.fields: list[str] = []

    def join(self, items: list[Any], path: str) -> Any:
        try:
            if (kind := _usual_kind(items)) is None:
                items = [without_pandas(item, at) for at, item in enumerate(items)]
                kind = _same_for_all([*map(_kind, items)], "is")
            if kind != "a record":
                self.fields.append(path)
                return self._join_values(items, kind, path)
            records = [*map(fields_of, items)]
            _same_for_all([record.keys() for record in records], "has")
        except (TypeError, ValueError, RuntimeError) as error:
            where = f"in the field {path!r}, " if path else ""
            raise ValueError(
                f"njt.data.collate: {where}{vars(error).get('_njt_reason', error)}"
            ) from None
        prefix = f"{path}." if path else ""
        joined = {
            key: self.join([record[key] for record in records], f"{prefix}{key}")
            for key in records[0]
        }
        return record_like(items[0], joined)

    def _join_values(self, items: list[Any], kind: str, path: str) -> Any:
        dtype, dims = self.dtypes.get(path), self.dims.get(path)
        if dims is not None and (kind != "a sequence" or path in self.dense):
            raise ValueError("jagged_dims names a field that is dense, or is not a sequence")
        if kind == "a number":
            if all(isinstance(item, (int, float)) for item in items) and dtype is not None:
                return torch.tensor(items, dtype=dtype)
            return default_collate(items).to(dtype=dtype)
        are_tensors = set(map(type, items)) == {Tensor}
        if kind != "a sequence" or not (are_tensors or all(map(_is_numeric, items))):
            return items
        if path not in self.dense:
            if are_tensors and all(map(Tensor.numel, items)) and len({x.dtype for x in items}) == 1:
                return as_nested_tensor(items, dtype, jagged_dim=dims)
            return _jagged(items, dtype, dims)
        values, lengths = _end_to_end(items, dtype), [len(item) for item in items]
        return values.unflatten(0, (len(items), _same_for_all(lengths, "has length")))


def _usual_kind(items: list[Any]) -> str | None:
    """The kind of all the items, where their one type tells it without a look at each."""
    first, *others = set(map(type, items))
    if others or (first is Tensor and not all(map(Tensor.dim, items))):
        return None
    return _kind(items[0]) if first in (dict, tuple, list, int, float, str, Tensor) else None


def _kind(item: Any) -> str:
    if isinstance(item, TwoLevelTensor):
        raise ValueError("a sample has two levels, so its batch would need three")
    if is_record(item):
        return "a record"
    if isinstance(item, (list, range)) or getattr(item, "ndim", 0) > 0:
        return "a sequence"
    return "a number" if _is_numeric(item) else "not numeric"


def _is_numeric(item: Any) -> bool:
    if isinstance(item, (list, tuple)):
        # Past any empty lists, which could be of words too.
        return _is_numeric(
            next((one for one in item if not (isinstance(one, list) and not one)), 0)
        )
    if isinstance(item, (Tensor, range, numbers.Complex)):
        return True
    return getattr(getattr(item, "dtype", None), "kind", "O") in "biufc"


def _same_for_all(facts: list[Any], verb: str) -> Any:
    for at, fact in enumerate(facts):
        if fact != facts[0]:
            raise ValueError(f"sample 0 {verb} {facts[0]} but sample {at} {verb} {fact}")
    return facts[0]


def _jagged(sequences: list[Any], dtype: torch.dtype | None, dims: Any) -> Any:
    """Ragged in `dims`, or else in the dims that differ."""
    if any(isinstance(sequence, JaggedTensor) for sequence in sequences):
        return as_nested_tensor(sequences, dtype, jagged_dim=dims)
    if not _are_lists(sequences):
        return as_nested_tensor(_alike(sequences, dtype, dims), jagged_dim=dims)
    if dims is None or dims == 1:
        with contextlib.suppress(ValueError, RuntimeError):  # the elements differ in shape
            values = _end_to_end(sequences, dtype)
            return nested_tensor_from_jagged(values, lengths=[*map(len, sequences)])
    batch = as_nested_tensor(sequences, dtype, jagged_dim=dims)
    return batch if dtype or batch.numel() else batch.long()


def _are_lists(sequences: list[Any]) -> bool:
    return all(isinstance(sequence, (list, range)) for sequence in sequences)


def _end_to_end(sequences: list[Any], dtype: torch.dtype | None) -> Tensor:
    if _are_lists(sequences):
        # Converted together, so that an empty list takes the others' dtype and shape.
        elements = [*itertools.chain(*sequences)]
        if elements and getattr(elements[0], "ndim", None):
            return torch.stack([_as_tensor(element, dtype) for element in elements])
        values = checked_tensor(elements, dtype)
        return values if dtype or values.numel() else values.long()
    tensors = _alike(sequences, dtype, 1)
    _same_for_all([list(tensor.shape[1:]) for tensor in tensors], "has elements of shape")
    return torch.cat(tensors)


def _alike(sequences: list[Any], dtype: torch.dtype | None, dims: Any) -> list[Tensor]:
    """An empty sample says nothing about the dtype, nor `torch.tensor([])` about the shape."""
    tensors = [_as_tensor(sequence, dtype) for sequence in sequences]
    shaped = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors
    model = next((tensor for tensor in shaped if tensor.numel()), shaped[0])
    if len(shaped) < len(tensors):
        sizes = as_nested_tensor([t.to("meta", model.dtype) for t in shaped], jagged_dim=dims).shape
        blank = model.new_empty([size if isinstance(size, int) else 0 for size in sizes[1:]])
        tensors = [blank if tensor.shape == (0,) else tensor for tensor in tensors]
    tensors = [tensor if tensor.numel() else tensor.to(model.dtype) for tensor in tensors]
    _same_for_all([tensor.dtype for tensor in tensors], "has")
    return tensors


def _as_tensor(sequence: Any, dtype: torch.dtype | None) -> Tensor:
    flags = getattr(sequence, "flags", None)
    if flags is not None and (not flags.writeable or min(sequence.strides, default=0) < 0):
        sequence = sequence.copy()  # PyTorch refuses read-only and reversed arrays
    return checked_tensor(sequence, dtype)
