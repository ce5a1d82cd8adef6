"""`nn.LSTM`, `nn.GRU` and `nn.RNN`. Each sequence's last state is that of its own last step."""

from typing import Any

import torch
from torch import Tensor

from njt.core.bridge import unpack, wrap
from njt.core.ragged import Ragged
from njt.core.rules import Op, rule
from njt.core.sizes import require
from njt.core.tensor import JaggedTensor


@rule("lstm gru rnn_tanh rnn_relu")
def _recurrent(op: Op, x: Tensor, hx: Any, params: Any, *options: Any) -> tuple[Tensor, ...]:
    if isinstance(params, Tensor) or not isinstance(params[0], Tensor) or len(options) != 6:
        raise RuntimeError("pass the jagged tensor itself, not a PackedSequence of it")
    *options, batch_first = options  # type: ignore[assignment]
    states = [hx] if isinstance(hx, Tensor) else list(hx)
    if any(isinstance(tensor, JaggedTensor) for tensor in (*states, *params)):
        raise RuntimeError("the initial state and the weights must be dense")
    assert isinstance(x, JaggedTensor)
    if batch_first == x._layout.sequence_first or x.ndim != 3 or x._layout.dims != (1,):
        raise RuntimeError(
            "expected a (B, j, features) batch with batch_first=True, or its transpose(0, 1) "
            "with batch_first=False"
        )
    data, layout = unpack(x)
    ragged = layout.ragged
    for state in states:
        require(state.shape[1] == ragged.count, lambda: "expected a state for each sequence")
    if ragged.count == 0:
        output, *last = op(data.transpose(0, 1), hx, params, *options, True)
        return wrap(output.transpose(0, 1), layout), *last
    ragged.require_at_least(1, "a recurrent layer needs at least one step")

    order, ranks, batch_sizes, places = _time_major(ragged)
    steps = torch.empty_like(data[0]).index_copy(0, places, data.squeeze(0))
    states = [state.index_select(1, order) for state in states]
    hx = states[0] if isinstance(hx, Tensor) else states
    output, *last = op(steps, batch_sizes, hx, params, *options)
    output = wrap(output.index_select(0, places).unsqueeze(0), layout)
    return output, *(state.index_select(1, ranks) for state in last)


def _time_major(ragged: Ragged) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The order of a `PackedSequence`: step by step, and within a step the longest first.

    Gives the sequences in that order, the rank of each, how many take each step (on the CPU), and
    the place of each packed row.
    """
    order = ragged.lengths.argsort(descending=True, stable=True)
    ranks = order.argsort()
    batch_sizes = ragged.count - ragged.host_lengths.bincount().cumsum(0)[:-1]
    firsts = (batch_sizes.cumsum(0) - batch_sizes).to(order.device)
    return order, ranks, batch_sizes, firsts[ragged.positions] + ranks[ragged.ids]


@rule("_pack_padded_sequence")
def _pack_padded_sequence(op: Op, *args: Any, **kwargs: Any) -> Any:
    raise RuntimeError("a jagged batch needs no packing: pass it to the recurrent layer as it is")
