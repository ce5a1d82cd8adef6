"""A batch as an Arrow array."""

from typing import Any

import torch
from torch import Tensor

from njt.arrow.layouts import ARROW_NAMES, nested_by, pyarrow
from njt.core.autograd.link import to_packed
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor
from njt.core.two_level.tensor import TwoLevelTensor


@rule("JaggedTensor.to_arrow TwoLevelTensor.to_arrow")
def _to_arrow(op: Op, x: JaggedTensor | TwoLevelTensor, copy: bool) -> Any:
    pa = pyarrow()
    call = f"to_arrow() of jagged{list(x.shape)}"
    inner = x.values() if isinstance(x, TwoLevelTensor) else x
    if inner._layout.dims != (1,) or inner._layout.sequence_first:
        only = (
            "dim 1 must be the only ragged dim"
            if inner is x
            else "dims 1 and 2 alone must be ragged"
        )
        raise RuntimeError(f"{call}: {only}")
    if x.dtype not in ARROW_NAMES:
        raise TypeError(f"{call}: Arrow has no type for {x.dtype}")
    data, layout = to_packed(inner.detach())  # type: ignore[arg-type]
    if copy:
        data = data.to("cpu", copy=True, memory_format=torch.contiguous_format)
    elif not (inner.is_contiguous() and data.is_cpu) or data.is_neg() or x.dtype is torch.bool:
        raise ValueError(f"{call}: copy=False can share only contiguous numbers on the CPU")
    numbers = pa.array(data.view(-1).numpy())
    array = _lists(layout.ragged.offsets, nested_by(numbers, data.shape[1:]))
    return array if inner is x else _lists(x.offsets(), array)


def _lists(offsets: Tensor, elements: Any) -> Any:
    pa = pyarrow()
    return pa.LargeListArray.from_arrays(pa.array(offsets.to("cpu", copy=True).numpy()), elements)
