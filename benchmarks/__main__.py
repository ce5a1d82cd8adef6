"""Runs every benchmark, each in a process of its own, and draws the README's chart."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks import chart

NAMES = """
    attention segments models vectorize images overhead ops features
    hf engines language_models recurrent media
""".split()
ROOT = Path(__file__).parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(NAMES)}, gpu, gpu_models; default: all"
    )
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    results = ROOT / "build" / "benchmarks"
    results.mkdir(parents=True, exist_ok=True)
    names = args.names or (*NAMES, *["gpu", "gpu_models"] * args.device.startswith("cuda"))
    for index, name in enumerate(names, 1):
        print(f"\n=== {name} ({index} of {len(names)}) ===", flush=True)
        options = ["--device", args.device, "--json", str(results / f"{name}.json")]
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *options], cwd=ROOT, check=True)
    if "attention" in names and args.device == "cpu":
        picture = ROOT / "docs" / "attention.svg"
        picture.write_text(chart.draw(json.loads((results / "attention.json").read_text())))
        print(f"Drew {picture}")


if __name__ == "__main__":
    main()
