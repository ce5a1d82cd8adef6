"""Follows each token's row while the tokens of a batch are sorted, sent to experts and put back.

The tensors on that way are batch totals. Their `origins` say whose each row is, so that rows which
are back in their places can become a batch again.
"""

import functools

import torch
from torch import Tensor

from njt._torch.symbolic import assert_on_device, is_traced
from njt.core.structure.sizes import guard_or_false
from njt.core.tensor import JaggedTensor
from njt.ops.common.dim_arguments import DIM_ARGUMENTS
from njt.vectorize.call import CONVERSIONS, RESHAPES, Argument, Call
from njt.vectorize.containers import leaves
from njt.vectorize.rules.tables import LAST_DIMS, LAYERS, works_along
from njt.vectorize.values.batch_total import NONE, SEVERAL, BatchTotal, Origins
from njt.vectorize.values.count import is_a_total
from njt.vectorize.values.length import Number, is_literally
from njt.vectorize.values.per_sequence import (
    count_among,
    differs,
    has_one_row_each,
    is_tokens,
    rows,
)

_MOVE_ROWS = frozenset(
    [*"split split_with_sizes chunk tensor_split narrow".split(), "index_select", "flip", "roll"]
)
_WRITE_ROWS = frozenset("index_add index_copy scatter scatter_add scatter_reduce".split())
_PRODUCTS = frozenset("matmul __matmul__ mm bmm".split())
# Each row of the first argument is multiplied by its group's weights.
_GROUPED = ("_grouped_mm", "grouped_mm", "torch._ops.transformers.grouped_mm_fallback")


def nobody_s(x: Tensor) -> Origins:
    return Origins(torch.full(x.shape[:1], NONE, device=x.device), None)


def origins_of(x: Argument) -> Origins | None:
    if type(x) is BatchTotal:
        return x.origins
    if has_one_row_each(x):
        return Origins(torch.arange(count_among([x]), device=x.device), None)
    if is_tokens(x) and x.axis.dim == 0 and is_literally(x.axis.outer, 1):
        length = x.sizes_for_one()[0]
        return Origins(length.structure(x.device).ids, length)
    return None


def _is_shared(x: Argument) -> bool:
    return not (differs(x) or type(x) is BatchTotal or is_a_total(x))


def _only_points(x: Argument) -> bool:
    """Whether as an index it brings no sequence's data along."""
    return _is_shared(x) or is_a_total(x) or (type(x) is BatchTotal and x.traits.is_positions)


def _combined(a: Origins | None, b: Origins | None) -> Origins | None:
    if a is None or b is None or not guard_or_false(a.sequences.shape == b.sequences.shape):
        return None
    if a.sequences is b.sequences:
        return a
    mine, theirs = a.sequences, b.sequences
    agreed = torch.where((mine == theirs) | (theirs == NONE), mine, SEVERAL)
    length = b.length if a.length is None else a.length
    return Origins(torch.where(mine == NONE, theirs, agreed), length)


def follow(call: Call, dense: Call, results: list[Argument]) -> None:
    """Notes the origins of the results of a call on the whole batch, where they can be known."""
    if all(origins_of(x) is None for x in call.tensors):
        return
    if not all(type(x) is BatchTotal and not differs(x.held) and x.ndim for x in results):
        return
    found = _after(call, dense, results[0].held)
    for result, origins in zip(
        results, found if isinstance(found, list) else [found] * len(results)
    ):
        if origins and guard_or_false(origins.sequences.shape == result.held.shape[:1]):
            result.note_origins(origins)


