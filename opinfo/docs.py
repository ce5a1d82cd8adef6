"""Write docs/ops.md from the database: `python -m opinfo.docs`."""

from __future__ import annotations

import json
import re
import textwrap
from pathlib import Path

from . import ops_by_section
from .entry import Op
from .operands import Pairs, find_nested

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
SWEEP_COUNTS = Path(__file__).with_name("sweep_counts.json")
INTRODUCTION = """\
# Supported ops

<!-- Written by `python -m opinfo.docs`. Change the database in opinfo/, not this page. -->

Each op here gives what dense PyTorch gives on each sequence alone, or raises. The tests compare
values, dtypes and gradients, also on transposed batches, batches with gaps and empty sequences.
For any other op, use `njt.map`.

A name stands for its function, method, in-place and aten forms. Aliases and operators are in
brackets.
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
- A name counts as refused if all its calls were refused. That includes some supported ops whose
  samples all work across the batch.
- Calls that dense PyTorch also refuses are left out, as are samples with fewer than two dims.
- Names that change global state or touch files are not called. For those that describe storage,
  such as `stride`, only a crash counts.
"""


def _public(name: str) -> str:
    for namespace in ("special", "linalg", "fft"):
        if name.startswith(f"{namespace}_"):
            return name.replace("_", ".", 1)
    return name


def _name(op: Op) -> str:
    """What a user would call. It is empty if the title only labels a test of several ops."""
    is_code = re.fullmatch(r"[\w.]+|\w+\[.*|[\w.]+\(.*", op.name)
    return _public(op.name if is_code else "".join(op.names.split()[:1]))


def _spell(op: Op) -> str:
    aliases = [f"`{_public(name)}`" for name in op.names.split()[1:] if not op.title]
    return f"`{_name(op)}`" + (f" ({', '.join(aliases)})" if aliases else "")


def _subject(op: Op) -> str:
    """What an entry's note is about."""
    return f"`{_name(op)}`" if _name(op) == _public(op.name) else op.title.capitalize()


def _two_ragged_dims(ops: list[Op]) -> str:
    names = set(map(_name, ops))
    take = {_name(op) for op in ops if any(find_nested(Pairs, x.args) for x in op.samples())}
    most = 2 * len(take) > len(names)
    listed = ", ".join(f"`{name}`" for name in sorted(names - take if most else take))
    return _fill(f"Tested with two ragged dims: {'all but ' * most}{listed}.") if take else ""


def _fill(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)


def _is_internal(op: Op) -> bool:
    """PyTorch calls it, and users do not."""
    return bool(re.fullmatch(r"_[a-z].*|.*_backward", op.name))


def _section(title: str, entries: list[Op]) -> str:
    ops = [op for op in entries if not _is_internal(op)]
    named = [op for op in ops if _name(op) and not op.is_refused]
    if not named:
        return f"## {title}\n\n{_fill('; '.join(op.title for op in ops).capitalize())}.\n"
    # Of several entries with one name, the one without a title has the aliases.
    listed = {_name(op): _spell(op) for op in sorted(named, key=lambda op: not op.title)}
    notes = [f"- {_subject(op)}: {op.note}" for op in ops if op.note]
    listing = _fill(", ".join(listed[name] for name in sorted(listed)))
    blocks = [f"## {title}", listing, "\n".join(notes), _two_ragged_dims(named)]
    return "\n\n".join(filter(None, blocks)) + "\n"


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
    return "\n".join([INTRODUCTION, *sections, _sweep()])


if __name__ == "__main__":
    PAGE.parent.mkdir(exist_ok=True)
    PAGE.write_text(render())
