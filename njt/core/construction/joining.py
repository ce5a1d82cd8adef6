"""A batch from a list of tensors, arrays or lists."""

import functools
import itertools
import sys
from array import array
from collections.abc import Sequence, Sized
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt._torch.functorch import outside_transforms
from njt._torch.symbolic import is_traced
from njt.core.autograd.link import to_packed
from njt.core.compile.graph_op import graph_op
from njt.core.construction.arguments import check_dense, ragged_dims
from njt.core.construction.dense import from_jagged
from njt.core.construction.lists import are_alike_arrays, checked_tensor, plain_row
from njt.core.construction.trusted import from_values, join
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import guard_or_false
from njt.core.tensor import JaggedTensor
from njt.core.two_level.construction import are_documents, from_documents
from njt.kernels.common.streams import upload

_MOST_PINNED_BYTES = 1 << 28  # PyTorch keeps the pinned memory that it has once allocated


def from_sequences(
    sequences: Any, dtype: torch.dtype | None, device: Any, dims: list[int]
) -> JaggedTensor:
    if isinstance(sequences, Tensor):
        raise TypeError("expected a list of sequences; for a tensor, use njt.as_nested_tensor")
    sequences = list(sequences)
    if sequences and not (isinstance(sequences[0], Tensor) or torch.compiler.is_dynamo_compiling()):
        if device is None and dims in ([], [1]) and are_alike_arrays(sequences):
            values = torch.as_tensor(sys.modules["numpy"].concatenate(sequences), dtype=dtype)
            return _with_lengths_of(sequences, values.contiguous())
        sequences = [row if type(row) is list else plain_row(row) for row in sequences]
    if are_documents(sequences, dims):
        return from_documents(sequences, dtype, device, dims, from_sequences)
    if not sequences and dims not in ([], [1], [-1]):
        raise ValueError("an empty list does not say how many dims the batch has")
    if device is not None and _leave_the_host(sequences, torch.device(device)):
        return _uploaded(from_sequences(sequences, dtype, "cpu", dims), torch.device(device))
    if not sequences or not isinstance(sequences[0], Tensor) or dtype or device is not None:
        are_lists = all(isinstance(sequence, (list, tuple, range)) for sequence in sequences)
        if are_lists and (dims in ([], [1]) or not sequences):
            x = _from_python_lists(sequences, dtype, device)
            if x is not None:
                return x
        tensors = [_as_tensor(sequence, dtype, device) for sequence in sequences]
        is_loose = are_lists or _only_empty_lists_differ(sequences, tensors)
        sequences = _made_alike(tensors, dims) if is_loose else tensors
    return _from_tensors_along(sequences, dims) if dims else _from_tensors(sequences)


def _leave_the_host(sequences: Sequence[object], device: torch.device) -> bool:
    """Whether all tensors must go from the host to a device. They are then copied together."""
    if device.type == "cpu" or torch.compiler.is_dynamo_compiling():
        return False
    tensors = [sequence for sequence in sequences if isinstance(sequence, Tensor)]
    return all(tensor.is_cpu and not is_traced(tensor) for tensor in tensors)


def _uploaded(x: JaggedTensor, device: torch.device) -> JaggedTensor:
    data, layout = to_packed(x)
    data = upload(data, device) if data.nbytes <= _MOST_PINNED_BYTES else data.to(device)
    return from_values(data.squeeze(0), layout.to(data.device))


def _only_empty_lists_differ(rows: Sequence[object], tensors: list[Tensor]) -> bool:
    if list not in [*map(type, rows)]:
        return False
    typed = [t.dtype for t, row in zip(tensors, rows) if type(row) is not list or row]
    return len(typed) < len(rows) and len(set(typed)) == 1


def _made_alike(tensors: list[Tensor], dims: list[int]) -> list[Tensor]:
    """Tensors that were lists take one dtype. An empty list also takes the dims that it lacks."""
    filled = [tensor for tensor in tensors if tensor.numel()] or tensors
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in filled])
    shape = max((tensor.shape for tensor in tensors), key=len)
    ragged = ragged_dims(dims, len(shape) + 1)
    lacking = [0 if dim in ragged else size for dim, size in enumerate(shape, 1)]
    return [(t if t.numel() else t.view(*t.shape, *lacking[t.ndim :])).to(dtype) for t in tensors]


