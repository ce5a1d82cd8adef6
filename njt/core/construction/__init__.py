"""The public constructors. Pickles name this module as their home."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt._torch.functorch import forward_ad_is_active
from njt._torch.tensors import torch_nested_ragged_dim
from njt.core.construction.arguments import check_dense, named_dims, ragged_dims
from njt.core.construction.dense import (
    from_dense,
    from_dense_along,
    from_jagged,
    from_lengths,
    from_mask,
    from_windows,
)
from njt.core.construction.joining import from_sequences
from njt.core.construction.lists import checked_tensor
from njt.core.errors import public
from njt.core.structure.nested_int import is_ragged_size
from njt.core.tensor import JaggedTensor
from njt.core.two_level.construction import from_inner_batch
from njt.core.two_level.tensor import TwoLevelTensor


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
        x: Any = from_sequences(tensor_list, dtype, device, named_dims(jagged_dim))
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
    dims = named_dims(jagged_dim)
    if not isinstance(ts, (Tensor, TwoLevelTensor)):
        return from_sequences(ts, dtype, device, dims)
    if ts.is_nested and ts.layout is not torch.jagged:
        return from_sequences(ts.unbind(), dtype, device, dims)
    if isinstance(ts, Tensor) and ts.is_nested:
        ts = from_torch(ts)
    if not isinstance(ts, (JaggedTensor, TwoLevelTensor)):
        ts = from_dense_along(ts, dims) if dims else from_dense(ts)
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
    return from_jagged(values, offsets, lengths, dim, min_seqlen, max_seqlen)


@public
def narrow(
    tensor: Tensor, dim: int, start: Any, length: Any, layout: torch.layout | None = None
) -> JaggedTensor:
    """From each row of a batch, the `length` elements along `dim` that begin at `start`.

    `start` and `length` are ints or one int per row, and a negative start counts from the row's
    end. The result is a view with gaps. Of a jagged batch, `dim` must be a ragged dim.
    """
    _check_layout(layout)
    return from_windows(tensor, dim, _per_row(start, tensor), _per_row(length, tensor))


@public
def masked_select(tensor: Tensor, mask: Tensor) -> JaggedTensor:
    """The elements of a dense tensor where `mask` is True: one sequence per row of its last dim."""
    check_dense("tensor", tensor)
    if mask.dtype is not torch.bool:
        raise TypeError(f"mask must be boolean, got {mask.dtype}")
    if tensor.ndim == 0:
        raise ValueError("tensor must have at least one dim")
    rows = tensor.unsqueeze(0).flatten(0, -2)
    return from_mask(rows, mask.expand(tensor.shape).reshape(rows.shape), 1)


@public
def from_padded(
    padded: Tensor, lengths: Any = None, mask: Tensor | None = None, *, jagged_dim: int = 1
) -> JaggedTensor:
    """Copy the real elements out of a padded batch. Gradients flow through.

    Give either each sequence's length, or a `(B, L)` mask that is true or 1 on real elements. The
    mask may have any pattern, such as that of left padding. `jagged_dim` is the padded dim.
    """
    check_dense("padded", padded)
    if (lengths is None) == (mask is None):
        raise ValueError("give either lengths or mask")
    if mask is not None:
        return from_mask(padded, _optional_tensor(mask), jagged_dim)
    if torch.compiler.is_dynamo_compiling():
        lengths = _optional_tensor(lengths)
    return from_lengths(padded, lengths, jagged_dim)


@public
def from_torch(nested: Tensor) -> JaggedTensor:
    """The batch that a `torch.nested` tensor holds. With the jagged layout, a view of it."""
    if not (isinstance(nested, Tensor) and nested.is_nested):
        raise TypeError("expected a torch.nested tensor")
    if nested.layout is not torch.jagged:
        return from_sequences(nested.unbind(), None, None, [])
    source: Any = nested
    dim = torch_nested_ragged_dim(nested)
    return from_jagged(source.values(), source.offsets(), source.lengths(), dim, None, None)


def _check_layout(layout: torch.layout | None) -> None:
    if layout is not None and layout is not torch.jagged:
        raise ValueError(f"layout must be torch.jagged or None, got {layout}")


def _optional_tensor(indices: Any) -> Any:
    return indices if indices is None or isinstance(indices, Tensor) else torch.as_tensor(indices)


def _per_row(indices: Any, tensor: Tensor) -> Tensor:
    if isinstance(indices, (list, tuple)) and not indices:
        return torch.zeros(0, dtype=torch.int64)
    return indices if isinstance(indices, Tensor) else torch.tensor(indices)


def _require_ragged_in(x: Any, dims: list[int]) -> None:
    own = [dim for dim, size in enumerate(x.shape) if is_ragged_size(size)]
    if own != ragged_dims(dims, x.ndim):
        raise ValueError(f"the batch is already ragged in dims {own}")
