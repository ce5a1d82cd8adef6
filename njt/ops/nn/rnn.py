"""`nn.LSTM`, `nn.GRU` and `nn.RNN`. Each sequence's last state is that of its own last step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, rule
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import require
from njt.core.tensor import JaggedTensor
from njt.kernels.common.indexing import copy_to_rows_
from njt.kernels.common.streams import upload


class _Schedule:
    """The order of a `PackedSequence`: step by step, and within a step the longest first."""

    def __init__(self, ragged: Ragged) -> None:
        self.ragged = ragged
        self.order = ragged.lengths.argsort(descending=True, stable=True)
        self.ranks = self.order.argsort()
        # How many sequences take each step. The dense op wants these on the CPU.
        self.batch_sizes = ragged.count - ragged.host_lengths.bincount().cumsum(0)[:-1]

    def step_rows(self, backwards: bool = False) -> Tensor:
        """Where each packed row stands in this order."""
        ragged, sizes = self.ragged, self.batch_sizes
        steps = ragged.lengths[ragged.ids] - 1 - ragged.positions if backwards else ragged.positions
        return upload(sizes.cumsum(0) - sizes, steps.device)[steps] + self.ranks[ragged.ids]


def _moved_to(step_rows: Tensor, rows: Tensor) -> Tensor:
    return copy_to_rows_(torch.empty_like(rows), 0, step_rows, rows)


def _as_hx(states: list[Tensor]) -> Any:
    return states[0] if len(states) == 1 else states


@rule("lstm gru rnn_tanh rnn_relu")
def _recurrent(op: Op, x: Tensor, hx: Any, params: Any, *options: Any) -> tuple[Tensor, ...]:
    if isinstance(params, Tensor) or not isinstance(params[0], Tensor) or len(options) != 6:
        raise RuntimeError("pass the jagged tensor itself, not a PackedSequence of it")
    options, batch_first = options[:-1], options[-1]
    states = [hx] if isinstance(hx, Tensor) else list(hx)
    if not isinstance(x, JaggedTensor) or any(
        isinstance(tensor, JaggedTensor) for tensor in (*states, *params)
    ):
        raise RuntimeError("the initial state and the weights must be dense")
    if batch_first == x._layout.sequence_first or x.ndim != 3 or x._layout.dims != (1,):
        raise RuntimeError(
            "expected a (B, j, features) batch with batch_first=True, or its transpose(0, 1) "
            "with batch_first=False"
        )
    data, layout = to_packed(x)
    ragged = layout.ragged
    for state in states:
        require(state.shape[1] == ragged.count, lambda: "expected a state for each sequence")
    if ragged.count == 0:
        output, *last = op(data.transpose(0, 1), hx, params, *options, True)
        return wrap(output.transpose(0, 1), layout), *last
    ragged.require_at_least(1, "a recurrent layer needs at least one step")

    schedule, rows = _Schedule(ragged), data.squeeze(0)
    states = [state.index_select(1, schedule.order) for state in states]
    if rows.is_cpu:
        rows, *last = _layer_by_layer(op, rows, schedule, states, params, *options)
    else:
        step_rows = schedule.step_rows()
        steps = _moved_to(step_rows, rows)
        steps, *last = op(steps, schedule.batch_sizes, _as_hx(states), params, *options)
        rows = steps.index_select(0, step_rows)
    return wrap(rows.unsqueeze(0), layout), *(s.index_select(1, schedule.ranks) for s in last)


def _layer_by_layer(
    op: Op,
    rows: Tensor,
    schedule: _Schedule,
    states: list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> list[Tensor]:
    """For the CPU, where the packed op's backward takes time `longest * total`."""
    directions = [schedule.step_rows(backwards) for backwards in (False, True)[: 1 + bidirectional]]
    per_pass = len(params) // (num_layers * len(directions))
    last: list[list[Tensor]] = []
    for layer in range(num_layers):
        rows, outputs = F.dropout(rows, dropout, train and layer > 0), []
        for step_rows in directions:
            at = len(last)
            options = params[at * per_pass : (at + 1) * per_pass], has_biases, 1, 0.0, train
            first = [state[at : at + 1] for state in states]
            steps, ends = _one_pass(op, _moved_to(step_rows, rows), schedule, first, options)
            outputs.append(steps.index_select(0, step_rows))
            last.append(ends)
        rows = torch.cat(outputs, 1) if bidirectional else outputs[0]
    return [rows, *map(torch.cat, zip(*last))]


def _one_pass(
    op: Op, steps: Tensor, schedule: _Schedule, states: list[Tensor], options: tuple
) -> tuple[Tensor, list[Tensor]]:
    """One layer and direction. Each run of steps in which no sequence ends is one dense call."""
    actives, durations = schedule.batch_sizes.unique_consecutive(return_counts=True)
    runs, actives = steps.split((actives * durations).tolist()), actives.tolist()
    outputs, ended = [], []
    for run, active, remaining in zip(runs, actives, [*actives[1:], 0]):
        block = run.unflatten(0, (-1, active))
        output, *states = op(block, _as_hx(states), *options, False, False)
        outputs.append(output.flatten(0, 1))
        ended.append([state[:, remaining:] for state in states])
        states = [state[:, :remaining] for state in states]
    return torch.cat(outputs), [torch.cat(parts[::-1], 1) for parts in zip(*ended)]


@rule("_pack_padded_sequence")
def _pack_padded_sequence(op: Op, *args: Any, **kwargs: Any) -> Any:
    raise RuntimeError("a jagged batch needs no packing: pass it to the recurrent layer as it is")
