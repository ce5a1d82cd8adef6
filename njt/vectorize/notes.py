"""What a scope knows of where tensors came from, so that `x.sum(1) / T` need not guess."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from njt._torch.autograd import storage_id, version_of
from njt._torch.functorch import without_functorch_wrappers
from njt.core.scope import thread
from njt.core.structure.sizes import Size, guard_or_false
from njt.core.tensor import JaggedTensor
from njt.vectorize.calls import DIM_ARGUMENTS, REDUCTIONS, Call, is_all, leaves, works_along
from njt.vectorize.numbers import counted, is_count, mixes_lengths

# They read only the dtype and device of other tensors.
CONVERSIONS = frozenset(
    """
    to type type_as float double half bfloat16 long int short char byte bool cfloat cdouble cpu cuda
    clone detach contiguous data
    """.split()
)
_MOVE_DIMS = frozenset("t T H mT mH transpose swapdims swapaxes permute movedim moveaxis".split())
_NO_ROWS = frozenset(
    "einsum tensordot outer inner cdist nonzero diag diagonal unique take masked_select".split()
)
_ALONG_DIM_0 = frozenset("flip roll index_select __getitem__ flipud".split())


class Kind(enum.Enum):
    ROWS = "dim 0 has a row for each sequence"
    TOKENS = "dim 0 has the tokens of one sequence after another"
    DERIVED = "it comes from a batch in some other way"


class Note:
    """About one tensor.

    Attributes:
        kind: For a plain tensor. None if the sequences share it.
        tokens: For TOKENS, each sequence's rows. For DERIVED, those of the tokens that it is from.
        is_a_guess: Its rows are only taken for the sequences', since an argument had as many.
        is_pooled: It depends on a reduction over all sequences, so no one of them gives it alone.
        weight: For a mean over all sequences, its number of terms; for a sum, 0.
        copy: If it stands for a view.
        base: For a view of such a copy, what keeps the copy alive.
    """

    __slots__ = ("base", "copy", "is_a_guess", "is_pooled", "kind", "reference", "tokens", "weight")

    def __init__(self, reference: Any) -> None:
        self.reference, self.is_pooled, self.is_a_guess = reference, False, False
        self.kind: Kind | None = None
        self.tokens: Any = None
        self.base: Any = None
        self.weight: Callable[[], Any] | None = None
        self.copy: Copy | None = None


def note_of(value: Any) -> Note | None:
    return thread.scope.notes.get(id(value))


def noted(tensor: Tensor) -> Note:
    """The note on `tensor`, which lasts as long as it does."""
    notes, key = thread.scope.notes, id(tensor)
    if key not in notes:
        notes[key] = Note(weakref.ref(tensor, lambda _: notes.pop(key, None)))
    return notes[key]


def mark(tensor: Tensor, kind: Kind, tokens: Any = None) -> Tensor:
    note = noted(tensor)
    note.kind, note.tokens = kind, tokens
    return tensor


def kind_of(value: Any) -> Kind | None:
    note = thread.scope.notes.get(id(value))
    return None if note is None else note.kind


def is_batch(value: Any) -> bool:
    """Whether dim 0 is known to be the batch dim."""
    return type(value) is JaggedTensor or kind_of(value) is Kind.ROWS


def is_surely_a_batch(value: Any) -> bool:
    """An argument of whole numbers, such as lengths or labels, is hardly a shared one."""
    is_a_guess = getattr(note_of(value), "is_a_guess", False) and value.is_floating_point()
    return is_batch(value) and not is_a_guess


def is_plain(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and not hasattr(value, "_layout") and not hasattr(value, "axis")
    )


def first_size(tensor: Tensor, note: Note) -> Size:
    """Dim 0 of a plain tensor, as `shape` shows it."""
    if note.kind is Kind.ROWS or note.kind is Kind.TOKENS:
        return counted(tensor.shape[0], 1 if note.kind is Kind.ROWS else note.tokens)
    return tensor.shape[0]


# After a call that ran as it would outside the scope


def follow(call: Call, results: list[Tensor]) -> None:
    """Note what the plain `results` of `call` are."""
    found = (
        call.found[:1] if call.name in CONVERSIONS or call.name.endswith("_like") else call.found
    )
    if call.name.startswith("new_"):
        found = found[1:]
    sources = [x for x in found if type(x) is JaggedTensor or kind_of(x) is not None]
    counts = [size for size in found if is_count(size) and size.alone is not None]
    for result in results:
        if call.is_in_place and kind_of(result) is not None:
            continue
        if sources:
            _follow_sources(call, sources, result)
        elif counts and call.name not in ("view", "reshape") and not call.is_pointwise:
            is_first = result.ndim and guard_or_false(result.shape[0] == counts[0].whole)
            is_first = is_first and counts[0] is next(
                x for x in found if isinstance(x, int) or is_count(x)
            )
            _mark_by_count(result, counts[0] if is_first or call.name == "arange" else None)


def _mark_by_count(result: Tensor, count: Any) -> None:
    if count is not None and mixes_lengths(count):
        mark(result, Kind.TOKENS, count.alone)
    else:
        mark(result, Kind.ROWS if count is not None and count.alone == 1 else Kind.DERIVED)


def _follow_sources(call: Call, sources: list[Any], result: Tensor) -> None:
    if call.is_pointwise:  # what has no dims has no say in the rows
        sources = [source for source in sources if source.ndim] or sources
    first, note = sources[0], note_of(sources[0])
    keeps_rows = result.ndim > 0 and first.ndim > 0 and _keeps_dim_0(call, first, result)
    if keeps_rows and guard_or_false(result.shape[0] == first.shape[0]):
        if all(map(is_batch, sources)):
            guesses = (getattr(note_of(source), "is_a_guess", False) for source in sources)
            noted(mark(result, Kind.ROWS)).is_a_guess = all(guesses)
            return
        if note is not None and note.kind is Kind.TOKENS:
            mark(result, Kind.TOKENS, note.tokens)
            return
    lengths = (getattr(note_of(source), "tokens", None) for source in sources)
    mark(result, Kind.DERIVED, next((each for each in lengths if each is not None), None))
    is_over_all = call.name in REDUCTIONS and not call.is_pointwise and not keeps_rows
    is_over_all = (is_over_all and is_batch(first)) or (result.ndim == 0 and first.ndim > 0)
    # `any` and `all` guard code that is the same either way. One token is no reduction, but one
    # sequence's number, such as its length, must not pass for all.
    is_element = call.name in ("__getitem__", "select", "__iter__", "unbind")
    is_exempt = call.name in ("any", "all") or (is_element and not is_surely_a_batch(first))
    if is_over_all and not is_exempt and (is_batch(first) or kind_of(first) is Kind.TOKENS):
        pooled = noted(result)
        pooled.is_pooled, pooled.weight = True, _weight_of(call, first)


def _keeps_dim_0(call: Call, first: Tensor, result: Tensor) -> bool:
    name, ndim = call.name, first.ndim
    if call.is_pointwise:
        return all(x.ndim == result.ndim for x in call.tensors if is_batch(x) or x is first)
    if name in DIM_ARGUMENTS:
        if name == "index_select" and first is not call.args[0]:
            return works_along(call, 0, call.args[0].ndim)  # the index is what has rows
        return not works_along(call, 0, ndim + (name in ("stack", "unsqueeze")))
    if name == "__getitem__":
        key = call.args[1] if type(call.args[1]) is tuple else call.args[1:]
        if first is not call.args[0] or (key and is_batch(key[0])):
            return bool(key) and (key[0] is first or is_batch(key[0]))
        indices = [at for at, item in enumerate(key) if isinstance(item, (Tensor, list))]
        are_adjacent = not indices or indices[-1] - indices[0] < len(indices)
        starts_whole = (
            not key or is_all(key[0]) or (key[0] is ... and len(leaves(key[1:])) < 3 * ndim)
        )
        return are_adjacent and starts_whole and not any(map(is_batch, key))
    if name in _MOVE_DIMS:
        dims = [dim for dim in call.found[1:] if type(dim) is int]
        if name == "permute":
            return dims[0] % ndim == 0
        return all(dim % ndim for dim in dims) if dims else name in ("mT", "mH") and ndim > 2
    if name in ("matmul", "__matmul__", "mm", "linear"):
        are_batched = all(x.ndim > 2 for x in call.tensors[1:] if is_batch(x))
        return ndim > 1 and are_batched and (first is call.found[0] or ndim > 2)
    if name == "einsum":
        inputs, _, output = call.args[0].replace(" ", "").partition("->")
        firsts = {
            own[:1] for own, x in zip(inputs.split(","), call.tensors) if kind_of(x) or x is first
        }
        return firsts == {output[:1]}
    return name not in _NO_ROWS


def reorders_sequences(call: Call, result: Any) -> bool:
    """Whether a batch comes out as large as it went in, and perhaps in another order."""
    if call.name not in _ALONG_DIM_0 or not call.args or not is_batch(call.args[0]):
        return False
    if type(result) is not JaggedTensor or _keeps_dim_0(call, call.args[0], result):
        return False
    return guard_or_false(len(result) == len(call.args[0]))


def weight_of_a_sum() -> int:
    return 0


def _weight_of(call: Call, first: Tensor) -> Callable[[], Any] | None:
    how = call.name if call.name in REDUCTIONS else call.kwargs.get("reduction")
    if how == "sum":
        return weight_of_a_sum
    if how != "mean" or call.kwargs.get("weight") is not None or call.kwargs.get("dim") is not None:
        return None
    if call.name in ("cross_entropy", "nll_loss"):
        labels = call.argument(1, "target").detach()
        if labels.is_floating_point():
            return None
        return lambda: int((labels != call.kwargs.get("ignore_index", -100)).sum())
    terms = first.numel()
    return (lambda: terms) if call.name in _ELEMENTWISE_MEANS and len(call.args) <= 2 else None


_ELEMENTWISE_MEANS = frozenset(
    "mean mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits".split()
)


# Copies that stand for views


def data_of(tensor: Any) -> Tensor:
    """The plain tensor that holds the elements of any of ours."""
    tensor = getattr(tensor, "held", tensor)
    return getattr(tensor, "_data", tensor)


def changes_to(tensor: Any) -> int:
    """A number that grows with each change in place. In inference mode the scope counts them."""
    data = data_of(tensor)
    if thread.scope is None or not data.is_inference():
        return version_of(data)
    return thread.scope.writes[storage_id(data)]


class Copy:
    """`base[key]`, which is a view for a sequence alone and a copy here, such as `x[:, 0]`."""

    def __init__(self, result: Tensor, base: Tensor, key: Any) -> None:
        """With no `key`, it cannot be written to."""
        self.result, self.base, self.key = weakref.ref(result), base, key
        self.version = changes_to(base)

    def require_fresh(self) -> None:
        if changes_to(self.base) != self.version:
            raise RuntimeError(
                "an operand would be a view for one sequence, but is a copy for the batch, and "
                "its base has since been changed in place. Take it again, or clone() it"
            )

    def require_writable(self) -> Tensor:
        result = self.result()
        if self.key is None or result is None:
            raise RuntimeError(
                "this would be a view for one sequence, but is a copy for the batch, so the change "
                "would not reach its base. Use the out-of-place op, or clone() it"
            )
        return result

    def write_back(self, result: Tensor) -> None:
        thread.scope.run(Tensor.__setitem__, (self.base, self.key, result), {})
        self.version = changes_to(self.base)


def shares_memory(first: Any, second: Any) -> bool:
    first, second = (without_functorch_wrappers(data_of(x)) for x in (first, second))
    return storage_id(first) == storage_id(second)
