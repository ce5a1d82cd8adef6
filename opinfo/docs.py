"""Write docs/ops.md from the database: `python -m opinfo.docs`."""

from __future__ import annotations

import json
import re
import textwrap
from pathlib import Path

from . import OPS, ops_by_section
from .entry import Op
from .operands import Pairs, find_nested

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
SWEEP_COUNTS = Path(__file__).with_name("sweep_counts.json")
INTRODUCTION = """\
# Supported ops

<!-- Written by `python -m opinfo.docs`. Change the database in opinfo/, not this page. -->

Each op here gives what dense PyTorch gives on each sequence alone, or raises. The op database in
`opinfo/` checks values, dtypes and gradients on packed, transposed and gapped batches, and with
empty sequences wherever the dense op takes them. A name stands for its function, method, in-place
and aten forms. Aliases and operators are in brackets. Each section ends with the ops that are also
checked on a batch with two ragged dims, such as `q @ k.mT`. For any other op, use `njt.map`.
"""
SWEEP = """\
## The rest of PyTorch

`make sweep` gives jagged tensors to every entry of PyTorch's dense `op_db`, with up to 12 samples
each, made ragged along each dim in turn. It also calls the public names of `torch`, `Tensor` and
`torch.nn.functional` with 44 argument lists. Each call runs in a child process, on unequal lengths
and on equal ones. Values, shapes and dtypes are compared with dense PyTorch; gradients are not, and
of a random result only the shape and dtype. The counts on torch {torch}, on the CPU:

{table}

- A call is lenient if njt answers where dense PyTorch refuses the arguments, as with `x.values()`.
  `python -m opinfo.sweep -v` lists these, and the names that were always refused.
- A name is refused if all its calls are, which happens to some supported ops whose samples work
  across the batch. Calls that both sides refuse, and samples with under two dims, are left out.
- Names that change global state or touch files are not called. For those that describe storage,
  such as `stride`, only a crash counts.
- `dense.data = x` never reaches njt, so it cannot refuse it. The next op on `dense` crashes.
"""
COMMANDS = """\
## Running the database

| Command | What it runs |
|---|---|
| `pytest tests/ops -k softmax` | the entries or the family with that name, in every eager mode |
| `python -m opinfo.run --op softmax -v` | the same, with a line for each failing sample |
| `python -m opinfo.run --family nn.conv` | the entries of one file, or with `nn` of one folder |
| `pytest tests/compile/test_database.py` | a seeded subset under `torch.compile` |
| `pytest tests/compile/test_database.py --compile-all` | every sample on `aot_eager` |
| `make test-inductor` | three samples each of a seeded tenth of the entries, on Inductor |

Six eager modes put an op into the surroundings of a real program:

| Mode | What it checks against dense |
|---|---|
| `autocast` | dtypes and values under the device's autocast, and CUDA's on a simulated device |
| `hook` | a hook on the result, followed by a change in place |
| `write` | that a write to a result that is a view reaches the input, or raises |
| `forward_mode` | tangents under `no_grad` |
| `anomaly` | that an empty sequence puts no NaN into backward |
| `memory` | the largest tensor on skewed lengths, against the dense op on the packed values |

A new rule needs an entry, usually one line. A test fails until it has one. The files have the same
names throughout: the rules in `njt/ops/nn/conv.py` have their entries in
`opinfo/families/nn/conv.py`, and any further tests in `tests/ops/nn/test_conv.py`.
"""


def _public(name: str) -> str:
    for namespace in ("special", "linalg", "fft"):
        if name.startswith(f"{namespace}_"):
            return name.replace("_", ".", 1)
    return name


def _spell(op: Op) -> str:
    is_code = op.title in ("", op.names) or any(sign in op.title for sign in ".[(")
    words = f"`{_public(op.name)}`" if is_code else op.title
    aliases = [] if op.title else op.names.split()[1:]
    return words + (f" ({', '.join(f'`{_public(name)}`' for name in aliases)})" if aliases else "")


def _two_ragged_dims(ops: list[Op]) -> str:
    take = [op for op in ops if any(find_nested(Pairs, sample.args) for sample in op.samples())]
    most = 2 * len(take) > len(ops)
    listed = [op for op in ops if (op in take) != most]
    names = ", ".join(_spell(op).split(" (")[0] for op in listed)
    return _fill(f"Two ragged dims: {'all but ' * most}{names}.") if take else ""


def _fill(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)


def _is_internal(op: Op) -> bool:
    """PyTorch calls it, and users do not."""
    return bool(re.fullmatch(r"_[a-z].*|.*_backward", op.name))


def _section(title: str, entries: list[Op]) -> str:
    ops = [op for op in entries if not _is_internal(op)]
    plain = [op for op in ops if op.title in ("", op.names) and not op.note]
    plain.sort(key=lambda op: op.name)
    listing = ", ".join(map(_spell, plain))
    blocks = [f"## {title}", _fill(listing)]
    others = [op for op in ops if op not in plain]
    blocks.append("\n".join(f"- {_spell(op)}{': ' * bool(op.note)}{op.note}" for op in others))
    blocks.append(_two_ragged_dims(ops))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _limits() -> str:
    reasons: dict[str, list[str]] = {}
    for op in OPS:
        for mark in op.marks:
            reasons.setdefault(mark.reason, []).append(f"`{_public(op.name)}`")
    rows = [f"| {', '.join(dict.fromkeys(ops))} | {reason} |" for reason, ops in reasons.items()]
    header = ["## Samples that are skipped or expected to fail", "", "| Ops | Why |", "|---|---|"]
    return "\n".join([*header, *rows, ""]) if rows else ""


def _sweep() -> str:
    record = json.loads(SWEEP_COUNTS.read_text())
    verdicts = list(next(iter(record["counts"].values())))
    rows = [
        ["", *map(str.capitalize, verdicts)],
        ["---", *["---:"] * len(verdicts)],
        *(
            [title, *(f"{n:,}" for n in tally.values())]
            for title, tally in record["counts"].items()
        ),
    ]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return SWEEP.format(torch=record["torch"], table=table)


def render() -> str:
    sections = [_section(title, ops) for title, ops in ops_by_section().items()]
    return "\n".join(filter(None, [INTRODUCTION, *sections, _limits(), _sweep(), COMMANDS]))


if __name__ == "__main__":
    PAGE.parent.mkdir(exist_ok=True)
    PAGE.write_text(render())
