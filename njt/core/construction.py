"""The public constructors."""

import functools
import itertools
from array import array
from collections.abc import Sequence
from operator import attrgetter, index
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt._torch.functorch import forward_ad_is_active, outside_transforms
from njt._torch.symbolic import is_traced
from njt._torch.tensors import torch_nested_ragged_dim
from njt.core.autograd import as_view, wrap
from njt.core.compile.graph_op import graph_op
from njt.core.errors import public
from njt.core.lists import checked_tensor
from njt.core.structure import validation
from njt.core.structure.grid import Grid
from njt.core.structure.layout import Gaps, Layout
from njt.core.structure.nested_int import is_ragged_size
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false, read_size, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.two_level.construction import are_documents, from_documents, from_inner_batch
from njt.core.two_level.tensor import TwoLevelTensor
from njt.kernels import padding
from njt.kernels.streams import upload


@public
def nested_tensor(
    tensor_list: Sequence[Any],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    jagged_dim: int | Sequence[int] | None = None,
) -> JaggedTensor:
    """Copy tensors, arrays or lists into a new batch, with no autograd history.

    `jagged_dim` names the ragged dim, or two, by their places in the result: `(2, 3)` for
    `(C, H, W)` images. By default they are the dims whose sizes differ, or dim 1 if none does.
    Lists of sequences that differ in number and in length give a `TwoLevelTensor`, as they always
    do with `jagged_dim=(1, 2)`.
    """
    _check_layout(layout)
    with torch.no_grad():
        x: Any = _from_sequences(tensor_list, dtype, device, _named_dims(jagged_dim))
    if forward_ad_is_active():
        x = x.detach()
    if pin_memory:
        x = x.pin_memory()
    return x.requires_grad_() if requires_grad else x


@public
def as_nested_tensor(
    ts: Any,
    dtype: torch.dtype | None = None,
    device: Any = None,
    layout: torch.layout | None = None,
    *,
    jagged_dim: int | Sequence[int] | None = None,
) -> JaggedTensor:
    """A batch that gradients flow through, from a list of tensors or a dense `(B, L, ...)` one.

    `jagged_dim` is as in `nested_tensor`. A batch that is jagged already must agree with it.
    """
    _check_layout(layout)
    dims = _named_dims(jagged_dim)
    if not isinstance(ts, (Tensor, TwoLevelTensor)):
        return _from_sequences(ts, dtype, device, dims)
    if ts.is_nested and ts.layout is not torch.jagged:
        return _from_sequences(ts.unbind(), dtype, device, dims)
    if isinstance(ts, Tensor) and ts.is_nested:
        ts = from_torch(ts)
    if not isinstance(ts, (JaggedTensor, TwoLevelTensor)):
        ts = _from_dense_along(ts, dims) if dims else _from_dense(ts)
    elif dims:
        _require_ragged_in(ts, dims)
    return ts.to(device=device, dtype=dtype)


@public
def nested_tensor_from_jagged(
    values: Any,
    offsets: Any = None,
    lengths: Any = None,
    jagged_dim: int | None = None,
    min_seqlen: int | None = None,
    max_seqlen: int | None = None,
) -> JaggedTensor:
    """A batch that is a view of `values`, which holds the sequences end to end.

    Args:
        values: The packed sequences. They run along its dim `jagged_dim - 1`. If this is itself a
            batch, its sequences are grouped into the documents of a `TwoLevelTensor`.
        offsets: Where each sequence starts, and last an end. They are checked and copied.
        lengths: Each sequence's length. Rows that no sequence covers are gaps.
        jagged_dim: The place of the ragged dim in the result: 1 unless given.
        min_seqlen, max_seqlen: Bounds on the lengths, which are checked. With `max_seqlen`,
            offsets on a GPU are checked there, with no read-back, and must span `values`.
    """
    if torch.compiler.is_dynamo_compiling():
        offsets, lengths = _optional_tensor(offsets), _optional_tensor(lengths)
    if isinstance(values, (JaggedTensor, TwoLevelTensor)):
        if jagged_dim not in (None, 1):
            raise ValueError(f"with jagged values, jagged_dim must be 1, got {jagged_dim}")
        return from_inner_batch(values, offsets, lengths, min_seqlen, max_seqlen)
    if not isinstance(values, Tensor):
        values = checked_tensor(values)
    dim = 1 if jagged_dim is None else jagged_dim
    return _from_jagged(values, offsets, lengths, dim, min_seqlen, max_seqlen)


