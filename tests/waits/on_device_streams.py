"""Streams, graph capture and copies, on the simulated device. `test_waits.py` runs this file."""

import sys
from types import SimpleNamespace

import pytest
import torch

import njt
from njt.kernels.common import streams
from opinfo.waits.device import DEVICE
from tests.support import offsets_of
from tests.waits.support import assert_holds, batch, parts_of, waits

LENGTHS = (3, 1, 5)


@pytest.fixture
def queue(monkeypatch):
    """Sets the current stream, and whether it is being captured."""
    state = SimpleNamespace(stream="first", is_capturing=False)
    stand_ins = {
        streams.current_stream: lambda device: state.stream,
        streams.is_capturing: lambda device: state.is_capturing and device.type == DEVICE,
    }
    for name, module in list(sys.modules.items()):
        for real, stand_in in stand_ins.items() if name.startswith("njt.") else ():
            if vars(module).get(real.__name__) is real:
                monkeypatch.setattr(module, real.__name__, stand_in)
    return state


def index_getters():
    x = batch(parts_of(LENGTHS, 2))
    ragged, gaps, grid = x._layout.ragged, x[:, 1:]._layout.gaps, (x @ x.mT)._layout.grid
    on_host = njt.nested_tensor(parts_of(LENGTHS))
    return [
        lambda: ragged.ids,
        lambda: ragged.positions,
        lambda: ragged.offsets32,
        lambda: gaps.rows,
        lambda: grid.minor_rows,
        lambda: grid.transposing_order,
        lambda: on_host.to(DEVICE)._layout.ragged.offsets,
    ]


def test_each_stream_has_its_own_indices(queue):
    for get in index_getters():
        queue.stream = "first"
        first = get()
        queue.stream = "second"
        second = get()
        assert second is get() and second.data_ptr() != first.data_ptr()
        assert second.tolist() == first.tolist()
        queue.stream = "first"
        assert get() is first


def test_indices_are_not_kept_from_a_capture(queue):
    for get in index_getters():
        queue.is_capturing = True
        captured = get()
        expected = captured.tolist()
        captured.fill_(77)  # nothing has written it until a replay
        queue.is_capturing = False
        assert get().tolist() == expected


def test_a_capture_makes_its_own_indices(queue):
    """The graph may outlive the batch, and with it what the batch has cached."""
    for get in index_getters():
        queue.is_capturing = False
        before = get()
        queue.is_capturing = True
        assert get().data_ptr() != before.data_ptr()


def test_a_captured_step_does_not_wait(queue):
    parts = parts_of(LENGTHS, 2)
    values, offsets = torch.cat(parts).to(DEVICE), offsets_of(LENGTHS).to(DEVICE)

    def step(x):
        return torch.cat([x.softmax(1), (x - x.mean(1, keepdim=True)).cumsum(1).flip(1)], 1)

    queue.is_capturing = True
    with waits(0):
        result = step(njt.nested_tensor_from_jagged(values, offsets, max_seqlen=5))
    queue.is_capturing = False
    assert_holds(result, [step(part[None])[0] for part in parts])


def test_the_result_of_a_graph_has_the_lengths_of_its_last_replay(queue):
    values = torch.randn(9, 2)
    on_device, offsets = values.to(DEVICE), offsets_of(LENGTHS).to(DEVICE)
    queue.is_capturing = True
    result = njt.nested_tensor_from_jagged(on_device, offsets, max_seqlen=9)
    queue.is_capturing = False
    for lengths in LENGTHS, (7, 2, 0):
        result._layout.ragged.offsets.copy_(offsets_of(lengths))  # what a replay does
        parts = values.split(lengths)
        assert_holds(result, parts)
        assert_holds(result.cpu(), parts)
        assert_holds(result.flip(1), [part.flip(0) for part in parts])
        assert result.lengths().tolist() == list(lengths)
        assert result.max_length() == max(lengths)


@pytest.mark.parametrize("max_seqlen", [None, 10])
def test_a_refilled_offsets_buffer_gives_the_new_lengths(max_seqlen):
    values, offsets = torch.ones(10, device=DEVICE), torch.zeros(4, dtype=torch.int64).to(DEVICE)
    batches = {}
    for lengths in (1, 2, 7), (7, 2, 1):
        offsets.data.copy_(offsets_of(lengths))  # as a collective, this leaves the version alone
        batches[lengths] = njt.nested_tensor_from_jagged(values, offsets, max_seqlen=max_seqlen)
    for lengths, x in batches.items():
        assert x.sum(1).tolist() == list(lengths)


def test_record_stream_reaches_every_shared_index():
    x, y = batch(parts_of(LENGTHS, 2)), batch(parts_of((2, 2, 4), 2))
    sliced, stepped, scores = x[:, 1:], x[:, ::2], x @ y.mT
    cases = [
        (x, []),
        (sliced, [sliced._layout.gaps.offsets]),
        (stepped, [stepped._layout.gaps.rows]),
        (scores, [y._layout.ragged.offsets]),
    ]
    stream, recorded = torch.Stream("cpu"), []
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("record_stream", lambda t, _: recorded.append(t.data_ptr()), "PrivateUse1")
        for case, others in cases:
            recorded.clear()
            case.record_stream(stream)
            wanted = [case._data, case._layout.ragged.offsets, *others]
            assert set(recorded) == {tensor.data_ptr() for tensor in wanted}


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x[:, 1:], lambda x: x @ x.mT])
def test_a_non_blocking_copy_does_not_block(form):
    parts = parts_of(LENGTHS, 2)
    x = form(njt.nested_tensor(parts))
    with waits(0):
        moved = x.to(DEVICE, non_blocking=True)
        moved.unbind()
    assert_holds(moved, [form(part[None])[0] for part in parts])
