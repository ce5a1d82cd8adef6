"""Every entry of the op database, on many short sequences and on a few long ones.

An entry is timed on its first sample that works along the ragged dim, or else on its first sample.
The peers are a loop, the op on a padded batch (with no mask, which flatters it), and the op on the
packed values where that gives the same result. `NJT_OPS=conv` times only the entries that match.
"""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

import njt
from benchmarks.common import Report, lognormal_lengths, main, offsets_of, uniform_lengths
from benchmarks.gaps import Row, add_tables, tensors_in, with_backward
from opinfo import OPS
from opinfo.batches import Batch
from opinfo.entry import Op
from opinfo.operands import B, Binding, Dense, J, Operand, Pairs, Ragged, find_nested, map_nested
from opinfo.references import each_sequence, real_elements, real_elements_then_split
from opinfo.sample import Sample

WORKLOADS = {
    "256 short": tuple(lognormal_lengths(256, 24, 8, 160).tolist()),
    "6 long": tuple(uniform_lengths(6, 500, 3000).tolist()),
}
WIDTH = 64  # in place of the samples' 6, where they allow it
_MOST_SAMPLES = 6
_REFUSALS = (RuntimeError, IndexError, ValueError, TypeError)
_MIXING = (real_elements, real_elements_then_split)

Runs = dict[str, tuple[Callable[[], object], list[Tensor]]]


def candidates(op: Op, lengths: tuple[int, ...]) -> Iterator[Sample]:
    dtype = torch.float32 if op.dtypes[0] is torch.float64 else op.dtypes[0]
    layout = replace(op.layouts[0], name="timed", lengths=lengths)
    for shape in tuple(WIDTH if size == 6 else size for size in layout.shape), layout.shape:
        try:
            batch = Batch(replace(layout, shape=shape), dtype, op.domain)
            samples = list(islice(op.generate(batch), _MOST_SAMPLES))
        except _REFUSALS:  # the generator counts on the small sizes
            continue
        samples = [
            s for s in samples if s.error is None and s.reference in (each_sequence, *_MIXING)
        ]
        samples = [s for s in samples if not find_nested(Pairs, (s.args, s.kwargs))]
        yield from sorted(samples, key=lambda sample: not _names_the_ragged_dim(sample))


def _names_the_ragged_dim(sample: Sample) -> bool:
    dims = {batch.dim for batch in find_nested(Ragged, (sample.args, sample.kwargs))}
    return any(type(arg) is int and arg in dims for arg in (*sample.args, sample.kwargs.get("dim")))


def runs_of(op: Op, sample: Sample, grad: bool) -> Runs:
    """Each contender, and the leaves that it differentiates by."""
    call, arguments = op.variants[0].call, (sample.args, sample.kwargs)
    operands, binding = find_nested(Operand, arguments), Binding(grad=grad)
    batches = [operand for operand in operands if isinstance(operand, Ragged)]
    others = {id(x): x.bind_jagged(binding) for x in operands if not isinstance(x, Ragged)}
    shared = [leaf for bound in others.values() for leaf in bound.leaves]

    def filled(tensors: dict[int, Tensor], at: int | None = None) -> tuple[tuple, dict]:
        def value(item: object) -> object:
            if item is B or item is J:
                return tensors[id(batches[0])].size(0 if item is B else batches[0].dim)
            if id(item) in tensors or id(item) not in others:
                return tensors.get(id(item), item)
            whole = others[id(item)].value
            has_rows = at is not None and isinstance(item, Dense) and item.batch_dim is not None
            return whole.narrow(item.batch_dim, at, 1) if has_rows else whole

        return map_nested(value, arguments)

    def dense(forms: list[list[Tensor]], is_a_loop: bool) -> tuple[Callable, list[Tensor]]:
        leaves = [
            {id(x): binding.leaf(t.contiguous(), x.differentiable) for x, t in zip(batches, own)}
            for own in forms
        ]
        calls = [filled(own, at if is_a_loop else None) for at, own in enumerate(leaves)]
        flat = [leaf for own in leaves for leaf in own.values()]
        return lambda: [call(*args, **kwargs) for args, kwargs in calls], flat

    values = [binding.leaf(x.rows.contiguous(), x.differentiable) for x in batches]
    offsets = {x.lengths: offsets_of(torch.tensor(x.lengths)) for x in batches}

    def jagged() -> object:
        fresh = {lengths: own.clone() for lengths, own in offsets.items()}
        built = {
            id(x): njt.nested_tensor_from_jagged(own, fresh[x.lengths], jagged_dim=x.dim)
            for x, own in zip(batches, values)
        }
        args, kwargs = filled(built)
        return call(*args, **kwargs)

    sequences = [x.bind_dense(Binding()).value for x in batches]
    runs = {"njt": (jagged, values), "padding": dense([[x.padded() for x in sequences]], False)}
    runs["packed"] = dense([[x.packed() for x in sequences]], False)
    if sample.reference is each_sequence:
        forms = [[x.row(at) for x in sequences] for at in range(len(sequences[0]))]
        runs["loop"] = dense(forms, True)
    return {
        name: (run, [leaf for leaf in (*leaves, *shared) if leaf.requires_grad])
        for name, (run, leaves) in runs.items()
    }