def _after(call: Call, dense: Call, result: Tensor) -> Origins | list[Origins] | None:
    name, x, own = call.name, call.tensors[0], origins_of(call.tensors[0])
    is_along_rows = name in DIM_ARGUMENTS and works_along(
        dense, 0, x.ndim + (name in ("stack", "unsqueeze"))
    )
    if name in _WRITE_ROWS and is_along_rows:
        return after_a_write(call, dense)
    if name in ("cat", "concat", "concatenate") and is_along_rows:
        parts = [nobody_s(t) if _is_shared(t) else origins_of(t) for t in call.tensors]
        if None in parts:
            return None
        length = next((part.length for part in parts if part.length is not None), None)  # type: ignore[union-attr]
        return Origins(torch.cat([part.sequences for part in parts]), length)  # type: ignore[union-attr]
    if own is None and not _is_shared(x):
        return None
    if own is not None and name == "__getitem__":
        return _indexed(call, dense, own)
    if own is not None and name in RESHAPES:
        times = result.shape[0] // max(own.sequences.shape[0], 1)
        return own._replace(sequences=own.sequences.repeat_interleave(times))
    if own is not None and name in _GROUPED:
        return own if _is_shared(call.args[1]) and result.ndim == 2 else None
    if not is_along_rows:
        return _of_rows_alone(call, result) if _keeps_rows_apart(call, result) else None
    if own is None or not all(map(_only_points, call.found[1:])):
        return None
    if name == "sort" and x.ndim == 1:
        order = dense.op(*dense.args, **dense.kwargs)[1]
        return [own._replace(sequences=own.sequences[order])]
    if name == "gather":
        index = _as_rows(dense.argument(2, "index"))
        return None if index is None else own._replace(sequences=own.sequences[index])
    if name not in _MOVE_ROWS or not all(dim == 0 for dim in leaves([_dims(dense)])):
        return None
    moved = dense.op(own.sequences, *dense.args[1:], **dense.kwargs)
    return [own._replace(sequences=part) for part in leaves([moved])]


def _dims(call: Call) -> Argument:
    return call.argument(*DIM_ARGUMENTS[call.name])


def _as_rows(index: Tensor) -> Tensor | None:
    """The rows that an index of `gather` or `scatter` names, if it moves whole rows."""
    is_expanded = all(n == 1 or step == 0 for n, step in zip(index.shape[1:], index.stride()[1:]))
    return index.as_strided(index.shape[:1], index.stride()[:1]) if is_expanded else None


def _keeps_rows_apart(call: Call, result: Tensor) -> bool:
    name, tensors = call.name, call.tensors
    typed = [x for x in tensors if not _is_shared(x)]
    if call.is_pointwise or name in DIM_ARGUMENTS:
        return all(x.ndim == max(t.ndim for t in tensors) for x in typed)
    if name == "__getitem__":  # of a shared table
        return typed == [] or (call.found[1] is typed[0] and len(typed) == 1)
    if name in _PRODUCTS:
        return all(x.ndim == result.ndim and (x is tensors[0] or x.ndim > 2) for x in typed)
    if len(typed) > 1 or typed[0] is not tensors[0]:
        return False
    if name in ("transpose", "permute", "expand", "mT"):
        dims = [dim % result.ndim for dim in call.found[1:] if type(dim) is int]
        is_kept = {"transpose": 0 not in dims, "permute": dims[:1] == [0], "mT": result.ndim > 2}
        return is_kept.get(name, result.ndim == typed[0].ndim)
    needed = LAYERS[name][0] if name in LAYERS else LAST_DIMS.get(name, 99) + 1
    return name in CONVERSIONS or (typed[0].ndim >= needed and name not in ("pad", "batch_norm"))


def _of_rows_alone(call: Call, result: Tensor) -> Origins | None:
    if call.is_pointwise and any(map(is_a_total, call.found)):
        return None
    return functools.reduce(_combined, [origins_of(x) for x in call.tensors if not _is_shared(x)])


def _first_item(call: Call) -> tuple[Argument, list[Argument]]:
    first, *rest = call.args[1] if type(call.args[1]) is tuple and call.args[1] else [call.args[1]]
    return (slice(None) if first is ... and len(rest) < call.args[0].ndim else first), rest


