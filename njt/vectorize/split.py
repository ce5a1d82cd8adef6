"""`split=True`: groups of sequences run apart, and their results are joined.

The first choice is the whole batch, then a few groups in scopes of their own. The last resort is
groups whose sequences have equal sizes, which run as plain dense batches.
"""

import collections
import contextlib
import functools

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from njt._torch.dispatch import without_mode
from njt.core.tensor import JaggedTensor
from njt.ops.common.fallback import naming_sequence
from njt.vectorize.call import Argument, Call, Op, name_of
from njt.vectorize.containers import Unlike, is_an_array, leaves, leaves_of, lists_in, zipped
from njt.vectorize.join import CannotJoin, DenseResults, ScopedResults
from njt.vectorize.rules.pointwise import at_one_length
from njt.vectorize.scope import Scope
from njt.vectorize.state import CannotSplit, Current, current
from njt.vectorize.subclass import Options
from njt.vectorize.values.base import changes_to, memory_of
from njt.vectorize.values.batch_total import BatchTotal
from njt.vectorize.values.count import COUNTS, batch_size
from njt.vectorize.values.length import Disagreement, Length
from njt.vectorize.values.per_sequence import (
    Axis,
    PerSequence,
    axis_of,
    count_among,
    differs,
    in_any_order,
    is_regular,
    per_sequence,
    sizes_for_one,
    stack_of,
)

# What a scope raises when it cannot serve a line, or what that line's code then raises itself.
_REFUSALS = (
    RuntimeError,
    TypeError,
    IndexError,
    ValueError,
    KeyError,
    AttributeError,
    AssertionError,
)
_MOST_ATTEMPTS = 6  # in scopes. A loop that compares with the length would take one for each length
_COST_OF_A_SCOPE = 10  # on small ops, against dense code


def is_a_list_of_items(value: Argument) -> bool:
    """Whether a `batched=` argument has an item for each sequence.

    A tuple of tensors, such as a state, has rows in each tensor instead.
    """
    if isinstance(value, (list, tuple)):
        return not any(map(differs if isinstance(value, list) else torch.is_tensor, value))
    return is_an_array(value)


def run_split(function: Op, args: tuple, kwargs: dict[str, Argument], options: Options) -> Argument:
    """Inside a scope. The arguments and the result are that scope's values."""
    scope = current()
    with scope.reopened():
        splitter = _Splitter(function, args, kwargs, options)
        before = _state_of((args, kwargs))
    try:
        result = _returnable(function(*args, **kwargs))
        # Only groups show that `max(len(row) for row in x)` is each sequence's own length.
        if scope.read and options.may_run_dense and not splitter.has_unnamed_tensors():
            del result
            raise RuntimeError("njt.vectorize: a loop over the batch has read the lengths")
        return result
    except _REFUSALS as error:
        is_final = isinstance(error, (CannotSplit, torch.OutOfMemoryError)) or splitter.count == 0
        if is_final or not (options.may_run_dense or splitter.can_follow(error, splitter.count)):
            raise
        refusal = error.with_traceback(None)  # its frames hold the tensors of that attempt
        refusal.__context__ = None
        scope.scripts.overlook()
    with scope.reopened(), without_mode(scope):
        _require_unchanged((args, kwargs), before)
        scope.start_afresh()
        try:
            return splitter.run(refusal)
        except (CannotSplit, CannotJoin, Unlike) as error:
            raise error from refusal


def _returnable(result: Argument) -> Argument:
    scope = current()
    with scope.reopened():
        for x in leaves_of(result, opens_objects=True):
            if type(x) is BatchTotal and not scope.is_group:
                x.after_its_call()
            if scope.read and differs(x):
                scope.require_no_number_collected()
    scope.require_no_length_lost()
    return result


def _state_of(arguments: Argument) -> list[tuple[int, int]]:
    found = leaves_of(arguments, opens_objects=True)
    return [(id(x), changes_to(x)) for x in found if isinstance(x, Tensor)]


def _require_unchanged(arguments: Argument, before: list[tuple[int, int]]) -> None:
    if _state_of(arguments) != before:
        raise CannotSplit(
            "njt.vectorize: with split=True the function runs more than once, on copies, so it "
            "cannot change its arguments in place"
        )


