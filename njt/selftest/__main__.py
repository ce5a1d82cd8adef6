"""Checks njt's Triton kernels on this GPU, times them, and turns on those that pass and win."""

import argparse
import importlib.util
import os
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

from njt.kernels.common import triton_switch
from njt.kernels.common.triton_switch import TMA, Outcome, group_name
from njt.selftest import jobs, timing
from njt.selftest.jobs import Job


class _Progress:
    def __init__(self, total: int) -> None:
        self.total, self.done, self.start = total, 0, time.monotonic()

    def advance(self) -> None:
        self.done += 1
        filled = 30 * self.done // self.total
        line = (
            f"[{'#' * filled:<30}] {self.done}/{self.total}, {time.monotonic() - self.start:.0f} s"
        )
        end = "\r" if sys.stderr.isatty() and self.done < self.total else "\n"
        print(line, end=end, file=sys.stderr, flush=True)


def _check(
    todo: list[Job], device: torch.device, workers: int, progress: _Progress
) -> tuple[dict[str, int], dict[str, str]]:
    """For each group, how many checks passed; and for those that failed, why."""
    counts, failures = dict.fromkeys((job.group for job in todo), 0), {}
    with ThreadPoolExecutor(workers) as pool:
        running = {pool.submit(jobs.in_own_process, [job], device): job.group for job in todo}
        try:
            for future in as_completed(running):
                try:
                    counts[running[future]] += future.result()[0]
                except RuntimeError as error:
                    failures[running[future]] = str(error)
                    print(f"{running[future]} FAILED: {error}", file=sys.stderr, flush=True)
                progress.advance()
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C starts no more
    return counts, failures


def _proven_variants(
    workload: timing.Workload, device: torch.device, passed: set[str]
) -> Iterator[str]:
    if not workload.has_variants:
        yield "table" if TMA in passed else "table, no TMA"
        return
    for variant in jobs.variants_on(device):
        is_checked = variant.startswith("table") or jobs.variant_group(workload, variant) in passed
        if is_checked and (variant.endswith("no TMA") or TMA in passed):
            yield variant


def _time(device: torch.device, passed: set[str], progress: _Progress) -> tuple[Outcome, list[str]]:
    """The outcome, and the rows of a table. A family loses if it is slower on the whole."""
    ratios: dict[str, float] = {}
    tiles, rows = [], []
    todo = {
        workload: Job("", workload.family, "float32", variants=variants, workload=at)
        for at, workload in enumerate(timing.WORKLOADS)
        if group_name(workload.family, workload.dtype) in passed
        and (variants := tuple(_proven_variants(workload, device, passed)))
    }
    try:  # One process serves all: starting it takes longer than the timing does.
        results = dict(zip(todo, jobs.in_own_process(list(todo.values()), device))) if todo else {}
    except RuntimeError as error:
        results = {}
        rows.append(f"| | | | | not timed: {error} |")
    progress.advance()
    for workload in timing.WORKLOADS:
        if workload not in results:
            if workload in todo or workload.family != "attention":
                ratios[workload.name] = 0  # its other dtypes may have passed, but are not timed
            continue
        (default, *times), variants = results[workload], todo[workload].variants
        best, variant = min(zip(times, variants))
        ratios[workload.name] = ratios.get(workload.name, 1) * default / best
        each = "; ".join(f"{name} {1e6 * t:.0f}" for name, t in zip(variants, times))
        cells = f"{1e6 * default:.0f} | {1e6 * best:.0f} | {default / best:.2f}x"
        rows.append(f"| {workload.label} | {cells} | {each * workload.has_variants} |")
        if workload.has_variants:
            tiles.append((jobs.tile_key(workload), variant))
    lost = frozenset(name for name, ratio in ratios.items() if ratio < 1)
    return Outcome(frozenset(passed), lost, tuple(tiles)), rows


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m njt.selftest", description=__doc__)
    parser.add_argument("--device", type=int, default=0, help="the number of the GPU")
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(8, os.cpu_count() or 1),
        help="processes that compile at once",
    )
    parser.add_argument("--only", default="", help="a pattern: other groups of checks stay off")
    return parser.parse_args()


def main() -> int:
    arguments = _arguments()
    if importlib.util.find_spec("triton") is None:
        sys.exit("Triton is not installed. PyTorch's CUDA builds for Linux bring it along.")
    device = (
        torch.device("cpu")
        if triton_switch.IS_INTERPRETED
        else torch.device("cuda", arguments.device)
    )
    if device.type == "cuda":
        if torch.version.hip or not 0 <= arguments.device < torch.cuda.device_count():
            sys.exit(
                f"There is no NVIDIA GPU {arguments.device}. njt needs no self-test without one."
            )
        if torch.cuda.get_device_capability(device) < (8, 0):
            sys.exit("njt's Triton kernels need a GPU of sm80 or later. The default route stays.")

    todo = [job for job in jobs.checking_jobs(device) if re.search(arguments.only, job.group)]
    if not todo:
        sys.exit(f"No group of checks matches {arguments.only!r}.")
    progress = _Progress(len(todo) + 1)
    counts, failures = _check(todo, device, max(arguments.jobs, 1), progress)
    outcome, rows = _time(device, set(counts) - set(failures), progress)
    path = triton_switch.store_outcome(device, outcome)

    print(", ".join(f"{name} {value}" for name, value in triton_switch.machine(device).items()))
    print("\n| Kernels | Checks |\n|---|---|")
    for group in sorted(counts):
        verdict = f"FAILED: {failures[group]}" if group in failures else f"{counts[group]} passed"
        print(f"| {group} | {verdict} |")
    print("\n| Forward and backward | Default, µs | Triton, µs | Speed-up | Tile shapes, µs |")
    print("|---" * 5 + "|", *rows, sep="\n")
    slower = ", ".join(sorted(outcome.lost)) or "none"
    print(f"\nSlower than the default route, or not timed: {slower}.")
    print(f"The other kernels that passed are now on, as noted in {path}.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
