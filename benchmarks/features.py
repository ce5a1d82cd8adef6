"""Layers, constructors and small models at the sizes that signals, images and text really have.

Each is timed on many small samples and on a few large ones, against a loop and against padding
with no mask. `NJT_OPS=conv` times only the rows that match.
"""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import njt
from benchmarks.common import Report, lognormal_lengths, main, offsets_of, uniform_lengths
from benchmarks.gaps import Row, add_tables, new_batch, timed, with_backward

SIZES = MANY, FEW = "many small", "a few large"
Layers = dict[str, Callable[[Tensor], object]]


def _sides(count: int, least: int, most: int) -> list[tuple[int, ...]]:
    heights, widths = (uniform_lengths(count, least, most, seed).tolist() for seed in (0, 1))
    return [(height // 4 * 4, width // 4 * 4) for height, width in zip(heights, widths)]


def _lengths(count: int, median: int, most: int) -> list[tuple[int, ...]]:
    return [(n,) for n in lognormal_lengths(count, median, median // 3, most).tolist()]


def on_waveforms() -> Layers:
    window = torch.hann_window(400)
    return {
        "conv1d of a waveform": nn.Conv1d(1, 32, 10, 5),
        "max_pool1d of a waveform": nn.MaxPool1d(4),
        "avg_pool1d of a waveform": nn.AvgPool1d(8, 4),
        "stft": lambda x: torch.stft(x.squeeze(1), 400, 160, window=window, return_complex=True),
        "reflect padding": partial(F.pad, pad=(200, 200), mode="reflect"),
        "linear resampling": partial(F.interpolate, scale_factor=0.5, mode="linear"),
        "frames by unfold": lambda x: x.unfold(-1, 400, 160).square().mean(-1),
        "standardizing": lambda x: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True),
        "pre-emphasis": lambda x: x[..., 1:] - 0.97 * x[..., :-1],
        "rfft": torch.fft.rfft,
    }


def on_channels() -> Layers:
    return {
        "conv1d": nn.Conv1d(64, 64, 3, padding=1),
        "strided conv1d": nn.Conv1d(64, 64, 3, 2),
        "depthwise conv1d": nn.Conv1d(64, 64, 15, padding=7, groups=64),
        "conv_transpose1d": nn.ConvTranspose1d(64, 32, 4, 2, 1),
        "max_pool1d": nn.MaxPool1d(2),
        "avg_pool1d": nn.AvgPool1d(3, 2, 1),
        "adaptive_avg_pool1d": nn.AdaptiveAvgPool1d(4),
        "adaptive_max_pool1d": nn.AdaptiveMaxPool1d(4),
        "group_norm": nn.GroupNorm(8, 64),
        "instance_norm": nn.InstanceNorm1d(64, affine=True),
        "nearest upsampling": partial(F.interpolate, scale_factor=2),
        "zero padding": partial(F.pad, pad=(2, 0)),
        "mean over time": lambda x: x.mean(-1),
        "amax over time": lambda x: x.amax(-1),
        "softmax over time": lambda x: x.softmax(-1),
        "cumsum over time": lambda x: x.cumsum(-1),
        "flip over time": lambda x: x.flip(-1),
        "every other step": lambda x: x[..., ::2] * 2,
    }


def on_images() -> Layers:
    resize, halves = partial(F.interpolate, size=(64, 64)), nn.Conv2d(16, 16, 3, padding=1)
    halves.bfloat16()
    return {
        "conv2d": nn.Conv2d(16, 32, 3, padding=1),
        "depthwise conv2d": nn.Conv2d(16, 16, 7, padding=3, groups=16),
        "bfloat16 conv2d": lambda x: halves(x.bfloat16()),
        "patch embedding": nn.Conv2d(16, 64, 4, 4),
        "conv_transpose2d": nn.ConvTranspose2d(16, 8, 2, 2),
        "max_pool2d": nn.MaxPool2d(2),
        "avg_pool2d": nn.AvgPool2d(2),
        "adaptive_avg_pool2d": nn.AdaptiveAvgPool2d(4),
        "global pooling": nn.AdaptiveAvgPool2d(1),
        "group_norm of images": nn.GroupNorm(4, 16),
        "instance_norm of images": nn.InstanceNorm2d(16),
        "bilinear resizing": partial(resize, mode="bilinear"),
        "bicubic resizing": partial(resize, mode="bicubic"),
        "antialiased resizing": partial(resize, mode="bilinear", antialias=True),
        "nearest doubling": partial(F.interpolate, scale_factor=2),
        "bilinear doubling": partial(F.interpolate, scale_factor=2, mode="bilinear"),
        "padding images": partial(F.pad, pad=(2, 2, 2, 2), mode="reflect"),
        "flipping images": lambda x: x.flip(-1),
        "cropping images": lambda x: x[..., 2:-2, 2:-2] * 2,
        "pixel_shuffle": nn.PixelShuffle(2),
        "unfold": nn.Unfold(2, stride=2),
    }


def on_tokens() -> Layers:
    token, scores = torch.randn(1, 1, 128), nn.Linear(128, 1)
    encoder = nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True)
    gru = nn.GRU(128, 64, batch_first=True)
    return {
        "linear": nn.Linear(128, 512),
        "layer_norm": nn.LayerNorm(128),
        "last token": lambda x: x[:, -1],
        "first token": lambda x: x[:, 0],
        "class token": lambda x: torch.cat([token.expand(len(x), -1, -1), x], 1),
        "mean pooling": lambda x: x.mean(1),
        "max pooling": lambda x: x.max(1),
        "attention pooling": lambda x: (scores(x).softmax(1) * x).sum(1),
        "differences": lambda x: x[:, 1:] - x[:, :-1],
        "roll": lambda x: x.roll(1, 1),
        "topk of tokens": lambda x: x.topk(4, 1),
        "all pairs": lambda x: x @ x.mT,
        "softmax of all pairs": lambda x: (x @ x.mT).softmax(-1) @ x,
        "cdist": lambda x: torch.cdist(x, x),
        "nearest neighbours": lambda x: torch.cdist(x[..., :3], x[..., :3]).topk(4, largest=False),
        "transformer layer": encoder,
        "GRU": lambda x: gru(x)[0],
    }


# The layers, the fixed sizes before and after the ragged ones, and those for each of `SIZES`.
GROUPS = [
    (on_waveforms, (1,), (), _lengths(256, 1500, 6000), _lengths(6, 100_000, 250_000)),
    (on_channels, (64,), (), _lengths(512, 24, 128), _lengths(6, 3000, 8000)),
    (on_images, (16,), (), _sides(128, 12, 40), _sides(6, 100, 260)),
    (on_tokens, (), (128,), _lengths(512, 24, 128), _lengths(6, 600, 1500)),
]


def _is_chosen(name: str) -> bool:
    return bool(re.search(os.environ.get("NJT_OPS", ""), name))


def _rows(report: Report, layers: Layers, samples: list[Tensor], dims: range) -> Iterator[Row]:
    """Building a batch from two ragged dims takes a copy, so those batches are built once."""
    if len(dims) == 1:
        leaf, lengths = torch.cat(samples, dims[0] - 1), [x.shape[dims[0] - 1] for x in samples]
        batch = partial(new_batch, leaf, offsets_of(torch.tensor(lengths)), dims[0])
    else:
        leaf = njt.nested_tensor(samples, jagged_dim=tuple(dims))
        batch = lambda: leaf  # noqa: E731
    padded, rows = batch().to_padded_tensor(), [sample[None].clone() for sample in samples]
    for name, layer in filter(lambda item: _is_chosen(item[0]), layers.items()):
        weights = list(layer.parameters()) if isinstance(layer, nn.Module) else []
        runs = {
            "njt": (lambda layer=layer: layer(batch()), [leaf]),
            "loop": (lambda layer=layer: [layer(row) for row in rows], rows),
            "padding": (partial(layer, padded), [padded]),
        }
        if name in ("last token", "rfft"):  # on padding these would not even look right
            del runs["padding"]
        for tensor in leaf, padded, *rows:
            tensor.requires_grad_(False)
        with torch.no_grad():
            forward = timed(report, name, {key: run for key, (run, _) in runs.items()})
        yield forward
        for tensor in leaf, padded, *rows:
            tensor.requires_grad_()
        both = {key: with_backward(run, leaves + weights) for key, (run, leaves) in runs.items()}
        yield timed(report, f"{name}, backward", both)


def _loading(report: Report, samples: list[Tensor]) -> Iterator[Row]:
    ids = [torch.randint(1000, (len(sample),)) for sample in samples]
    arrays, lists = [x.numpy() for x in samples], [x.tolist() for x in ids]
    records = [{"ids": own, "label": 1} for own in ids]
    batch, id_batch = njt.nested_tensor(samples), njt.nested_tensor(ids)
    padded, mask = batch.to_padded_tensor(), batch.padding_mask()
    pad = partial(pad_sequence, batch_first=True)
    pairs = {
        "nested_tensor of tensors": (
            lambda: njt.nested_tensor(samples),
            lambda: torch.cat(samples),
        ),
        "nested_tensor of arrays": (
            lambda: njt.nested_tensor(arrays),
            lambda: torch.cat([*map(torch.from_numpy, arrays)]),
        ),
        "nested_tensor of lists": (
            lambda: njt.nested_tensor(lists),
            lambda: pad([*map(torch.tensor, lists)]),
        ),
        "collate": (
            lambda: njt.data.collate(records),
            lambda: (pad([r["ids"] for r in records]), torch.tensor([r["label"] for r in records])),
        ),
        "from_padded": (lambda: njt.from_padded(padded, mask=mask), lambda: padded[mask]),
        "to_padded_tensor": (batch.to_padded_tensor, lambda: pad(samples)),
        "tolist": (id_batch.tolist, lambda: [x.tolist() for x in ids]),
    }
    for name, (own, peer) in pairs.items():
        if _is_chosen(name):
            yield timed(report, name, {"njt": own, "by hand": peer})


def features(report: Report) -> None:
    rows: dict[str, list[Row]] = {size: [] for size in SIZES}
    quick = Report(report.device, report.budget / 4)
    for layers, before, after, *workloads in GROUPS:
        for size, shapes in zip(SIZES, workloads):
            samples = [torch.randn(*before, *ragged, *after) for ragged in shapes]
            dims = range(len(before) + 1, len(before) + 1 + len(shapes[0]))
            rows[size] += _rows(quick, layers(), samples, dims)
            if layers is on_tokens:
                rows[size] += _loading(quick, samples)
    add_tables(report, "Features", rows, shown=int(os.environ.get("NJT_SHOWN", 30)))


if __name__ == "__main__":
    main({"features": features}, __doc__)
