"""`to`, `clone` and `contiguous`, and conversions to dense tensors, lists and `torch.nested`."""

import contextlib
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from njt._torch import dynamo
from njt._torch.autograd import version_of
from njt._torch.functorch import outside_transforms
from njt._torch.symbolic import is_known_contiguous
from njt._torch.tensors import torch_nested_in_a_graph
from njt.core.autograd.link import buffer_of, standard_form, to_packed, wrap
from njt.core.autograd.versions import watch_for_changes
from njt.core.errors import public
from njt.core.rules import Op, rule
from njt.core.structure.checks import after_checks
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import require
from njt.core.tensor import JaggedTensor
from njt.core.two_level.tensor import TwoLevelTensor
from njt.core.views.copied_views import copied_view
from njt.core.views.dense_views import dense_view
from njt.kernels.padding import to_padded
from njt.ops.common.dims import packed_to_rows
from njt.ops.common.sequences import sequences
from njt.ops.common.tensor_options import as_template, drop_jagged_layout

# torch.nested combines two batches only if they hold the same offsets object.
_offsets_given_to_torch: weakref.WeakKeyDictionary[Ragged, tuple[Tensor, int]]
_offsets_given_to_torch = weakref.WeakKeyDictionary()


def _is_its_own_buffer(layout: Layout) -> bool:
    """Whether `values()` is the storage. It is not after a slice, or a swap of two ragged dims."""
    return layout.dim == min(layout.dims) and (layout.gaps is None or layout.gaps.are_the_user_s)


def _overlaps_itself(x: JaggedTensor) -> bool:
    """The gaps between the windows of a `(B, H, L, D)` cache lie over the other heads."""
    data, dim = x._data, x._layout.dim
    if x._layout.ragged.traced or data.is_contiguous() or x._layout.gaps is None:
        return False
    step, extent = data.stride(dim), data.stride(dim) * (data.shape[dim] - 1)
    return any(
        size > 1 and step < stride <= extent for size, stride in zip(data.shape, data.stride())
    )


def _without_overlap(x: JaggedTensor) -> JaggedTensor:
    return wrap(buffer_of(x).clone(memory_format=torch.contiguous_format), x._layout)


@rule("Tensor.values aten.values")
def _values(op: Op, x: JaggedTensor) -> Tensor:
    if x._layout.is_plain:
        return _as_values(buffer_of(x), x._layout)
    take = standard_form
    if _is_its_own_buffer(x._layout):
        if not _overlaps_itself(x):
            return _as_values(buffer_of(x), x._layout)
        take = _without_overlap
    copy = copied_view(x, take, JaggedTensor.copy_)  # type: ignore[arg-type]
    return dense_view(_as_values(buffer_of(copy), copy._layout), copy)


def _as_values(data: Tensor, layout: Layout) -> Tensor:
    return data.squeeze(0) if layout.grid is None else data.squeeze((0, layout.minor_dim))


@rule("__iter__")
def _iterate(op: Op, x: JaggedTensor) -> Any:
    return iter(sequences(x))


@rule("tolist")
def _tolist(op: Op, x: JaggedTensor) -> list[Any]:
    if x._layout.dims == (1,) and not x._layout.ragged.traced:
        rows, offsets = to_packed(x)[0].tolist()[0], x._layout.ragged.host_offsets.tolist()
        return [rows[start:end] for start, end in itertools.pairwise(offsets)]
    return [sequence.tolist() for sequence in sequences(x.detach().cpu())]  # type: ignore[arg-type]


@rule("item __bool__ __int__ __float__ __complex__ is_nonzero _local_scalar_dense")
def _only_element(op: Op, x: JaggedTensor) -> Any:
    return op(to_packed(x)[0])