@public
def narrow(
    tensor: Tensor, dim: int, start: Any, length: Any, layout: torch.layout | None = None
) -> JaggedTensor:
    """From each row of a batch, the `length` elements along `dim` that begin at `start`.

    `start` and `length` are ints or one int per row, and a negative start counts from the row's
    end. Of a jagged batch, `dim` is a ragged dim and the result is a view with gaps. So it is of a
    dense one, if the batch dim and `dim` can merge without a copy, as for dim 1 of a contiguous
    tensor.
    """
    _check_layout(layout)
    return _narrow(tensor, dim, _per_row(start, tensor), _per_row(length, tensor))


@public
def masked_select(tensor: Tensor, mask: Tensor) -> JaggedTensor:
    """The elements of a dense tensor where `mask` is True: one sequence per row of its last dim."""
    _check_dense("tensor", tensor)
    if mask.dtype is not torch.bool:
        raise TypeError(f"mask must be boolean, got {mask.dtype}")
    if tensor.ndim == 0:
        raise ValueError("tensor must have at least one dim")
    rows = tensor.unsqueeze(0).flatten(0, -2)
    return _from_mask(rows, mask.expand(tensor.shape).reshape(rows.shape), 1)


@public
def from_padded(
    padded: Tensor, lengths: Any = None, mask: Tensor | None = None, *, jagged_dim: int = 1
) -> JaggedTensor:
    """Copy the real elements out of a padded batch. Gradients flow through.

    Give either each sequence's length, or a `(B, L)` mask that is true or 1 on real elements. The
    mask may have any pattern, such as that of left padding. `jagged_dim` is the padded dim.
    """
    _check_dense("padded", padded)
    if (lengths is None) == (mask is None):
        raise ValueError("give either lengths or mask")
    if mask is not None:
        return _from_mask(padded, _optional_tensor(mask), jagged_dim)
    if torch.compiler.is_dynamo_compiling():
        lengths = _optional_tensor(lengths)
    return _from_lengths(padded, lengths, jagged_dim)


@public
def from_torch(nested: Tensor) -> JaggedTensor:
    """The batch that a `torch.nested` tensor holds. With the jagged layout, a view of it."""
    if not (isinstance(nested, Tensor) and nested.is_nested):
        raise TypeError("expected a torch.nested tensor")
    if nested.layout is not torch.jagged:
        return _from_sequences(nested.unbind(), None, None, [])
    source: Any = nested
    dim = torch_nested_ragged_dim(nested)
    return _from_jagged(source.values(), source.offsets(), source.lengths(), dim, None, None)


def _check_layout(layout: torch.layout | None) -> None:
    if layout is not None and layout is not torch.jagged:
        raise ValueError(f"layout must be torch.jagged or None, got {layout}")


def _check_dense(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor) or isinstance(tensor, JaggedTensor) or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got the layout {tensor.layout}")


def _optional_tensor(indices: Any) -> Any:
    return indices if indices is None or isinstance(indices, Tensor) else torch.as_tensor(indices)


def _per_row(indices: Any, tensor: Tensor) -> Tensor:
    if isinstance(indices, (list, tuple)) and not indices:
        return torch.zeros(0, dtype=torch.int64)
    return indices if isinstance(indices, Tensor) else torch.tensor(indices)


def _padded_dim(dim: int, tensor: Tensor) -> int:
    if tensor.ndim < 2 or wrap_dim(dim, tensor.ndim) == 0:
        raise ValueError("the sequences must run along a dim that follows the batch dim")
    return wrap_dim(dim, tensor.ndim)


def _named_dims(jagged_dim: Any) -> list[int]:
    """A `jagged_dim` argument as a list, which is empty for None."""
    if jagged_dim is None:
        return []
    dims = list(jagged_dim) if isinstance(jagged_dim, (tuple, list)) else [jagged_dim]
    if len(dims) not in (1, 2) or any(isinstance(dim, (bool, float, str)) for dim in dims):
        raise TypeError(f"jagged_dim must be an int or a pair of ints, got {jagged_dim!r}")
    return [index(dim) for dim in dims]


