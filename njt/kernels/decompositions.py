"""Every kernel's op in terms of ATen ops, for programs that run without njt.

The graphs hold for any batch size and token count. They trust the offsets, since core ATen has no
assertions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.kernels import _attention_decomposition, _product_decompositions, _scan_decompositions
from njt.kernels._define import DEFINITIONS, Layout

# The other ops' references trace as they are. These loop over classes of lengths or over sizes.
_TRACEABLE: dict[str, Callable[..., Tensor]] = {
    "segment_scan": _scan_decompositions.scan,
    "segment_recurrence": _scan_decompositions.recurrence,
    "segment_argscan": _scan_decompositions.argscan,
    "segment_argsort": _scan_decompositions.argsort,
    "segment_matmul": _product_decompositions.matmul,
    "segment_contract": _product_decompositions.contract,
    "pair_product": _product_decompositions.pair_product,
    "pair_apply": _product_decompositions.pair_apply,
}


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A new table from each op's overload to its decomposition.

    Merged into `torch.export.default_decompositions()`, it leaves only core ATen ops.
    """
    return _attention_decomposition.DECOMPOSITIONS | {
        getattr(torch.ops.njt, name).default: _laid_out(_TRACEABLE.get(name, reference), layout)
        for name, (layout, reference) in DEFINITIONS.items()
    }


def _laid_out(function: Callable[..., Tensor], layout: Callable[..., Layout]) -> Callable:
    """`function` with the op's dtype and strides."""

    def decomposition(*args: Any) -> Tensor:
        dtype = layout(*args)[1]
        return function(*args).to(dtype).clone(memory_format=torch.contiguous_format)

    return decomposition
