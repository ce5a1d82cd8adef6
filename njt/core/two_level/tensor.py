"""The class of a batch with two levels, and its table of rules.

It is plain Python over two ordinary batches, so Dynamo follows it, and autograd sees only the inner
batch. It is no `Tensor`, so that no code for one level can take it by mistake.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import Tensor

from njt._torch import callers, checkpoints, dynamo
from njt._torch.autograd import forward_grad_is_enabled, version_of
from njt._torch.tensors import register_pytree_node
from njt.core import rules
from njt.core.autograd.link import refresh
from njt.core.autograd.versions import CHANGED_SINCE_SAVED
from njt.core.bases import TwoLevelBase
from njt.core.errors import explain
from njt.core.structure.sizes import wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.two_level.outer import grouped, noted_as_outer

_R = TypeVar("_R", bound=rules.Rule)

# The plain name of an op -> its rule.
TWO_LEVEL_RULES: dict[str, rules.Rule] = {}

_NO_RULE = (
    "njt has no rule for this call on two levels. Call it on the inner batch, x.values(), and "
    "group the result with njt.nested_tensor_from_jagged(result, x.offsets())"
)
_IN_A_CUSTOM_FUNCTION = (
    "a custom autograd.Function cannot see the tensors in a batch with two levels, and would lose "
    "their gradients. Give it x.values(), or checkpoint with use_reentrant=False"
)
_MODULE_HOOKS = (
    "a module's backward hooks cannot see the tensors in a batch with two levels, and would not "
    "run. Give the module x.values(), or use x.register_hook"
)


def two_level_rule(*names: str) -> Callable[[_R], _R]:
    """As `rule`, for `function(op, *args, **kwargs)` on two levels. It takes plain names only."""

    def register(function: _R) -> _R:
        TWO_LEVEL_RULES.update(dict.fromkeys(" ".join(names).split(), function))
        return function

    return register


# A dataclass and a pytree node, since DDP, FSDP and Lightning look for tensors in those.
@dataclasses.dataclass(eq=False, repr=False)
class TwoLevelTensor(TwoLevelBase):
    """A `(B, j1, j2, ...)` batch of documents, which hold sequences of different lengths.

    PyTorch's ops on dim 2 and later work on each inner sequence alone. Build one with
    `njt.nested_tensor`, or with `njt.nested_tensor_from_jagged` on a jagged batch. It is not a
    `torch.Tensor`. `to_padded_tensor()` and `tolist()` convert both levels.

    Examples:
        >>> docs = njt.nested_tensor([[[1, 2, 3], [4]], [[5, 6]]])
        >>> docs.sum(2).tolist()
        [[6, 4], [11]]
        >>> docs.lengths(1).tolist(), docs.lengths(2).tolist()
        ([2, 1], [[3, 1], [2]])
        >>> sentences, offsets = docs.packed()
        >>> sentences.tolist(), offsets.tolist()
        ([[1, 2, 3], [4], [5, 6]], [0, 2, 3])
    """

    __slots__ = ("_inner", "_outer")

    _outer: JaggedTensor  # see njt.core.two_level.outer
    _inner: JaggedTensor  # all documents' sequences. Dim d here is its dim d - 1

    def __post_init__(self) -> None:
        _refuse_custom_function()
        if torch.compiler.is_dynamo_compiling():
            dynamo.show_fields_to_custom_functions()
        if (
            not torch.compiler.is_compiling()
            and isinstance(self._inner, JaggedTensor)  # tree_map may put anything here
            and isinstance(self._outer, JaggedTensor)
            and self._inner._layout.ragged.count != self._outer._layout.total
        ):
            raise ValueError("the two levels of a batch cannot be cut or joined one at a time")

    @classmethod
    def __torch_function__(
        cls, called: Any, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() and len(args) == 2 and type(args[1]) is cls:
            operator = dynamo.swapped_operator()
            if operator is None:
                dynamo.break_graph()
            elif operator:
                return getattr(args[1], f"__{operator}__")(args[0])
        return _call(_name_of(called), called, called, args, kwargs or {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(x, Tensor)` reads this, and is all that autograd does with such a batch."""
        asker = sys._getframe(1)
        seeker = callers.looking_for_tensors(asker)
        if seeker is None and dynamo.is_building_a_graph():
            dynamo.show_input_to_custom_functions(self)
            seeker = "function" if dynamo.is_tracing_a_custom_function() else None
        # Dynamo also makes instances without fields, which stand for those that it traces.
        if torch.is_grad_enabled() and hasattr(self, "_inner"):
            if seeker == "checkpoint":
                _check_when_recomputed(self._inner)
            elif seeker is not None:
                if self._inner.requires_grad:
                    self._refuse(_MODULE_HOOKS if seeker == "hooks" else _IN_A_CUSTOM_FUNCTION)
            elif _may_hide_a_function(asker) and getattr(self._inner, "requires_grad", False):
                callers.if_a_function_is_asking(asker, lambda: self._refuse(_IN_A_CUSTOM_FUNCTION))
        return type(self)

    def _refuse(self, reason: str) -> NoReturn:
        raise RuntimeError(f"a batch of shape {list(self.shape)}: {reason}")

    if TYPE_CHECKING:  # Tensor's methods are added below

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, key: Any) -> Any: ...

    # Sizes

    def size(self, dim: int | None = None) -> Any:
        sizes = torch.Size(
            [*noted_as_outer(self._outer, self._inner).shape, *self._inner.shape[1:]]
        )
        return sizes if dim is None else sizes[wrap_dim(dim, len(sizes))]

    @property
    def shape(self) -> torch.Size:
        return self.size()

    def dim(self) -> int:
        return self._inner.ndim + 1

    @property
    def ndim(self) -> int:
        return self._inner.ndim + 1

    def __len__(self) -> int:
        return self._outer.size(0)

    def __iter__(self) -> Iterator[JaggedTensor]:
        return iter(self.unbind())

    # The structure. Where `dim` is needed, 1 means the documents and 2 their sequences.

    def values(self) -> JaggedTensor:
        """The inner batch: the sequences of all documents, in order."""
        _refuse_custom_function()
        return self._inner

    def offsets(self) -> Tensor:
        """The start of each document in `values()`, followed by the end of the last."""
        return self._outer.offsets()

    def packed(self) -> tuple[JaggedTensor, Tensor]:
        """`(values(), offsets())`. Call `packed()` on those values too, to get dense tensors."""
        return self.values(), self.offsets()

    def lengths(self, dim: int | None = None) -> Tensor:
        """The length of each document (`dim=1`), or of each inner sequence (`dim=2`)."""
        inner_dim = self._level(dim)
        return self._around(self._inner.lengths(inner_dim)) if inner_dim else self._outer.lengths()

    def max_length(self, dim: int | None = None) -> int:
        """The longest length along `dim`, or 0 if there is none."""
        inner_dim = self._level(dim)
        return self._inner.max_length(inner_dim) if inner_dim else self._outer.max_length()

    def positions(self, dim: int | None = None) -> Any:
        """A `(B, j1)` or `(B, j1, j2)` batch that counts from 0 along `dim`."""
        inner_dim = self._level(dim)
        if inner_dim:
            return self._around(self._inner.positions(inner_dim))
        return self._outer.positions()

    def padding_mask(self, dim: int | None = None) -> Tensor:
        """A dense mask that is True on the real sequences (`dim=1`) or elements (`dim=2`)."""
        inner_dim = self._level(dim)
        if inner_dim:
            return self._around(self._inner.padding_mask(inner_dim)).to_padded_tensor(False)
        return self._outer.padding_mask()

    def _level(self, dim: int | None) -> int:
        if dim is None or wrap_dim(dim, self.ndim) == 0:
            raise RuntimeError("this batch has two levels: give dim 1, or an inner ragged dim")
        return wrap_dim(dim, self.ndim) - 1

    def _around(self, result: Any) -> Any:
        """What an op gave for the inner batch, divided into these documents."""
        if isinstance(result, (tuple, list)):
            return type(result)([self._around(item) for item in result])
        if not isinstance(result, Tensor) or result.ndim == 0:
            return result
        if not isinstance(result, JaggedTensor):
            return grouped(result, self._outer)
        if result is self._inner:
            return self
        outer: Any = self._outer
        return TwoLevelTensor(
            outer.to(result.device) if result.device != outer.device else outer, result
        )

    # Autograd's attributes, and transposes

    @property
    def requires_grad(self) -> bool:
        return self._inner.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self._inner.requires_grad = value

    @property
    def grad(self) -> TwoLevelTensor | None:
        return self._around(self._inner.grad)

    @grad.setter
    def grad(self, gradient: TwoLevelTensor | None) -> None:
        _call("grad.__set__", "Tensor.grad", setattr, (self, gradient), {})

    @property
    def data(self) -> TwoLevelTensor:
        return self.detach()

    @property
    def mT(self) -> TwoLevelTensor:
        return self.transpose(-2, -1)

    # Conversions

    def to_arrow(self, *, copy: bool = True) -> Any:
        """A copy as a `pyarrow` array of large lists. `copy=False` shares the values, or raises."""
        return rules.run_method(TwoLevelTensor.to_arrow, self, copy)

    def __repr__(self) -> str:
        return rules.run_method(TwoLevelTensor.__repr__, self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return rules.run_method(TwoLevelTensor.__reduce_ex__, self)


def _check_when_recomputed(inner: JaggedTensor) -> None:
    """A checkpoint checks only its tensors for changes in place."""

    def version() -> int:
        refresh(inner)
        return version_of(inner._data)

    def check() -> None:
        if version() != saved:
            raise RuntimeError(CHANGED_SINCE_SAVED)

    saved = version()
    checkpoints.check_before_recomputing(check)


def _may_hide_a_function(asker: FrameType) -> bool:
    """njt gives its own Functions no such batch, and Dynamo calls no `apply`."""
    if callers.APPLY_HAS_A_FRAME or asker.f_globals.get("__name__", "").startswith("njt."):
        return False
    return not dynamo.is_compiling()


def _refuse_custom_function() -> None:
    if _is_in_a_custom_function(torch.compiler.is_dynamo_compiling()):
        raise RuntimeError(_IN_A_CUSTOM_FUNCTION)


def _is_in_a_custom_function(is_traced: bool) -> bool:
    if is_traced and dynamo.is_tracing_a_custom_function():
        return True
    # Only in the forward of one is forward mode off, apart from inference mode.
    return not (forward_grad_is_enabled() or torch.is_inference_mode_enabled())


def _name_of(called: Any) -> str:
    return rules.name_of(called) if rules.spelling_of(called) else ""


dynamo.skip_frames([vars(TwoLevelTensor)["__class__"].fget.__code__])
dynamo.assume_constant_result(_name_of)
dynamo.assume_constant_result(dynamo.swapped_operator)
dynamo.assume_constant_result(dynamo.show_fields_to_custom_functions)
dynamo.assume_constant_result(_is_in_a_custom_function)


def _call(name: str, called: Any, op: rules.Op, args: tuple, kwargs: dict) -> Any:
    if torch.compiler.is_compiling():
        return _run(name, op, args, kwargs)
    try:
        return _run(name, op, args, kwargs)
    except Exception as error:
        # An error of the inner batch counts its own dims and sequences, so its call stays in view.
        if vars(error).pop("_njt_reason", None) is not None:
            error.args = (f"on its parts, {error.args[0]}",)
        explain(error, called, args, kwargs)
        raise


def _run(name: str, op: rules.Op, args: tuple, kwargs: dict) -> Any:
    _refuse_custom_function()
    if name not in TWO_LEVEL_RULES or kwargs.get("out") is not None:
        raise NotImplementedError(_NO_RULE)
    if kwargs:
        return rules.run_with_keywords(None, TWO_LEVEL_RULES[name], op, args, kwargs)
    return TWO_LEVEL_RULES[name](op, *args)


def _method(name: str) -> Callable[..., Any]:
    def op(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    def method(*args: Any, **kwargs: Any) -> Any:
        return _call(name, f"Tensor.{name}", op, args, kwargs)

    return method


def _of_the_inner_batch(name: str) -> property:
    return property(lambda x: getattr(x._inner, name))


_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()
_SPECIAL = "neg pos abs invert eq ne lt le gt ge bool int float getitem setitem contains array"
_METHODS = [name for name in dir(Tensor) if name[0] != "_" and callable(getattr(Tensor, name))]
_METHODS += [f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")]
_METHODS += [f"__{name}__" for name in _SPECIAL.split()]
for _name in _METHODS:
    if _name not in vars(TwoLevelTensor) and hasattr(Tensor, _name):
        setattr(TwoLevelTensor, _name, _method(_name))
for (
    _name
) in "dtype device is_nested is_cpu is_cuda is_meta is_leaf grad_fn itemsize nbytes".split():
    setattr(TwoLevelTensor, _name, _of_the_inner_batch(_name))
setattr(TwoLevelTensor, "__array_priority__", 1000)  # noqa: B010  NumPy's scalars defer to it

register_pytree_node(
    TwoLevelTensor,
    lambda x: ([x._outer, x._inner], None),
    lambda parts, _: TwoLevelTensor(*parts),
    serialized_type_name="njt.TwoLevelTensor",
)