def _ragged_dims(dims: Sequence[int], ndim: int) -> list[int]:
    """The named dims of a batch that has `ndim`, counted from the front and in order."""
    wrapped = sorted(dim % ndim for dim in dims)
    if not all(-ndim <= dim < ndim for dim in dims) or 0 in wrapped:
        raise ValueError(
            f"jagged_dim counts the batch dim, so it must be from 1 to {ndim - 1}, got {list(dims)}"
        )
    if len(set(wrapped)) < len(wrapped):
        raise ValueError(f"jagged_dim names dim {wrapped[0]} twice")
    return wrapped


def _require_ragged_in(x: Any, dims: list[int]) -> None:
    own = [dim for dim, size in enumerate(x.shape) if is_ragged_size(size)]
    if own != _ragged_dims(dims, x.ndim):
        raise ValueError(f"the batch is already ragged in dims {own}")


def _packed_layout(raggeds: list[Ragged], dims: list[int], total: Size) -> Layout:
    if len(dims) == 1:
        return Layout(raggeds[0], dims[0])
    return Layout.of_grid(Grid(raggeds[0], raggeds[1], total), *dims)


def from_values(values: Tensor, layout: Layout) -> JaggedTensor:
    """A view of `values`, which lack the batch dim, in a trusted layout."""
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace would bake in the lengths; use torch.export")
    if torch.is_grad_enabled():
        return wrap(values.unsqueeze(0), layout)
    # Detaching would drop a tangent, which no_grad leaves alone.
    x = wrap((values if forward_ad_is_active() else values.detach()).unsqueeze(0), layout)
    x._is_untracked_view = x._data.requires_grad
    return x


def from_rows(rows: Tensor, ragged: Ragged, dim: int = 1) -> JaggedTensor:
    """A batch ragged in `dim`, from `(total, ...)` rows such as kernels give."""
    return wrap((rows if dim == 1 else rows.movedim(0, dim - 1)).unsqueeze(0), Layout(ragged, dim))


# From a list


def _from_sequences(
    sequences: Any, dtype: torch.dtype | None, device: Any, dims: list[int]
) -> JaggedTensor:
    if isinstance(sequences, Tensor):
        raise TypeError("expected a list of sequences; for a tensor, use njt.as_nested_tensor")
    sequences = list(sequences)
    if are_documents(sequences, dims):
        return from_documents(sequences, dtype, device, dims, _from_sequences)
    if not sequences and dims not in ([], [1], [-1]):
        raise ValueError("an empty list does not say how many dims the batch has")
    if not sequences or not isinstance(sequences[0], Tensor) or dtype or device is not None:
        are_lists = all(isinstance(sequence, (list, tuple, range)) for sequence in sequences)
        if are_lists and (dims in ([], [1]) or not sequences):
            x = _from_python_lists(sequences, dtype, device)
            if x is not None:
                return x
        tensors = [_as_tensor(sequence, dtype, device) for sequence in sequences]
        sequences = _made_alike(tensors, dims) if are_lists else tensors
    return _from_tensors_along(sequences, dims) if dims else _from_tensors(sequences)


def _made_alike(tensors: list[Tensor], dims: list[int]) -> list[Tensor]:
    """Tensors that were lists take one dtype. An empty list also takes the dims that it lacks."""
    filled = [tensor for tensor in tensors if tensor.numel()] or tensors
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in filled])
    shape = max((tensor.shape for tensor in tensors), key=len)
    ragged = _ragged_dims(dims, len(shape) + 1)
    lacking = [0 if dim in ragged else size for dim, size in enumerate(shape, 1)]
    return [(t if t.numel() else t.view(*t.shape, *lacking[t.ndim :])).to(dtype) for t in tensors]


def _as_tensor(sequence: Any, dtype: torch.dtype | None, device: Any) -> Tensor:
    if isinstance(sequence, Tensor):
        return sequence.to(device=device, dtype=dtype)
    if hasattr(sequence, "strides"):
        sequence = sequence.copy()  # NumPy's may be read-only or reversed, which PyTorch refuses
    return checked_tensor(sequence, dtype, device)


def _from_python_lists(lists: list[Any], dtype: torch.dtype | None, device: Any) -> Any:
    """Converted together, so that an empty list takes the others' dtype and shape."""
    try:
        values = checked_tensor([*itertools.chain(*lists)], dtype, device)
    except ValueError:
        return None  # they differ in a later dim
    offsets = torch.tensor([0, *itertools.accumulate(map(len, lists))])
    return _from_jagged(values, offsets, None, 1, None, None)


