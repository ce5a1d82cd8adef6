"""Ops on two levels. Each batch is grouped into documents, and each result taken apart again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import njt
from opinfo.batches import GAPPED, NO_SEQUENCES, PACKED, SOME_EMPTY, SQUARE_LEAF, Batch
from opinfo.entry import Op
from opinfo.sample import Sample, call

FULL = (PACKED, GAPPED, SQUARE_LEAF)


def in_documents(x: torch.Tensor) -> Any:
    """Three documents, one of them empty. A dense batch of one sequence becomes one document."""
    if not isinstance(x, njt.JaggedTensor):
        return x.unsqueeze(0)
    offsets = torch.tensor([0, 1, 1, 2**62], device="cpu").clamp(max=x.size(0))
    return njt.nested_tensor_from_jagged(x, offsets)


def entry(title: str, fn: Callable[..., Any], *shapes: Any, layouts: Any = None) -> Op:
    def generate(b: Batch) -> list[Sample]:
        return [call(b.jagged(), *map(b.dense, shapes))]

    return Op(
        "",
        generate,
        title=title,
        call=lambda x, *dense: fn(in_documents(x), *dense).flatten(0, 1),
        dtypes=(torch.float64, torch.float32),
        layouts=layouts or (*FULL, SOME_EMPTY, NO_SEQUENCES),
    )


OPS = [
    entry("pointwise ops and activations", lambda x, bias: F.gelu(x - bias) * x, (6,)),
    entry(
        "embedding tables",
        lambda x, table: F.embedding((x > 0).long(), table),
        (2, 3),
        layouts=FULL,
    ),
    entry("linear layers and products", F.linear, (4, 6), (4,)),
    entry("layer norms", lambda x, weight: F.layer_norm(x, [6], weight), (6,)),
    entry("sums within the sequences", lambda x: x.sum(2, keepdim=True) + x),
    entry("means and extrema", lambda x: x.mean(2) + x.amax(2), layouts=FULL),
    entry("softmax and scans", lambda x: x.softmax(2).cumsum(2)),
    entry("attention within the sequences", lambda x: F.scaled_dot_product_attention(x, x, x)),
    entry("slices and reshapes", lambda x: x[:, :, 1:].unflatten(3, (2, 3)).transpose(2, 3) * 2),
]
