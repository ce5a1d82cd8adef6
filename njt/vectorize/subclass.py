"""Changes how a module is called by giving it a subclass, so that copies and replicas follow."""

import dataclasses
import inspect
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Options:
    """The `njt_options` of a vectorized function or module, or of an unpadded model.

    Attributes:
        positional: The names of the arguments that may be given by position.
        takes_any: Whether it has `**kwargs`.
        parent: The class that a module had before.
        may_run_dense: Whether groups may run as plain dense batches, with no scope.
    """

    split: bool = False
    shared: tuple[str, ...] = ()
    batched: tuple[str, ...] = ()
    positional: tuple[str, ...] = ()
    takes_any: bool = True
    parent: type | None = None
    may_run_dense: bool = True

    def for_signature_of(self, function: Callable[..., object], is_a_method: bool) -> "Options":
        try:
            parameters = list(inspect.signature(function).parameters.values())[is_a_method:]
        except ValueError:  # a built-in function has none
            return self
        positional = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        return dataclasses.replace(self, positional=positional, takes_any=takes_any)

    def values_of(
        self, names: tuple[str, ...], args: tuple, kwargs: dict[str, object]
    ) -> list[object]:
        given = dict(zip(self.positional, args)) | kwargs
        return [given[name] for name in names if name in given]


def same_name_subclass(options: Options, members: dict[str, object]) -> type:
    """A subclass of `options.parent` with the same name, since libraries go by a model's name."""
    parent = options.parent
    assert parent is not None
    names = {name: getattr(parent, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(parent)(parent.__name__, (parent,), members | names | {"njt_options": options})
