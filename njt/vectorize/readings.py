"""The plain numbers that a loop over the batch takes from its sequences, such as `len(x[i])`.

Python's ints cannot be followed. So the loop must have the form in which each number serves its own
sequence: all sequences are read, each number is used in its own turn, and a batch comes of it.
"""

from collections.abc import Sequence

_ADVICE = "Take lengths from x.shape and reduce along dim 1, or pass split=True"


class Readings:
    """Those of the batches that have `count` sequences."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._seen: dict[int, set[object]] = {}  # by sequence
        self._pending: dict[int, set[object]] = {}  # the same, since a batch last came back
        self._unused: set[int] = set()  # the sequences whose turn ended with a number being read
        self._last: int | None = None  # whose number nothing has been computed with yet
        self._has_collected = False

    def note_a_read(self, index: int, numbers: Sequence[object], is_a_branch: bool) -> None:
        self._end_the_turn_unless(index)
        for table in self._seen, self._pending:
            table.setdefault(index, set()).update(numbers)
        self._last = None if is_a_branch else index

    def note_a_call(self, index: int | None) -> None:
        """A tensor is computed for one sequence, or with None for no particular one."""
        if index is not None:
            self._end_the_turn_unless(index)
        self._has_collected |= self._is_collecting()
        self._last = None

    def note_a_batch(self) -> None:
        self._pending, self._unused, self._last = {}, set(), None

    def are_their_own(self, numbers: Sequence[object]) -> bool:
        """Whether there is one for each sequence, which was read from it, and they differ."""
        is_one_each = len(numbers) == self.count and len(set(numbers)) > 1
        return is_one_each and all(x in self._pending.get(at, ()) for at, x in enumerate(numbers))

    def require_all_were_read(self) -> None:
        if 0 < len(self._seen) < self.count:
            missing = min(set(range(self.count)) - set(self._seen))
            raise RuntimeError(
                f"njt.vectorize: Python read the sizes or values of sequence {min(self._seen)}, "
                f"but not of sequence {missing}, so one number could pass for all. {_ADVICE}"
            )

    def require_none_was_collected(self) -> None:
        """For a call that returns something for each sequence."""
        if self._has_collected or self._differ():
            raise RuntimeError(
                "njt.vectorize: a loop over the batch collected sizes or values as Python numbers, "
                f"as max(len(row) for row in x) does, so one could pass for all. {_ADVICE}"
            )

    def _end_the_turn_unless(self, index: int) -> None:
        if self._last not in (None, index):
            self._unused.add(self._last)
            self._last = None

    def _differ(self) -> bool:
        """Whether all sequences were read since the last batch, with more than one outcome."""
        outcomes = set(map(frozenset, self._pending.values()))
        return len(self._pending) == self.count and len(outcomes) > 1

    def _is_collecting(self) -> bool:
        return len((self._unused | {self._last}) - {None}) == self.count and self._differ()
