"""Times one computation against the best that a user could write without njt."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import njt
from benchmarks.common import Report

# njt may take this many times the best peer's time, and this many seconds more.
MOST_TIMES, ALLOWANCE = 2, 0.15e-3


class Row(NamedTuple):
    label: str
    seconds: Mapping[str, float]

    @property
    def best_peer(self) -> str:
        return min(self.seconds.keys() - {"njt"}, key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.seconds[self.best_peer] / self.seconds["njt"]

    @property
    def is_too_slow(self) -> bool:
        return self.seconds["njt"] > MOST_TIMES * self.seconds[self.best_peer] + ALLOWANCE


def tensors_in(result: object) -> list[Tensor]:
    if isinstance(result, (tuple, list)):
        return [tensor for part in result for tensor in tensors_in(part)]
    return [result] if isinstance(result, Tensor) else []


def with_backward(run: Callable[[], object], leaves: Sequence[Tensor]) -> Callable[[], object]:
    """Each result is its own upstream gradient, so that making one costs nobody anything."""

    def both() -> object:
        results = [result for result in tensors_in(run()) if result.requires_grad]
        upstream = [result.detach() for result in results]
        return torch.autograd.grad(results, leaves, upstream, allow_unused=True)

    return both


def timed(report: Report, label: str, runs: Mapping[str, Callable[[], object]]) -> Row:
    for run in runs.values():
        run()  # oneDNN builds a kernel for each new shape, whoever calls it
    return Row(label, report.time(runs, rounds=3))


def new_batch(values: Tensor, offsets: Tensor, dim: int = 1) -> Tensor:
    """With offsets of its own, so that it finds nothing cached, as a loader's next batch."""
    return njt.nested_tensor_from_jagged(values, offsets.clone(), jagged_dim=dim)


def add_tables(report: Report, title: str, rows: Mapping[str, list[Row]], shown: int) -> None:
    summary = report.table(title)
    for workload, own in rows.items():
        plain = [Row(label, {k: t for k, t in s.items() if k != "packed"}) for label, s in own]
        cells = {
            "rows": str(len(own)),
            "too slow": str(sum(row.is_too_slow for row in own)),
            "x best peer": _geometric_mean(own),
            "x loop or padding": _geometric_mean([row for row in plain if len(row.seconds) > 1]),
        }
        summary.add(workload, cells)
    summary.note("Geometric means. Too slow is over twice the best peer's time plus 0.15 ms.")
    worst = report.table(f"{title}: the widest gaps")
    every = [Row(f"{label}, {name}", s) for name, own in rows.items() for label, s in own]
    for row in sorted(every, key=lambda row: (not row.is_too_slow, row.ratio))[:shown]:
        cells = {"njt ms": row.seconds["njt"] * 1e3, "x peer": row.ratio, "peer": row.best_peer}
        worst.rows[row.label] = cells | {"too slow": "yes" * row.is_too_slow}


def _geometric_mean(rows: Sequence[Row]) -> float:
    return statistics.geometric_mean(row.ratio for row in rows) if rows else math.nan
