"""A batch as the local tensor of a DTensor.

DTensor works below autograd, and with the sizes that C++ sees, `(B, total, D)`. So a linear layer
arrives in pieces: a view as `(B * total, D)`, matrix products, and a view back. `_Rows` has the
sizes that DTensor expects of that matrix, and holds only the `total` real rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from njt._torch.dispatch import OpOverload, disabled_torch_function, make_wrapper_subclass
from njt._torch.distributed import (
    dims_to_be_sharded,
    dtensor_is_calling,
    dtensor_will_be_handed_out,
    is_below_autograd,
)
from njt.core.autograd.link import to_packed, wrap
from njt.core.scope import thread
from njt.core.structure.layout import Layout
from njt.core.structure.nested_int import ONLY_FEATURES
from njt.core.structure.sizes import Size
from njt.core.tensor import JaggedTensor


class _Rows(Tensor):
    """A batch as a matrix with a row for each token, or the transpose of that."""

    matrix: Tensor  # never transposed
    batch_layout: Layout
    leading: torch.Size  # of the packed values
    is_transposed: bool

    @staticmethod
    def of(matrix: Tensor, layout: Layout, leading: torch.Size, is_transposed: bool) -> _Rows:
        sizes = [layout.ragged.count * matrix.size(0), matrix.size(1)]
        sizes = sizes[::-1] if is_transposed else sizes
        rows = make_wrapper_subclass(_Rows, sizes, dtype=matrix.dtype, device=matrix.device)
        rows.matrix, rows.batch_layout, rows.leading = matrix, layout, leading
        rows.is_transposed = is_transposed
        return rows

    def holding(self, matrix: Tensor, transpose: bool = False) -> _Rows:
        return _Rows.of(matrix, self.batch_layout, self.leading, self.is_transposed != transpose)

    __torch_function__ = disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Tensor:
        result = _on_rows(op, args, kwargs or {})
        if result is None:
            raise NotImplementedError(f"a DTensor cannot run {op} on a flattened jagged tensor")
        return result


def _on_rows(op: OpOverload, args: tuple, kwargs: dict) -> Tensor | None:
    x, name = args[0], op.overloadpacket.__name__
    if name == "mm":
        return _product(*args)
    if name == "addmm" and type(x) is not _Rows and x.ndim == 1 and _is_upright(args[1]):
        if type(args[2]) is _Rows:
            return None
        return args[1].holding(op(x, args[1].matrix, args[2], **kwargs))
    if type(x) is not _Rows:
        return None
    if name in ("t", "alias", "detach", "clone", "_to_copy", "div", "mul"):
        if any(isinstance(other, Tensor) and other.ndim for other in args[1:]):
            return None
        matrix = x.matrix if name == "t" else op(x.matrix, *args[1:], **kwargs)
        return x.holding(matrix, transpose=name == "t")
    if name == "sum" and _is_upright(x) and args[1:2] == ([0],):  # the gradient of a bias
        return op(x.matrix, *args[1:], **kwargs)
    if name in ("view", "_unsafe_view") and _is_upright(x):
        batch = wrap(x.matrix.view(*x.leading, x.size(1)), x.batch_layout)
        return batch if list(args[1]) == _sizes_in_cpp(batch) else None
    return None


def _is_upright(x: Tensor) -> bool:
    return type(x) is _Rows and not x.is_transposed


def _product(a: Tensor, b: Tensor) -> Tensor | None:
    if type(a) is _Rows and type(b) is _Rows:  # the gradient of a weight
        if not a.is_transposed or b.is_transposed or a.leading != b.leading:
            return None
        a.batch_layout.require_same(b.batch_layout)
        return a.matrix.t().mm(b.matrix)
    if type(a) is _Rows:
        return None if a.is_transposed else a.holding(a.matrix.mm(b))
    assert type(b) is _Rows
    return b.holding(b.matrix.mm(a.t())) if b.is_transposed else None


def _sizes_in_cpp(x: JaggedTensor) -> list[int]:
    sizes = [x._layout.ragged.count, *x._data.shape[1:]]
    sizes[max(x._layout.dims)] = 1
    sizes[min(x._layout.dims)] = x._layout.total
    return sizes


def as_rows(x: JaggedTensor, sizes: Sequence[Size]) -> _Rows | None:
    """The view by which `linear` makes a matrix of its input. None for any other view."""
    layout = x._layout
    if len(sizes) != 2 or x.ndim - 1 in layout.dims or layout.ragged.traced:
        return None
    if not is_below_autograd():
        return None
    *leading, features = _sizes_in_cpp(x)
    if layout.sequence_first or list(sizes) != [math.prod(leading), features]:
        return None
    data, layout = to_packed(x)
    data, layout = layout.with_major(min(layout.dims), data)
    return _Rows.of(data.flatten(0, -2), layout, data.shape[:-1], False)


def require_whole_sequences(x: JaggedTensor) -> None:
    """Raises if DTensor is about to shard `x` along its batch dim or a ragged one."""
    for dim in dims_to_be_sharded() or ():
        if dim % x.ndim in (0, *x._layout.dims):
            raise NotImplementedError(f"Shard({dim}) is not a dim of features. {ONLY_FEATURES}")


def require_a_hidden_dtensor() -> None:
    """Raises if the user's code would get a DTensor of a batch, whose shape no scope guards."""
    if thread.scope is None and dtensor_will_be_handed_out():
        raise NotImplementedError(
            "a DTensor would show the total of the lengths as its size at the ragged dim. Use "
            "ColwiseParallel and RowwiseParallel with use_local_output=True or under "
            "njt.vectorize, and njt.hf.unpad for the tp_plan of transformers"
        )


def refuse_a_batched_product() -> None:
    """In inference mode on torch 2.11, DTensor expands its input rather than view it as rows."""
    if torch.is_inference_mode_enabled() and dtensor_is_calling():
        raise NotImplementedError(
            f"on torch {torch.__version__}, a sharded layer cannot take a jagged tensor in "
            "inference mode. Use torch.no_grad(), or torch 2.13"
        )
