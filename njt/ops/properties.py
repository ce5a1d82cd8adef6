"""Rules for the questions that a jagged tensor answers about itself."""

import functools
from typing import Any

import torch
from torch import Tensor

from njt._torch import dynamo
from njt._torch.dispatch import without_torch_function
from njt._torch.distributed import collective_about_to_write
from njt._torch.symbolic import is_known_contiguous
from njt.core.rules import Op, rule
from njt.core.structure.sizes import Size, wrap_dim
from njt.core.tensor import JaggedTensor

_rule = functools.partial(rule, takes_sequence_first=True)
_OF_THE_DATA = (
    "is_cpu is_cuda is_meta is_mps is_xpu is_xla is_ipu is_maia is_mtia is_vulkan is_sparse "
    "is_sparse_csr is_mkldnn is_quantized layout itemsize dtype device ndim"
)


@_rule(
    *(f"Tensor.{name}.__get__" for name in _OF_THE_DATA.split()),
    "is_floating_point is_signed is_conj is_neg element_size get_device is_shared",
    "Tensor.is_pinned aten.is_pinned dim ndimension dense_dim sparse_dim is_distributed",
)
def _of_the_data(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    return op(x._data, *args, **kwargs)


@_rule("is_complex")
def _is_complex(op: Op, x: JaggedTensor) -> bool:
    if collective := collective_about_to_write(op, x):
        raise NotImplementedError(
            f"on torch {torch.__version__}, dist.{collective} cannot write to a jagged tensor. "
            "Give it x.values()"
        )
    return x._data.is_complex()


@_rule("is_inference Tensor._is_view Tensor._is_zerotensor Tensor.__dir__ Tensor._cdata.__get__")
def _of_the_jagged_tensor(op: Op, x: JaggedTensor) -> Any:
    with without_torch_function():
        return (Tensor.is_inference if op is torch.ops.aten.is_inference else op)(x)


@_rule("Tensor.size aten.size aten.sym_size Tensor.shape.__get__")
def _size(op: Op, x: JaggedTensor, dim: int | None = None) -> Any:
    return x.size(dim)


@_rule("__len__")
def _count(op: Op, x: JaggedTensor) -> Size:
    return x._layout.ragged.count


@_rule("numel nelement aten.sym_numel")
def _real_elements(op: Op, x: JaggedTensor) -> Size:
    elements = x._layout.total
    for dim, size in enumerate(x._data.shape):
        if dim != x._layout.dim:
            elements = elements * size
    return elements


@_rule("Tensor.nbytes.__get__")
def _real_bytes(op: Op, x: JaggedTensor) -> Size:
    return x.numel() * x._data.itemsize


@_rule("is_same_size")
def _is_same_size(op: Op, x: Tensor, other: Tensor) -> bool:
    return x.shape == other.shape


@_rule("is_contiguous aten.sym_is_contiguous")
def _is_contiguous(op: Op, x: JaggedTensor, memory_format: Any = torch.contiguous_format) -> bool:
    """True if `values()` is contiguous and has no gaps."""
    layout = x._layout
    in_order = layout.gaps is None and layout.dim == min(layout.dims)
    if layout.ragged.traced:
        return in_order and is_known_contiguous(x._data, memory_format)
    return in_order and x._data.is_contiguous(memory_format=memory_format)


@_rule("Tensor.stride")
def _stride(op: Op, x: JaggedTensor, dim: int | None = None) -> Any:
    if not (x._layout.ragged.traced or dynamo.is_compiling()) or dynamo.caller_is_user_code():
        return _true_stride(x, dim)
    if dynamo.is_answering_stride():
        if (node := dynamo.current_node()) is not None:  # later passes do not say who is asking
            node.op, node.target = "call_function", _true_stride
        return _true_stride(x, dim)
    # The compiler builds its own copy from these, and needs no more than the inner strides.
    return (0,) * x.ndim if dim is None else 0


def _true_stride(x: JaggedTensor, dim: int | None = None) -> Any:
    """The strides of `values()`, after a 0 for the batch dim, along which offsets step."""
    strides = (0, *x._data.stride()[1:])
    return strides if dim is None else strides[wrap_dim(dim, x.ndim)]


@_rule("Tensor.storage_offset Tensor.data_ptr Tensor.untyped_storage Tensor._typed_storage")
def _of_the_storage(op: Op, x: JaggedTensor) -> Any:
    if x._layout.ragged.traced or dynamo.is_compiling():
        with without_torch_function():
            return 0 if op is Tensor.data_ptr else op(x)
    return op(x._data)


@_rule("result_type torch._has_compatible_shallow_copy_type")
def _of_the_dtypes(op: Op, first: Any, other: Any) -> Any:
    return op(*(part._data if isinstance(part, JaggedTensor) else part for part in (first, other)))


@_rule("share_memory_")
def _share_memory(op: Op, x: JaggedTensor) -> JaggedTensor:
    op(x._data)
    return x


@_rule("record_stream")
def _record_stream(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> None:
    for tensor in x._data, *x._layout.own_tensors():
        op(tensor, *args, **kwargs)
