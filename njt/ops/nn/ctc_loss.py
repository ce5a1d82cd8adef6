"""The CTC loss, on jagged frames, jagged targets or both."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.core.autograd.link import packed_values
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor
from njt.kernels.common.length_classes import class_rows, length_classes, take_padded
from njt.kernels.common.streams import upload
from njt.ops.common.indexing.indices import on_device
from njt.ops.common.losses import reduced, reduction_name


@rule("ctc_loss")
def _ctc_loss(
    op: Op,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: Any = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    is_jagged = isinstance(log_probs, JaggedTensor)
    if log_probs.ndim != 3 or (is_jagged and not log_probs._layout.sequence_first):  # type: ignore[attr-defined]
        raise RuntimeError("log_probs must be (T, B, C), as in dense: pass x.transpose(0, 1)")
    if is_traced(getattr(log_probs, "_data", log_probs)):  # Dynamo breaks the graph at this error
        raise NotImplementedError("ctc_loss reads the lengths in Python, which a graph cannot do")
    if targets.ndim not in (1, 2):
        raise RuntimeError("the targets must have one or two dims")
    frame_counts, label_counts = (
        torch.as_tensor(lengths, device="cpu").long() for lengths in (input_lengths, target_lengths)
    )
    frames, frame_offsets = _rows(log_probs.transpose(0, 1), frame_counts, "input_lengths")
    if targets.ndim == 1:
        labels = targets
        label_offsets = upload(F.pad(label_counts.cumsum(0), (1, 0)), targets.device)
        if label_counts.shape != frame_counts.shape or len(labels) != label_counts.sum():
            raise RuntimeError("target_lengths must divide the targets among the sequences")
    else:
        labels, label_offsets = _rows(targets, label_counts, "target_lengths")
    if label_counts.shape != frame_counts.shape:
        raise RuntimeError("log_probs and the targets hold different numbers of sequences")

    # The dense kernel needs padding, so it gets one class of similar lengths at a time.
    # A spare row lets a class of empty sequences have one frame, which the kernel requires.
    frames, labels = F.pad(frames, (0, 0, 0, 1)), F.pad(labels, (0, 1))
    order, losses = [label_counts[:0]], [frames[:0, 0]]
    sizes = frame_counts.clamp_min(1), label_counts.clamp_min(1)
    for members, (most_frames, most_labels) in length_classes(*sizes):
        padded = _padded(frames, frame_offsets, members, most_frames).transpose(0, 1)
        wanted = _padded(labels, label_offsets, members, most_labels)
        lengths = frame_counts[members], label_counts[members]
        order.append(members)
        losses.append(F.ctc_loss(padded, wanted, *lengths, blank, "none", zero_infinity))
    each = torch.cat(losses)[upload(torch.cat(order).argsort(), frames.device)]
    name = reduction_name(reduction)
    return reduced(each / upload(sizes[1], each.device).to(each) if name == "mean" else each, name)


def _rows(batch: Tensor, used: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """The rows of a jagged or dense batch and their offsets, once `used` is known to fit."""
    if used.shape != (len(batch),) or (used < 0).any():
        raise RuntimeError(f"{name} must hold one length for each of {len(batch)} sequences")
    if not isinstance(batch, JaggedTensor):
        if (used > batch.shape[1]).any():
            raise RuntimeError(f"{name} cannot exceed {batch.shape[1]}")
        offsets = torch.arange(len(batch) + 1, device=batch.device) * batch.shape[1]
        return batch.flatten(0, 1), offsets
    ragged = batch._layout.ragged
    ragged.require(
        lambda lengths: lengths >= on_device(used, lengths.device),
        f"{name} cannot exceed the lengths",
    )
    return packed_values(batch).squeeze(0), ragged.offsets


def _padded(rows: Tensor, offsets: Tensor, members: Tensor, length: int) -> Tensor:
    return take_padded(rows, *class_rows(offsets, upload(members, offsets.device), length))
