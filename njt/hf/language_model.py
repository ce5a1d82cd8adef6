"""The output of a causal language model, from the last hidden states of a packed run."""

import contextlib
import functools
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import wrap
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.hf import logits, models, pending
from njt.hf.head import Head, Weights
from njt.hf.models import Arguments, Output
from njt.hf.packing import Rows
from njt.hf.prefixes import Tree

Count: TypeAlias = Output  # a number, a tensor or None
_FEW_LOGITS = 1 << 23  # these are computed at once, as the stock model does


class LanguageModel(NamedTuple):
    """One call. With `rows`, large logits come in the form that the caller's tokens had."""

    head: Head
    weights: Weights
    ragged: Ragged
    tree: Tree | None
    rows: Rows | None

    @property
    def is_large(self) -> bool:
        return self.rows is not None and self.ragged.total * self.head.width > _FEW_LOGITS

    def labels_in(self, plain: Arguments) -> Tensor | None:
        """Call this before the backbone runs, while the device has no work to wait for."""
        if self.head.ignored is None:
            return None
        return plain["shift_labels"].flatten().to("cpu" if self.is_large else self.ragged.device)

    def output(self, states: Tensor, labels: Tensor | None, count: Count) -> Arguments:
        """`states` is `(1, nodes, D)`, and `count` divides the summed loss."""
        if labels is not None and count is None and self.is_large:
            count = int(labels.ne(self.head.ignored or 0).sum())
        elif isinstance(count, Tensor):
            count = count.to(states.device)
        if not self.is_large or (labels is None and torch.is_grad_enabled()):
            return self._at_once(states, labels, count)
        if torch.is_grad_enabled():
            assert labels is not None
            return self._with_pending_logits(states.squeeze(0), labels, count)
        return self._without_gradients(states.squeeze(0), labels, count)

    def _of_all_tokens(self, states: Tensor, weights: Weights) -> Tensor:
        values = self.head.logits(states, weights)
        return values if self.tree is None else values.index_select(1, self.tree.nodes)

    def _at_once(self, states: Tensor, labels: Tensor | None, count: Count) -> Arguments:
        values = self._of_all_tokens(states, self.weights)
        output = {"logits": wrap(values, Layout(self.ragged, 1))}
        if labels is None:
            return output
        assert self.head.ignored is not None
        loss = F.cross_entropy(
            values.float().flatten(0, 1),
            labels,
            ignore_index=self.head.ignored,
            reduction="mean" if count is None else "sum",
        )
        return output | {"loss": loss if count is None else loss / count}

    def _chunks(self, tokens: Tensor) -> list[logits.Chunk]:
        size = logits.rows_in_a_chunk(self.head.width, self.ragged.device)
        return list(logits.chunks(tokens, self.tree and self.tree.host_nodes, size))

    def _without_gradients(self, states: Tensor, labels: Tensor | None, count: Count) -> Arguments:
        rows, ignored, ragged = self.rows, self.head.ignored, self.ragged
        assert rows is not None
        if labels is not None and ignored is not None:
            logits.labelled_tokens(labels, ignored, self.head.width)
        everyone = torch.arange(ragged.total, device="cpu")
        is_padded = rows.width is not None
        values, loss = logits.without_gradients(
            functools.partial(self.head.logits, weights=self.weights),
            states,
            self._chunks(everyone),
            rows.is_real.flatten().nonzero().flatten() if is_padded else everyone,
            rows.is_real.numel() if is_padded else ragged.total,
            None if labels is None or ignored is None else (labels, ignored),
        )
        if is_padded:
            output = {"logits": values.unflatten(0, rows.is_real.shape)}
        else:
            output = {"logits": wrap(values.unsqueeze(0), Layout(ragged, 1))}
        return output if loss is None else output | {"loss": loss / count}

    def _with_pending_logits(self, states: Tensor, labels: Tensor, count: Count) -> Arguments:
        rows, head, device = self.rows, self.head, states.device
        assert rows is not None and head.ignored is not None
        parts = self._chunks(logits.labelled_tokens(labels, head.ignored, head.width))
        logits_of = functools.partial(head.logits, weights=self.weights)
        loss = logits.summed_loss(logits_of, states, labels, parts) / count
        precision = functools.partial(_autocast, device, models.autocast_dtype(device))

        def compute(weights: Weights) -> Tensor:
            with precision():
                values = self._of_all_tokens(states.unsqueeze(0), weights)
            return rows.unpack(wrap(values, Layout(self.ragged, 1)))

        def sample(weights: Weights) -> Tensor:
            with precision():
                return head.logits(states[-1:], weights)

        later = pending.Later(compute, sample, self.weights)
        if loss.requires_grad:
            later.follow_backward(loss)
        return {"loss": loss, "logits": pending.PendingLogits(later, later.expected.dtype)}


def _autocast(device: torch.device, dtype: torch.dtype | None) -> contextlib.AbstractContextManager:
    if not torch.amp.is_autocast_available(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