class _Splitter:
    def __init__(
        self, function: Op, args: tuple, kwargs: dict[str, Argument], options: Options
    ) -> None:
        self.function, self.arguments, self.options = function, (args, kwargs), options
        self.batches = [x for x in leaves_of(self.arguments, opens_objects=True) if differs(x)]
        self.count = int(count_among(self.batches))
        self.scope, self.sequences = current(), dict[int, tuple[Tensor, ...]]()

    def can_follow(self, error: Exception, count: int) -> bool:
        """Whether it tells which sequences go together."""
        is_usable = isinstance(error, Disagreement) and len(error.values) == count
        return is_usable and not error.values.isnan().any()  # type: ignore[attr-defined]

    def has_unnamed_tensors(self) -> bool:
        """Such as the images of all prompts end to end, which no group could take its part of."""
        (args, kwargs), options = self.arguments, self.options
        given = [*zip((*options.positional, *[None] * len(args)), args), *kwargs.items()]
        unnamed = [x for name, x in given if name not in (*options.shared, *options.batched)]
        return any(type(x) is Tensor and x.ndim for x in leaves_of(unnamed))

    def run(self, refusal: Exception) -> Argument:
        everyone = torch.arange(self.count, device="cpu")
        if not self.options.may_run_dense:
            return self._in_scopes(_divided(everyone, refusal), None)
        if self.can_follow(refusal, self.count) and refusal.values.dtype is torch.bool:  # type: ignore[attr-defined]
            with contextlib.suppress(_NeedsDenseGroups):
                return self._in_scopes(_divided(everyone, refusal), _MOST_ATTEMPTS)
        sizes = [n.values for x in self.batches for n in _sizes_or_itself(x) if type(n) is Length]
        alike = collections.defaultdict(list)
        for at, key in enumerate(
            torch.stack([everyone * 0, *(n.cpu() for n in sizes)], 1).tolist()
        ):
            alike[tuple(key)].append(at)
        keys = sorted(alike, key=sum)
        # The first is probed. It is short, but long enough to enter a loop or pass `if T > 1`.
        keys.insert(
            0,
            keys.pop(next((at for at, key in enumerate(keys) if min(key[1:], default=0) > 2), -1)),
        )
        groups = [torch.tensor(alike[key], device="cpu") for key in keys]
        if self.count == 1:
            return self._dense(everyone)
        with contextlib.suppress(_NeedsScopes):
            return self._in_dense_groups(groups, [sum(key) for key in keys])
        return self._in_scopes(groups, None)

    # In scopes

    def _in_scopes(self, waiting: list[Tensor], attempts: int | None) -> Argument:
        """With a number of `attempts`, it gives up when dense groups would do better."""
        finished = []
        while waiting:
            group = waiting.pop()
            if attempts is not None and (attempts := attempts - 1) < 0:
                raise _NeedsDenseGroups
            try:
                result, scope = self._in_a_scope(group)
            except (CannotSplit, torch.OutOfMemoryError):
                raise
            except _REFUSALS as error:
                if self.can_follow(error, len(group)):
                    waiting += _divided(group, error)
                    continue
                if attempts is None:
                    raise
                raise _NeedsDenseGroups from None
            is_mixed = any(_is_mixed(x) for x in leaves_of(result, opens_objects=True))
            if attempts is not None and (is_mixed or scope.knows_the_count):
                raise _NeedsDenseGroups
            if scope.knows_the_count and len(group) > 1:  # alone, that number is right
                waiting += group.split(1)
            else:
                finished.append((group, result, scope))
        return ScopedResults(*map(list, zip(*finished))).joined()

    def _in_a_scope(self, group: Tensor) -> tuple[Argument, Scope]:
        scope = Scope(is_group=True)
        scope.device = self.scope.device
        with scope:
            with scope.reopened():
                args, kwargs = given = self._chosen(group, _some_of)
                before = _state_of(given)
            try:
                return _returnable(self.function(*args, **kwargs)), scope
            finally:
                with scope.reopened():
                    _require_unchanged(given, before)

    def _chosen(self, group: Tensor, choose: Op) -> Argument:
        """The arguments for some of the sequences. One that is given twice stays one object."""
        args, kwargs = self.arguments
        names = (*self.options.positional, *[None] * len(args))
        done: dict[int, Argument] = {}

        def part(name: str | None, x: Argument) -> Argument:
            if type(x) is BatchTotal:
                raise CannotSplit(
                    "an argument was computed from the whole batch, so it cannot be split into "
                    "groups"
                )
            if not (differs(x) or type(x) in COUNTS):
                if isinstance(x, Tensor) and not isinstance(x, nn.Parameter) and x.ndim:
                    self._require_a_name(name, len(x), len(group))
                return x
            if id(x) not in done:
                done[id(x)] = choose(x, group, self.count)
            return done[id(x)]

        def argument(name: str | None, value: Argument) -> Argument:
            if name in self.options.batched and is_a_list_of_items(value):
                places = group.tolist()
                return (
                    type(value)(value[at] for at in places)
                    if isinstance(value, (list, tuple))
                    else value[places]
                )
            for x in lists_in(value):
                if not any(map(differs, leaves_of(x))):
                    self._require_a_name(name, len(x), len(group))
            return zipped(functools.partial(part, name), [value], opens_objects=True)

        return tuple(map(argument, names, args)), {
            name: argument(name, x) for name, x in kwargs.items()
        }

    def _require_a_name(self, name: str | None, size: int, group_size: int) -> None:
        if size == self.count != group_size and name not in self.options.shared:
            raise CannotSplit(
                f"njt.vectorize must run groups of sequences apart, and the argument {name!r} has "
                f"as many rows as there are sequences, {size}. Name it in shared= or in batched="
            )

    # As dense batches

    def _dense_part(self, x: Argument, group: Tensor, count: int) -> Argument:
        if type(x) is not JaggedTensor or count_among([x]) != count:
            return _as_dense(x, group, count)
        if id(x) not in self.sequences:
            self.sequences[id(x)] = x.unbind()
        return torch.stack([self.sequences[id(x)][at] for at in group.tolist()])

    def _dense(self, group: Tensor, choose: Op | None = None) -> Argument:
        """With its own way to `choose` the arguments, the run is a probe."""
        args, kwargs = given = self._chosen(group, choose or self._dense_part)
        mode = choose and _WholeBatchGuard(leaves_of(given, opens_objects=True))
        before = _state_of(given)
        with Current(None), mode or contextlib.nullcontext():
            result = self.function(*args, **kwargs)
        _require_unchanged(given, before)
        return result

    def _cut_to_the_first(self, x: Argument, group: Tensor, count: int) -> Argument:
        """The other sequences are cropped to the first one's sizes, if they are large enough."""
        if type(x) is not JaggedTensor:
            return _as_dense(x, group if is_regular(x) else group[:1].repeat(len(group)), count)
        first, *others = (self._dense_part(x, one, count) for one in group.split(1))
        parts = (other[tuple(map(slice, first.shape))] for other in others)
        return torch.cat([first, *(part if part.shape == first.shape else first for part in parts)])

    def _probe(self, first: Tensor, last: Tensor, count: int) -> Argument:
        """One sequence beside others. That shows the batch dims of the results, and if they mix."""
        with contextlib.suppress(IndexError, ValueError, AssertionError):  # a crop may be invalid
            return self._dense(torch.cat([first, last.repeat(count - 1)]), self._cut_to_the_first)
        with naming_sequence(int(first)):
            return self._dense(first.repeat(count), self._dense_part)

    def _in_dense_groups(self, groups: list[Tensor], costs: list[int]) -> Argument:
        first, count = groups[0][:1], 3 if len(groups[0]) == 2 else 2
        probe = self._probe(first, groups[-1][:1], count)

        @functools.cache
        def in_a_scope() -> tuple[Argument, Scope] | None:
            with contextlib.suppress(*_REFUSALS):
                return self._in_a_scope(first.repeat(2))
            return None

        saved = sum(cost * (len(group) - 1) for cost, group in zip(costs, groups))
        if saved <= _COST_OF_A_SCOPE * costs[0] or not _keeps_apart(in_a_scope()):
            groups = [one for group in groups for one in group.split(1)]
        results = []
        for group in groups:
            with naming_sequence(int(group[0])):
                results.append(self._dense(group))
        try:
            return DenseResults(groups, results, probe, count, in_a_scope).joined()
        except CannotJoin:
            if in_a_scope() is None:
                raise
            raise _NeedsScopes from None


