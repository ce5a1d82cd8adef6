"""Losses: per element with `reduction="none"`, and over the real elements otherwise."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from opinfo.batches import FEATURES_LAST, MISMATCH, NONEMPTY_STORAGES, STORAGES, Batch
from opinfo.entry import FLOATS, WIDE_FLOATS, Generator, Op
from opinfo.operands import B, J
from opinfo.references import each_sequence, real_elements
from opinfo.sample import Sample, call

Operands = Callable[[Batch], tuple[Any, ...]]
TAKE_A_NUMBER = """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy kl_div
    binary_cross_entropy_with_logits soft_margin_loss hinge_embedding_loss margin_ranking_loss
    triplet_margin_loss cross_entropy_loss nll_loss_nd nll_loss2d""".split()
ROWS = (B, J)
SIGNS = torch.tensor([1, -1])


def in_each_reduction(*args: Any, **kwargs: Any) -> Iterator[Sample]:
    yield call(*args, **kwargs, reduction="none")
    yield call(*args, **kwargs, reduction="sum").using(real_elements)
    yield call(*args, **kwargs, reduction="mean").using(real_elements)


def loss(operands: Operands, *choices: Callable[[Batch], dict[str, Any]]) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        yield from in_each_reduction(*operands(b))
        for choice in choices * b.thorough:
            yield from in_each_reduction(*operands(b), **choice(b))
        if b.plain:
            _, *rest = operands(b)
            yield call(b.mismatched(), *rest).raises(MISMATCH)

    return generate


def regression(b: Batch) -> tuple[Any, ...]:
    return b.jagged(), b.other()


def probabilities(b: Batch) -> tuple[Any, ...]:
    return b.jagged(low=0.05, high=0.95), b.other(low=0.05, high=0.95)


def signs(b: Batch, shape: Any = None) -> Any:
    return b.other(shape, grad=False, edit=torch.sign)


def signed(b: Batch) -> tuple[Any, ...]:
    return b.jagged(), signs(b)


def element_weights(b: Batch) -> dict[str, Any]:
    return {"weight": b.jagged(low=0.5, high=2, grad=False)}


def classification(soft_targets: bool) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        scores = (B, 5, J)
        yield from in_each_reduction(b.jagged(scores), b.other((B, J), torch.int64, 0, 5))
        if b.thorough:
            weight = b.dense((5,), low=0.5, high=2, grad=False)
            labels = b.ids(5, (B, J))
            yield from in_each_reduction(b.jagged(scores), labels, weight, ignore_index=2)
            if soft_targets or b.plain:  # dense nll_loss cannot differentiate a strided 4-D input
                yield from in_each_reduction(b.jagged((B, 5, J, 2)), b.ids(5, (B, J, 2)))
            if soft_targets:
                yield from in_each_reduction(b.jagged(scores), labels, label_smoothing=0.1)
                yield from in_each_reduction(b.jagged(scores), b.other(scores, low=0, high=1))
        if b.plain:
            yield call(b.jagged(scores), b.mismatched((B, J), torch.int64, 0, 5)).raises(MISMATCH)
            # Dim 1 holds the classes, as in a dense batch: (B, j, C) with (B, j) labels is wrong.
            yield call(b.jagged((B, J, 5)), b.ids(5, (B, J))).raises()

    return generate


def kl_div(b: Batch) -> Iterator[Sample]:
    yield from loss(probabilities, lambda b: {"log_target": True})(b)

    def batch_mean(x: Any, target: Any, reduction: str) -> Any:
        return F.kl_div(x.packed(), target.packed(), reduction="sum") / len(x)

    if b.size:
        yield call(*probabilities(b), reduction="batchmean").gives(batch_mean)


def per_sequence(operands: Operands) -> Generator:
    """Losses on a 2-D input, whose features or classes run along the ragged dim."""

    def generate(b: Batch) -> Iterator[Sample]:
        def mean(op: Any, args: Any, kwargs: Any) -> Any:
            return torch.stack(each_sequence(op, args, {"reduction": "none"}).parts).mean()

        yield call(*operands(b), reduction="none")
        yield call(*operands(b), reduction="mean").using(mean)

    return generate


def by_number(op: Any, *args: Any, reduction: str, **kwargs: Any) -> Any:
    return op(*args, reduction=("none", "mean", "sum").index(reduction), **kwargs)


def loss_op(names: str, generate: Generator, **fields: Any) -> Op:
    aten = {name: by_number for name in names.split() if name in TAKE_A_NUMBER}
    return Op(names, generate, **{"dtypes": WIDE_FLOATS, "aten": aten, **fields})


OPS = [
    loss_op("mse_loss", loss(regression), dtypes=FLOATS),
    loss_op("l1_loss", loss(regression)),
    loss_op("smooth_l1_loss", loss(regression, lambda b: {"beta": 0.5})),
    loss_op("huber_loss", loss(regression, lambda b: {"delta": 0.5})),
    loss_op("binary_cross_entropy", loss(probabilities, element_weights)),
    loss_op(
        "binary_cross_entropy_with_logits",
        loss(
            probabilities,
            element_weights,
            lambda b: {"pos_weight": b.dense(b.broadcast_shapes()[0][1:], grad=False)},
        ),
    ),
    loss_op("kl_div", kl_div),
    loss_op("poisson_nll_loss", loss(probabilities, lambda b: {"log_input": False, "full": True})),
    loss_op("gaussian_nll_loss", loss(lambda b: (*regression(b), b.jagged(low=0.5, high=2)))),
    loss_op("soft_margin_loss", loss(signed)),
    loss_op("hinge_embedding_loss", loss(signed, lambda b: {"margin": 0.5})),
    loss_op("margin_ranking_loss", loss(lambda b: (*regression(b), signs(b)))),
    loss_op(
        "triplet_margin_loss", loss(lambda b: (*regression(b), b.jagged())), layouts=FEATURES_LAST
    ),
    loss_op(
        "triplet_margin_with_distance_loss",
        loss(lambda b: (*regression(b), b.jagged()), lambda b: {"swap": True}),
        layouts=FEATURES_LAST,
    ),
    loss_op(
        "cosine_embedding_loss",
        per_sequence(lambda b: (b.jagged(ROWS), b.other(ROWS), b.rows(lambda n: SIGNS[n % 2]))),
        layouts=NONEMPTY_STORAGES,
    ),
    loss_op(
        "multi_margin_loss",
        per_sequence(lambda b: (b.jagged(ROWS), b.rows(lambda n: torch.tensor(n // 2)))),
        layouts=NONEMPTY_STORAGES,
    ),
    loss_op(
        "multilabel_margin_loss",
        per_sequence(lambda b: (b.jagged(ROWS), b.each(lambda n: torch.randperm(n) - 1, dim=1))),
        layouts=NONEMPTY_STORAGES,
    ),
    loss_op(
        "multilabel_soft_margin_loss",
        per_sequence(lambda b: (b.jagged(ROWS), b.other(ROWS, low=0, high=1))),
        layouts=NONEMPTY_STORAGES,
    ),
    loss_op(
        "cross_entropy cross_entropy_loss",
        classification(soft_targets=True),
        dtypes=FLOATS[:3],
        layouts=STORAGES,
    ),
    loss_op(
        "nll_loss nll_loss_nd nll_loss2d", classification(soft_targets=False), layouts=STORAGES
    ),
]
