"""The CTC loss, on jagged frames, jagged targets or both."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from opinfo.batches import NONEMPTY_STORAGES, Batch
from opinfo.entry import WIDE_FLOATS, Op
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def ctc(b: Batch) -> Iterator[Sample]:
    counts = tuple(n // 2 for n in b.lengths)
    yield call(b.jagged((B, J, 5)), b.other((B, J), torch.int64, 1, 5, lengths=counts))


def ctc_of_each(scores: Any, labels: Any) -> Any:
    def lengths(x: Any) -> Any:
        return x.lengths() if hasattr(x, "lengths") else [x.size(1)]

    log_probs = scores.log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(log_probs, labels, lengths(scores), lengths(labels), reduction="none")


OPS = [
    Op("ctc_loss", ctc, title="ctc_loss", call=ctc_of_each, dtypes=WIDE_FLOATS,
       layouts=NONEMPTY_STORAGES),
]  # fmt: skip
