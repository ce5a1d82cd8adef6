"""Give jagged tensors to everything in PyTorch: `python -m opinfo.sweep [-k REGEX] [-v]`.

Each call must agree with the rule or raise. A full run writes its counts to sweep_counts.json,
which `python -m opinfo.docs` publishes.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import re
import signal
import sys
import warnings
from collections import Counter
from typing import Any

import torch

from .docs import SWEEP_COUNTS
from .sweep_calls import Source, from_op_db, from_public_names
from .sweep_judge import AGREES, CRASHED, LENIENT, REFUSED, VERDICTS, WRONG, judge

SOURCES = {"op_db": from_op_db, "public names": from_public_names}
_SECONDS_PER_CALL = 60  # a call that hangs counts as a crash

Finding = tuple[str, str, str]  # the name, the verdict, and a remark


def _work(source: Source, start: tuple[int, int], progress: Any, pipe: Any) -> None:
    """Judge the calls from `start` on. `progress` holds the name, the call and who is to blame."""

    def blame_njt(blamed: bool) -> None:
        progress[2] = blamed

    for name_at, (name, calls) in list(enumerate(source.items()))[start[0] :]:
        torch.default_generator.manual_seed(0)
        progress[:] = name_at, -1, False
        for call_at, call in enumerate(calls()):
            if (name_at, call_at) >= start:
                progress[1] = call_at
                signal.alarm(_SECONDS_PER_CALL)
                for verdict, remark in judge(call, blame_njt):
                    pipe.send((name, verdict, f"{call.label} {remark}"))


def sweep(source: Source) -> list[Finding]:
    """Run the calls in a forked child, and after a crash go on in a new one."""
    context = multiprocessing.get_context("fork")
    progress, start = context.RawArray("i", 3), (0, 0)
    findings: list[Finding] = []
    while True:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(source, start, progress, sender))
        child.start()
        sender.close()
        try:
            while True:
                findings.append(receiver.recv())
        except EOFError:
            child.join()
        if child.exitcode == 0:
            return findings
        name_at, call_at, is_njt = progress
        name = list(source)[name_at]
        if child.exitcode > 0 or call_at < 0:
            raise RuntimeError(f"the sweep itself failed at {name}")
        if is_njt:
            label = list(source[name]())[call_at].label
            findings.append((name, CRASHED, f"{label} {signal.Signals(-child.exitcode).name}"))
        start = name_at, call_at + 1


def _verdict_by_name(findings: list[Finding]) -> dict[str, str]:
    """A name is refused if all its calls are, and otherwise is as bad as its worst call."""
    order = [REFUSED, AGREES, LENIENT, WRONG, CRASHED]
    ranked = sorted(findings, key=lambda finding: order.index(finding[1]))
    return {name: verdict for name, verdict, _ in ranked}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", metavar="REGEX", default="", help="only the names that match")
    parser.add_argument("--source", choices=SOURCES, help="only these calls")
    parser.add_argument("-v", action="store_true", help="list lenient calls and refused names too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a forked child cannot use its parent's threads

    counts: dict[str, dict[str, int]] = {}
    for title in [options.source] if options.source else SOURCES:
        source = {
            name: calls for name, calls in SOURCES[title]().items() if re.search(options.k, name)
        }
        findings = sweep(source)
        by_name = _verdict_by_name(findings)
        for name, verdict, remark in findings:
            if verdict in (WRONG, CRASHED) or (verdict == LENIENT and options.v):
                print(f"{verdict}: {name} {remark}")
        if options.v:
            print("always refused:", *(name for name in by_name if by_name[name] == REFUSED))
        by_call = [verdict for _, verdict, _ in findings]
        for unit, verdicts in {"calls": by_call, "names": by_name.values()}.items():
            tally = Counter(verdicts)
            counts[f"{title}, by {unit}"] = {verdict: tally[verdict] for verdict in VERDICTS}

    for row, tally in counts.items():
        print(f"{row}:", ", ".join(f"{count} {verdict}" for verdict, count in tally.items()))
    if not options.k and not options.source:
        record = {"torch": torch.__version__.partition("+")[0], "counts": counts}
        SWEEP_COUNTS.write_text(json.dumps(record, indent=2) + "\n")
    return int(any(tally[WRONG] or tally[CRASHED] for tally in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
