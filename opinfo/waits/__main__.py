"""Run the op database on a simulated device, and print each op that fails."""

import argparse
import sys
import time
from collections import Counter

from .. import OPS
from ..entry import Op
from ..run import print_failures
from . import device
from .allowed import ALWAYS, WITH_MAX_SEQLEN
from .trials import run_watched


def quick_count(op: Op) -> int:
    """Most samples for the ops that make new lengths, and few where one rule serves hundreds."""
    if op.family == "pointwise":
        return int(op.seed % 8 == 0)
    return 3 if op.folder in ("indexing", "shapes") else 1


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m opinfo.waits", description=__doc__)
    parser.add_argument("--family", action="append", help="a file or folder of opinfo/families")
    parser.add_argument("--op", action="append", help="an entry's name")
    parser.add_argument("--sample", default="", help="only samples whose label holds this text")
    parser.add_argument("--quick", action="store_true", help="only a few samples of each op")
    parser.add_argument("-v", "--verbose", action="store_true", help="list every failing sample")
    parser.add_argument("--traceback", action="store_true", help="of each op's first failure")
    options = parser.parse_args()
    ops = [
        op
        for op in OPS
        if (not options.family or {op.family, op.folder} & set(options.family))
        and (not options.op or op.name in options.op)
    ]
    if not ops:
        sys.exit("no entry matches")
    device.install()
    start, totals, unused = time.process_time(), Counter[str](), [*ALWAYS, *WITH_MAX_SEQLEN]
    for op in ops:
        outcomes = list(run_watched(op, quick_count(op) if options.quick else None, options.sample))
        print_failures(outcomes, options)
        for outcome in outcomes:
            excuses = outcome.trial.excuses
            totals["failed" if outcome.failed else outcome.status] += 1
            totals["with a listed wait"] += bool(excuses) and not outcome.failed
            unused = [allowed for allowed in unused if allowed not in excuses]
    if len(ops) == len(OPS) and not (options.quick or options.sample):
        for allowed in unused:
            print(f"no sample waits any more as this row says: {allowed.row}")
            totals["failed"] += 1
    summary = ", ".join(f"{n} {status}" for status, n in totals.most_common())
    print(f"{len(ops)} ops: {summary} ({time.process_time() - start:.0f} s of CPU)")
    return int(totals["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
