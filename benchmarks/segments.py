"""Ragged reductions, scans, padding and products through njt's public calls, beside their peers.

The packed peers get their indices ready-made, outside the timing. fbgemm-gpu-cpu is optional.
"""

import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import njt
from benchmarks.common import (
    Report,
    copy_bandwidth,
    lognormal_lengths,
    main,
    offsets_of,
    ratio,
    threads,
)
from njt.kernels.common import native

Runs = dict[str, Callable[[], object]]

PACKED_PEERS = ("scatter_reduce", "segment_reduce", "embedding_bag")


class Batch:
    """Random values of one width, in the form that each contender takes."""

    def __init__(self, lengths: Tensor, width: int, device: str) -> None:
        self.count, self.longest, self.width = len(lengths), int(lengths.max()), width
        self.offsets = offsets_of(lengths).to(device)
        self.values = torch.randn(int(lengths.sum()), width, device=device)
        self.ids = torch.repeat_interleave(lengths).to(device)
        self.rows = torch.arange(len(self.values), device=device)
        self.jagged = njt.nested_tensor_from_jagged(self.values, self.offsets)
        self.nested = torch.nested.nested_tensor_from_jagged(
            self.values, self.offsets, min_seqlen=int(lengths.min()), max_seqlen=self.longest
        )

    def __str__(self) -> str:
        return f"{self.count:,} x {self.width}"

    def reducers(self) -> dict[str, Callable[[Tensor, str], Tensor]]:
        """Each packed peer's "sum" or "max" of some values."""
        index = self.ids[:, None].expand_as(self.values)

        def scatter(values: Tensor, how: str) -> Tensor:
            start = values.new_full((self.count, self.width), 0 if how == "sum" else -torch.inf)
            return start.scatter_reduce_(0, index, values, "sum" if how == "sum" else "amax")

        def segment(values: Tensor, how: str) -> Tensor:
            return torch.segment_reduce(values, how, offsets=self.offsets, unsafe=True)

        def bag(values: Tensor, how: str) -> Tensor:
            return F.embedding_bag(
                self.rows, values, self.offsets, mode=how, include_last_offset=True
            )

        return dict(zip(PACKED_PEERS, (scatter, segment, bag)))

    def softmax_by(self, reduce: Callable[[Tensor, str], Tensor]) -> Tensor:
        weights = (self.values - reduce(self.values, "max").index_select(0, self.ids)).exp_()
        return weights.div_(reduce(weights, "sum").index_select(0, self.ids))


def short_batch(count: int, width: int, device: str) -> Batch:
    return Batch(lognormal_lengths(count, 16, 1, 10_000), width, device)


def has_fbgemm(report: Report) -> bool:
    if report.device != "cpu" or importlib.util.find_spec("fbgemm_gpu") is None:
        return False
    importlib.import_module("fbgemm_gpu")
    return True


def timed(report: Report, runs: Runs) -> dict[str, float]:
    """Times the runs, once each has been seen to give njt's answer."""

    def plain(result: object) -> Tensor:
        assert isinstance(result, Tensor)
        return (result if type(result) is Tensor else result.values()).flatten()

    expected = plain(runs["njt"]())
    for name, run in runs.items():
        if not torch.allclose(plain(run()), expected, atol=1e-3, rtol=1e-3):
            raise AssertionError(f"{name} and njt disagree")
    return report.time(runs)


def reductions(report: Report) -> None:
    table = report.table("Along the ragged dim (times as fast as each peer)")
    table.note("Sequences x width; lognormal lengths, median 16. Best: of the three packed peers.")
    goals = {"sum": 1.0, "max": 1.8, "softmax": 4.0}
    for count, width in [(4096, 64), (65_536, 1)]:
        batch = short_batch(count, width, report.device)
        for name, runs in reduction_runs(batch, has_fbgemm(report)).items():
            seconds = timed(report, runs)
            cells = {"njt ms": seconds["njt"] * 1e3, "x best": ratio(seconds, *PACKED_PEERS)}
            peers = (*PACKED_PEERS, "torch.nested", "fbgemm")
            cells |= {"goal": goals[name]} | {peer: ratio(seconds, peer) for peer in peers}
            table.add(f"{name}, {batch}", cells)


def reduction_runs(batch: Batch, fbgemm: bool) -> dict[str, Runs]:
    x, nested, values, offsets = batch.jagged, batch.nested, batch.values, batch.offsets
    runs: dict[str, Runs] = {
        "sum": {"njt": lambda: x.sum(1), "torch.nested": lambda: nested.sum(1)},
        "max": {"njt": lambda: x.amax(1), "torch.nested": lambda: nested.amax(1)},
        "softmax": {"njt": lambda: x.softmax(1), "torch.nested": lambda: nested.softmax(1)},
    }
    for peer, reduce in batch.reducers().items():
        runs["sum"][peer] = lambda reduce=reduce: reduce(values, "sum")
        runs["max"][peer] = lambda reduce=reduce: reduce(values, "max")
        runs["softmax"][peer] = lambda reduce=reduce: batch.softmax_by(reduce)
    if fbgemm:
        ops = torch.ops.fbgemm
        runs["softmax"]["fbgemm"] = lambda: ops.jagged_softmax(values, offsets, batch.longest)[0]
        if batch.width == 1:
            runs["sum"]["fbgemm"] = lambda: ops.segment_sum_csr(1, offsets, values.view(-1))
    return runs