@rule("numpy __array__ __dlpack__")
def _no_array(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    raise TypeError("an array cannot be ragged: convert packed(), unbind() or to_padded_tensor()")


@public
def to_padded_tensor(input: Tensor, padding: Any = 0, output_size: Any = None) -> Tensor:
    """Copy a batch into a dense tensor, padded to its longest sequence or to `output_size`.

    `output_size` is a whole shape. It may be larger than the batch in any dim. If it would cut a
    sequence, the call raises.

    Examples:
        >>> njt.to_padded_tensor(njt.nested_tensor([[7, 8], [5]]), 0, output_size=(2, 3)).tolist()
        [[7, 8, 0], [5, 0, 0]]
    """
    if not isinstance(input, (JaggedTensor, TwoLevelTensor)):
        raise TypeError("expected a jagged tensor")
    return input.to_padded_tensor(padding, output_size)


@rule("to_padded_tensor")
def _to_padded(op: Op, x: JaggedTensor, padding: Any = 0, output_size: Any = None) -> Tensor:
    data, layout = to_packed(x)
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
    rows, dim = packed_to_rows(data, layout.dim), layout.dim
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
def _to_torch(op: Op, x: JaggedTensor) -> Tensor:
    if x._layout.grid is not None:
        raise RuntimeError("torch.nested cannot hold two ragged dims")
    watch_for_changes(x)
    is_a_view = _is_its_own_buffer(x._layout) and not _overlaps_itself(x)
    data, layout = (buffer_of(x), x._layout) if is_a_view else to_packed(x)
    ragged, lengths = layout.ragged, None
    if layout.gaps is not None:
        offsets, lengths = x.offsets(), x.lengths()
    else:
        offsets, version = _offsets_given_to_torch.get(ragged, (None, None))  # type: ignore[assignment]
        if offsets is None or offsets.is_inference() or version_of(offsets) != version:
            # Hidden from selective checkpointing, whose second run would skip it.
            with contextlib.nullcontext() if ragged.traced else outside_transforms():
                offsets = ragged.offsets.clone()
            _offsets_given_to_torch[ragged] = offsets, version_of(offsets)
    if ragged.traced:
        return torch_nested_in_a_graph(data.squeeze(0), offsets, lengths, layout.dim)
    bounds = (ragged.min_length, ragged.max_length) if ragged.is_on_host and ragged.count else ()
    return torch.nested.nested_tensor_from_jagged(
        data.squeeze(0), offsets, lengths, layout.dim, *bounds
    )


@rule(
    "to _to_copy type_as Tensor.type clone pin_memory _pin_memory",
    "Tensor.cpu Tensor.cuda Tensor.xpu",
    *(f"Tensor.{name}" for name in "float double half bfloat16 cfloat cdouble chalf".split()),
    *(f"Tensor.{name}" for name in ["long", "int", "short", "char", "byte", "bool"]),
)
def _convert(op: Op, x: Tensor, *args: Any, **options: Any) -> Any:
    args = tuple(map(as_template, args))
    if options:
        drop_jagged_layout(options)
        options = {key: as_template(value) for key, value in options.items()}
    if not isinstance(x, JaggedTensor):
        return op(x, *args, **options)
    if x._layout.gaps is not None and x._layout.gaps.traced and dynamo.aot_is_cloning_an_input():
        return wrap(buffer_of(x).clone(), x._layout)
    data, layout = to_packed(x)
    result = op(data, *args, **options)
    if result is data:
        return x
    if isinstance(result, str):
        return result
    layout = layout.to(result.device)
    return wrap(result, _as_asked(layout, options.get("memory_format")))


@rule("contiguous")
def _contiguous(op: Op, x: JaggedTensor, memory_format: Any = torch.contiguous_format) -> Tensor:
    if x._copied_view is not None and x._copied_view.is_expanded:
        return x.clone(memory_format=memory_format)
    if x.is_contiguous(memory_format=memory_format):
        return x.clone() if _undoes_njt_s_order(x) else x
    data, layout = to_packed(x)
    data, layout = layout.with_major(min(layout.dims), data)
    return wrap(data.contiguous(memory_format=memory_format), _as_asked(layout, memory_format))


def _as_asked(layout: Layout, memory_format: object) -> Layout:
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        layout = layout.with_gaps(None)  # a copy, since other batches share this one
        layout.keeps_dense_strides = True
    return layout


def _undoes_njt_s_order(x: JaggedTensor) -> bool:
    """Whether `x` is contiguous only because njt stored its base in another order than dense ops.

    So it is with a convolution's result after a permute. A base that is gone shows no difference.
    """
    base = x._views[0]() if x._is_a_view and x._views else None
    if base is None or base._is_a_view or base._layout.keeps_dense_strides:
        return False
    if base.ndim - 1 not in base._layout.dims:  # as in attention, where dense kernels do the same
        return False
    is_moved = x._layout.dims != base._layout.dims and x._layout.keeps_dense_strides
    return is_moved and not is_known_contiguous(base._data, torch.contiguous_format)


@rule("JaggedTensor.packed")
def _packed(op: Op, x: JaggedTensor) -> tuple[Tensor, Tensor]:
    without_gaps: Any = standard_form(x)
    watch_for_changes(without_gaps)
    values = _as_values(buffer_of(without_gaps), without_gaps._layout)
    return after_checks(values), after_checks(without_gaps.offsets())