def _join_tensors(tensors: list[Tensor], dims: Sequence[int] = ()) -> JaggedTensor:
    x = _join_along_first_dim(tensors) if list(dims) in ([], [1]) else None
    if x is not None:
        return x
    tensors = [_as_tensor(tensor, None, None) for tensor in tensors]
    _check_alike(tensors)
    return from_values(*join(tensors, _differing_dims(tensors, dims)))


def join(tensors: list[Tensor], dims: list[int]) -> tuple[Tensor, Layout]:
    """The values and the layout of a batch of `tensors` that is ragged in `dims`, which rise."""
    major = dims[0]
    if len(dims) == 1:
        values = torch.cat(tensors, major - 1)
    else:
        blocks = [t.movedim(dims[1] - 1, major).flatten(major - 1, major) for t in tensors]
        values = torch.cat(blocks, major - 1).unsqueeze(dims[1] - 1)
    raggeds = []
    for dim in dims:
        lengths = [tensor.shape[dim - 1] for tensor in tensors]
        if is_traced(values):
            vector = torch.stack([values.new_full((), n, dtype=torch.int64) for n in lengths])
        else:
            vector = torch.tensor(lengths, device="cpu")
        raggeds.append(Ragged.from_lengths(vector, sum(lengths)).to(values.device))
    return values, _packed_layout(raggeds, dims, values.shape[major - 1])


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
        _check_dense(f"sequence {at}", tensor)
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
    found = _ragged_dims(named, first.ndim + 1)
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


# From one dense tensor


def _view_of_dense(dense: Tensor, dims: Sequence[int] = (1,)) -> JaggedTensor:
    _check_dense("the batch", dense)
    _padded_dim(1 if dense.ndim > 1 else 0, dense)
    dims = _ragged_dims(dims, dense.ndim)
    where = dense.device if is_traced(dense) else torch.device("cpu")
    raggeds = [Ragged.uniform(dense.shape[0], dense.shape[d], where).to(dense.device) for d in dims]
    start, end = dims[0] - 1, dims[0] + len(dims) - 1
    values = dense.movedim([0, *dims], list(range(start, end + 1))).flatten(start, end)
    layout = _packed_layout(raggeds, dims, values.shape[start])
    return as_view(from_values(values if len(dims) == 1 else values.unsqueeze(dims[1] - 1), layout))


def _view_of_values(
    values: Tensor, offsets: Any, lengths: Any, dim: int, least: int | None, most: int | None
) -> JaggedTensor:
    _check_dense("values", values)
    if values.ndim == 0 or wrap_dim(dim, values.ndim + 1) == 0:
        raise ValueError(f"jagged_dim must be from 1 to values.ndim, {values.ndim}, got {dim}")
    dim = wrap_dim(dim, values.ndim + 1)
    rows = values.shape[dim - 1]
    ragged, gaps = validation.structure(offsets, lengths, rows, values.device, least, most)
    return as_view(from_values(values, Layout(ragged, dim, gaps)))


def _checked_windows(
    start: Tensor, length: Tensor, count: Size, room: Size | Tensor, noun: str
) -> tuple[Tensor, Tensor]:
    """The first position and the length of each row's window. A row has `room` elements."""
    start, length = (
        _one_per_sequence(name, indices.expand(count) if indices.ndim == 0 else indices, count)
        for name, indices in (("start", start), ("length", length))
    )
    if isinstance(room, Tensor):
        start, length = start.to(room.device), length.to(room.device)
    else:
        length = length.to(start.device)
        validation.check_lengths(length, room, "the rows")
    first = torch.where(start < 0, start + room, start)
    validation.require_each(
        (first >= 0) & (length >= 0) & (first <= room - length),
        f"each window must lie within its {noun}",
        lambda at: (
            f"{noun} {at} of {int(room[at]) if isinstance(room, Tensor) else room} has start "
            f"{int(start[at])} and length {int(length[at])}"
        ),
    )
    return first, length


