"""From a batch to its structure, to dense tensors, to lists and to `torch.nested`."""

import weakref
from typing import Any

import torch
from torch import Tensor

from njt import _torch_subclass as private
from njt.core import validation
from njt.core.bridge import stored, unpack, wrap
from njt.core.construction import public
from njt.core.layout import Layout
from njt.core.ragged import Ragged
from njt.core.rules import Op, rule
from njt.core.sizes import Size, require, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.kernels.padding import to_padded
from njt.ops.along import to_rows
from njt.ops.slicing import spaced_sequences

# torch.nested combines two batches only if they hold the same offsets object.
_offsets_given_to_torch: weakref.WeakKeyDictionary[Ragged, tuple[Tensor, int]]
_offsets_given_to_torch = weakref.WeakKeyDictionary()


def _exposed(x: JaggedTensor) -> tuple[Tensor, Layout]:
    """The data and layout that `values()` and `offsets()` describe.

    That is the storage itself, unless no offsets can describe it: after a slice with a step, or
    with two ragged dims that were swapped. Then it is a packed copy.
    """
    layout = x._layout
    if layout.grid is None and (layout.gaps is None or layout.gaps.offsets is not None):
        return stored(x), layout
    data, layout = unpack(x)
    return layout.with_major(min(layout.dims), data)


@rule("Tensor.values aten.values")
def _values(op: Op, x: JaggedTensor) -> Tensor:
    data, layout = _exposed(x)
    return data.squeeze(0) if layout.grid is None else data.squeeze((0, layout.minor_dim))


@rule("JaggedTensor.offsets")
def _offsets(_: None, x: JaggedTensor) -> Tensor:
    layout = x._layout
    if layout.gaps is not None and layout.gaps.offsets is not None:
        return layout.gaps.offsets.clone()
    offsets = layout.blocks.offsets.clone()
    validation.remember(offsets, layout.blocks)
    return offsets


def _ragged_at(x: JaggedTensor, dim: int | None) -> Ragged:
    layout = x._layout
    if dim is None and layout.grid is not None:
        raise RuntimeError(f"dims {sorted(layout.dims)} are both ragged: say which one is meant")
    dim = layout.dim if dim is None else wrap_dim(dim, x.ndim)
    if dim not in layout.dims:
        raise RuntimeError(f"dim {dim} of {list(x.shape)} is not ragged")
    return layout.ragged_at(dim)


@rule("JaggedTensor.lengths")
def _lengths(_: None, x: JaggedTensor, dim: int | None) -> Tensor:
    return _ragged_at(x, dim).lengths.clone()


@rule("JaggedTensor.max_length")
def _max_length(_: None, x: JaggedTensor, dim: int | None) -> Size:
    return _ragged_at(x, dim).max_length


@rule("JaggedTensor.positions")
def _positions(_: None, x: JaggedTensor, dim: int | None) -> Tensor:
    ragged = _ragged_at(x, dim)
    return wrap(ragged.positions.unsqueeze(0).clone(), Layout(ragged, 1))


@rule("JaggedTensor.padding_mask")
def _padding_mask(_: None, x: JaggedTensor, dim: int | None) -> Tensor:
    ragged = _ragged_at(x, dim)
    return torch.arange(ragged.max_length, device=x.device) < ragged.lengths.unsqueeze(1)


def sequences(x: JaggedTensor) -> tuple[Tensor, ...]:
    """Each sequence as a dense view of `x`, without the batch dim."""
    layout, dim = x._layout, x._layout.dim - 1
    if layout.gaps is not None and layout.gaps.offsets is not None and not layout.ragged.traced:
        return _sequences_between_gaps(stored(x).squeeze(0), layout)
    if layout.gaps is not None and not layout.ragged.traced:
        return spaced_sequences(stored(x), layout)
    if layout.gaps is not None:
        # A graph may return several views of one tensor only if each comes from an unbind or split.
        return tuple(x.select(0, at)[None].unbind()[0] for at in range(layout.ragged.count))
    data = stored(x)
    if layout.grid is None:
        return data.squeeze(0).split_with_sizes(layout.ragged.length_list(), dim)
    shapes = list(zip(layout.grid.major.length_list(), layout.grid.minor.length_list()))
    blocks = data.squeeze(0).split_with_sizes([rows * columns for rows, columns in shapes], dim)
    # Splitting the cells puts the minor dim next to the major one; it belongs at the dim of size 1.
    place = layout.minor_dim - 1 + (layout.minor_dim > layout.dim)
    return tuple(
        block.unflatten(dim, shape).transpose(dim + 1, place).squeeze(dim + 1)
        for block, shape in zip(blocks, shapes)
    )


