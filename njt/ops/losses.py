"""Losses. The dense loss runs on the joined sequences, so a mean counts real elements only."""

from typing import Any

from torch import Tensor

from njt.core.bridge import unpack, wrap
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor
from njt.ops.operands import align


@rule("cross_entropy cross_entropy_loss nll_loss nll_loss_nd nll_loss2d")
def _classification(op: Op, x: JaggedTensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not (isinstance(x, JaggedTensor) and isinstance(target, JaggedTensor)):
        raise RuntimeError("the scores and the target must both be jagged")
    scores, layout = unpack(x)
    if 1 in layout.dims:
        raise RuntimeError(
            "dim 1 holds the classes, as in a dense batch: pass logits.transpose(1, 2)"
        )
    per_element = layout.without_dims([1])
    if target.ndim == scores.ndim:
        labels = align(target, layout, scores.ndim)
    else:
        labels = align(target, per_element, scores.ndim - 1)
    shape = scores.movedim(1, -1).shape
    if labels.ndim == scores.ndim:
        labels = labels.movedim(1, -1).flatten(0, -2)
    else:
        labels = labels.flatten()
    losses = op(scores.movedim(1, -1).flatten(0, -2), labels, *args, **kwargs)
    return wrap(losses.view(shape[:-1]), per_element) if losses.ndim else losses
