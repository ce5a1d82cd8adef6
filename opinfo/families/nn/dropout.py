"""Dropout, of elements and of whole channels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from opinfo.batches import NONEMPTY, WITH_PAIRS, Batch
from opinfo.common.calls import given
from opinfo.common.pointwise import derivative
from opinfo.common.random import constant_op, one_of, random_op
from opinfo.entry import FLOATS, WIDE_FLOATS, Op
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def dropout(b: Batch) -> Iterator[Sample]:
    """The cases that are not random."""
    yield call(b.jagged(), 0.5, False)
    yield call(b.jagged(), 0.0, True)
    yield call(b.jagged(), 1.0, True)


def undo_dropout(x: Any) -> Any:
    """Kept elements are doubled, in the result and in the gradient, whichever they are."""
    dropped = F.dropout(x, 0.5)
    return dropped + 2 * x * (dropped == 0)


def channels_agree(drop: Any, x: Any) -> Any:
    """Channel dropout keeps or drops a channel of a sequence as a whole."""
    dropped = drop(x, 0.5, True).flatten(2)
    return dropped.amax(2) == dropped.amin(2)


def channel_dropout(name: str, *sizes: int) -> Op:
    def form(namespace: Any, name: str) -> Any:
        return lambda x: channels_agree(getattr(namespace, name), x.clone())

    forms = {each: form(torch, each) for each in (name, f"{name}_") if hasattr(torch, each)}
    return constant_op(
        name,
        lambda b: [call(b.jagged((B, 6, J, *sizes)))],
        title=name,
        call=forms.get(name) or form(F, name),
        extra=forms,
        dtypes=WIDE_FLOATS,
        layouts=NONEMPTY,
        domain=(1, 1),
    )


OPS = [
    Op("dropout", dropout, dtypes=FLOATS, layouts=WITH_PAIRS),
    Op("alpha_dropout", dropout, dtypes=WIDE_FLOATS),
    random_op("dropout", given(0.5, True), one_of(0, 2), title="dropout at random", domain=(1, 1),
              aten={"native_dropout": lambda op, *args: op(*args)[0]}),
    Op("", given(), title="dropout's scale", call=undo_dropout, dtypes=WIDE_FLOATS,
       layouts=WITH_PAIRS, domain=(1, 2)),
    channel_dropout("dropout1d"),
    channel_dropout("dropout2d", 2),
    channel_dropout("dropout3d", 2, 2),
    channel_dropout("feature_dropout"),
    channel_dropout("feature_alpha_dropout"),
    derivative("native_dropout", lambda b: (b.jagged(), b.mask(), 2.0)),
]  # fmt: skip
