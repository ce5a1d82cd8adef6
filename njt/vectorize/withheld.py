"""A field of a result that cannot be returned, such as a codec's loss. Any use of it raises."""

import dataclasses
from collections.abc import Mapping
from typing import NoReturn

from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.vectorize.call import Argument
from njt.vectorize.containers import leaves, parts_of, zipped
from njt.vectorize.scope import Scope
from njt.vectorize.state import CannotReturn
from njt.vectorize.values.base import data_of
from njt.vectorize.values.per_sequence import differs

_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor".split()
_OTHER_USES = "eq ne lt le gt ge neg pos abs invert bool int float index len iter getitem setitem"


class _NoAttribute(CannotReturn, AttributeError):
    """So that code which looks for tensors by `hasattr` passes it by."""


class Withheld:
    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise CannotReturn(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoAttribute(vars(self).get("_message", name))

    @classmethod
    def __torch_function__(
        cls, op: object, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> NoReturn:
        next(x for x in leaves([*args, *(kwargs or {}).values()]) if isinstance(x, cls))._refuse()

    def __repr__(self) -> str:
        return f"<{self._message}>"


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHER_USES.split(), "array"):
    setattr(Withheld, f"__{_name}__", Withheld._refuse)


def returned(scope: Scope, result: Argument) -> Argument:
    """What the caller gets. A record of named fields needs only one that is each sequence's own."""
    is_a_record = isinstance(result, Mapping) or dataclasses.is_dataclass(result)
    fields = (parts_of(result, False) or {}) if is_a_record else {}
    done: dict[int, Argument] = {}
    errors, has_one = [], False
    for name, x in fields.items():
        if not isinstance(x, Tensor) or id(x) in done:
            continue
        try:
            done[id(x)] = scope.returned(x)
            has_one |= differs(x)
        except CannotReturn as error:
            if is_traced(data_of(x)):
                raise
            errors.append(str(error))
            done[id(x)] = Withheld(f"the field {name!r} was withheld. {error}")
    if errors and not has_one:
        raise CannotReturn(errors[0])

    def convert(x: Argument) -> Argument:
        return done[id(x)] if id(x) in done else scope.returned(x)

    return zipped(convert, [result], opens_objects=True, in_place=True)
