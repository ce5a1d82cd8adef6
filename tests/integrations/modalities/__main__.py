"""The command that sweeps one group."""

import argparse
import importlib
import sys
import warnings
from pathlib import Path

import transformers

from tests.integrations import modalities
from tests.integrations.modalities.page import write_page
from tests.integrations.modalities.verdicts import first_that_runs, verdict


def main():
    parser = argparse.ArgumentParser(description=modalities.__doc__)
    parser.add_argument("group", choices=["audio", "vision", "multimodal"])
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--part", default="0/1")
    parser.add_argument("--write", nargs="+", type=Path, metavar="LOG")
    parser.add_argument("--trace", action="store_true", help="raise at the first loop or refusal")
    arguments = parser.parse_intermixed_args()
    if arguments.write:
        lines = [line for log in arguments.write for line in log.read_text().splitlines()]
        write_page(arguments.group, lines)
        return False
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    group = importlib.import_module(f"{modalities.__name__}.{arguments.group}")
    part, parts = map(int, arguments.part.split("/"))
    is_wrong = False
    for kind in (arguments.kinds or group.architectures())[part::parts]:
        found = first_that_runs(group, kind)
        if found and arguments.trace:
            found[0].together(strict=True)
        words, reasons = verdict(*found) if found else ([], [])
        is_wrong |= "WRONG" in words
        print(kind, *words, *(f"\n    {reason}" for reason in reasons if reason), flush=True)
    return is_wrong


if __name__ == "__main__":
    sys.exit(main())