def _as_tensor(sequence: Any, dtype: torch.dtype | None, device: Any) -> Tensor:
    if isinstance(sequence, Tensor):
        return sequence.to(device=device, dtype=dtype)
    if hasattr(sequence, "strides"):
        sequence = sequence.copy()  # NumPy's may be read-only or reversed, which PyTorch refuses
    return checked_tensor(sequence, dtype, device)


def _from_python_lists(lists: list[Any], dtype: torch.dtype | None, device: Any) -> Any:
    """Converts the lists together, so that an empty one takes the others' dtype and shape."""
    try:
        values = checked_tensor([*itertools.chain(*lists)], dtype, device)
    except ValueError:
        return None  # they differ in a later dim
    return _with_lengths_of(lists, values)


def _with_lengths_of(sequences: Sequence[Sized], values: Tensor) -> JaggedTensor:
    offsets = torch.tensor([0, *itertools.accumulate(map(len, sequences))], device="cpu")
    return from_jagged(values, offsets, None, 1, None, None)


def _join_tensors(tensors: list[Tensor], dims: Sequence[int] = ()) -> JaggedTensor:
    x = _join_along_first_dim(tensors) if list(dims) in ([], [1]) else None
    if x is not None:
        return x
    tensors = [_as_tensor(tensor, None, None) for tensor in tensors]
    _check_alike(tensors)
    return from_values(*join(tensors, _differing_dims(tensors, dims)))


def _join_along_first_dim(tensors: list[Tensor]) -> JaggedTensor | None:
    """The usual case, with no Python loop. None if anything is unusual."""
    if type(tensors[0]) is not Tensor:
        return None
    try:
        dtypes = set(map(attrgetter("dtype"), tensors))
        values = torch.cat(tensors)
        sizes = array("q", map(Tensor.numel, tensors))
    except (AttributeError, RuntimeError, TypeError):
        return None
    width = values.shape[1:].numel() if type(values) is Tensor and not values.is_nested else 0
    if len(dtypes) > 1 or not width:
        return None
    with outside_transforms():
        offsets = F.pad(torch.frombuffer(sizes, dtype=torch.int64).cumsum(0), (1, 0))
        ragged = Ragged(offsets if width == 1 else offsets // width, values.shape[0])
    return from_values(values, Layout(ragged.to(values.device), 1))


def _check_alike(tensors: list[Tensor]) -> None:
    first = tensors[0]
    for at, tensor in enumerate(tensors):
        check_dense(f"sequence {at}", tensor)
        if tensor.ndim == 0:
            raise ValueError(f"each sequence needs at least one dim, but sequence {at} has none")
        for field in ("dtype", "device", "ndim"):
            if getattr(tensor, field) != getattr(first, field):
                raise ValueError(
                    f"the sequences must have one {field}, but sequence 0 has "
                    f"{getattr(first, field)} and sequence {at} has {getattr(tensor, field)}"
                )


def _differing_dims(tensors: list[Tensor], named: Sequence[int]) -> list[int]:
    """The ragged dims of the batch: those named, or else those in which the sizes differ."""
    first = tensors[0]
    found = ragged_dims(named, first.ndim + 1)
    # Dim 1 comes last, and only if it matters: a graph that compared it would depend on lengths.
    for dim in (*range(2, first.ndim + 1), 1):
        if dim in found or (dim == 1 and not found):
            continue
        for at, tensor in enumerate(tensors):
            if guard_or_false(tensor.shape[dim - 1] != first.shape[dim - 1]):
                if named or len(found) == 2:
                    allowed = f"only in dims {found}" if named else "in two dims at most"
                    raise ValueError(
                        f"the sequences may differ {allowed}, but they also differ in dim {dim} of "
                        f"the batch: sequence 0 has shape {list(first.shape)} and sequence {at} "
                        f"has {list(tensor.shape)}"
                    )
                found.append(dim)
                break
    return sorted(found) or [1]


_from_tensors = graph_op("jagged_from_list(Tensor[] tensors) -> Tensor", _join_tensors)
_from_tensors_along = graph_op(
    "jagged_from_list_along(Tensor[] tensors, int[] dims) -> Tensor", _join_tensors
)
