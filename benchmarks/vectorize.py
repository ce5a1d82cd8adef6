"""What `njt.vectorize` costs, against code that was rewritten for jagged batches."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import njt
from benchmarks.common import Report, lognormal_lengths, main, ratio
from examples.dense_gpt import GPT


class Rewritten(GPT):
    def positions(self, inputs: Any) -> Tensor:
        return inputs.positions()


def _step(model: nn.Module, make_batch: Callable[[], tuple]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        model(*make_batch()).backward()
        optimizer.step()

    return step


def training(report: Report) -> None:
    table = report.table("A training step of a GPT, on a new batch each time")
    for label, lengths, sizes in (
        ("width 256, 32 sequences", lognormal_lengths(32, 48, 2, 512), {"width": 256, "layers": 4}),
        ("width 16, 10 tokens", torch.tensor([2, 5, 3]), {"width": 16, "layers": 6}),
    ):
        ids = [torch.randint(256, (n,), device=report.device) for n in lengths.tolist()]

        def jagged(ids: list[Tensor] = ids) -> tuple:
            return (njt.nested_tensor(ids),) * 2

        def padded(ids: list[Tensor] = ids) -> tuple:
            return tuple(nn.utils.rnn.pad_sequence(ids, True, fill) for fill in (0, -100))

        runs = {
            "njt": _step(njt.vectorize(GPT(**sizes).to(report.device)), jagged),
            "rewritten": _step(Rewritten(**sizes).to(report.device), jagged),
            "padding": _step(GPT(**sizes).to(report.device), padded),
        }
        if lengths.sum() < 100:  # one dense sequence shows what is Python's share
            one = torch.cat(ids)[None]
            runs["dense"] = _step(GPT(**sizes).to(report.device), lambda one=one: (one, one))
        seconds = report.time(runs, rounds=15, least_budget=4.0)
        cells = {"njt ms": seconds["njt"] * 1e3, "x padding": ratio(seconds, "padding")}
        cells["times rewritten"] = seconds["njt"] / seconds["rewritten"]
        cells["padded / real tokens"] = float(lengths.max() * len(lengths) / lengths.sum())
        if "dense" in seconds:
            cells["rewritten, times dense"] = seconds["rewritten"] / seconds["dense"]
        table.add(label, cells)


def compiled(report: Report) -> None:
    table = report.table("The tiny step compiled, on new lengths each time, in times dense")
    generator = torch.Generator().manual_seed(0)
    cuts = [torch.randperm(9, generator=generator)[:2].sort().values + 1 for _ in range(64)]
    one = torch.randint(256, (1, 10), device=report.device)
    batches = itertools.cycle([one[0].tensor_split(cut) for cut in cuts])

    def model(kind: type[GPT]) -> Any:
        return kind(width=16, layers=6).to(report.device)

    def jagged() -> tuple:
        return (njt.nested_tensor(next(batches)),) * 2

    runs = {
        "njt": _step(torch.compile(model(Rewritten), fullgraph=True, dynamic=True), jagged),
        "compiled": _step(torch.compile(model(GPT), fullgraph=True), lambda: (one, one)),
        "eager": _step(model(GPT), lambda: (one, one)),
    }
    for step in [*runs.values()] * 64:
        step()  # compiles
    seconds = report.time(runs, rounds=15, least_budget=4.0)
    cells = {f"times {peer}": seconds["njt"] / seconds[peer] for peer in ("compiled", "eager")}
    table.add("width 16, 10 tokens", {"njt ms": seconds["njt"] * 1e3, **cells})


def lookup(report: Report) -> None:
    table = report.table("x + table[:T], against x + table[x.positions()]")
    rows = torch.randn(512, 256, device=report.device)
    lengths = lognormal_lengths(32, 48, 2, 512).tolist()
    x = njt.nested_tensor([torch.randn(n, 256) for n in lengths], device=report.device)
    sliced = njt.vectorize(lambda x: x + rows[: x.shape[1]])
    runs = {"njt": functools.partial(sliced, x), "positions": lambda: x + rows[x.positions()]}
    seconds = report.time(runs, rounds=15, least_budget=1.0)
    cells = {
        "njt µs": seconds["njt"] * 1e6,
        "times positions": seconds["njt"] / seconds["positions"],
    }
    table.add("width 256, 32 sequences", cells)


def split(report: Report) -> None:
    table = report.table("A CRF's forward algorithm under split=True, against a loop")
    moves = torch.randn(8, 8, device=report.device)

    def log_partition(scores: Tensor) -> Tensor:
        best = scores[:, 0]
        for t in range(1, scores.shape[1]):
            best = (best[:, :, None] + moves + scores[:, t, None]).logsumexp(1)
        return best.logsumexp(1)

    for label, function in (
        ("for each", log_partition),
        ("summed", lambda x: log_partition(x).sum()),
    ):
        for count in 8, 64:
            lengths = lognormal_lengths(count, 24, 2, 128).tolist()
            parts = [torch.randn(n, 8, device=report.device) for n in lengths]
            runs = {
                "njt": functools.partial(
                    njt.vectorize(function, split=True), njt.nested_tensor(parts)
                ),
                "loop": lambda parts=parts, function=function: [function(x[None]) for x in parts],
            }
            seconds = report.time(runs, rounds=15, least_budget=1.0)
            cells = {
                "njt ms": seconds["njt"] * 1e3,
                "times the loop": seconds["njt"] / seconds["loop"],
            }
            table.add(f"{count} sequences, {label}", cells)


SECTIONS = {"training": training, "compiled": compiled, "lookup": lookup, "split": split}

if __name__ == "__main__":
    main(SECTIONS, __doc__)
