"""`stft`, which pads each signal at its own ends."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import to_packed
from njt.core.construction.trusted import from_rows
from njt.core.rules import Op, rule
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor
from njt.ops.common.large import HEAVY_CALL, loop_is_faster, on_each_sequence
from njt.ops.common.windows.sliding import Window, picked


@rule("torch.stft Tensor.stft")
def _stft(
    op: Op,
    x: JaggedTensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    if not isinstance(x, JaggedTensor) or isinstance(window, JaggedTensor) or x.ndim != 2:
        raise RuntimeError("expected jagged (B, j) signals and a dense window")
    hop = n_fft // 4 if hop_length is None else hop_length
    if n_fft < 1 or hop < 1:
        raise RuntimeError(f"n_fft and hop_length must be positive, got {n_fft} and {hop}")
    if center and align_to_window is not None:
        raise RuntimeError("align_to_window needs center=False")
    signals: Any = x
    if center:
        signals = F.pad(x.unsqueeze(1), (n_fft // 2, n_fft // 2), pad_mode).squeeze(1)
    elif align_to_window and win_length is not None and win_length < n_fft:
        margin = n_fft - win_length  # the window stands in the middle of its frame
        signals = F.pad(x, (margin // 2, margin - margin // 2))
    frame = Window(n_fft, hop, 0, 0)
    frames = frame.outputs(signals._layout.ragged)
    options = {"normalized": normalized, "onesided": onesided, "return_complex": return_complex}

    def dense(signal: Tensor) -> Tensor:
        return torch.stft(signal, n_fft, hop, win_length, window, center=False, **options)  # type: ignore[arg-type]

    if loop_is_faster(signals, 2, HEAVY_CALL):
        return on_each_sequence(dense, Layout(frames, 2), signals)
    data, layout = to_packed(signals)
    apart, firsts = frame.set_apart(data, 1, layout.ragged, 0)
    return from_rows(picked(dense(apart).squeeze(0).transpose(0, 1), 0, frames, firsts), frames, 2)
