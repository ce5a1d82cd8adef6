"""The constructors' side of two levels."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.core.structure.nested_int import is_ragged_size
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
    documents: list[Any], dtype: Any, device: Any, dims: list[int], join: Callable[..., Any]
) -> Any:
    """`join(sequences, dtype, device, dims)` makes an ordinary batch."""
    if dims and not (len(dims) == 2 and dims.count(1) == 1):
        raise ValueError(f"with two levels, jagged_dim must be 1 and an inner dim, got {dims}")
    inner_dims = [dim - (dim > 0) for dim in dims if dim != 1]
    if all(isinstance(document, JaggedTensor) for document in documents):
        inner = _joined([d.to(device=device, dtype=dtype) for d in documents], inner_dims)
    else:
        inner = join([*itertools.chain(*documents)], dtype, device, inner_dims)
    return from_inner_batch(inner, None, torch.tensor([*map(len, documents)], device="cpu"))


def _joined(documents: list[JaggedTensor], dims: list[int]) -> Tensor:
    """Joins the documents. An empty one has no effect on the result's form."""
    filled = [(at, one) for at, one in enumerate(documents) if len(one)] or [(0, documents[0])]
    first, model = filled[0]
    for at, document in filled:
        if document.dtype != model.dtype:
            raise ValueError(
                f"the documents must have one dtype, but document {first} has {model.dtype} and "
                f"document {at} has {document.dtype}"
            )
    if dims and not is_ragged_size(model.size(dims[0])):
        raise ValueError("jagged_dim names a dim in which the documents are not ragged")
    return torch.cat([document for _, document in filled])
