"""Records a `score_mod` or `mask_mod` once, and replays it on whole tiles of scores.

Backward computes the scores again. Calling the user's function then would be wrong: a variable
that it closes over, such as a loop's layer number, may have moved on. The recording also lists the
tensors that the function captures, so that autograd can reach them.
"""

import array
import copy
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from njt._torch.functorch import is_vmapped
from njt._torch.tensors import tree_leaves, tree_map
from njt.core.tensor import JaggedTensor

_BUFFERS = array.array, bytearray
_SAFE_SHIFT = 2**62  # an index can be added to anything smaller, with no overflow


class _Slot:
    """Stands for a tensor of the recording: an argument, a captured tensor or a result."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"<{self.index}>"


def _slots_in(arguments: Any) -> list[int]:
    return [leaf.index for leaf in tree_leaves(arguments) if type(leaf) is _Slot]


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[tuple, dict]
    results: list[int]


def _select(tensor: Tensor, index: Any) -> Tensor:
    """`tensor[index]`. Python's indexing reads a 0-dim index as a number, which vmap forbids."""
    items = index if isinstance(index, tuple) else (index,)
    picks = [isinstance(item, Tensor) and item.ndim == 0 for item in items]
    if not any(picks):
        return tensor[index]
    if any(isinstance(item, (Tensor, list)) and not pick for item, pick in zip(items, picks)):
        raise NotImplementedError("an index may mix b, h, i and j with numbers and slices only")
    kept = tensor[tuple(slice(None) if pick else item for item, pick in zip(items, picks))]
    indices: list[Tensor | None] = []
    for item, pick in zip(items, picks):
        if item is Ellipsis:
            named = sum(other is not None for other in items) - 1
            indices += [None] * (tensor.ndim - named)
        elif not isinstance(item, int):
            indices.append(item if pick else None)
    return torch.ops.aten.index.Tensor(kept, indices)


def as_replayed(name: str, function: Any, types: Sequence[type]) -> Any:
    """What to call for a torch function that a `score_mod` or `mask_mod` calls."""
    if any(issubclass(kind, JaggedTensor) for kind in types):
        raise NotImplementedError(
            f"{name} cannot use a jagged tensor t. Outside it, take values, starts = "
            "t.packed(), and inside use values[starts[b] + i]"
        )
    return _select if function is Tensor.__getitem__ else function


