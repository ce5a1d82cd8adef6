"""The scope: a torch function mode that lasts for one call, and sends each call to its rule."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from njt._torch.autograd import storage_id
from njt._torch.symbolic import is_traced
from njt.core.errors import explain
from njt.core.rules import RULES as JAGGED_RULES
from njt.core.scope import open_scopes, thread
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size
from njt.core.tensor import JaggedTensor
from njt.vectorize import checkpoints, notes
from njt.vectorize.calls import (
    DECLINED,
    DECOMPOSITIONS,
    INTERCEPTS,
    RULES,
    Call,
    leaves,
    mapped,
    name_of,
)
from njt.vectorize.notes import Copy, Note, is_plain, noted, shares_memory
from njt.vectorize.numbers import (
    COUNTS,
    Disagreement,
    Length,
    counted,
    mixes_lengths,
    require_own,
    whole,
)
from njt.vectorize.per_sequence import (
    PerSequence,
    as_batch,
    from_a_layer,
    from_sequence_first,
    is_own,
    sizes_of,
)
from njt.vectorize.usual import USUAL, run_usual

# Tried before a call's rule, in order. Each may give DECLINED.
SHORTCUTS: list[Callable[[Call], Any]] = []
OWN_TYPES: set[type] = {Length, PerSequence}

_FACTORIES = frozenset("tensor as_tensor zeros ones empty full new_zeros new_ones new_full".split())
_REFUSALS = (RuntimeError, IndexError, NotImplementedError)


class Scope(TorchFunctionMode):
    def __init__(self, count: Size, device: torch.device) -> None:
        super().__init__()
        self.count, self.device = count, device
        self.notes: dict[int, Note] = {}
        self.made_here: set[int] = set()  # the ids of new tensors that the sequences share
        self._constants: dict[int, tuple[Tensor, int, Any]] = {}
        self.writes: collections.Counter[int] = collections.Counter()
        self.contexts: list[Callable[[], Any]] = []  # a checkpoint enters these again
        self.is_reordered = self.has_batch_inside_a_dim = False
        self._lengths: dict[tuple[int, int, int], Length] = {}
        self._outer: list[tuple[Any, Any]] = []

    def __enter__(self) -> Scope:
        self._outer.append((thread.scope, thread.active))
        thread.scope = thread.active = self
        open_scopes.append(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        open_scopes.remove(self)
        thread.scope, thread.active = self._outer.pop()
        if not self._outer:
            self._lengths.clear()  # these refer to this scope
            self._constants.clear()

    @contextlib.contextmanager
    def reopened(self) -> Iterator[None]:
        """For njt's own code: this scope's values may be used, and no call is redirected."""
        outer, thread.scope, thread.active = (thread.scope, thread.active), self, None
        try:
            yield
        finally:
            thread.scope, thread.active = outer

    # Sizes

    def length_of(self, ragged: Ragged, scale: int = 1, shift: int = 0) -> Length:
        """One object for each, so that the structure behind it is made once."""
        key = id(ragged), scale, shift
        if key not in self._lengths:
            self._lengths[key] = Length(None, ragged, scale, shift)
        return self._lengths[key]

    def size_of(self, x: Tensor, dim: int | None = None) -> Any:
        if isinstance(x, PerSequence):
            return x.size(dim)
        sizes = sizes_of(x)
        if isinstance(x, JaggedTensor):
            sizes[0] = counted(sizes[0], 1)
        elif sizes and (note := self.notes.get(id(x))) is not None:
            sizes[0] = notes.first_size(x, note)
        return torch.Size(sizes) if dim is None else sizes[dim]

    def require_in_order(self, batch: Tensor) -> None:
        """Ragged dims are compared with each other, but nothing shows whose a dense row is."""
        if self.is_reordered and not isinstance(batch, JaggedTensor):
            raise RuntimeError(
                "the sequences were reordered, so these rows may not fit the lengths"
            )

    # Calls

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if thread.active is not self:
            return op(*args, **(kwargs or {}))
        thread.active = None
        try:
            checkpoints.keep_scope(self)
            if op in USUAL and (result := run_usual(op, args, kwargs, self.notes)) is not DECLINED:
                return result
            return self.run(op, args, kwargs or {})
        finally:
            thread.active = self

    def call_njt(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """One of njt's public functions, which takes ordinary batches."""

        def ordinary(value: Any) -> Any:
            return (
                as_batch(value)
                if isinstance(value, PerSequence) or type(value) is Length
                else whole(value)
            )

        with self.reopened():
            return function(*mapped(ordinary, args), **mapped(ordinary, kwargs))

    def run(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = self._run(op, args, kwargs)
        if torch.is_inference_mode_enabled() and (args or kwargs):
            self._count_a_write(Call(op, args, kwargs, []))
        return result

    def _count_a_write(self, call: Call) -> None:
        """Inference tensors have no version of their own."""
        for target in leaves([call.args[:1] if call.is_in_place else call.kwargs.get("out")]):
            if isinstance(target, Tensor) and getattr(target, "filled", True):
                self.writes[storage_id(notes.data_of(target))] += 1

    def _run(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        found = leaves((*args, *kwargs.values())) if kwargs else leaves(args)
        types = set(map(type, found))
        has_own, has_count = not OWN_TYPES.isdisjoint(types), not types.isdisjoint(COUNTS)
        known = [(x, self.notes[id(x)]) for x in found if id(x) in self.notes] if self.notes else []
        if not (has_own or has_count or known or JaggedTensor in types):
            result = op(*args, **kwargs)
            if found and result is found[0]:
                return result
            if name_of(op) in _FACTORIES:
                self._note_new(name_of(op), args[-1] if args else None, result)
            else:
                self.made_here.discard(id(result))
            return result
        call = Call(op, args, kwargs, found)
        try:
            written = _before(call, known) if known else None
            result = self._by_rule(call) if has_own else self._by_njt(call, has_count)
            if known or has_count:
                _after(call, known, result, written)
            return result
        except Exception as error:
            explain(error, op, args, kwargs)
            if isinstance(error, TypeError) and call.name in ("__eq__", "__ne__"):
                raise RuntimeError(*error.args) from error  # Python would take it for an answer
            raise

    def _note_new(self, name: str, last_argument: Any, result: Tensor) -> None:
        self.made_here.add(id(result))
        number = name.endswith("ones") if name.endswith(("zeros", "ones")) else last_argument
        if result.ndim == 0 and "empty" not in name and type(number) in (bool, int, float):
            self.note_constant(result, number)

    def note_constant(self, x: Tensor, number: Any) -> None:
        self._constants[id(x)] = x, notes.changes_to(x), number

    def constant_in(self, x: Tensor) -> Any:
        """The number that all of `x` is known to be, without a question to a device. Or None."""
        _, version, number = self._constants.get(id(x), (None, None, None))
        return number if number is not None and version == notes.changes_to(x) else None

    def _by_njt(self, call: Call, has_count: bool) -> Any:
        """A call on ordinary tensors. If njt refuses it, each sequence alone may still have one."""
        first = INTERCEPTS.get(call.name)
        if first is not None and (result := first(call)) is not DECLINED:
            return result
        try:
            result = call.run_on(whole) if has_count else call.op(*call.args, **call.kwargs)
        except _REFUSALS as refusal:
            has_rule = call.is_pointwise or call.name in RULES or call.name in DECOMPOSITIONS
            may_loop = call.op not in JAGGED_RULES and not call.is_in_place
            is_jagged = JaggedTensor in map(type, call.found)
            if isinstance(refusal, torch.OutOfMemoryError) or not is_jagged:
                raise
            if has_rule or may_loop:
                with contextlib.suppress(*_REFUSALS):
                    return self._by_rule(call, may_loop)
            raise
        if call.name == "to" and self.constant_in(call.args[0]) in (0, 1):
            self.note_constant(result, self.constant_in(call.args[0]))
        if type(result) is JaggedTensor:
            self.is_reordered |= notes.reorders_sequences(call, result)
        elif result is not None:
            if call.name in _TIME_FIRST and JaggedTensor in map(type, call.found):
                result = from_a_layer(result, call.name)
            elif call.name in _TIME_FIRST:
                result = mapped(from_sequence_first, result)
            if plain := [x for x in leaves([result]) if is_plain(x)]:
                notes.follow(call, plain)
        return result

    def _by_rule(self, call: Call, may_loop: bool = True) -> Any:
        for value in call.found:
            if is_own(value):
                require_own(value)
        if call.kwargs.get("out") is not None:
            out, rest = call.kwargs["out"], {k: v for k, v in call.kwargs.items() if k != "out"}
            return self.run(Tensor.copy_, (out, self.run(call.op, call.args, rest)), {})
        for shortcut in SHORTCUTS:
            if (result := shortcut(call)) is not DECLINED:
                return result
        if call.name in DECOMPOSITIONS:
            with self:
                result = DECOMPOSITIONS[call.name](call)
            if result is not DECLINED:
                return result
        function = RULES["pointwise"] if call.is_pointwise else RULES.get(call.name)
        try:
            if function is not None and (result := function(call)) is not DECLINED:
                return result
        except Disagreement:
            raise
        except NotImplementedError:
            if call.is_in_place or not may_loop:
                raise
        if not may_loop:
            raise NotImplementedError
        return RULES["fallback"](call)


_TIME_FIRST = frozenset("multi_head_attention_forward lstm gru rnn_tanh rnn_relu".split())


def _before(call: Call, known: list[tuple[Any, Note]]) -> tuple[Copy, Tensor] | None:
    """Gives the copy that the call is about to change, if it is."""
    written = None
    for x, note in known:
        if note.copy is not None and call.name not in _READ_NO_DATA:
            note.copy.require_fresh()
            if call.args and x is call.args[0] and call.is_in_place:
                written = note.copy, note.copy.require_writable()
    return written


_READ_NO_DATA = frozenset("shape size dim ndim dtype device numel requires_grad".split())


def _after(call: Call, known: list[tuple[Any, Note]], result: Any, written: Any) -> None:
    if written is not None:
        written[0].write_back(written[1])
    if call.name in _READ_NO_DATA:
        return
    is_pooled = _mixes_sequences(call, known, result)
    copies = [(x, note.copy) for x, note in known if note.copy is not None]
    if not (is_pooled or copies):
        return
    for each in leaves([call.args[0] if call.name == "__setitem__" else result]):
        if not isinstance(each, Tensor):
            continue
        if is_pooled and any(note.is_pooled for _, note in known):
            noted(each).weight = _weight_after(call, known)
        if is_pooled:
            noted(each).is_pooled = True
        for x, copy in copies:
            is_view = not is_traced(notes.data_of(x)) and shares_memory(each, x)
            if is_view and noted(each).copy is None:
                noted(each).copy, noted(each).base = copy, x


def _mixes_sequences(call: Call, known: list[tuple[Any, Note]], result: Any) -> bool:
    name, pooled = call.name, [x for x, note in known if note.is_pooled]
    if name.startswith("new_") or name.endswith("_like"):
        pooled = []
    elif name in notes.CONVERSIONS or (
        # `logits[arange(B * T), labels]` pairs each token with itself.
        name == "__getitem__" and notes.kind_of(call.args[0]) is notes.Kind.TOKENS
    ):
        pooled = [x for x in pooled if x is call.found[0]]
    counts = [x for x in call.found if mixes_lengths(x)]
    if pooled or any(count.alone is None for count in counts):
        return True
    if not (call.is_pointwise and isinstance(result, Tensor)):
        return bool(counts) and name == "arange"
    # Rows that broadcast along another dim than the batch's.
    is_astray = (
        note.kind is notes.Kind.ROWS and not note.is_a_guess and x.ndim < result.ndim
        for x, note in known
    )
    return bool(counts) or (notes.is_batch(result) and any(is_astray))


def _weight_after(call: Call, known: list[tuple[Any, Note]]) -> Any:
    """A mean or a sum stays one under a factor that does not depend on the batch."""
    (x, note), others = known[0], call.found[1:]
    if len(known) > 1 or x is not call.found[0] or call.is_in_place or note.weight is None:
        return None
    if call.name in notes.CONVERSIONS:
        return note.weight
    if call.name not in _SCALINGS or any(is_own(n) or type(n) in COUNTS for n in others):
        return None
    # What a sum is divided by is often a count of the batch, such as `len(x)`.
    is_sum = note.weight is notes.weight_of_a_sum
    return None if is_sum and not all(map(torch.is_tensor, others)) else note.weight


_SCALINGS = frozenset("mul __mul__ __rmul__ div __truediv__ neg __neg__".split())