class _NeedsDenseGroups(Exception):
    pass


class _NeedsScopes(Exception):
    """These results can only be joined by their recipes, which need a scope."""


def _is_mixed(x: Argument) -> bool:
    return type(x) is BatchTotal and bool((x.traits.mixed and x.ndim) or differs(x.held))


def _keeps_apart(run: tuple[Argument, Scope] | None) -> bool:
    """Whether a dense batch gives each sequence what it gives alone, as this run has shown."""
    if run is None or run[1].knows_the_count or run[1].reads_as_alone:
        return False
    return not any(type(x) is BatchTotal and x.ndim for x in leaves_of(run[0], opens_objects=True))


def _divided(group: Tensor, error: Exception) -> list[Tensor]:
    assert isinstance(error, Disagreement)
    return [group[error.values == value] for value in error.values.unique()]


def _sizes_or_itself(x: Argument) -> list[Argument]:
    return [x] if type(x) is Length else sizes_for_one(x)


def _some_of(x: Argument, group: Tensor, count: int) -> Argument:
    if type(x) in COUNTS:
        if x.value_for_one is None:
            raise CannotSplit(
                "an argument was computed from the whole batch, so it cannot be split into groups"
            )
        return batch_size(len(group)) * _some_of(x.value_for_one, group, count)
    if type(x) is Length:
        return Length(x.values[group])
    if not isinstance(x, Tensor):
        return x
    if count_among([x]) != count:
        raise CannotSplit(f"the arguments have {count} and {count_among([x])} sequences")
    if type(x) is JaggedTensor:
        return x[group]
    axis = x.axis and Axis(x.axis.dim, _some_of(x.axis.outer, group, count))  # type: ignore[attr-defined]
    return per_sequence(stack_of(x)[group], axis)


