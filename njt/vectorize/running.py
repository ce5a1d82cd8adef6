"""One call of the user's function in a new scope."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from njt.core.structure.sizes import Size, guard_or_false
from njt.core.tensor import JaggedTensor, SequenceFirst
from njt.vectorize.containers import leaves_of, zipped
from njt.vectorize.notes import Kind, is_plain, kind_of, mark, note_of, noted
from njt.vectorize.per_sequence import as_batch, from_sequence_first, is_own, len_of
from njt.vectorize.scope import Scope


def first_batch(arguments: Any) -> JaggedTensor | None:
    for leaf in leaves_of(arguments):
        if type(leaf) is JaggedTensor:
            return leaf
        if type(leaf) is SequenceFirst:
            return leaf.transpose(0, 1)  # type: ignore[return-value]
    return None


def has_rows(argument: Any, count: Size) -> bool:
    """A dense argument with a row for each sequence, such as labels, is part of the batch."""
    if not is_plain(argument) or isinstance(argument, nn.Parameter) or argument.ndim == 0:
        return False
    return guard_or_false(argument.shape[0] == count)


def run_in_a_scope(
    function: Callable[..., Any],
    args: tuple,
    kwargs: dict[str, Any],
    batch: JaggedTensor,
    is_a_part: bool = False,
) -> tuple[Any, Scope]:
    """`is_a_part` says that the dense arguments have been cut to some of the sequences."""
    scope = Scope(len_of(batch), batch.device)

    def taken(argument: Any) -> Any:
        if has_rows(argument, scope.count):
            noted(mark(argument, Kind.ROWS)).is_a_guess = not is_a_part
            return argument
        return from_sequence_first(argument)

    with scope:
        with scope.reopened():
            args, kwargs = zipped(taken, [(args, kwargs)])
        result = function(*args, **kwargs)
        with scope.reopened():
            return zipped(_returned, [result]), scope


def _returned(value: Any) -> Any:
    note = note_of(value)
    if note is not None and note.is_pooled and (is_own(value) or _is_a_batch(value)):
        raise RuntimeError(
            "njt.vectorize: a result depends on a count or a reduction over all sequences, such as "
            "x.numel() or x.max(), so it is not what each sequence gives alone. Reduce over dim 1, "
            "or do this step outside njt.vectorize"
        )
    if note is not None and note.copy is not None:
        note.copy.require_fresh()
    result = as_batch(value)
    if is_own(value) and is_plain(result):
        return mark(result, Kind.DERIVED if getattr(value, "axis", None) else Kind.ROWS)
    return result


def _is_a_batch(value: Tensor) -> bool:
    return type(value) is JaggedTensor or kind_of(value) in (Kind.ROWS, Kind.TOKENS)
