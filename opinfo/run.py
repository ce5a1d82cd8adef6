"""Run the op database and print one line for each op and mode that fails."""

from __future__ import annotations

import argparse
import sys
import time
import traceback
from collections import Counter

from . import FAMILIES, OPS
from .large import ROUTES, as_if_large
from .modes import COMPILE_MODES, EAGER_MODES, FAILURES, Outcome, modes_of, run_op, run_some


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m opinfo.run", description=__doc__)
    parser.add_argument(
        "--family",
        action="append",
        choices=sorted({*FAMILIES, *(op.folder for op in OPS)}),
        metavar="FAMILY",
        help="a file or folder of opinfo/families, such as nn.conv or nn",
    )
    parser.add_argument("--op", action="append", help="an entry's name, or a name that it covers")
    parser.add_argument(
        "--mode",
        action="append",
        choices=EAGER_MODES + COMPILE_MODES,
        help="all the eager modes by default",
    )
    parser.add_argument("--sample", default="", help="only samples whose label holds this text")
    parser.add_argument("--count", type=int, help="only this many samples of each op")
    parser.add_argument("--as-if-large", choices=ROUTES, help="take a route for large batches")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dense-only", action="store_true", help="run only the references")
    parser.add_argument("-v", "--verbose", action="store_true", help="list every failing sample")
    parser.add_argument("--traceback", action="store_true", help="of each op's first failure")
    return parser.parse_args()


def shortened(message: str) -> str:
    """Errors start with the call and end with the reason."""
    return message if len(message) < 260 else f"{message[:100]} ... {message[-155:]}"


def print_failures(outcomes: list[Outcome], options: argparse.Namespace) -> None:
    failures = sorted((o for o in outcomes if o.failed), key=lambda o: FAILURES.index(o.status))
    if not failures:
        return
    first = failures[0]
    counts = ", ".join(f"{n} {status}" for status, n in Counter(o.status for o in failures).items())
    where = f"{first.trial.op.family}/{first.trial.op.name} {first.trial.mode}"
    print(f"{where}: {counts} of {len(outcomes)}; {first.trial.label}: {shortened(first.message)}")
    if options.verbose:
        print(*(f"    {failure}" for failure in failures), sep="\n")
    if options.traceback and first.error:
        traceback.print_exception(first.error, file=sys.stdout)
    sys.stdout.flush()


def main() -> int:
    options = parse_arguments()
    with as_if_large(options.as_if_large):
        return run(options)


def run(options: argparse.Namespace) -> int:
    ops = [
        op
        for op in OPS
        if (not options.family or {op.family, op.folder} & set(options.family))
        and (not options.op or {op.name, *(v.name for v in op.variants)} & set(options.op))
    ]
    if not ops:
        sys.exit("no entry matches")
    start, totals = time.process_time(), Counter[str]()
    for op in ops:
        for mode in options.mode or EAGER_MODES:
            if mode not in (*modes_of(op), *COMPILE_MODES):
                continue
            if options.count and mode not in ("dispatch", "errors"):
                outcomes = list(run_some(op, mode, options.count, options.device))
            else:
                only = {"dense_only": options.dense_only, "matching": options.sample}
                outcomes = list(run_op(op, mode, options.device, **only))
            totals.update(outcome.status for outcome in outcomes)
            print_failures(outcomes, options)
    summary = ", ".join(f"{n} {status}" for status, n in totals.most_common())
    print(f"{len(ops)} ops: {summary} ({time.process_time() - start:.0f} s of CPU)")
    return int(any(totals[status] for status in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
