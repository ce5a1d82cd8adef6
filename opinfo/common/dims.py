"""Samples that run an op along each dim in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from opinfo.batches import EVERY_ORDER, Batch
from opinfo.common.edits import with_nans
from opinfo.entry import EVERY_DTYPE, Generator, Op
from opinfo.operands import B, J
from opinfo.references import real_elements
from opinfo.sample import Sample, call


def reduction(
    *choices: dict[str, Any],
    several: bool = True,
    full: bool = True,
    identity: bool = True,
    keepdim: bool = True,
    edits: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = (with_nans,),
    exact: bool = False,
    flat_index: bool = False,
) -> Generator:
    """Samples over each dim.

    several: `dim` may be a tuple. full: it may be left out. identity: an empty sequence has a
    result. exact: large integers must not be rounded. flat_index: without `dim`, the result
    indexes the flattened batch.
    """
    keep = {"keepdim": True} if keepdim else {}

    def generate(b: Batch) -> Iterator[Sample]:
        def over(dim: Any, x: Any = None, **kwargs: Any) -> Sample:
            sample = call(x or b.jagged(), dim=dim, **kwargs)
            dims = [d % b.ndim for d in (dim if isinstance(dim, tuple) else [dim])]
            if 0 in dims:
                return sample.using(real_elements)
            return b.needs(1, sample) if b.ragged in dims and not identity else sample

        has_result = identity or any(b.lengths)
        for dim in b.inner:
            yield over(dim)
        if keepdim:
            yield over(b.ragged - b.ndim, **keep)
        if full and has_result and not b.pairs and not (flat_index and b.ragged > 1):
            yield call(b.jagged()).using(real_elements)
        if several and b.ndim > 2:
            yield over((b.ragged, b.features[-1]))
            yield over(tuple(b.inner[-2:]), **keep)
        if several and has_result and not b.pairs:
            yield over((0, b.ragged))
            if b.thorough:
                yield over((b.ragged, 0), **keep)
                yield over(tuple(range(b.ndim)), **choices[0] if choices else {})
        if b.thorough:
            yield over(b.features[-1] - b.ndim, **keep)
            for kwargs in choices:
                narrow = b.jagged(dtype=torch.float32) if "dtype" in kwargs else None
                yield over(b.ragged, narrow, **kwargs)
                yield over(b.features[0], **kwargs)
            for edit in edits:
                yield over(b.ragged, b.jagged(edit=edit)).labelled(edit.__name__)
            if exact:
                huge = b.jagged(dtype=torch.int64, low=2**59, high=2**59 + 10**6)
                yield over(b.ragged, huge).labelled("beyond 2**53")
        if b.plain:
            long = b.jagged((B, J, 2), lengths=(1, 300, 40))
            yield call(long, dim=1).labelled("long")
            yield call(b.jagged(), dim=0).raises()
            yield call(b.jagged(), dim=3).raises()
            if several:
                yield call(b.jagged(), dim=(0, 2)).raises()

    return generate


def reduction_op(names: str, generate: Generator, **fields: Any) -> Op:
    return Op(names, generate, **{"dtypes": EVERY_DTYPE, "layouts": EVERY_ORDER, **fields})


def along(
    *choices: dict[str, Any], edits: tuple[Callable[..., Any], ...] = (), long: bool = True
) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        for dim in b.inner:
            yield call(b.jagged(), dim=dim)
        if b.thorough:
            yield call(b.jagged(), dim=b.ragged - b.ndim)
            for kwargs in choices:
                dtype = torch.float32 if "dtype" in kwargs else None
                yield call(b.jagged(dtype=dtype), dim=b.ragged, **kwargs)
                yield call(b.jagged(), dim=b.features[0], **kwargs)
            for edit in edits:
                yield call(b.jagged(edit=edit), dim=b.ragged).labelled(edit.__name__)
        if b.plain:
            if long:
                yield call(b.jagged((B, J, 19), lengths=(1, 150, 40)), dim=1).labelled("long")
            yield call(b.jagged(), dim=0).raises()

    return generate


def along_any_dim(b: Batch) -> list[Sample]:
    return [call(b.jagged(), b.other(), dim=dim) for dim in b.inner]
