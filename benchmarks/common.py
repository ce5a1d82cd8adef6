"""What the benchmarks share: timing, workloads, the machine's limits, tables and the command line.

A benchmark is a set of named sections, each a function that fills a `Report`:

    def sums(report: Report) -> None:
        table = report.table("Ragged sum")
        seconds = report.time({"njt": run_njt, "padding": run_padded})
        table.add("text", {"njt ms": seconds["njt"] * 1e3, "x padding": ratio(seconds, "padding")})

    main({"sums": sums})
"""

import argparse
import ctypes
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from njt.kernels.common import native

Cell = float | str | None  # None is a figure that was not measured.


def lognormal_lengths(count: int, median: int, least: int, most: int, seed: int = 0) -> Tensor:
    noise = torch.randn(count, generator=torch.Generator().manual_seed(seed))
    return (median * (0.8 * noise).exp()).round().clamp(least, most).long()


def uniform_lengths(count: int, least: int, most: int, seed: int = 0) -> Tensor:
    return torch.randint(least, most + 1, (count,), generator=torch.Generator().manual_seed(seed))


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


@dataclass(frozen=True)
class Workload:
    lengths: Tensor
    heads: int
    head_size: int


WORKLOADS = {
    "short": Workload(lognormal_lengths(512, 16, 1, 128), 4, 32),
    "text": Workload(lognormal_lengths(64, 64, 4, 512), 12, 64),
    "long": Workload(uniform_lengths(8, 128, 2048), 8, 64),
}


@contextmanager
def threads(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def _seconds(run: Callable[[], object], device: str = "cpu", calls: int = 1) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


# As in CMakeLists.txt, so that the peak is that of the instruction set that the kernels use.
_ISA_FLAGS = {
    "avx2": "-mavx2 -mfma -mf16c",
    "avx512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c",
}
_ISA_FLAGS["avx512_bf16"] = _ISA_FLAGS["avx512"]


def fma_peak() -> float:
    """float32 operations a second when as many threads as PyTorch's only multiply and add."""
    root, threads = Path(__file__).parents[1], torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "peak.so")
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-shared", "-fPIC"]
        command += ["-ffp-contract=fast", "-Wno-psabi", "-DNJT_ISA=peak", f"-I{root / 'csrc'}"]
        command += _ISA_FLAGS.get(native.C.instruction_set(), "").split()
        subprocess.run([*command, root / "benchmarks" / "peak.cpp", "-o", library], check=True)
        spin = ctypes.CDLL(library).spin_multiply_add
    spin.argtypes, spin.restype = [ctypes.c_int64], ctypes.c_int64
    with ThreadPoolExecutor(threads) as pool:  # ctypes releases the GIL

        def run() -> int:
            return sum(pool.map(spin, [1 << 22] * threads))

        return run() / min(_seconds(run) for _ in range(9))


def copy_bandwidth(device: str = "cpu") -> float:
    """Bytes read plus bytes written a second, in a copy too large for the caches."""
    source = torch.ones(1 << 26, device=device)
    target = source.clone()
    return 2 * source.nbytes / min(_seconds(lambda: target.copy_(source), device) for _ in range(7))


def ratio(seconds: Mapping[str, float], *peers: str) -> float | None:
    """How many times as fast as the best of `peers` njt is, or None if none of them ran."""
    measured = [seconds[peer] for peer in peers if peer in seconds]
    return min(measured) / seconds["njt"] if measured else None


@dataclass
class Table:
    title: str
    rows: dict[str, dict[str, Cell]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, label: str, cells: Mapping[str, Cell]) -> None:
        self.rows[label] = dict(cells)
        print(f"  measured: {label}", file=sys.stderr, flush=True)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def __str__(self) -> str:
        columns = list(dict.fromkeys(name for cells in self.rows.values() for name in cells))
        lines = [["", *columns]]
        for label, cells in self.rows.items():
            lines.append([label, *(_format(cells.get(name)) for name in columns)])
        first, *widths = (max(map(len, column)) for column in zip(*lines))
        text = [
            "  ".join([label.ljust(first), *map(str.rjust, cells, widths)])
            for label, *cells in lines
        ]
        return "\n".join([self.title, *text, *self.notes])


def _format(cell: Cell) -> str:
    if cell is None or isinstance(cell, str):
        return cell or "-"
    digits = 2 - math.floor(math.log10(abs(cell))) if cell and math.isfinite(cell) else 0
    return f"{cell:,.{max(digits, 0)}f}"


@dataclass
class Report:
    device: str
    budget: float
    tables: list[Table] = field(default_factory=list)

    def table(self, title: str) -> Table:
        self.tables.append(Table(title))
        return self.tables[-1]

    def time(
        self, runs: Mapping[str, Callable[[], object]], rounds: int = 7, least_budget: float = 0.0
    ) -> dict[str, float]:
        """The median seconds of each function, timed in turns so that all meet the same noise.

        Each gets about `budget` seconds. One that is slower than that runs fewer rounds, and one
        that is ten times slower is timed only once, without a warm-up.
        """
        first = {name: _seconds(run, self.device) for name, run in runs.items()}
        samples: dict[str, list[float]] = {name: [] for name in runs}
        calls = dict.fromkeys(runs, 1)
        budget = max(self.budget, least_budget)
        for index in range(rounds):
            for name, run in runs.items():
                if first[name] > 10 * budget or index * first[name] > 2 * budget:
                    continue
                samples[name].append(_seconds(run, self.device, calls[name]))
                first[name] = min(first[name], samples[name][-1])
                calls[name] = max(1, int(budget / rounds / first[name]))
        return {name: statistics.median(samples[name] or [first[name]]) for name in runs}


def machine(device: str) -> dict[str, str | int]:
    name = platform.processor() or platform.machine()
    if device.startswith("cuda"):
        name = torch.cuda.get_device_name(device)
    elif (cpuinfo := Path("/proc/cpuinfo")).exists():
        models = [line for line in cpuinfo.read_text().splitlines() if "model name" in line]
        name = models[0].split(":")[1].strip() if models else name
    return {
        "device": name,
        "threads": torch.get_num_threads(),
        "instruction set": native.C.instruction_set() if native.available() else "reference",
        "torch": torch.__version__,
    }


def main(sections: Mapping[str, Callable[[Report], None]], description: str | None = None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default: all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--budget", type=float, default=0.2, help="seconds for each figure")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in sections]:
        parser.error(f"no section {unknown[0]!r}; choose from {', '.join(sections)}")
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")

    about, results = machine(args.device), {}
    print(", ".join(f"{key}: {value}" for key, value in about.items()), flush=True)
    chosen = args.sections or list(sections)
    for index, name in enumerate(chosen, 1):
        print(f"[{index}/{len(chosen)}] {name}", file=sys.stderr, flush=True)
        torch.manual_seed(0)
        report = Report(args.device, args.budget)
        sections[name](report)
        for table in report.tables:
            print(f"\n{table}\n", flush=True)
        results[name] = [asdict(table) for table in report.tables]
        if args.json:
            args.json.write_text(json.dumps({"machine": about, "sections": results}, indent=1))
