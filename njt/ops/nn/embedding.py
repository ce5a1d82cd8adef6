"""Looking up jagged ids in a dense table."""

from typing import Any

from torch import Tensor

from njt.core.autograd.link import packed_values_as, to_packed, wrap
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor


def _require_dense_table(weight: Tensor) -> None:
    if isinstance(weight, JaggedTensor):
        raise RuntimeError("the table must be dense")


@rule("F.embedding")
def _embedding(op: Op, ids: JaggedTensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    _require_dense_table(weight)
    data, layout = to_packed(ids)
    return wrap(op(data, weight, *args, **kwargs), layout)


@rule("torch.embedding aten.embedding")
def _table_first(op: Op, weight: Tensor, indices: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    _require_dense_table(weight)
    data, layout = to_packed(indices)
    return wrap(op(weight, data, *args, **kwargs), layout)


@rule("one_hot")
def _one_hot(op: Op, ids: JaggedTensor, num_classes: int = -1) -> Tensor:
    data, layout = to_packed(ids)
    return wrap(op(data, num_classes), layout)


@rule("F.embedding_bag")
def _embedding_bag(
    op: Op, ids: Tensor, weight: Tensor, *, offsets: Any, per_sample_weights: Any, **options: Any
) -> Tensor:
    """Each sequence is a bag."""
    _require_dense_table(weight)
    if not isinstance(ids, JaggedTensor) or ids.ndim != 2 or offsets is not None:
        raise ValueError("expected (B, j) ids and no offsets, since each sequence is a bag")
    data, layout = to_packed(ids)
    if per_sample_weights is not None:
        if not isinstance(per_sample_weights, JaggedTensor) or per_sample_weights.ndim != 2:
            raise ValueError("per_sample_weights must be jagged, with the shape of the ids")
        per_sample_weights = packed_values_as(per_sample_weights, layout).squeeze(0)
    options.update(per_sample_weights=per_sample_weights, include_last_offset=True)
    return op(data.squeeze(0), weight, layout.ragged.offsets.to(data.dtype), **options)


@rule("aten.embedding_dense_backward")
def _gradient_of_a_table(op: Op, gradient: JaggedTensor, ids: JaggedTensor, *args: int) -> Tensor:
    """DTensor calls this itself, on its local tensors."""
    if not isinstance(gradient, JaggedTensor) or not isinstance(ids, JaggedTensor):
        raise RuntimeError("the ids and the gradient must both be jagged")
    data, layout = to_packed(ids)
    return op(packed_values_as(gradient, layout), data, *args)