def layouts_and_products(report: Report) -> None:
    table = report.table("Padding and products (times as fast as each peer)")
    batch = Batch(lognormal_lengths(1024, 16, 1, 128), 64, report.device)
    table.note(f"{batch}; lognormal lengths, median 16, at most 128.")
    x, nested, values, offsets = batch.jagged, batch.nested, batch.values, batch.offsets
    padded, lengths, total = x.to_padded_tensor(0.0), offsets.diff(), len(values)
    w = torch.randn(batch.count, 64, 64, device=report.device)
    ops, longest = torch.ops.fbgemm, batch.longest
    cases: dict[str, Runs] = {
        "to padded": {
            "njt": lambda: x.to_padded_tensor(0.0),
            "torch.nested": lambda: nested.to_padded_tensor(0.0),
            "fbgemm": lambda: ops.jagged_to_padded_dense(values, [offsets], [longest], 0.0),
        },
        "from padded": {
            "njt": lambda: njt.from_padded(padded, lengths),
            "fbgemm": lambda: ops.dense_to_jagged(padded, [offsets], total)[0],
        },
        "x @ w, one matrix each": {
            "njt": lambda: x @ w,
            "torch.nested": lambda: nested @ w,
            "fbgemm": lambda: ops.jagged_dense_bmm(values, offsets, w, longest)[0],
        },
        "x.mT @ x": {
            "njt": lambda: x.mT @ x,
            "torch.nested": lambda: nested.transpose(1, 2) @ nested,
            "fbgemm": lambda: ops.jagged_jagged_bmm(values, values, offsets, longest),
        },
    }
    for name, runs in cases.items():
        if not has_fbgemm(report):
            del runs["fbgemm"]
        seconds = timed(report, runs)
        peers = {peer: ratio(seconds, peer) for peer in ("torch.nested", "fbgemm")}
        table.add(name, {"njt ms": seconds["njt"] * 1e3, **peers})


def streaming_runs(x: Tensor) -> Runs:
    return {
        "sum": lambda: x.sum(1),
        "max": lambda: x.amax(1),
        "cumsum": lambda: x.cumsum(1),
        "softmax": lambda: x.softmax(1),
    }


def bandwidth(report: Report) -> None:
    table = report.table("Wide rows (bytes read and written, against a copy; goal 70%)")
    table.note("A scan's result is new memory, which the system must clear, unlike the copy's.")
    table.note("So the last column compares with a copy into new memory.")
    limit = copy_bandwidth(report.device)
    for count, width in [(8192, 256), (2048, 1024)]:
        batch = short_batch(count, width, report.device)
        seconds = report.time(streaming_runs(batch.jagged) | {"clone": fresh_copy(batch.values)})
        fresh = 2 * batch.values.nbytes / seconds.pop("clone")
        for name, time in seconds.items():
            is_reduction = name in ("sum", "max")
            written = 4 * count * width if is_reduction else batch.values.nbytes
            speed = (batch.values.nbytes + written) / time
            cells = {"njt ms": time * 1e3, "GB/s": speed / 1e9, "% of copy": 100 * speed / limit}
            cells["% of fresh copy"] = None if is_reduction else 100 * speed / fresh
            table.add(f"{name}, {batch}", cells)


def fresh_copy(values: Tensor) -> Callable[[], Tensor]:
    """A copy into memory allocated as a kernel's result is, with huge pages on the CPU."""
    if values.is_cpu:
        return lambda: native.empty(values.shape, values.dtype).copy_(values)
    return values.clone


def scaling(report: Report) -> None:
    if report.device != "cpu":
        return
    table = report.table("Two threads against one (goal 1.85)")
    table.note("The copy shows how far the memory itself scales.")
    batches = {
        "16,384 x 64": short_batch(16_384, 64, "cpu"),
        "one of 400,000 among 4,096 of 10": Batch(torch.tensor([400_000] + [10] * 4096), 64, "cpu"),
    }
    for label, batch in batches.items():
        x, target = batch.jagged, batch.values.clone()
        runs = streaming_runs(x) | {
            "x.mT @ x": lambda x=x: x.mT @ x,
            "copy": lambda target=target, batch=batch: target.copy_(batch.values),
        }
        with threads(1):
            one = report.time(runs)
        with threads(2):
            two = report.time(runs)
        table.add(label, {name: one[name] / two[name] for name in runs})


if __name__ == "__main__":
    sections = reductions, layouts_and_products, bandwidth, scaling
    main({section.__name__: section for section in sections}, __doc__)