def valid_runs(op: Op, sample: Sample, grad: bool) -> dict[str, Callable[[], object]]:
    """Without the peers that fail or give something else. Empty if the sample cannot be timed."""
    runs, results, contenders = {}, {}, runs_of(op, sample, grad)
    for name in reversed(contenders):
        run, leaves = contenders[name]
        try:
            results[name] = tensors_in(run())
            runs[name] = with_backward(run, leaves) if grad else run
            runs[name]()
        except _REFUSALS:
            if name == "loop" or (name == "njt" and not runs):
                return {}  # it is no valid call at these sizes, or has no derivative
            if name == "njt":
                raise
            runs.pop(name, None)
    if "packed" in runs and not (op.holds or _agree(results["njt"], results["packed"])):
        del runs["packed"]
    return runs if len(runs) > 1 else {}


def _agree(found: list[Tensor], packed: list[Tensor]) -> bool:
    found = [x.packed()[0][None] if isinstance(x, njt.JaggedTensor) else x for x in found]
    return len(found) == len(packed) and all(
        a.shape == b.shape and torch.allclose(a, b, 1e-3, 1e-3, equal_nan=True)
        for a, b in zip(found, packed)
    )


def every_op(report: Report) -> None:
    warnings.simplefilter("ignore")
    rows: dict[str, list[Row]] = {name: [] for name in WORKLOADS}
    quick, untimed = Report(report.device, report.budget / 20), []
    for op in OPS:
        if not re.search(os.environ.get("NJT_OPS", ""), op.name):
            continue
        for workload, lengths in WORKLOADS.items():
            samples = (
                s for s in candidates(op, lengths) if find_nested(Ragged, (s.args, s.kwargs))
            )
            found = ((sample, valid_runs(op, sample, False)) for sample in samples)
            sample, runs = next((pair for pair in found if pair[1]), (None, {}))
            if sample is None:
                untimed.append(op.name)
                break
            print(f"  {op.name}, {workload}", file=sys.stderr, flush=True)
            rows[workload].append(Row(op.name, quick.time(runs, rounds=3)))
            if op.differentiable and not op.mutates and (runs := valid_runs(op, sample, True)):
                rows[workload].append(Row(f"{op.name}, backward", quick.time(runs, rounds=3)))
    add_tables(report, "The op database", rows, shown=int(os.environ.get("NJT_SHOWN", 30)))
    report.tables[0].note(f"No sample with a dense twin at these sizes: {', '.join(untimed)}")


if __name__ == "__main__":
    main({"ops": every_op}, __doc__)
