"""Looking up jagged ids in a dense table."""

from typing import Any

from torch import Tensor

from njt.core.bridge import unpack, wrap
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor


def _require_dense_table(weight: Tensor) -> None:
    if isinstance(weight, JaggedTensor):
        raise RuntimeError("the table must be dense")


@rule("F.embedding")
def _embedding(op: Op, ids: JaggedTensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    _require_dense_table(weight)
    data, layout = unpack(ids)
    return wrap(op(data, weight, *args, **kwargs), layout)


@rule("torch.embedding aten.embedding")
def _table_first(op: Op, weight: Tensor, indices: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    _require_dense_table(weight)
    data, layout = unpack(indices)
    return wrap(op(weight, data, *args, **kwargs), layout)


@rule("one_hot")
def _one_hot(op: Op, ids: JaggedTensor, num_classes: int = -1) -> Tensor:
    data, layout = unpack(ids)
    return wrap(op(data, num_classes), layout)
