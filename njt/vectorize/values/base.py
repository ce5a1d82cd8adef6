"""What per-sequence tensors and batch totals share: they wrap a tensor that only rules may read."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from njt._torch.autograd import (
    any_requires_grad,
    bare_apply,
    forward_grad_is_enabled,
    in_backward,
    storage_id,
    version_of,
)
from njt._torch.dispatch import (
    as_if_called_from_python,
    make_wrapper_subclass,
    without_any_torch_function,
)
from njt._torch.functorch import functorch_is_active
from njt._torch.symbolic import is_traced
from njt.core.bases import ScopedBase
from njt.core.scope import thread
from njt.core.structure.sizes import Size
from njt.core.tensor import JaggedTensor
from njt.vectorize.call import Argument, Op
from njt.vectorize.containers import leaves, mapped
from njt.vectorize.state import ScopeState, current


class ScopedTensor(ScopedBase, Tensor):
    """A wrapper with no elements of its own, so no op can run on the bare buffer."""

    _kind: ClassVar[str]  # for errors
    held: Tensor  # rules read it through `unwrap`
    scope: ScopeState
    link: Argument = None  # the `grad_fn` that `held` agrees with
    is_untracked = False  # a view that was taken without gradients
    is_read = False
    is_filled = True  # reading `held` costs nothing

    @classmethod
    def _new(
        cls, sizes: list[Size], dtype: torch.dtype, device: torch.device, **attributes: object
    ) -> Argument:
        """Autograd compares the `sizes` with a gradient's, and TorchScript reads them."""
        self = make_wrapper_subclass(cls, sizes, dtype=dtype, device=device)
        self.__dict__ = attributes
        self.scope = scope = current()
        scope.wrappers[id(self)] = self
        return self

    def holding(self, held: Tensor) -> ScopedTensor:
        """A value of the same kind, such as its gradient, with no `grad_fn` of its own."""
        raise NotImplementedError

    def is_like(self, other: Tensor) -> bool:
        is_own = type(other) is type(self) and other.ndim == self.ndim
        return is_own and all(
            getattr(other, name, None) == getattr(self, name, None) for name in ("axis", "traits")
        )

    def gradient_maker(self) -> Callable[[Tensor], Tensor]:
        """What gives a gradient of `held` this tensor's kind. It does not keep this one alive."""
        raise NotImplementedError

    def after_its_call(self) -> Tensor:
        """The ordinary tensor that it stands for, once the call has returned."""
        raise NotImplementedError

    def unwrap(self) -> Tensor:
        """`held`, linked to the autograd graph."""
        self.is_read = True
        if any_requires_grad(self):
            with without_any_torch_function():
                node = self.grad_fn
            if node is not self.link and torch.is_grad_enabled():  # a custom Function's result
                self.held, self.link = _unwrap(self), node
                self.scope.adopt(node)
        elif (
            not (
                forward_grad_is_enabled() or torch.is_inference_mode_enabled() or self.is_untracked
            )
            and data_of(self).requires_grad
        ):
            raise RuntimeError(_CHANGED_THROUGH_A_VIEW)
        return self.held

    def note_change(self) -> None:
        """Brings the wrapper up to date after `held` has changed in place."""
        if hasattr(self.link, "watched"):
            self.link.watched = None
        with without_any_torch_function():
            if _needs_a_link(self.held):
                _Relink.apply(self, self.held)
            elif not self.is_inference():
                torch.autograd.graph.increment_version(self)

    dtype: torch.dtype = property(lambda self: self.held.dtype)  # type: ignore[assignment]
    device: torch.device = property(lambda self: self.held.device)  # type: ignore[assignment]
    shape: torch.Size = property(lambda self: self.size())  # type: ignore[assignment]
    ndim: int = property(lambda self: self.dim())  # type: ignore[assignment]

    def __format__(self, spec: str) -> str:
        with self.scope.reopened():
            return format(self.after_its_call().detach(), spec) if spec else repr(self)

    @classmethod
    def __torch_function__(
        cls, op: Op, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Argument:
        """Reached only while no scope redirects this thread's calls."""
        kwargs = kwargs or {}
        own = next(x for x in leaves((args, *kwargs.values())) if isinstance(x, ScopedTensor))
        if own.scope is thread.scope:
            raise RuntimeError("njt.map cannot use a tensor of this call that is not its argument")
        if own.scope.depth or in_backward():
            with own.scope:  # type: ignore[attr-defined]
                return op(*args, **kwargs)
        return own.scope.run_after_the_call(op, args, kwargs)  # type: ignore[attr-defined]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Argument, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Argument:
        """Autograd's engine adds up and keeps gradients, and TorchScript runs activations."""
        own = next(x for x in leaves(args) if isinstance(x, ScopedTensor))
        if thread.active is not None:
            thread.active.note_an_op_from_cpp(args)
        tensors = [x for x in leaves(args) if isinstance(x, Tensor)]
        are_alike = all(
            own.is_like(x) or (type(x) is Tensor and x.ndim == 0 and not x.requires_grad)
            for x in tensors
        )
        is_pointwise = (
            torch.Tag.pointwise in op.tags
            and not op.overloadpacket.__name__.endswith("_")
            and are_alike
        )
        if not is_pointwise and op.overloadpacket.__name__ not in (
            "add",
            "add_",
            "detach",
            "alias",
            "clone",
        ):
            raise NotImplementedError(
                f"{op} cannot take a {own._kind} tensor from TorchScript or torch.func. Pass "
                "split=True to njt.vectorize"
            )
        with as_if_called_from_python(), own.scope.reopened():
            given = mapped(lambda x: x.held if isinstance(x, ScopedTensor) else x, args)
            held = op(*given, **(kwargs or {}))
            return own if held is own.held else own.holding(held)


_CHANGED_THROUGH_A_VIEW = (
    "a custom autograd.Function cannot follow this tensor under a compiler or torch.func, or after "
    "a change in place through a view. After such a change, pass a clone() of it"
)


def _needs_a_link(held: Tensor) -> bool:
    data = data_of(held)
    if not ((data.requires_grad or any_requires_grad(held)) and torch.is_grad_enabled()):
        return False
    return not (is_traced(data) or functorch_is_active())


def linked(wrapper: Argument) -> Argument:
    """A new wrapper with a `grad_fn`, for a custom Function that takes the wrapper itself."""
    if _needs_a_link(wrapper.held):
        return _wrap([wrapper], wrapper.held)
    if not torch.is_grad_enabled() and data_of(wrapper.held).requires_grad:
        wrapper.is_untracked = True
    return wrapper


def _watch(node: Argument, wrapper: ScopedTensor) -> None:
    node.set_materialize_grads(False)
    data = data_of(wrapper.held)
    node.watched, node.kind, wrapper.link = (data, version_of(data)), type(wrapper), node


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Argument, wrapper: list[ScopedTensor], held: Tensor) -> Tensor:
        _watch(ctx, wrapper[0])
        return wrapper.pop()

    @staticmethod
    def backward(ctx: Argument, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        watched, ctx.watched = ctx.watched, None
        if gradient is not None and watched and version_of(watched[0]) != watched[1]:
            raise RuntimeError(_CHANGED_THROUGH_A_VIEW)
        if not isinstance(gradient, ScopedTensor):
            return None, gradient
        with gradient.scope.reopened():
            return None, gradient.unwrap()


class _Relink(_Wrap):
    @staticmethod
    def forward(ctx: Argument, wrapper: ScopedTensor, held: Tensor) -> Tensor:  # type: ignore[override]
        ctx.mark_dirty(wrapper)
        _watch(ctx, wrapper)
        return wrapper


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Argument, wrapper: ScopedTensor) -> Tensor:
        ctx.scope, ctx.as_gradient = wrapper.scope, wrapper.gradient_maker()
        return wrapper.held.detach()

    @staticmethod
    def backward(ctx: Argument, gradient: Tensor) -> Tensor:
        with ctx.scope.reopened():
            return ctx.as_gradient(gradient)


_wrap, _unwrap = bare_apply(_Wrap), bare_apply(_Unwrap)


def data_of(tensor: Tensor) -> Tensor:
    """The plain tensor that holds the elements of any of ours."""
    while isinstance(tensor, ScopedTensor):
        tensor = tensor.held
    return tensor._data if isinstance(tensor, JaggedTensor) else tensor


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share their memory."""
    data = torch.func.debug_unwrap(data_of(tensor))
    return storage_id(data) if data.layout is torch.strided else id(data)


def changes_to(tensor: Tensor) -> int:
    """A count of changes in place, including those through `.data` and in inference mode."""
    return version_of(data_of(tensor)) + current().writes[memory_of(tensor)]


def note_constant(x: Tensor, number: float) -> None:
    current().constants[id(x)] = x, changes_to(x), number


def constant_in(x: Tensor) -> float | None:
    """The number that every element of `x` is known to equal, without reading a device."""
    _, version, number = current().constants.get(id(x), (None, None, None))
    is_known = number is not None and version == changes_to(x) and not data_of(x).requires_grad
    return number if is_known else None
