"""Other tensor classes, containers of tensors, and printing."""

import sys
import traceback
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils.data._utils import pin_memory as _pinning

# For attention.
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
pin_memory = _pinning.pin_memory  # what DataLoader does to a batch
register_pytree_node = _pytree.register_pytree_node
builtin_pad = torch._C._nn.pad  # what Dynamo records for F.pad
builtin_layers = torch._C._nn  # what torch.nn.functional calls, under aten's names


def torch_nested_ragged_dim(nested: Tensor) -> int:
    return nested._ragged_idx  # type: ignore[attr-defined]


def torch_nested_values(nested: Tensor) -> Tensor:
    """The values of a `torch.nested` tensor. Unlike `values()`, this runs no op."""
    return nested._values  # type: ignore[return-value]


def torch_nested_in_a_graph(values: Tensor, offsets: Tensor, lengths: Any, dim: int) -> Tensor:
    """The public constructor refuses to be traced from inside another op."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    return nested_view_from_values_offsets_lengths(values, offsets, lengths, dim)


PARAMETER_FLAG = "_is_param"  # `nn.Parameter` sets it on a subclass, whose type it keeps


def is_parameter(tensor: Tensor) -> bool:
    return getattr(tensor, PARAMETER_FLAG, False)


def format_elements(tensor: Tensor) -> str:
    """The bracketed elements of a dense tensor, as `torch.set_printoptions` has them."""
    return torch._tensor_str._tensor_str(tensor, 0)


def is_reading_the_older_container() -> bool:
    """Whether `torch.load` is reading the older container, whose storages are filled last."""
    loader = torch.serialization._legacy_load.__code__
    return any(frame.f_code is loader for frame, _ in traceback.walk_stack(sys._getframe()))


jagged_to_padded = torch.ops.aten._jagged_to_padded_dense_forward.default


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` by oneDNN, with no derivative. Only builds with oneDNN have it."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
