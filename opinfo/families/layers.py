"""Embeddings, norms, convolution, pooling, interpolation and recurrent layers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..batches import (
    FEATURES_LAST,
    NONEMPTY_STORAGES,
    STORAGES,
    Batch,
    longer,
    names_sequence,
)
from ..entry import FLOATS, WIDE_FLOATS, Generator, Op, Skip
from ..operands import B, J, Sequences
from ..references import real_elements_then_split
from ..sample import Sample, call
from ..variants import as_given

PIXELS = [(B, 4, J, 2), (B, 8, 4, J), (B, J, 4, 2, 2)]
CHANNELS = (B, 4, J)
ROOMY = longer(STORAGES, 4)
ROOMY_BATCHES = tuple(layout for layout in ROOMY if layout.lengths)


def apply(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def embedding(b: Batch) -> Iterator[Sample]:
    yield call(b.ids(7), b.dense((7, 3)))
    if b.thorough:
        yield call(b.ids(7), b.dense((7, 3)), padding_idx=2)
        yield call(b.jagged(None, torch.int32, 0, 7), b.dense((7, 3)))
    if b.plain:
        yield call(b.jagged(None, torch.int64, 7, 9), b.dense((7, 3))).raises()


def embedding_bag(b: Batch) -> Iterator[Sample]:
    def expected(ids: Sequences, weight: Any, per_sample_weights: Any = None, **kwargs: Any) -> Any:
        # The 1-D form with offsets is dense PyTorch's own way to give bags different lengths.
        offsets = torch.tensor([0, *ids.lengths], device=weight.device).cumsum(0)
        scale = per_sample_weights.joined()[0] if per_sample_weights is not None else None
        kwargs.update(per_sample_weights=scale, include_last_offset=True)
        return F.embedding_bag(ids.joined()[0], weight, offsets, **kwargs)

    samples = [call(b.ids(7, (B, J)), b.dense((7, 3)), mode=m) for m in ("sum", "mean", "max")]
    samples.append(call(b.ids(7, (B, J)), b.dense((7, 3)), padding_idx=2))
    weights = b.other((B, J))
    samples.append(call(b.ids(7, (B, J)), b.dense((7, 3)), mode="sum", per_sample_weights=weights))
    yield from (sample.gives(expected) for sample in samples)


def feature_norm(bias: bool) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        affine = [b.dense((6,)) for _ in range(1 + bias)]
        yield call(b.jagged(), (6,), *affine, 1e-3)
        yield call(b.jagged(), (6,))
        if b.shape[-2:] == (2, 6):
            yield call(b.jagged(), (2, 6), b.dense((2, 6)))
        if b.thorough:
            yield call(b.jagged(), b.shape[b.ragged :]).labelled("over the ragged dim too")
        if b.plain:
            yield call(b.jagged(), (5,)).raises()
            yield call(b.jagged((B, 6, J)), (sum(b.lengths),)).raises()

    return generate


def batch_norm(b: Batch) -> Iterator[Sample]:
    def statistics() -> list[Any]:
        return [b.dense((4,), low=0.5, high=2, grad=False) for _ in range(2)]

    for shape in (CHANNELS, (B, 4, J, 3)):
        affine = [b.dense((4,)), b.dense((4,))]
        yield call(b.jagged(shape), *statistics(), *affine, False)
        if any(b.lengths):
            training = call(b.jagged(shape), *statistics(), *affine, True, 0.3)
            yield training.using(real_elements_then_split)
            yield call(b.jagged(shape), None, None, training=True).using(real_elements_then_split)


def batch_norm_module(b: Batch) -> Iterator[Sample]:
    yield call(nn.BatchNorm1d(4, dtype=b.dtype), b.jagged(CHANNELS)).using(real_elements_then_split)
    yield call(nn.BatchNorm1d(4, dtype=b.dtype).eval(), b.jagged(CHANNELS))


def group_norm(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(CHANNELS), 2, b.dense((4,)), b.dense((4,)))
    yield call(b.jagged((B, 4, J, 3)), 1)


def instance_norm(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(CHANNELS))
    yield call(b.jagged(CHANNELS), weight=b.dense((4,)), bias=b.dense((4,)), eps=1e-2)


def conv1d(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(CHANNELS), b.dense((5, 4, 3)), b.dense((5,)))
    yield call(b.jagged(CHANNELS), b.dense((5, 4, 3)), None, 2, 1)
    yield call(b.jagged(CHANNELS), b.dense((4, 1, 3)), padding="same", groups=4)
    if b.thorough:
        yield call(b.jagged(CHANNELS), b.dense((5, 4, 1)))
        yield call(b.jagged(CHANNELS), b.dense((6, 2, 4)), padding="same", groups=2)
        yield call(b.jagged(CHANNELS), b.dense((6, 2, 2)), None, [3], [4], [2], 2)
        yield call(b.jagged(CHANNELS, lengths=(1, 2, 1)), b.dense((5, 4, 5)), padding=2)
    if b.plain:
        short = b.jagged(CHANNELS, lengths=(5, 2, 4))
        yield call(short, b.dense((5, 4, 3))).raises(names_sequence(1))


def convolution(op: Any, x: Any, w: Any, b: Any = None, stride: int = 1, padding: int = 0) -> Any:
    return op(x, w, b, [stride], [padding], [1], False, [0], 1)


def conv_transpose1d(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(CHANNELS), b.dense((4, 5, 3)), b.dense((5,)))
    yield call(b.jagged(CHANNELS), b.dense((4, 3, 3)), None, 2, 1, 1, 2)


def pooling(*choices: dict[str, Any]) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        yield call(b.jagged(CHANNELS), 2)
        yield call(b.jagged(CHANNELS), 3, 2, 1)
        yield call(b.jagged((B, J, 6)), 2)
        if b.thorough:
            for kwargs in ({"ceil_mode": True}, *choices):
                yield call(b.jagged(CHANNELS), 3, 2, 1, **kwargs)
        if b.plain:
            yield call(b.jagged(CHANNELS, lengths=(5, 2, 4)), 3).raises(names_sequence(1))

    return generate


def adaptive_pooling(b: Batch) -> Iterator[Sample]:
    for size in (1, 3, 8):
        yield call(b.jagged(CHANNELS), size)
    yield call(b.jagged((B, J, 6)), 4)


def interpolate(b: Batch) -> Iterator[Sample]:
    for mode in ("nearest", "linear", "nearest-exact", "area") if b.thorough else ("linear",):
        yield call(b.jagged(CHANNELS), size=6, mode=mode)
        yield call(b.jagged(CHANNELS), scale_factor=2, mode=mode)
        yield call(b.jagged(CHANNELS), scale_factor=0.7, mode=mode)
    yield call(b.jagged(CHANNELS), scale_factor=1.5, mode="linear", align_corners=True)
    yield call(b.jagged((B, J, 6)), scale_factor=2)


def recurrent(kind: Any, **own_options: Any) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        def layer(**options: Any) -> nn.Module:
            return kind(6, 3, batch_first=True, dtype=b.dtype, **options)

        yield call(layer(), b.jagged((B, J, 6)))
        if b.thorough:
            state = [b.dense((4, B, 3)) for _ in range(2)]
            deep = layer(num_layers=2, bidirectional=True)
            yield call(deep, b.jagged((B, J, 6)), tuple(state) if kind is nn.LSTM else state[0])
            yield call(layer(bias=False, **own_options), b.jagged((B, J, 6)))

    return generate


def run_recurrent(module: nn.Module, *args: Any) -> list[Any]:
    """The output and the last states, each with the batch dim first."""
    output, states = module(*args)
    states = states if isinstance(states, tuple) else (states,)
    return [output, *(state.transpose(0, 1) for state in states)]


def stock_modules(b: Batch) -> Iterator[Sample]:
    block = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.RMSNorm(8), nn.Softmax(1))
    yield call(block.to(b.dtype), b.jagged((B, J, 6)))
    yield call(nn.Embedding(7, 3, padding_idx=1, dtype=b.dtype), b.ids(7, (B, J)))
    stem = [nn.Conv1d(4, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.PReLU(6), nn.MaxPool1d(2)]
    yield call(nn.Sequential(*stem, nn.AdaptiveAvgPool1d(1)).to(b.dtype), b.jagged(CHANNELS))
    reflecting = nn.Conv1d(4, 2, 3, padding=1, padding_mode="reflect", dtype=b.dtype)
    yield call(reflecting, b.jagged(CHANNELS))


def native_layer_norm(op: Any, x: Any, shape: Any, weight: Any = None, bias: Any = None) -> Any:
    return op(x, shape, weight, bias, 1e-5)[0]


def aten_batch_norm(op: Any, x: Any, mean: Any, var: Any, w: Any, bias: Any, *mode: Any) -> Any:
    return op(x, w, bias, mean, var, mode[0], mode[-1] or 0.1, 1e-5, False)


def native_batch_norm(op: Any, x: Any, mean: Any, var: Any, w: Any, bias: Any, *mode: Any) -> Any:
    return op(x, w, bias, mean, var, mode[0], mode[-1] or 0.1, 1e-5)[0]


def frozen_batch_norm(op: Any, x: Any, mean: Any, var: Any, w: Any, bias: Any, train: bool) -> Any:
    return op(x, w, bias, mean, var, 0.1, 1e-5)[0]


def upsampling(*args: Any) -> Generator:
    return lambda b: [call(b.jagged(CHANNELS), [6], *args), call(b.jagged((B, J, 6)), [4], *args)]


def grids(b: Batch, dims: int) -> Iterator[Any]:
    """Images or volumes, ragged in their first or in their last spatial dim."""
    yield b.jagged((B, 2, J, *[4] * (dims - 1)))
    yield b.jagged((B, 2, *[4] * (dims - 1), J))


def on_grids(dims: int, *args: Any) -> Generator:
    return lambda b: [call(x, *args) for x in grids(b, dims)]


def grid_convolution(dims: int) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        for stride, x in enumerate(grids(b, dims), 1):
            yield call(x, b.dense((2, 2, *[3] * dims)), b.dense((2,)), stride, 1)

    return generate


def grid_ops(dims: int) -> Iterator[Op]:
    fields: dict[str, Any] = {"layouts": ROOMY_BATCHES[::3], "dtypes": WIDE_FLOATS[:1]}
    for name in ("conv", "conv_transpose"):
        yield Op(f"{name}{dims}d", grid_convolution(dims), **fields)
    yield Op(
        f"avg_pool{dims}d", on_grids(dims, 3, 2, 1), marks=[STRIDED_OUT] * (dims == 3), **fields
    )
    yield Op(f"max_pool{dims}d", on_grids(dims, 3, 2, 1), **fields)
    yield Op(f"lp_pool{dims}d", on_grids(dims, 2, 2), **fields)
    adaptive = on_grids(dims, [3] * dims)
    yield Op(f"adaptive_avg_pool{dims}d _adaptive_avg_pool{dims}d", adaptive, **fields)
    name = f"adaptive_max_pool{dims}d"
    yield Op(name, adaptive, title=name, call=getattr(F, name), **fields)
    yield Op(f"max_pool{dims}d_with_indices", on_grids(dims, 3, 2, 1), **fields)
    yield Op(f"{name}_with_indices", adaptive, aten={name: as_given}, **fields)


def op(names: str, generate: Generator, **fields: Any) -> Op:
    return Op(names, generate, **{"dtypes": WIDE_FLOATS, "layouts": ROOMY_BATCHES, **fields})


NO_SECOND_GRADIENT_OF_NOTHING = Skip(
    "the dense op's double backward fails on an empty input",
    r"empty\]|no sequences",
    modes=("double_backward",),
)
STRIDED_OUT = Skip("the dense op fills a strided `out` in the wrong order", r"\(out=\)")
CRASHES_ON_NOTHING = Skip(
    "the backward of dense `aten.native_batch_norm` divides by zero on an empty input",
    r"native_batch_norm.*(empty\]|no sequences)",
    modes=("backward",),
)
RECURRENT: dict[str, Any] = {"call": run_recurrent, "layouts": NONEMPTY_STORAGES}

OPS = [
    Op("embedding", embedding, dtypes=FLOATS[:3], marks=[NO_SECOND_GRADIENT_OF_NOTHING],
       aten={"embedding": lambda op, ids, weight: op(weight, ids)}),
    op("embedding_bag", embedding_bag, layouts=STORAGES, note="each sequence is a bag"),
    Op("one_hot", lambda b: [call(b.ids(5), 5)], dtypes=(torch.int64,), differentiable=False),
    Op("layer_norm", feature_norm(bias=True), dtypes=FLOATS, layouts=FEATURES_LAST,
       aten={"native_layer_norm": native_layer_norm}),
    Op("rms_norm", feature_norm(bias=False), dtypes=FLOATS, layouts=FEATURES_LAST,
       aten={"_fused_rms_norm": lambda op, x, shape, weight, eps: op(x, shape, weight, eps)[0]}),
    op("batch_norm", batch_norm, layouts=STORAGES, note="statistics count real elements only",
       marks=[CRASHES_ON_NOTHING],
       aten={"batch_norm": aten_batch_norm, "native_batch_norm": native_batch_norm,
             "_native_batch_norm_legit": native_batch_norm,
             "_native_batch_norm_legit_no_training": frozen_batch_norm}),
    op("", batch_norm_module, title="nn.BatchNorm1d", call=apply, layouts=NONEMPTY_STORAGES),
    op("group_norm", group_norm, layouts=ROOMY),
    op("instance_norm", instance_norm),
    op("local_response_norm", lambda b: [call(b.jagged(CHANNELS), 2, 0.5)]),
    op("conv1d", conv1d, layouts=ROOMY, aten={"convolution": convolution}),
    op("conv_transpose1d", conv_transpose1d),
    op("avg_pool1d", pooling({"count_include_pad": False})),
    op("max_pool1d", pooling({"dilation": 2}, {"return_indices": True})),
    op("max_pool1d_with_indices", pooling()),
    op("lp_pool1d", lambda b: [call(b.jagged(CHANNELS), 2, 3, 2)]),
    op("adaptive_avg_pool1d", adaptive_pooling),
    op("adaptive_max_pool1d", adaptive_pooling),
    op("adaptive_max_pool1d_with_indices", adaptive_pooling),
    op("interpolate", interpolate),
    op("upsample_nearest1d _upsample_nearest_exact1d", upsampling()),
    op("upsample_linear1d", upsampling(False)),
    *grid_ops(2),
    *grid_ops(3),
    op("pixel_shuffle", lambda b: [call(b.jagged(shape), 2) for shape in PIXELS],
       layouts=NONEMPTY_STORAGES),
    op("pixel_unshuffle", lambda b: [call(b.jagged(at, lengths=(2, 6, 4)), 2) for at in PIXELS],
       layouts=NONEMPTY_STORAGES),
    op("channel_shuffle native_channel_shuffle", lambda b: [call(b.jagged(CHANNELS), 2)]),
    op("_pack_padded_sequence", lambda b: [call(b.jagged(), torch.arange(4), True).raises("pack")],
       layouts=STORAGES[:1], differentiable=False),
    op("lstm", recurrent(nn.LSTM, proj_size=2), title="nn.LSTM", **RECURRENT),
    op("gru", recurrent(nn.GRU), title="nn.GRU", **RECURRENT),
    op("rnn_tanh", recurrent(nn.RNN), title="nn.RNN", **RECURRENT),
    op("rnn_relu", recurrent(lambda *args, **kwargs: nn.RNN(*args, nonlinearity="relu", **kwargs)),
       title="nn.RNN with ReLU", **RECURRENT),
    op("", stock_modules, title="stock modules in sequence", call=apply),
]  # fmt: skip