def _as_dense(x: Argument, group: Tensor, count: int) -> Argument:
    first = int(group[0])
    if type(x) is Length:
        return x.values[first].item()
    if type(x) in COUNTS:
        return len(group) * _as_dense(x.value_for_one, group, count)
    if not isinstance(x, Tensor):
        return x
    stack = stack_of(_some_of(x, group, count))
    stack = at_one_length(stack) if isinstance(stack, JaggedTensor) else stack
    if (axis := axis_of(x)) is None:
        return stack[0]
    apart = stack.unflatten(axis.dim + 1, (_as_dense(axis.outer, group, count), -1))
    return in_any_order(PerSequence(apart, Axis(axis.dim + 1))).flatten(axis.dim, axis.dim + 1)


class _WholeBatchGuard(TorchFunctionMode):
    """Stops dense code before it does to a few sequences what it means to do to all."""

    def __init__(self, arguments: list[Argument]) -> None:
        super().__init__()
        self.made_here = {memory_of(x) for x in arguments if isinstance(x, Tensor)}

    def __torch_function__(
        self, op: Op, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Argument:
        kwargs = kwargs or {}
        name = name_of(op)
        if name == "batch_norm" and Call(op, args, kwargs).argument(5, "training", False):
            raise CannotSplit(
                "batch norm takes its statistics from the batch, so groups cannot run apart"
            )
        if name == "backward":
            raise CannotSplit("the function calls backward(), so groups cannot run apart")
        if name.endswith("_") or kwargs:
            self._require_its_own(Call(op, args, kwargs))
        results = op(*args, **kwargs)
        source = memory_of(args[0]) if args and isinstance(args[0], Tensor) else None
        for x in results if isinstance(results, (tuple, list)) else [results]:
            if isinstance(x, Tensor) and (memory := memory_of(x)) != source:
                self.made_here.add(memory)
        return results

    def _require_its_own(self, call: Call) -> None:
        for x in leaves([call.args[:1] if call.is_in_place else call.kwargs.get("out")]):
            is_kept = isinstance(x, Tensor) and memory_of(x) not in self.made_here
            if is_kept and not self.made_here.isdisjoint(map(memory_of, call.tensors)):
                raise CannotSplit(
                    "the function writes to a tensor that it keeps, so groups cannot run apart"
                )