class _Recorder(TorchFunctionMode):
    def __init__(self, name: str, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.name = name
        self.tensors = list(arguments)  # kept alive, so that no id is used twice
        self.slots = {id(tensor): index for index, tensor in enumerate(arguments)}
        self.captured: list[int] = []
        self.steps: list[_Step] = []

    def slot_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            is_array = hasattr(type(value), "__array__") or isinstance(value, _BUFFERS)
            return copy.deepcopy(value) if is_array else value  # it may be refilled before backward
        if id(value) not in self.slots:
            if is_vmapped(value):
                raise NotImplementedError(f"cannot trace where {self.name} got one of its values")
            self.captured.append(self._add(value))
        return _Slot(self.slots[id(value)])

    def _add(self, tensor: Tensor) -> int:
        self.slots[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        func, kwargs = as_replayed(self.name, func, types), kwargs or {}
        result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if tensors or result is None:  # other results, such as sizes, are constants
            arguments = tree_map(self.slot_of, (args, kwargs))
            self.steps.append(_Step(func, arguments, [self._add(tensor) for tensor in tensors]))
        return result


_MOVES: dict[str, Callable[[int, int], int | None]] = {
    **dict.fromkeys(["add", "__add__", "__radd__"], operator.add),
    **dict.fromkeys(["sub", "__sub__"], operator.sub),
    **{
        spelling: lambda a, b: 0 if a == b else None
        for name in "lt le gt ge eq ne".split()
        for spelling in (name, f"__{name}__")
    },
}

_IN_PLACE = {
    "__setitem__",
    *(f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow".split()),
    *(f"__i{name}__" for name in "and or xor lshift rshift".split()),
}
_SIMPLE_CONSTANTS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device)


def _changes_a_value(name: str, kwargs: dict) -> bool:
    is_method = name.endswith("_") and not name.endswith("__")
    return is_method or name in _IN_PLACE or "out" in kwargs or bool(kwargs.get("inplace"))


def _adds(name: str, args: tuple, shifted: set[int]) -> bool:
    """Whether a call on values that are the score plus a bias gives another such value."""
    has_score = [type(x) is _Slot and x.index in shifted for x in args]
    may_stay = [has or (type(x) is float and x == -math.inf) for has, x in zip(has_score, args)]
    if name in ("add", "__add__", "__radd__"):
        return has_score in ([True, False], [False, True])
    if name in ("sub", "__sub__"):
        return has_score == [True, False]
    if name == "where":  # of the function and of the method
        return may_stay in ([False, True, True], [True, False, True])
    return name == "masked_fill" and may_stay == [True, False, True] and not has_score[2]


class Recording:
    """A function of 0-dim tensors, as the calls that it made."""

    def __init__(self, name: str, function: Callable[..., Any], examples: Sequence[Tensor]) -> None:
        def record(*arguments: Tensor) -> Tensor:
            with _Recorder(name, arguments) as recorder:
                result = function(*arguments)
                if not isinstance(result, Tensor):
                    result = torch.as_tensor(result, device=examples[0].device)
            if result.numel() != 1:
                raise ValueError(f"{name} must return a scalar, got shape {tuple(result.shape)}")
            self.dtype = result.dtype
            self._result = recorder.slot_of(result).index
            self._steps, self._captured_slots = recorder.steps, recorder.captured
            self.captured = [recorder.tensors[index] for index in recorder.captured]
            self._has_floats = any(tensor.is_floating_point() for tensor in recorder.tensors)
            return result

        # Under vmap, a branch on an argument raises, so one run shows all that can happen.
        torch.vmap(record)(*(example.reshape(1).clone() for example in examples))
        self._changes_values = any(
            _changes_a_value(getattr(step.function, "__name__", ""), step.arguments[1])
            for step in self._steps
        )

    def depends_only_on_distance(self, zero: Tensor) -> bool:
        """For a `mask_mod`: whether its calls prove that moving both i and j changes nothing."""
        # How far each value moves when both do by one. Those that are missing may do anything.
        moves = {2: 1, 3: 1} | dict.fromkeys(self._captured_slots, 0)
        for function, (args, kwargs), results in self._steps:
            name = getattr(function, "__name__", "")
            operands = tree_leaves((args[name.startswith("new_") :], kwargs))
            found = [moves.get(x.index) if type(x) is _Slot else 0 for x in operands]
            move = None if any(each != 0 for each in found) else 0
            if len(found) == 2 and not kwargs and None not in found:
                a, b = found[0] or 0, found[1] or 0
                # Floats would round differently further on.
                is_exact = not any(isinstance(x, float) for x in operands) and not self._has_floats
                move = _MOVES[name](a, b) if name in _MOVES and is_exact else move
            moves |= {} if move is None else dict.fromkeys(results, move)
        if moves.get(self._result) != 0 or self._changes_values:
            return False
        values = self._values(self.captured, zero, zero, zero, zero)
        shifts = (values[at].flatten().tolist() for at, move in moves.items() if move)
        return all(abs(shift) < _SAFE_SHIFT for each in shifts for shift in each)

    def only_adds_to_the_score(self) -> bool:
        """For a `score_mod`: whether its calls prove that it is the score plus a bias, or -inf."""
        shifted = {0}
        for function, (args, kwargs), results in self._steps:
            name = getattr(function, "__name__", "")
            if shifted.intersection(_slots_in((args[name.startswith("new_") :], kwargs))):
                if kwargs or not _adds(name, args, shifted):
                    return False
                shifted.update(results)
        return self._result in shifted and not self._changes_values

    def uses_the_head(self) -> bool:
        """Whether a `mask_mod` reads its head index."""
        return 1 in _slots_in([step.arguments for step in self._steps])

    def signature(self) -> tuple | None:
        """Equal for two recordings only if they compute the same from equal captured tensors."""
        steps = []
        for function, arguments, results in self._steps:
            for leaf in tree_leaves(arguments):
                parts = (leaf.start, leaf.stop, leaf.step) if type(leaf) is slice else (leaf,)
                if not all(type(part) in (_Slot, *_SIMPLE_CONSTANTS) for part in parts):
                    return None
            steps.append((function, repr(arguments), results))
        return steps, self._captured_slots, self._result, torch.get_default_dtype()

    def looks_up_what_it_learns_once(self) -> bool:
        """Whether each captured tensor that needs a gradient is used in one lookup of a number."""
        learned = {at: t for at, t in zip(self._captured_slots, self.captured) if t.requires_grad}
        for function, (args, kwargs), _ in self._steps:
            for leaf in tree_leaves((args, kwargs)):
                if type(leaf) is _Slot and leaf.index in self._captured_slots:
                    if not self.captured[self._captured_slots.index(leaf.index)].requires_grad:
                        continue
                    tensor = learned.pop(leaf.index, None)
                    if tensor is None or function is not _select:
                        return False
                    index = args[1] if isinstance(args[1], tuple) else (args[1],)
                    if [type(item) for item in index] != [_Slot] * tensor.ndim:
                        return False
        return True

    def on_tile(
        self,
        captured: Sequence[Tensor],
        scores: Tensor | None,
        b: Tensor,
        h: Tensor,
        i: Tensor,
        j: Tensor,
    ) -> Tensor:
        """The function on n sequences at once, as (n, heads, rows, columns).

        Args:
            captured: What to use for `self.captured`.
            scores: Of the result's shape, or None for a mask.
            b, h, i, j: Of shapes (n,), (heads,), (n, rows) and (n, columns).
        """
        first = () if scores is None else (scores,)
        mapped: Callable[..., Tensor] = functools.partial(self._replay, captured)
        for dims in _COLUMNS, _ROWS, _HEADS, _SEQUENCES:
            mapped = torch.vmap(mapped, (0,) * len(first) + dims)
        return mapped(*first, b, h, i, j)

    def on_transposed_tile(
        self, captured: Sequence[Tensor], score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor
    ) -> Tensor:
        """As `on_tile`, but for one score throughout, and as (n, heads, columns, rows)."""
        mapped: Callable[..., Tensor] = functools.partial(self._replay, captured, score)
        for dims in _ROWS, _COLUMNS, _HEADS, _SEQUENCES:
            mapped = torch.vmap(mapped, dims)
        return mapped(b, h, i, j)

    def _replay(self, captured: Sequence[Tensor], *arguments: Tensor) -> Tensor:
        return self._values(captured, *arguments)[self._result].reshape(())

    def _values(self, captured: Sequence[Tensor], *arguments: Tensor) -> dict[int, Tensor]:
        if self._changes_values:  # other tiles and the other function read the same arguments
            arguments = tuple(argument.clone() for argument in arguments)
        values = dict(enumerate(arguments)) | dict(zip(self._captured_slots, captured))
        for function, template, slots in self._steps:
            args, kwargs = tree_map(
                lambda item: values[item.index] if type(item) is _Slot else item, template
            )
            leaves = tree_leaves(function(*args, **kwargs))
            values.update(zip(slots, (leaf for leaf in leaves if isinstance(leaf, Tensor))))
        return values


# Which of b, h, i and j vary along each dim of a tile.
_SEQUENCES = (0, None, 0, 0)
_HEADS = (None, 0, None, None)
_ROWS = (None, None, 0, None)
_COLUMNS = (None, None, None, 0)
