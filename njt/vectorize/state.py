"""What one call of a vectorized function has seen so far."""

from __future__ import annotations

import collections
import contextlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from njt._torch.autograd import next_node_number, saved_tensors_hooks
from njt._torch.callers import places_further_out
from njt.core.scope import thread
from njt.core.structure.sizes import Size
from njt.vectorize.readings import Readings
from njt.vectorize.scripts import ScriptWatch

if TYPE_CHECKING:
    from njt.vectorize.call import Argument
    from njt.vectorize.copies import Copy
    from njt.vectorize.values.base import ScopedTensor
    from njt.vectorize.values.batch_total import Owner, Traits
    from njt.vectorize.values.length import Length

ANOTHER_CALL = (
    "this value was made from the lengths of another call of njt.vectorize. A model must not keep "
    "it: fill its cache beforehand, by a call on one long dense sequence"
)
NAME_THE_ARGUMENTS = (
    "Take sizes from x.shape[0], not from len(x), and name a dense argument in shared= or batched= "
    "of njt.vectorize"
)

_serials = itertools.count()


class CannotSplit(RuntimeError):
    """The function needs the whole batch, so it cannot run on groups of sequences."""


class CannotReturn(RuntimeError):
    """No ordinary tensor can stand for a value of the scope."""


class Current:
    """Makes a scope, or none, the thread's own for a while."""

    def __init__(self, scope: ScopeState | None) -> None:
        self.scope = scope

    def __enter__(self) -> None:
        if thread.active is not None:
            thread.active.scripts.check()
        self.outer, thread.scope, thread.active = (thread.scope, thread.active), self.scope, None

    def __exit__(self, *error: object) -> None:
        thread.scope, thread.active = self.outer
        if thread.active is not None:
            thread.active.scripts.overlook()


class ScopeState:
    """Nothing here says whose data a tensor holds. Its type does."""

    def __init__(self, is_group: bool = False) -> None:
        self.serial, self.is_group, self.depth = next(_serials), is_group, 0
        self.device = torch.device("cpu")  # of a length that is returned
        self.is_needed_in_backward, self.first_node = False, next_node_number()
        self.outer_hooks = saved_tensors_hooks()  # such as those of a checkpoint around the call
        self.contexts: list[Callable[[], contextlib.AbstractContextManager]] = []  # for backward
        self.lengths: dict[tuple[int, int, int], Length] = {}
        self.wrappers: weakref.WeakValueDictionary[int, ScopedTensor]
        self.wrappers = weakref.WeakValueDictionary()
        self.new_tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.constants: dict[int, tuple[Tensor, int, float]] = {}
        self.copies: dict[int, Copy] = {}  # by the id of the storage
        self.writes: collections.Counter[int] = collections.Counter()  # the same
        self.seen_across: set[int] = set()  # the storages of sequences that a total is a view of
        self.mapped_lengths: list[Length] = []  # those that `torch.vmap` has asked for
        self.scripts = ScriptWatch()
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forgets what the user's code has done, before it runs again."""
        self.keys: dict[int, list[weakref.ref]] = {}  # the sizes that were hashed
        self.just_hashed: list[tuple[object, object]] = []  # since the last op: where, and what
        self.cached: list[object] = []  # the sizes that a cache has kept, if only for a while
        self.looked_for: dict[int, bool] = {}  # by `in`, and whether they were then stored
        self.leak: str | None = None  # how a count of all tokens became a plain number
        self.knows_the_count = False  # the batch size, or a total, became a plain number
        self.reads_as_alone = False  # `x.max()` or `x[0]` gave each sequence its own
        self.has_read_the_first = False  # it was `x[0]`
        self.taken_apart: set[int] = set()  # the sizes of the batches that Python has looped over
        self.read: dict[int, Readings] = {}  # by those
        self.has_unnamed_rows = False  # so a dim of B rows may be the batch dim, or not
        self.counts: list[Size] = []  # of the batches that sequences were taken from or put in
        self.is_reordered = False  # two of those are equally large, so the count tells nothing
        self.totals_in: dict[int, tuple[Tensor, Traits]] = {}  # memory that a total was written to

    def run(self, op: Callable[..., Argument], args: tuple, kwargs: dict) -> Argument:
        raise NotImplementedError

    def adopt(self, node: object) -> None:
        """Call this on the `grad_fn` of a tensor that a custom Function may have made."""
        raise NotImplementedError

    def note_a_question(self, size: Argument, other: Argument) -> None:
        """Python compares a size with `other`, or with None takes its value."""

    def note_sizes_read(self, owner: Owner, sizes: Sequence[int]) -> None:
        """Python gets the shape of a tensor of one sequence, which may tell its length."""
        if any(not _has_equal_lengths(batch) for batch in owner.batches):
            self.note_a_read(owner, sizes)

    def note_a_read(
        self, owner: Owner, numbers: Sequence[object], is_a_branch: bool = False
    ) -> None:
        readings = self.read.setdefault(owner.count, Readings(owner.count))
        readings.note_a_read(owner.index, numbers, is_a_branch)

    def note_a_call(self, owner: Owner | None) -> None:
        for count, readings in self.read.items():
            readings.note_a_call(owner.index if owner and owner.count == count else None)

    def note_a_batch(self, count: int) -> None:
        """What a loop has computed is stacked, or is written back."""
        if count in self.read:
            self.read[count].note_a_batch()

    def size_for_vmap(self, length: Length) -> int:
        """It needs a plain int. This one is no size, so any use of it as one raises."""
        if not any(length is each for each in self.mapped_lengths):
            self.mapped_lengths.append(length)
        return -2 - next(at for at, x in enumerate(self.mapped_lengths) if length.is_surely(x))

    def mapped_length(self, size: int) -> int | Length:
        """The inverse of `size_for_vmap`. A true size stays as it is."""
        return size if size >= 0 else self.mapped_lengths[-2 - size]

    def reopened(self) -> Current:
        """For njt's own code: this scope's values may be used, and no call is redirected."""
        return Current(self)

    def require_no_length_lost(self) -> None:
        """When the code has run. It may have used a length in a way that no call has shown."""
        for readings in self.read.values():
            readings.require_all_were_read()
        # A size equals no plain int as a key. That suits a cache, but not a table of cases.
        self.lengths.clear()
        self.just_hashed.clear()
        is_kept = all(any(size() is not None for size in sizes) for sizes in self.keys.values())
        self.cached.clear()
        self.keys.clear()  # at a later check, the caches may have let go of them
        if not (is_kept and all(self.looked_for.values())):
            raise RuntimeError(
                "njt.vectorize: a length was looked up in a set or dict, where it equals no int. "
                "Compare it with ==, or pass split=True"
            )

    def require_no_number_collected(self) -> None:
        """When something is returned for each sequence."""
        for readings in self.read.values():
            readings.require_none_was_collected()

    def note_cache_misses(self) -> None:
        """A call that hashes a size and then runs a function is a cache, such as `lru_cache`."""
        places = places_further_out()
        self.cached += [size for place, size in self.just_hashed if place in places]
        self.just_hashed.clear()

    def require_the_whole_batch(self, what: str) -> None:
        if self.is_group:
            raise CannotSplit(f"{what}, so njt.vectorize cannot run the sequences in groups")


def _has_equal_lengths(batch: Argument) -> bool:
    parts = map(batch._layout.ragged_at, batch._layout.dims)
    return all(ragged.min_length == ragged.max_length for ragged in parts)


def current() -> ScopeState:
    return thread.scope
