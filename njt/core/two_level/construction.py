"""The constructors' side of two levels."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.core.tensor import JaggedTensor
from njt.core.two_level.outer import outer_for
from njt.core.two_level.tensor import TwoLevelTensor

_TOO_DEEP = "a batch can have two levels at most"


def from_inner_batch(
    inner: Any, offsets: Any, lengths: Any, least: int | None = None, most: int | None = None
) -> Any:
    """The documents that `offsets` and `lengths` cut from the sequences of `inner`."""
    if isinstance(inner, TwoLevelTensor):
        raise ValueError(_TOO_DEEP)
    x = TwoLevelTensor(outer_for(inner, offsets, lengths, least, most), inner)
    count = _count(offsets) - 1 if lengths is None else _count(lengths)
    return x if x._outer.size(0) == count else x[1::2]


def _count(indices: Any) -> int:
    return indices.shape[0] if isinstance(indices, Tensor) else len(indices)  # len fixes a symbol


def are_documents(items: list[Any], dims: list[int]) -> bool:
    """Whether these need two levels, or are lists whose first two dims `dims` names as ragged."""
    if items and isinstance(items[0], TwoLevelTensor):
        raise ValueError(_TOO_DEEP)
    if not items or not all(isinstance(item, (list, tuple, JaggedTensor)) for item in items):
        return False
    if any(isinstance(item, JaggedTensor) for item in items):
        return True
    first = next((item[0] for item in items if item), None)
    if first is None:
        return sorted(dims) == [1, 2]
    if not _is_sequence(first) or (dims and not (len(dims) == 2 and 1 in dims)):
        return False
    if isinstance(first, Tensor) or 2 in dims:
        return True
    sequences = [*itertools.chain(*items)]
    try:
        if len(set(map(len, sequences))) == 1:
            return False
    except TypeError:
        return False  # numbers among the lists, which the caller reports
    return len(set(map(len, items))) > 1 or any(len(set(map(len, item))) > 1 for item in items)


def _is_sequence(item: Any) -> bool:
    return isinstance(item, (list, tuple, range)) or getattr(item, "ndim", 0) > 0


def from_documents(
    documents: list[Any], dims: list[int], join: Callable[[list[Any], list[int]], Any]
) -> Any:
    """`join(sequences, dims)` makes an ordinary batch."""
    if dims and not (len(dims) == 2 and dims.count(1) == 1):
        raise ValueError(f"with two levels, jagged_dim must be 1 and an inner dim, got {dims}")
    inner_dims = [dim - (dim > 0) for dim in dims if dim != 1]
    inner = join([*itertools.chain(*documents)], inner_dims or _own_dims(documents))
    return from_inner_batch(inner, None, torch.tensor([*map(len, documents)], device="cpu"))


def _own_dims(documents: list[Any]) -> list[int]:
    """The ragged dims of documents that are batches."""
    batch = next((item for item in documents if isinstance(item, JaggedTensor)), None)
    return [] if batch is None else sorted(batch._layout.dims)
