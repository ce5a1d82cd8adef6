"""`pack_padded_sequence`, recurrent layers on its result, and `pad_packed_sequence`.

Each sequence has the `PackedSequence` that it would have alone: its own tokens as `data`, and ones
as `batch_sizes`. Nothing needs sorting then, so the permutations are the identity.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from njt._torch.packed_sequences import input_being_packed, rnn_code_is_asking
from njt.core.autograd.link import to_packed, wrap
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor
from njt.vectorize.call import Argument, Call, Declined, rule, run
from njt.vectorize.rules.factories import as_number
from njt.vectorize.values.batch_total import BatchTotal
from njt.vectorize.values.count import batch_size
from njt.vectorize.values.length import Length, is_literally, read_numbers
from njt.vectorize.values.per_sequence import (
    FIRST,
    Axis,
    PerSequence,
    as_dense_code_has_it,
    axis_of,
    count_among,
    has_one_row_each,
    is_tokens,
    len_of,
    per_sequence,
    rows,
    sizes_for_one,
)


def _has_a_ragged_length(x: Argument) -> bool:
    return axis_of(x) is not None and Length in map(type, sizes_for_one(x)[:2])


def _with_a_batch_dim(lengths: Argument) -> Argument:
    """Of the list `[T] * B`, each sequence takes its own entry."""
    is_a_list = type(lengths) is PerSequence and lengths.axis is None and lengths.ndim == 1
    if is_a_list and is_literally(lengths.sizes_for_one()[0], lengths.count):
        return rows(lengths.unwrap().diagonal())
    return lengths


@rule("sort", first=True)
def _needs_no_sorting(call: Call) -> Argument:
    if not _has_a_ragged_length(input_being_packed()):
        raise Declined
    lengths = _with_a_batch_dim(call.args[0])
    if type(lengths) is not PerSequence or not has_one_row_each(lengths):
        raise Declined
    order = run(torch.arange, batch_size(lengths.count), device=lengths.device)
    return torch.return_types.sort((lengths, order))


@rule("index_select __getitem__", with_totals=True, first=True)
def _in_the_same_order(call: Call) -> Argument:
    x, order = call.args[0], call.args[-1]
    if (axis := axis_of(x)) is None or type(order) is not BatchTotal or not rnn_code_is_asking():
        raise Declined
    dim = call.args[1] if call.name == "index_select" else 0
    if axis != Axis(dim) or not is_literally(sizes_for_one(x)[dim], 1):
        raise Declined
    if not torch.equal(order.unwrap(), torch.arange(count_among([x]), device=order.device)):
        raise Declined
    return x


def _one_for_each(lengths: Argument, count: int) -> Length:
    if type(lengths) is BatchTotal and not (lengths.traits.is_pooled or lengths.traits.mixed):
        lengths = lengths.unwrap()
    elif has_one_row_each(lengths):
        lengths = as_dense_code_has_it(lengths)
    if type(lengths) is not Tensor or lengths.shape != (count,):
        raise RuntimeError("lengths must have one number for each sequence, made from it alone")
    return read_numbers(lengths)


@rule("_pack_padded_sequence", first=True)
@rule("_pack_padded_sequence", with_totals=True)
def _pack(call: Call) -> Argument:
    x, lengths, batch_first = call.args
    if not _has_a_ragged_length(x):
        raise Declined
    x = x if batch_first else run(Tensor.transpose, x, 0, 1)
    if type(x) is not JaggedTensor or x._layout.dims != (1,):
        raise RuntimeError("each sequence must be one entry of the batch dim, with one length")
    whole, length = sizes_for_one(x)[1], _one_for_each(_with_a_batch_dim(lengths), len_of(x))
    x._layout.ragged.require(
        lambda own: (length.values > 0) & (length.values <= own),
        "each of `lengths` must be at least 1, and at most the sequence's own length",
    )
    if length.is_surely(whole):
        length = whole
    else:
        (data, layout), kept = to_packed(x), length.structure(x.device)
        x = wrap(data.index_select(1, kept.rows_from(layout.ragged.starts)), Layout(kept, 1))
    ones = run(torch.ones, length, dtype=torch.int64, device="cpu")
    return _as_data(x), ones


def _as_data(x: JaggedTensor) -> Tensor:
    """As tokens that were flattened with time first."""
    return per_sequence(x, Axis(0, sizes_for_one(x)[1]))


def _steps_in(batch_sizes: Argument) -> Length | None:
    """None unless it is that of each sequence alone."""
    if type(batch_sizes) is not PerSequence or batch_sizes.axis is not None:
        return None
    stack = batch_sizes.held
    if type(stack) is not JaggedTensor or stack.ndim != 2 or stack.dtype is not torch.int64:
        return None
    return sizes_for_one(batch_sizes)[0] if stack.values().eq(1).all() else None


def _as_a_batch(data: Argument, batch_sizes: Argument) -> JaggedTensor:
    length = _steps_in(batch_sizes)
    if length is None or not is_tokens(data) or data.axis.dim != FIRST.dim:
        raise Declined
    if not length.is_surely(sizes_for_one(data)[0]):
        raise RuntimeError("the data of a PackedSequence must have a row for each step")
    return data.unwrap()


@rule("__getitem__", first=True)
def _size_of_the_first_step(call: Call) -> Argument:
    """From it a recurrent layer takes the batch size of its state."""
    x, key = call.args
    is_first = type(x) is PerSequence and is_literally(key, 0) and x.axis is None
    if not is_first or not rnn_code_is_asking() or _steps_in(x) is None:
        raise Declined
    return batch_size(x.count)


@rule("lstm gru rnn_tanh rnn_relu", first=True)
def _recurrent(call: Call) -> Argument:
    x = _as_a_batch(*call.args[:2])
    output, *states = run(call.op, x, *call.args[2:], True)
    return _as_data(output), *states


@rule("_pad_packed_sequence", first=True)
def _unpack(call: Call) -> Argument:
    data, batch_sizes, batch_first, fill, total = call.args
    x = _as_a_batch(data, batch_sizes).clone()
    length, total = sizes_for_one(x)[1], as_number(total)
    if not length.is_surely(total):
        x = run(F.pad, x, [0, 0] * (x.ndim - 2) + [0, total - length], value=fill)
    return x if batch_first else run(Tensor.transpose, x, 0, 1), rows(length.values.clone())
