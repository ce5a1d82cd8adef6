"""`stft`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from opinfo.batches import STORAGES, Batch, longer, names_sequence
from opinfo.entry import COMPLEX, Op
from opinfo.operands import B, J
from opinfo.sample import Sample, call

SIGNALS = tuple(layout for layout in longer(STORAGES, 8) if layout.lengths)[::2]


def spectrograms(b: Batch) -> Iterator[Sample]:
    def stft(size: int, *args: Any, lengths: Any = None, **kwargs: Any) -> Sample:
        window = b.dense((args[1] if len(args) > 1 else size,), torch.float64)
        x = b.jagged((B, J), lengths=lengths)
        return call(x, size, *args, window=window, **{"return_complex": True, **kwargs})

    yield stft(8)
    yield stft(7, 3, 4, center=False, normalized=True, onesided=False)
    if b.plain:
        yield stft(4, 5, pad_mode="replicate")
        yield stft(8, 3, pad_mode="constant", lengths=(1, 0, 9))
        yield stft(8, 2, 4, center=False, align_to_window=True)
        yield stft(8, lengths=(9, 4, 5)).raises(names_sequence(1))
        yield stft(8, center=False, lengths=(9, 8, 7)).raises(names_sequence(2))


OPS = [
    Op("stft", spectrograms, title="stft", call=torch.stft, dtypes=COMPLEX[::-1], layouts=SIGNALS)
]
