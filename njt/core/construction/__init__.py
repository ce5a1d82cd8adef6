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
    from_rectangles,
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
    """Copy a list of sequences into a new batch, with no autograd history.

    Nested lists that need more than one ragged dim give a `TwoLevelTensor`.

    Args:
        tensor_list: Tensors, arrays or lists, or a column of pandas or polars. They may differ in
            the size of at most two dims.
        layout: `torch.jagged` or None. It is accepted so that `torch.nested` code runs unchanged.
        jagged_dim: The ragged dim of the result, or a pair of them: `(2, 3)` for `(C, H, W)`
            images. By default, these are the dims whose sizes differ, or dim 1 if none differs.
            For lists of sequences, `(1, 2)` always gives two levels.

    Examples:
        >>> x = njt.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)])
        >>> x.lengths()
        tensor([3, 5])
        >>> njt.nested_tensor([[1, 2, 3], [], [4]]).sum(1)
        tensor([6, 0, 4])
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
    """Build a batch that gradients flow through.

    Args:
        ts: A list of tensors, which is copied, or a dense `(B, L, ...)` tensor, or a batch.
        jagged_dim: As in `nested_tensor`. If `ts` is a batch, it must be ragged in these dims.

    Examples:
        >>> a, b = torch.ones(2, requires_grad=True), torch.ones(4)
        >>> njt.as_nested_tensor([a, b]).mean(1).sum().backward()
        >>> a.grad
        tensor([0.5000, 0.5000])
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
    """View `values`, which holds the sequences end to end, as a batch. Gradients flow through.

    Args:
        values: The packed sequences. They run along its dim `jagged_dim - 1`. If this is itself a
            batch, its sequences are grouped into the documents of a `TwoLevelTensor`.
        offsets: The start of each sequence, followed by the end of the last. The offsets are
            checked and copied, so changing your tensor afterwards does not change the batch.
        lengths: The length of each sequence. Give offsets, lengths or both. Rows that no sequence
            covers are gaps, which no op reads.
        jagged_dim: The ragged dim of the result. The default is 1.
        min_seqlen: A lower bound on the lengths, which is checked.
        max_seqlen: An upper bound on the lengths, which is checked. With it, offsets on a GPU are
            checked on the GPU, so the host does not wait. They must then span `values`.

    Examples:
        >>> njt.nested_tensor_from_jagged(torch.arange(5), offsets=[0, 3, 3, 5]).tolist()
        [[0, 1, 2], [], [3, 4]]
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
    """Take a different window from each row of a dense or jagged batch.

    The result is a view with gaps. If a dense batch has strides that njt cannot view, the result
    is a copy that njt keeps in step with it.

    Args:
        dim: The dim along which the windows lie. In a jagged batch, it must be a ragged dim.
        start: An int, or one for each row. A negative start counts from the end of the row.
        length: An int, or one for each row.

    Examples:
        >>> dense = torch.arange(8).view(2, 4)
        >>> njt.narrow(dense, 1, start=[0, 1], length=[1, 3]).tolist()
        [[0], [5, 6, 7]]
    """
    _check_layout(layout)
    return from_windows(tensor, dim, _per_row(start, tensor), _per_row(length, tensor))


@public
def masked_select(tensor: Tensor, mask: Tensor) -> JaggedTensor:
    """Copy the elements of a dense tensor where `mask` is True. Each row becomes a sequence.

    A row runs along the last dim. To select from a jagged batch, use `njt.compress`.

    Examples:
        >>> dense = torch.tensor([[1, 0, 2], [0, 0, 3]])
        >>> njt.masked_select(dense, dense > 0).tolist()
        [[1, 2], [3]]
    """
    check_dense("tensor", tensor)
    if mask.dtype is not torch.bool:
        raise TypeError(f"mask must be boolean, got {mask.dtype}")
    if tensor.ndim == 0:
        raise ValueError("tensor must have at least one dim")
    rows = tensor.unsqueeze(0).flatten(0, -2)
    return from_mask(rows, mask.expand(tensor.shape).reshape(rows.shape), 1)


@public
def from_padded(
    padded: Tensor,
    lengths: Any = None,
    mask: Tensor | None = None,
    *,
    jagged_dim: int | Sequence[int] = 1,
) -> JaggedTensor:
    """Copy the real elements out of a padded batch. Gradients flow through.

    Args:
        lengths: The length of each sequence, if the padding is on the right.
        mask: In place of `lengths`, a `(B, L)` mask that is True or 1 on real elements. It may
            have any pattern, such as that of left padding.
        jagged_dim: The dim that is padded, or two of them, as `(2, 3)` for images. With two, the
            mask is `(B, H, W)` and has a rectangle of ones for each image, in any place.

    Examples:
        >>> padded = torch.tensor([[7, 8, 9], [0, 0, 5]])
        >>> njt.from_padded(padded, mask=padded != 0).tolist()
        [[7, 8, 9], [5]]
    """
    check_dense("padded", padded)
    if (lengths is None) == (mask is None):
        raise ValueError("give either lengths or mask")
    dims = named_dims(jagged_dim)
    if not dims:
        raise TypeError("jagged_dim must be an int or a pair of ints, got None")
    if len(dims) == 2:
        if mask is None:
            raise ValueError("two ragged dims need a mask of three dims, in place of lengths")
        return from_rectangles(padded, _optional_tensor(mask), dims)
    if mask is not None:
        return from_mask(padded, _optional_tensor(mask), dims[0])
    if torch.compiler.is_dynamo_compiling():
        lengths = _optional_tensor(lengths)
    return from_lengths(padded, lengths, dims[0])


@public
def from_torch(nested: Tensor) -> JaggedTensor:
    """Convert a `torch.nested` tensor to a batch. With the jagged layout, the result is a view.

    Examples:
        >>> rows = [torch.ones(2), torch.ones(3)]
        >>> njt.from_torch(torch.nested.nested_tensor(rows, layout=torch.jagged)).sum(1)
        tensor([2., 3.])
    """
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