def _indexed(call: Call, dense: Call, own: Origins) -> Origins | None:
    first, rest = _first_item(dense)
    indices = [x for x in rest if isinstance(x, Tensor) and x.ndim]
    if type(first) is slice:
        is_plain = not indices and all(map(_only_points, call.found[1:]))
        return own._replace(sequences=own.sequences[first]) if is_plain else None
    if not isinstance(first, Tensor) or first.ndim == 0 or any(x.ndim != 1 for x in indices):
        return None
    picked = own.sequences[first if first.dtype is not torch.bool else first.nonzero()[:, 0]]
    if picked.ndim > 1:  # the rows of the result hold several of these
        flat = picked.flatten(1)
        picked = torch.where((flat == flat[:, :1]).all(1), flat[:, 0], SEVERAL)
    origins: Origins | None = own._replace(sequences=picked)
    for index in call.tensors[1:]:
        if index.dtype is torch.bool and not _is_shared(index):
            origins = origins if _combined(own, origins_of(index)) else None
        elif not _only_points(index):
            origins = _combined(origins, origins_of(index))
    return origins


def after_a_write(call: Call, dense: Call) -> Origins | None:
    """The origins of the first argument, once the call has written to it."""
    name, target = call.name.rstrip("_"), call.args[0]
    own = nobody_s(dense.args[0]) if _is_shared(target) and target.ndim else origins_of(target)
    if own is None:
        return None
    if call.is_pointwise:
        return _of_rows_alone(call, target) if _keeps_rows_apart(call, target) else None
    if call.name == "__setitem__":
        first, value = _first_item(dense)[0], call.args[2]
        pointers = leaves(call.args[1:2])
        if isinstance(first, Tensor) and first.dtype is torch.bool and first.ndim:
            first, pointers = first.nonzero()[:, 0], pointers[1:]
        elif type(first) is not slice and getattr(first, "ndim", 0) != 1:
            return None
        places: Tensor | None = torch.arange(len(own.sequences), device=target.device)[first]
    elif name in _WRITE_ROWS and is_literally(_dims(dense), 0):
        value = call.argument(3, "src" if name.startswith("scatter") else "source")
        places, pointers = _as_rows(dense.argument(2, "index")), [call.argument(2, "index")]
    else:
        return None
    if places is None or not all(map(_only_points, pointers)):
        return None
    written = own if _is_shared(value) else origins_of(value)
    if written is None or written is own:  # a position that Python chose may count on one length
        return (
            written if BatchTotal in map(type, call.found) or type(target) is JaggedTensor else None
        )
    if not guard_or_false(written.sequences.shape == places.shape):
        return None
    # A row that several write to stays one sequence's if the least and the greatest are the same.
    blank, sources = torch.full_like(own.sequences, NONE), written.sequences
    greatest = blank.scatter_reduce(0, places.long(), sources, "amax")
    least = greatest.scatter_reduce(
        0, places.long(), sources.masked_fill(sources == NONE, 2**62), "amin"
    )
    return _combined(own, Origins(torch.where(least == greatest, least, SEVERAL), written.length))


def _holds(condition: Tensor) -> bool:
    if not is_traced(condition):
        return bool(condition)
    assert_on_device(condition, "njt: the tokens must come back to their own sequences")
    return True


def is_each_sequence_s_own(origins: Origins | None, x: Argument) -> bool:
    own = origins_of(x)
    return (
        origins is not None
        and own is not None
        and _holds((origins.sequences == own.sequences).all())
    )


def as_tokens(total: BatchTotal) -> Tensor | None:
    """The total as each sequence's own rows, if they are back in their places."""
    origins = total.origins
    if origins is None or origins.length is None or guard_or_false(origins.length.total == 0):
        return None
    count, tokens = origins.sequences.shape[0], origins.length.total
    if not guard_or_false(count % tokens == 0) or guard_or_false(count == 0):
        return None
    length: Number = origins.length * int(count // tokens)
    wanted = length.structure(total.device).ids
    if not _holds(((origins.sequences == wanted) | (origins.sequences == NONE)).all()):
        return None
    return rows(total.unwrap(), length)
