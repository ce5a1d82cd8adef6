"""The outer structure: how the sequences of an inner batch divide into documents.

It is held as a packed `(B, j)` batch whose elements mean nothing, one for each inner sequence.
So the compiler takes it as it takes any batch, and reaches its lengths by these graph ops.
"""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.autograd.versions import record_versions, watch_for_changes
from njt.core.compile.graph_op import graph_op
from njt.core.structure import validation
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import require
from njt.core.tensor import JaggedTensor, make_wrapper

# The lengths of documents -> those of their sequences, once a shape has shown them together.
_inner_levels: weakref.WeakKeyDictionary[Ragged, weakref.WeakSet[Ragged]]
_inner_levels = weakref.WeakKeyDictionary()


def are_two_levels(first: Ragged, second: Ragged) -> bool:
    """With as many sequences as documents, nothing else tells these from two ragged dims."""
    return second in _inner_levels.get(first, ())


def _noted_as_outer(outer: JaggedTensor, inner: JaggedTensor) -> JaggedTensor:
    documents, layout = outer._layout.ragged, inner._layout
    if documents.traced or documents.count == documents.total:
        noted = _inner_levels.setdefault(documents, weakref.WeakSet())
        noted.update(map(layout.ragged_at, layout.dims))
    return outer


def _holding(ragged: Ragged) -> JaggedTensor:
    marks = ragged.offsets.new_zeros(1, ragged.total, dtype=torch.bool)
    return make_wrapper(marks, Layout(ragged, 1))


def _outer_for(
    inner: JaggedTensor, offsets: Any, lengths: Any, least: int | None, most: int | None
) -> JaggedTensor:
    """With gaps, the documents are the odd ones, and the even ones hold what lies between."""
    if inner._layout.sequence_first:
        raise RuntimeError("the batch dim of the values must come first")
    count = inner._layout.ragged.count
    ragged, gaps = validation.structure(offsets, lengths, count, inner.device, least, most)
    if gaps is not None:
        assert gaps.offsets is not None
        starts = gaps.offsets.narrow(0, 0, ragged.count)
        bounds = torch.stack([starts, starts + ragged.lengths], 1).flatten()
        ragged = Ragged(torch.cat([F.pad(bounds, (1, 0)), bounds.new_full((1,), count)]), count)
    return _holding(ragged)


def _outer_like(x: JaggedTensor) -> JaggedTensor:
    return _holding(x._layout.ragged)


def _numbered(outer: JaggedTensor) -> JaggedTensor:
    """The number of each inner sequence, in its document. Callers must not change it."""
    return make_wrapper(outer._layout.ragged.row_numbers.unsqueeze(0), outer._layout)


def _grouped(rows: Tensor, outer: JaggedTensor) -> JaggedTensor:
    """The `(B, j, ...)` batch of `rows`, which has one row for each inner sequence."""
    layout = outer._layout
    require(rows.shape[0] == layout.total, lambda: "the result must keep the inner sequences apart")
    batch = wrap(rows.unsqueeze(0), layout.to(rows.device))
    record_versions(batch)  # the caller may keep `rows`
    return batch


def _ungrouped(x: JaggedTensor, outer: JaggedTensor) -> Tensor:
    """The inverse of `grouped`, for a batch that must have the lengths of `outer`."""
    if x._layout.dims != (1,) or x._layout.sequence_first:
        raise RuntimeError(
            "to combine with a batch that has two levels, an ordinary batch must be ragged in dim "
            "1 alone"
        )
    outer._layout.ragged.require_same(x._layout.ragged)
    watch_for_changes(x)
    return to_packed(x)[0].squeeze(0)


def _repeated(dense: Tensor, outer: JaggedTensor) -> Tensor:
    """For each inner sequence, the row of `dense` that belongs to its document."""
    ragged = outer._layout.ragged
    require(
        dense.shape[0] == ragged.count,
        lambda: (
            f"dim 0 of a dense operand must have size 1 or {ragged.count}, got {dense.shape[0]}"
        ),
    )
    return dense.index_select(0, ragged.ids)


outer_for = graph_op(
    "jagged_outer_for(Tensor inner, Tensor? offsets, Tensor? lengths, SymInt? least, SymInt? most)"
    " -> Tensor",
    _outer_for,
)
noted_as_outer = graph_op(
    "jagged_noted_as_outer(Tensor outer, Tensor inner) -> Tensor", _noted_as_outer
)
outer_like = graph_op("jagged_outer_like(Tensor x) -> Tensor", _outer_like)
numbered = graph_op("jagged_numbered(Tensor outer) -> Tensor", _numbered)
grouped = graph_op("jagged_grouped(Tensor rows, Tensor outer) -> Tensor", _grouped)
ungrouped = graph_op("jagged_ungrouped(Tensor x, Tensor outer) -> Tensor", _ungrouped)
repeated = graph_op("jagged_repeated(Tensor dense, Tensor outer) -> Tensor", _repeated)