def _windows_of_jagged(x: JaggedTensor, dim: int, start: Tensor, length: Tensor) -> Any:
    layout, dim = x._layout, wrap_dim(dim, x.ndim)
    if dim not in layout.dims or layout.sequence_first:
        raise ValueError("dim must be a ragged dim; for any other, use torch.narrow")
    whole = layout.ragged_at(dim)
    window = _checked_windows(start, length, whole.count, whole.host_lengths, "sequence")
    # A ragged size stands for one number in each sequence, and bounds a slice as such.
    return x.narrow(dim, *(Ragged.from_lengths(numbers).to(x.device).size for numbers in window))


def _windows(dense: Tensor, dim: int, start: Tensor, length: Tensor) -> JaggedTensor:
    if isinstance(dense, JaggedTensor):
        return _windows_of_jagged(dense, dim, start, length)
    _check_dense("tensor", dense)
    dim = _padded_dim(dim, dense)
    count, room = dense.shape[0], dense.shape[dim]
    first, length = _checked_windows(start, length, count, room, "row")
    offsets = torch.arange(count + 1, device=first.device) * room + F.pad(first, (0, 1))
    ragged = Ragged.from_lengths(length).to(dense.device)
    values = dense.movedim(dim, 1).flatten(0, 1).movedim(0, dim - 1)
    gaps = Gaps(ragged, offsets=offsets)
    return as_view(from_values(values, Layout(ragged, dim, gaps)))


def _one_per_sequence(name: str, indices: Any, count: Size) -> Tensor:
    indices = validation.as_indices(name, indices)
    if guard_or_false(indices.shape[0] != count):
        raise ValueError(f"{name} must hold {count} values, one per sequence, got {len(indices)}")
    return validation.readable(indices)


def _copy_by_lengths(padded: Tensor, lengths: Any, dim: int) -> JaggedTensor:
    dim = _padded_dim(dim, padded)
    lengths = _one_per_sequence("lengths", lengths, padded.shape[0])
    validation.check_lengths(lengths, padded.shape[dim], "the padded dim")
    ragged = Ragged.from_lengths(lengths).to(padded.device)
    rows = padding.from_padded(padded.movedim(dim, 1), ragged.offsets, ragged.total)
    return from_rows(rows, ragged, dim)


def _copy_by_mask(padded: Tensor, mask: Tensor, dim: int) -> JaggedTensor:
    dim = _padded_dim(dim, padded)
    if mask.is_floating_point():
        raise TypeError(f"mask must be boolean or integer, got {mask.dtype}")
    expected = (padded.shape[0], padded.shape[dim])
    if mask.shape != expected:
        raise ValueError(f"mask must have shape {list(expected)}, got {list(mask.shape)}")
    mask = validation.readable(mask != 0)
    lengths = mask.sum(1)
    ragged = Ragged.from_lengths(lengths, read_size(lengths.sum())).to(padded.device)
    # The rank of each real element finds it with no second size that depends on data.
    ranks = mask.flatten().cumsum(0)
    flat = torch.searchsorted(ranks, torch.arange(ragged.total, device=mask.device), right=True)
    rows = padded.movedim(dim, 1).flatten(0, 1).index_select(0, upload(flat, padded.device))
    return from_rows(rows, ragged, dim)


_from_tensors = graph_op("jagged_from_list(Tensor[] tensors) -> Tensor", _join_tensors)
_from_tensors_along = graph_op(
    "jagged_from_list_along(Tensor[] tensors, int[] dims) -> Tensor", _join_tensors
)
_from_dense = graph_op("jagged_from_dense(Tensor dense) -> Tensor", _view_of_dense)
_from_dense_along = graph_op(
    "jagged_from_dense_along(Tensor dense, int[] dims) -> Tensor", _view_of_dense
)
_from_jagged = graph_op(
    "jagged_from_values(Tensor values, Tensor? offsets, Tensor? lengths, int dim, SymInt? least, "
    "SymInt? most) -> Tensor",
    _view_of_values,
)
_narrow = graph_op(
    "jagged_from_windows(Tensor dense, int dim, Tensor start, Tensor length) -> Tensor",
    _windows,
)
_from_lengths = graph_op(
    "jagged_from_lengths(Tensor padded, Tensor lengths, int dim) -> Tensor", _copy_by_lengths
)
_from_mask = graph_op(
    "jagged_from_mask(Tensor padded, Tensor mask, int dim) -> Tensor", _copy_by_mask
)
