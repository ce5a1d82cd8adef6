"""`nn.LSTM`, `nn.GRU` and `nn.RNN`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from opinfo.batches import NONEMPTY_STORAGES, STORAGES, Batch
from opinfo.common.layers import layer_op
from opinfo.entry import Generator
from opinfo.operands import B, J
from opinfo.sample import Sample, call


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


RECURRENT: dict[str, Any] = {"call": run_recurrent, "layouts": NONEMPTY_STORAGES}

OPS = [
    layer_op("_pack_padded_sequence",
             lambda b: [call(b.jagged(), torch.arange(4), True).raises("pack")],
             layouts=STORAGES[:1], differentiable=False),
    layer_op("lstm", recurrent(nn.LSTM, proj_size=2), title="nn.LSTM", **RECURRENT),
    layer_op("gru", recurrent(nn.GRU), title="nn.GRU", **RECURRENT),
    layer_op("rnn_tanh", recurrent(nn.RNN), title="nn.RNN", **RECURRENT),
    layer_op("rnn_relu",
             recurrent(lambda *args, **kwargs: nn.RNN(*args, nonlinearity="relu", **kwargs)),
             title="nn.RNN with ReLU", **RECURRENT),
]  # fmt: skip