def _sequences_between_gaps(values: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    """One split, not a slice each: the gradient of each slice would be as large as the buffer."""
    assert layout.gaps is not None and layout.gaps.offsets is not None
    with private.outside_transforms():
        starts = layout.gaps.offsets.tolist()
    sizes, end = [], 0
    for start, length in zip(starts, layout.ragged.length_list()):
        sizes += [start - end, length]
        end = start + length
    dim = layout.dim - 1
    return values.split_with_sizes([*sizes, values.shape[dim] - end], dim)[1::2]


@rule("__iter__")
def _iterate(op: Op, x: JaggedTensor) -> Any:
    return iter(sequences(x))


@rule("tolist")
def _tolist(op: Op, x: JaggedTensor) -> list[Any]:
    return [sequence.tolist() for sequence in sequences(x.detach().cpu())]  # type: ignore[arg-type]


@rule("item __bool__ __int__ __float__ __complex__ is_nonzero _local_scalar_dense")
def _only_element(op: Op, x: JaggedTensor) -> Any:
    return op(unpack(x)[0])


@rule("numpy __array__ __dlpack__")
def _no_array(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    raise TypeError("an array cannot be ragged: convert values(), unbind() or to_padded_tensor()")


@public
def to_padded_tensor(input: Tensor, padding: Any = 0, output_size: Any = None) -> Tensor:
    """A dense copy of a batch, padded to its longest sequence or to `output_size`.

    `output_size` is a whole shape. It may be larger in any dim, and never cuts a sequence.
    """
    if not isinstance(input, JaggedTensor):
        raise TypeError("expected a jagged tensor")
    return input.to_padded_tensor(padding, output_size)


@rule("to_padded_tensor")
def _to_padded(op: Op, x: JaggedTensor, padding: Any = 0, output_size: Any = None) -> Tensor:
    data, layout = unpack(x)
    natural = [layout.ragged.count, *data.shape[1:]]
    if output_size is not None and len(output_size) != x.ndim:
        raise RuntimeError(f"output_size must have {x.ndim} sizes")
    for dim in layout.dims:
        ragged = layout.ragged_at(dim)
        if output_size is None:
            natural[dim] = ragged.max_length
        else:
            natural[dim] = room = output_size[dim]
            ragged.require(lambda lengths, room=room: lengths <= room, "output_size must hold all")  # type: ignore[misc]
    rows, dim = to_rows(data, layout.dim), layout.dim
    if layout.grid is not None:
        minor = layout.minor_dim - (layout.minor_dim > dim)
        lines = to_padded(rows, layout.grid.lines.offsets, natural[layout.minor_dim], padding)
        rows = lines.transpose(1, minor + 1).squeeze(1)
    padded = to_padded(rows, layout.ragged.offsets, natural[dim], padding).movedim(1, dim)
    if output_size is None:
        return padded.contiguous()
    extra = [wanted - size for wanted, size in zip(output_size, natural)]
    for size in extra:
        require(size >= 0, lambda: f"output_size must be at least {natural}")
    if all(isinstance(size, int) and size == 0 for size in extra):
        return padded.contiguous()
    widths = [width for size in reversed(extra) for width in (0, size)]
    return torch.constant_pad_nd(padded, widths, padding).contiguous()


@rule("JaggedTensor.to_torch")
def _to_torch(_: None, x: JaggedTensor) -> Tensor:
    data, layout = _exposed(x)
    if layout.grid is not None:
        raise RuntimeError("torch.nested cannot hold two ragged dims")
    ragged, lengths = layout.ragged, None
    if layout.gaps is not None:
        offsets, lengths = x.offsets(), x.lengths()
    else:
        offsets, version = _offsets_given_to_torch.get(ragged, (None, None))  # type: ignore[assignment]
        if offsets is None or offsets.is_inference() or private.version(offsets) != version:
            offsets = ragged.offsets.clone()
            _offsets_given_to_torch[ragged] = offsets, private.version(offsets)
    if ragged.traced:
        return private.torch_nested_in_a_graph(data.squeeze(0), offsets, lengths, layout.dim)
    bounds = (ragged.min_length, ragged.max_length) if ragged.is_on_host and ragged.count else ()
    return torch.nested.nested_tensor_from_jagged(
        data.squeeze(0), offsets, lengths, layout.dim, *bounds
    )
