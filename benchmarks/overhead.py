"""What njt costs beside its kernels: per op, per batch built, per import, and at scale."""

import functools
import os
import resource
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from timeit import default_timer

import torch
import torch.nn.functional as F

import njt
from benchmarks.common import Report, lognormal_lengths, main, offsets_of, ratio

MEMORY_CAP = 4 << 30


def per_op(report: Report) -> None:
    parts = [torch.randn(n, 8, device=report.device) for n in (2, 5, 3)]
    weight, bias = torch.randn(8, 8, device=report.device), torch.randn(8, device=report.device)
    ops = {
        "add": lambda x: x + x,
        "linear": lambda x: F.linear(x, weight, bias),
        "gelu": F.gelu,
        "transpose": lambda x: x.transpose(1, 2),
    }
    for grad in (False, True):
        table = report.table(f"One op on a tiny input, {'with' if grad else 'without'} grad")
        inputs = {
            "njt": njt.nested_tensor(parts, requires_grad=grad),
            "torch.nested": torch.nested.nested_tensor(
                parts, layout=torch.jagged, requires_grad=grad
            ),
            "dense": torch.cat(parts)[None].requires_grad_(grad),
        }
        inputs = {name: x * 1 for name, x in inputs.items()}  # as inside a model: not leaves
        for name, op in ops.items():
            seconds = report.time({key: functools.partial(op, x) for key, x in inputs.items()})
            table.add(
                name,
                {
                    "njt µs": seconds["njt"] * 1e6,
                    "times dense": 1 / ratio(seconds, "dense"),
                    "x torch.nested": ratio(seconds, "torch.nested"),
                },
            )
        rows = list(table.rows.values())
        means = {key: statistics.geometric_mean(row[key] for row in rows) for key in rows[0]}
        table.add("geometric mean", means)


def building(report: Report) -> None:
    table = report.table("Building a batch of 10,000 from a list")
    lengths = lognormal_lengths(10_000, 16, 1, 128).tolist()
    for name, features in {"token ids": (), "width 64": (64,)}.items():
        parts = [torch.randn(n, *features, device=report.device) for n in lengths]
        seconds = report.time(
            {
                "njt": functools.partial(njt.nested_tensor, parts),
                "cat": functools.partial(torch.cat, parts),
                "nested": functools.partial(torch.nested.nested_tensor, parts, layout=torch.jagged),
            }
        )
        table.add(
            name,
            {
                "njt ms": seconds["njt"] * 1e3,
                "times torch.cat": 1 / ratio(seconds, "cat"),
                "x torch.nested": ratio(seconds, "nested"),
            },
        )


def importing(report: Report) -> None:
    script = (
        "import time, torch; t = time.perf_counter(); import njt; print(time.perf_counter() - t)"
    )
    environment = {key: value for key, value in os.environ.items() if "BYTECODE" not in key}
    runs = [
        subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in range(5)
    ]
    report.table("import njt").add("after torch", {"ms": statistics.median(map(float, runs)) * 1e3})


def _step_at_scale(count: int) -> tuple[float, float]:
    """Seconds and extra megabytes of one step, in a process of its own under a memory cap."""

    def step(lengths: torch.Tensor) -> None:
        values = torch.randn(int(lengths.sum()), 8, requires_grad=True)
        x = njt.nested_tensor_from_jagged(values, offsets_of(lengths))
        heads = x.unsqueeze(1)
        y = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).squeeze(1)
        (y.softmax(1) * x.cumsum(1))[:, -3:].mean(1).sum().backward()

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    lengths = lognormal_lengths(count, 4, 1, 32)
    step(lengths[:100])
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    before, times = peak(), []
    for _ in range(3):
        start = default_timer()
        step(lengths)
        times.append(default_timer() - start)
    return min(times), peak() - before


def scaling(report: Report) -> None:
    table = report.table("Attention, softmax, cumsum, slice and mean, with backward, on the CPU")
    for count in (100_000, 300_000, 1_000_000):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds, megabytes = pool.submit(_step_at_scale, count).result()
        cells = {
            "µs per sequence": seconds / count * 1e6,
            "kB per sequence": megabytes / count * 1e3,
        }
        table.add(f"{count:,} sequences", cells)
    table.note(f"Memory is capped at {MEMORY_CAP >> 30} GiB.")


def views(report: Report) -> None:
    table = report.table("Sizes and views of a tiny input")
    parts = [torch.randn(n, 8, device=report.device) for n in (2, 5, 3)]
    inputs = {"njt": (njt.nested_tensor(parts), 3), "dense": (torch.cat(parts)[None], 1)}
    ops = {
        "x.shape": lambda x, count: x.shape,
        "x.view(B, -1, 2, 4)": lambda x, count: x.view(count, -1, 2, 4),
        "x[..., :4]": lambda x, count: x[..., :4],
        "x[:, 1:]": lambda x, count: x[:, 1:],
    }
    for name, op in ops.items():
        seconds = report.time({key: functools.partial(op, *pair) for key, pair in inputs.items()})
        cells = {"njt µs": seconds["njt"] * 1e6, "times dense": seconds["njt"] / seconds["dense"]}
        table.add(name, cells)
    table.note(
        "A small batch keeps the plans of its last two ragged slices. This times later uses."
    )


SECTIONS = {
    "per-op": per_op,
    "views": views,
    "building": building,
    "import": importing,
    "scaling": scaling,
}

if __name__ == "__main__":
    main(SECTIONS, __doc__)
