"""The table that maps each PyTorch call to the rule that runs it on jagged tensors."""

import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from njt._torch.dispatch import OpOverload, OpOverloadPacket, output_names, qualified_name
from njt.core.bases import JaggedBase

Op = Callable[..., Any]
Rule = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)

_NAMESPACES: dict[str, Any] = {"torch": torch, "Tensor": Tensor, "F": F}
_MODULES = _NAMESPACES | {"dist": torch.distributed}
_OWN_CLASSES = ("JaggedTensor.", "TwoLevelTensor.")
_SUBMODULES = {"special": torch.special, "linalg": torch.linalg, "fft": torch.fft}
_KEYWORD_ALIASES = {"axis": "dim", "keepdims": "keepdim"}
_SPECIAL_KEYWORDS = frozenset((*_KEYWORD_ALIASES, "out"))
# In order of precedence: `where` and `searchsorted` have an `input` too, but it comes second.
_FIRST_KEYWORDS = "condition sorted_sequence input self tensors tensor A x1 x query".split()

# What was called -> its rule, and the op that the rule is given.
RULES: dict[Any, tuple[Rule, Op]] = {}
# Names of the rules that also serve a call whose only jagged argument is a size.
SIZE_RULES: set[str] = set()
# The rules that also serve a `SequenceFirst`, because the order of its dims means nothing to them.
SEQUENCE_FIRST_RULES: set[Rule] = set()
# The rules that treat each element alone.
ELEMENTWISE_RULES: set[Rule] = set()

_names: dict[Any, str] = {}
_spellings: dict[Any, str] = {}
_by_name: dict[str, Rule] = {}


def rule(
    *names: str, takes_ragged_size: bool = False, takes_sequence_first: bool = False
) -> Callable[[_R], _R]:
    """Register `function(op, *args, **kwargs)` as the rule for each of the space-separated names.

    A plain name such as "add" covers `torch.add`, `Tensor.add`, `F.add` and all overloads of
    `aten.add`; "special_erf" covers `torch.special.erf`. A qualified name such as "F.embedding",
    "aten.embedding" or "Tensor.grad.__get__" covers that form alone, and wins over a plain one.

    `op` is what was called, or for an aten overload its packet. The first argument always arrives
    by position, NumPy's keywords arrive in PyTorch's spelling, and `out=` never arrives.
    """

    def register(function: _R) -> _R:
        if takes_sequence_first:
            SEQUENCE_FIRST_RULES.add(function)
        for name in " ".join(names).split():
            if name in _by_name:
                raise ValueError(f"{name} has two rules")
            _by_name[name] = function
            if takes_ragged_size:
                SIZE_RULES.add(_plain(name))
            for spelling, op in _python_forms(name):
                if spelling == name or spelling not in _by_name:
                    RULES[op], _names[op] = (function, op), _plain(name)
                    _spellings.setdefault(op, spelling)
        return function

    return register


def _plain(name: str) -> str:
    return re.sub(r"\.__(get|set|delete)__$", "", name).rpartition(".")[2] if "." in name else name


def _python_forms(name: str) -> list[tuple[str, Op]]:
    prefix, _, rest = name.partition(".")
    if rest:
        return [(name, attrgetter(rest)(_MODULES[prefix]))] if prefix in _MODULES else []
    prefix, _, rest = name.partition("_")
    if prefix in _SUBMODULES and hasattr(_SUBMODULES[prefix], rest):
        return [(f"torch.{prefix}.{rest}", getattr(_SUBMODULES[prefix], rest))]
    # vars() because a failed getattr on `torch` is slow, and may import a submodule.
    forms = (vars(torch).get(name), getattr(Tensor, name, None), vars(F).get(name))
    return [
        (f"{prefix}.{name}", op)
        for prefix, op in zip(_NAMESPACES, forms)
        if callable(op) and not isinstance(op, type)
    ]


def rule_names() -> set[str]:
    """The plain name of each of PyTorch's ops that has a rule."""
    return {_plain(name) for name in _by_name if not name.startswith(_OWN_CLASSES)}


def run_method(method: Op, *args: Any) -> Any:
    """Run the rule that has the qualified name of `method`, such as "JaggedTensor.packed".

    This serves the methods of a batch whose code needs the class, and so lies above it.
    """
    return _by_name[method.__qualname__](method, *args)


def name_of(op: Op) -> str:
    """The plain name under which the op given to a rule was registered."""
    return _names.get(op, "")


def spelling_of(called: Any) -> str | None:
    """How a user writes a Python function that has a rule, such as "F.linear"."""
    return _spellings.get(called)


def find(called: Any) -> tuple[Rule, Op] | None:
    """The rule for a call that is not in `RULES` yet. Aten ops enter late, for a quick import."""
    if not isinstance(called, (OpOverload, OpOverloadPacket)):
        return None
    namespace, _, name = qualified_name(called).partition("::")
    function = _by_name.get(f"{namespace}.{name}")
    if function is None and namespace == "aten":
        function = _by_name.get(name)
    if function is None:
        return None
    packet = getattr(called, "overloadpacket", called)
    _names[packet] = name
    RULES[called] = function, packet
    return function, packet


def run_with_keywords(called: Any, function: Rule, op: Op, args: tuple, kwargs: dict) -> Any:
    """Run a rule, after putting the keywords into the form that `rule` promises."""
    if args and _SPECIAL_KEYWORDS.isdisjoint(kwargs) and not isinstance(called, OpOverload):
        return function(op, *args, **kwargs)
    kwargs = {_KEYWORD_ALIASES.get(key, key): value for key, value in kwargs.items()}
    if not args:
        for first in _FIRST_KEYWORDS:
            if first in kwargs:
                args = (kwargs.pop(first),)
                break
    out = kwargs.pop("out", None)
    if out is None and isinstance(called, OpOverload):
        out = tuple(kwargs.pop(name) for name in output_names(called)) or None
    if out is None:
        return function(op, *args, **kwargs)
    return _write_to_out(function(op, *args, **kwargs), out)


def _write_to_out(result: Any, out: Any) -> Any:
    """Copy a rule's result, or each of several, into `out`."""
    if isinstance(out, (tuple, list)):
        results = result if isinstance(result, (tuple, list)) else (result,)
        written = [_write_to_out(*pair) for pair in zip(results, out, strict=True)]
        return type(result)(written) if results is result else written[0]
    if torch.is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError("out= does not support autograd, but an argument requires grad")
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"a result of {result.dtype} cannot be stored in {out.dtype}")
    jagged = [isinstance(tensor, JaggedBase) for tensor in (result, out)]
    if not any(jagged):
        return out.resize_(result.shape).copy_(result)
    if not all(jagged):
        raise RuntimeError("out must be jagged if the result is, and dense if not")
    result._layout.require_same(out._layout)
    if any(
        result.size(dim) != out.size(dim) for dim in range(out.ndim) if dim not in out._layout.dims
    ):
        raise RuntimeError(f"out must have the result's shape, {list(result.shape)}")
    return out.copy_(result)


def deny() -> NotImplementedError:
    return NotImplementedError(
        "njt has no rule for this call. To run it on each sequence, use njt.map(fn, x)"
    )
