"""Whether a model runs only stock code, and a quick test that nothing of it has changed since."""

import functools
import itertools
import operator
import sys
import types
from collections.abc import Collection, Iterator

from torch import nn

from njt._torch.modules import BOOKKEEPING, HOOKS, global_hooks
from njt.hf.attention import SETTING
from njt.hf.models import follows_the_length, is_a_model
from njt.hf.parallel import is_sharded

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "njt")
_HELPERS = ("accelerate", "huggingface_hub", "kernels", "torch", "typing_extensions")
# Their wrappers expect to see each call as it is.
_NOT_PLAIN = ("torch._dynamo", "torch.distributed", "torch.nn.parallel", "torch.jit")
_AROUND_THE_FORWARD = ("forward", "generate", "for_generation", "_compiled_call_impl")
_PLAIN = (bool, int, float, str, type(None))


def _home(code: object) -> str:
    """The module that defines a function or class. `functools.wraps` cannot disguise it."""
    if isinstance(code, types.FunctionType):
        return code.__globals__.get("__name__", "")
    return getattr(code, "__module__", None) or "builtins"


def _is_stock(code: object) -> bool:
    if isinstance(code, functools.partial):
        return all(map(_is_stock, (code.func, *code.args, *code.keywords.values())))
    if isinstance(code, (types.MethodType, staticmethod, classmethod)):
        return _is_stock(code.__func__)
    if not callable(code):
        return True
    home = _home(code if isinstance(code, (type, types.FunctionType)) else type(code))
    package = home.partition(".")[0]
    if home.startswith(_NOT_PLAIN) or package not in (*_LIBRARIES, *sys.stdlib_module_names):
        return False
    wrapped = vars(code).get("__wrapped__") if type(code) is types.FunctionType else None
    return wrapped is None or _is_stock(wrapped) or (package == "njt" and _is_of_a_helper(wrapped))


def has_a_global_hook() -> bool:
    """Whether a hook runs for all modules. The FLOP counter's is harmless, and is ignored."""
    hooks = (hook for table in global_hooks() for hook in table.values())
    return any(_home(getattr(x, "__func__", x)) != "torch.utils.module_tracker" for x in hooks)


def foreign_part(model: nn.Module, may_need_sequences: bool = False) -> str | None:
    """What the user or another library has put into a model, if anything.

    Without `may_need_sequences`, a stock part that must know the lengths counts too.
    """
    if "njt_stock_forward" in vars(model):
        return "its forward was replaced"
    for name, module in model.named_modules():
        kind, state = type(module), vars(module)
        if not _is_stock(kind):
            return f"`{name or kind.__name__}` is of a class that is not stock"
        if module is model:  # its own hooks and wrappers have been passed by now
            replaced = (
                key
                for key, value in _own_state(model)
                if not _is_stock(value) or isinstance(value, types.MethodType)
            )
            if key := next(replaced, None):
                return f"`{key}` was replaced"
            continue
        has_its_own_config = is_a_model(module) and module.config is not model.config
        if not may_need_sequences and (follows_the_length(module) or has_its_own_config):
            return f"`{name}` needs to know the sequences"
        if is_sharded(module):  # a rank that made a proof alone would be out of step
            return f"`{name}` is sharded over several ranks"
        hooks = [hook for table in HOOKS for hook in state[table].values()]
        if not all(_home(hook).startswith("transformers.") for hook in hooks):
            return f"`{name}` has a hook"
        for key, value in state.items():
            if callable(value) and (key.endswith("forward") or not _is_stock(value)):
                return f"`{name}.{key}` was replaced"
    return None


def _own_state(model: nn.Module) -> list[tuple[str, object]]:
    """The model's numbers and functions, except those that wrap its forward."""
    return [
        (key, x)
        for key, x in vars(model).items()
        if type(x) in _PLAIN or (callable(x) and not key.endswith(_AROUND_THE_FORWARD))
    ]


def _namespaces(model: nn.Module) -> Iterator[tuple[str, types.MappingProxyType | dict]]:
    """The namespaces of a model's classes, and of the files that define its architecture."""
    kinds = dict.fromkeys(kind for part in model.modules() for kind in type(part).__mro__[:-1])
    for kind in kinds:
        yield kind.__name__, vars(kind)
    for home in dict.fromkeys(kind.__module__ for kind in kinds):
        if home.startswith("transformers.models."):
            yield home.rpartition(".")[2], vars(sys.modules[home])


def patched_code(model: nn.Module) -> str | None:
    """What has been patched into its classes or their files, if anything."""
    for owner, namespace in _namespaces(model):
        for name, value in namespace.items():
            is_code = isinstance(value, (types.FunctionType, functools.partial))
            if is_code and not _is_stock(value) and not _is_of_a_helper(value):
                return f"`{owner}.{name}` was replaced"
    return None


def _is_of_a_helper(value: object) -> bool:
    """Transformers imports some functions from these, and Dynamo patches `nn.Module.__init__`."""
    return _home(value).partition(".")[0] in _HELPERS


class Snapshot:
    """Every attribute, child and hook of a model's parts, and the code of their classes.

    It holds nothing that refers to the model itself, which it must not keep alive.
    """

    def __init__(self, model: nn.Module) -> None:
        self._parts = [part for part in model.modules() if part is not model]
        self._states = list(map(vars, self._parts))
        keys = [[key for key in state if key not in BOOKKEEPING] for state in self._states]
        self._readers = [(operator.itemgetter(*own), x) for own, x in zip(keys, self._states)]
        containers: list[Collection] = [model._modules]
        for read, state in self._readers:
            containers += (x for x in read(state) if isinstance(x, (dict, list, set)))
        self._empty = [each for each in containers if not each]
        containers += (namespace for _, namespace in _namespaces(model))
        self._views = [
            each.values() if hasattr(each, "values") else each for each in containers if each
        ]
        self._seen = self._read(model)

    def _read(self, model: nn.Module) -> list[object]:
        config = {**vars(model.config), SETTING: None}
        config |= {key: x.copy() for key, x in config.items() if isinstance(x, (list, dict))}
        return [
            config,
            [type(model), *map(type, self._parts)],
            _own_state(model),
            list(map(len, self._states)),
            [read(state) for read, state in self._readers],
            list(itertools.chain.from_iterable(self._views)),
        ]

    def holds_only(self, parts: set[nn.Module]) -> bool:
        return parts.issuperset(self._parts)

    def fits(self, model: nn.Module) -> bool:
        try:
            return not any(self._empty) and self._read(model) == self._seen
        except (KeyError, RuntimeError, ValueError):  # an attribute is gone, or is another tensor
            return False
