"""What users write on a GPU, with the exact number of waits. `test_waits.py` runs this file."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import njt
from njt.attention.multi_head import _lengthened
from njt.ops.common.windows import sliding
from opinfo.waits.device import DEVICE, DeviceAssert
from tests.support import offsets_of, on_each
from tests.waits.support import ORIGINS, assert_holds, batch, parts_of, waits

LENGTHS = (4, 6, 9)
COUNTS = torch.tensor([2, 0, 1])


@pytest.mark.parametrize(
    "waiting",
    [
        lambda t: t[0].item(),
        lambda t: t.tolist(),
        lambda t: t.cpu(),
        lambda t: t.nonzero(),
        lambda t: t.masked_select(t > 0),
        lambda t: t[t > 0],
        lambda t: torch.equal(t, t),
        lambda t: t.repeat_interleave(t),
        lambda t: t.unique(),
        lambda t: t[[0, 1]],
        lambda t: t[COUNTS],
        lambda t: COUNTS.to(t.device),
        lambda t: torch.tensor([1], device=t.device),
    ],
)
def test_the_device_notes_what_would_wait(waiting):
    tensor = torch.arange(3, device=DEVICE)
    with waits(1):
        waiting(tensor)


# Each of these gives, of the sequences, those that are listed.
PICKS = {
    "list": (lambda x: x[[2, 0, -1]], [2, 0, 2]),
    "tensor": (lambda x: x[COUNTS], [2, 0, 1]),
    "mask": (lambda x: x[COUNTS > 0], [0, 2]),
    "two lists": (lambda x: torch.stack([x[[2, 0], :, [k, k]] for k in (0, 1)], -1), [2, 0]),
    "index_select": (lambda x: x.index_select(0, COUNTS), [2, 0, 1]),
    "repeat_interleave": (lambda x: x.repeat_interleave(COUNTS, 0), [0, 0, 2]),
    "flip": (lambda x: x.flip(0), [2, 1, 0]),
    "slice": (lambda x: x[::2], [0, 2]),
}


@pytest.mark.parametrize("name", PICKS)
def test_picking_by_an_index_on_the_host(name):
    parts, (pick, chosen) = parts_of(LENGTHS, 2), PICKS[name]
    x = batch(parts)
    with waits(0):
        picked = pick(x)
        assert picked.max_length() == 9
        picked.unbind()
    assert_holds(picked, [parts[i] for i in chosen])


@pytest.mark.parametrize("index", [COUNTS, COUNTS > 0])
def test_picking_by_an_index_on_the_device_waits_once(index):
    parts, on_device = parts_of(LENGTHS, 2), index.to(DEVICE)
    x = batch(parts)
    with waits(1):
        picked = x[on_device]
        picked.unbind()
    assert_holds(picked, [parts[i] for i in torch.arange(3)[index]])


def assigned(x, key):
    x = x.clone()
    x[key] = 7
    return x


EVERYDAY = {
    "x[:, 1:]": lambda x: x[:, 1:] + 1,
    "x[:, :-1][:, 1:]": lambda x: x[:, :-1][:, 1:],
    "x[:, 0]": lambda x: x[:, 0],
    "x[:, [0, -1]]": lambda x: x[:, [0, -1]],
    "x[..., [1, 0]]": lambda x: x[..., [1, 0]],
    "x[:, [0, -1]] = 7": lambda x: assigned(x, (slice(None), [0, -1])),
    "index_select": lambda x: x.index_select(1, COUNTS),
    "index_select of features": lambda x: x.index_select(2, COUNTS[1:]),
    "index_fill": lambda x: x.index_fill(1, COUNTS, 7),
    "index_fill of features": lambda x: x.index_fill(2, COUNTS[1:], 7),
    "index_add": lambda x: x.index_add(1, COUNTS, x.narrow(1, 0, 3)),
    "cat": lambda x: torch.cat([x.narrow(1, 0, 2), x], 1),
    "conv1d": lambda x: F.conv1d(x.mT, x.new_ones(2, 2, 3), stride=2),
    "mean": lambda x: x.mean((1, 2)),
    "flatten": lambda x: x.flatten(1),
    "x - x[:, :1]": lambda x: x - x[:, :1],
}


@pytest.mark.parametrize("name", EVERYDAY)
def test_everyday_ops_do_not_wait(name):
    parts = parts_of(LENGTHS, 2)
    x = batch(parts)
    with waits(0):
        result = EVERYDAY[name](x)
        result.unbind(), result[1]
    assert_holds(result, on_each(EVERYDAY[name], parts))


def test_windows_by_length_class_do_not_wait(monkeypatch):
    monkeypatch.setattr(sliding, "FREE_FILLER", -(2**40))
    parts = parts_of(LENGTHS, 2)
    x = batch(parts)
    with waits(0):
        result = EVERYDAY["conv1d"](x)
    assert_holds(result, on_each(EVERYDAY["conv1d"], parts))


def test_ctc_loss_with_lengths_on_the_host_does_not_wait():
    parts, labels = parts_of(LENGTHS, 5), torch.tensor([1, 2, 3, 4, 1, 2])
    x, targets = batch(parts).log_softmax(-1).transpose(0, 1), labels.to(DEVICE)
    with waits(0):
        loss = F.ctc_loss(x, targets, LENGTHS, (2, 2, 2))
    padded = torch.nn.utils.rnn.pad_sequence(parts).log_softmax(-1)
    torch.testing.assert_close(loss.cpu(), F.ctc_loss(padded, labels, LENGTHS, (2, 2, 2)))


def test_the_sequences_of_a_slice_with_a_step_cost_one_wait():
    parts = parts_of(LENGTHS, 2)
    view = batch(parts)[:, ::2]
    with waits(1):
        view.unbind(), view[0], view[2]
    assert_holds(view, [part[::2] for part in parts])


def test_constructors():
    parts = parts_of(LENGTHS, 2)
    lengths, offsets = torch.tensor(LENGTHS), offsets_of(LENGTHS)
    padded = torch.nn.utils.rnn.pad_sequence(parts, batch_first=True).to(DEVICE)
    values, mask = torch.cat(parts).to(DEVICE), torch.arange(9) < lengths[:, None]
    builders = [
        (lambda index: njt.nested_tensor_from_jagged(values, index), offsets),
        (lambda index: njt.nested_tensor_from_jagged(values, lengths=index), lengths),
        (lambda index: njt.from_padded(padded, index), lengths),
        (lambda index: njt.from_padded(padded, mask=index), mask),
        (lambda index: njt.narrow(padded, 1, 0, index), lengths),
    ]
    for build, on_host in builders:
        for index, count in (on_host, 0), (on_host.to(DEVICE), 1):
            with waits(count):
                x = build(index)
                x.unbind()
            assert_holds(x, parts)
    pieces, on_device = values.split(LENGTHS), offsets.to(DEVICE)
    with waits(0):
        njt.as_nested_tensor(padded).unbind()
        njt.as_nested_tensor(pieces).unbind()
        vouched = njt.nested_tensor_from_jagged(values, on_device, max_seqlen=9)
        viewed = values.view(len(vouched), vouched.size(1), -1)
    assert_holds(vouched, parts)
    assert_holds(viewed, parts)


@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("lengths", [(3, 1, 5), (2, 0, 0, 1), (1, 0, 1)])
def test_broadcasting_the_first_element_needs_no_earlier_read(lengths, origin, is_read):
    parts = parts_of(lengths, 2)
    x, firsts = batch(parts, origin), batch([part[:1] for part in parts], origin)
    if is_read:
        repr(x), repr(firsts)
    expected = [part - part[:1] for part in parts]
    assert_holds(x - firsts, expected)
    assert_holds(x - x[:, :1], expected)


def test_vouched_batches_broadcast_without_a_wait():
    parts, firsts = parts_of(LENGTHS, 2), parts_of((1, 1, 1), 2)
    x, y = batch(parts, "vouched"), batch(firsts, "vouched")
    with waits(0):
        result = x * y
    assert_holds(result, map(torch.mul, parts, firsts))
    for lengths in (2, 0, 1), (1, 0, 1):
        with pytest.raises(DeviceAssert, match="differ"):
            batch(parts, "vouched") * batch(parts_of(lengths, 2), "vouched")


@pytest.mark.parametrize("origin", ORIGINS)
def test_squeeze_needs_no_earlier_read(origin):
    parts = parts_of((1, 1, 1), 2)
    assert_holds(batch(parts, origin).squeeze(1), [part[0] for part in parts])


@pytest.mark.parametrize("origin", ["known", "unread"])
@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x[[2, 1, 0]].amax(1), IndexError, "sequence 1"),
        (lambda x: x.flip(0) + x, RuntimeError, "sequence 0"),
        (lambda x: x.flatten(1).amax(1), IndexError, "sequence 1"),
        (lambda x: x[:, 0], IndexError, "sequence 1"),
        (lambda x: x[[0, 2], [3, 3]], IndexError, "sequence 0"),
        (lambda x: x.gather(2, x.flip(0).long() * 0), RuntimeError, "sequence 0"),
        (lambda x: x[[3]], IndexError, "batch of 3"),
        (lambda x: x[torch.arange(4, device=DEVICE)], IndexError, "batch of 3"),
    ],
)
def test_a_mistake_is_an_exception(mistake, error, message, origin):
    with pytest.raises(error, match=message):
        mistake(batch(parts_of((3, 0, 5), 2), origin))


def test_extra_keys_keep_the_lengths():
    ragged = batch(parts_of(LENGTHS))._layout.ragged
    with waits(0):
        assert _lengthened(ragged, 2)[0].length_list() == [6, 8, 11]


def test_all_gather_keeps_the_lengths(monkeypatch):
    class Done:
        def wait(self):
            return True

    monkeypatch.setattr(dist, "get_rank", lambda group: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 1)
    monkeypatch.setattr(dist, "all_gather", lambda parts, mine, group: parts[0].copy_(mine))
    monkeypatch.setattr(dist, "broadcast", lambda *args, **kwargs: Done())
    parts = parts_of(LENGTHS, 2)
    x = batch(parts)
    with waits(2):
        gathered = njt.distributed.all_gather(x)
        gathered.unbind()
    assert_holds(gathered, parts)
