"""Logits that are computed when they are read, since a training step mostly reads only the loss."""

import dataclasses
import functools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from njt._torch.autograd import has_backward_hooks, when_backward_ends
from njt._torch.dispatch import make_wrapper_subclass, without_torch_function
from njt.core.autograd.link import gradient_target
from njt.hf.head import Weights
from njt.hf.models import Output
from njt.vectorize import zipped

_OF_THE_FORM = {getattr(Tensor, name).__get__ for name in ("dtype", "device", "ndim")}
_OF_THE_FORM |= {Tensor.dim, Tensor.is_floating_point}


class Later:
    """`compute(weights)` gives the logits, and `sample(weights)` those of one token.

    An optimizer may change the weights before the logits are read. So the backward pass copies
    them, if the output is still in use by then. The sample shows any other change.
    """

    def __init__(
        self,
        compute: Callable[[Weights], Tensor],
        sample: Callable[[Weights], Tensor],
        weights: Weights,
    ) -> None:
        self._compute, self._sample, self._weights = compute, sample, weights
        self.expected, self._is_copied = self._sampled(), False
        self._value: Tensor | None = None

    def _sampled(self) -> Tensor:
        with torch.no_grad():
            return self._sample({name: x.detach() for name, x in self._weights.items()})

    def follow_backward(self, loss: Tensor) -> None:
        itself = weakref.ref(self)

        def at_the_end() -> None:  # when the memory of the loss has been freed
            if (later := itself()) is not None:
                later._after_backward()

        loss.register_hook(lambda _: when_backward_ends(at_the_end))

    def _after_backward(self) -> None:
        if self._value is not None:
            target = gradient_target(self._value)
            if target.retains_grad or has_backward_hooks(target):
                raise RuntimeError(
                    "an unpadded model has computed its loss apart from these logits, so they get "
                    "no gradient from it. Call it without labels, and take the loss from the logits"
                )
        elif not self._is_copied:
            with torch.enable_grad():
                self._weights = {
                    name: x.clone() if x.requires_grad else x for name, x in self._weights.items()
                }
            self._is_copied = True

    def _has_changed(self) -> bool:
        noise = 4 * torch.finfo(torch.float32).eps * self.expected.abs().max().float()
        return bool((self._sampled() - self.expected).abs().max() > noise)

    def value(self) -> Tensor:
        if self._value is None:
            if self._has_changed():
                raise RuntimeError(
                    "an unpadded model computes its logits when they are first read, and its "
                    "output layer has changed since the call. Read `output.logits` earlier"
                )
            with torch.inference_mode(False), torch.enable_grad():
                self._value = self._compute(self._weights)
            del self._compute, self._sample, self._weights
        return self._value


class PendingLogits(Tensor):
    """What `output.items()` gives, since accelerate converts every tensor there to float32."""

    later: Later

    def __new__(cls, later: Later, dtype: torch.dtype) -> "PendingLogits":
        self = make_wrapper_subclass(cls, (0, 0, 0), dtype=dtype, device=later.expected.device)
        self.later = later
        with without_torch_function():  # a custom Function would take it for the logits
            self.requires_grad_().register_hook(_refuse_a_gradient)
        return self

    def __init__(self, *args: object) -> None:
        pass

    def value(self) -> Tensor:
        if "_value" not in vars(self):
            with torch.inference_mode(False), torch.enable_grad():
                self._value = self.later.value().to(self.dtype)
        return self._value

    @classmethod
    def __torch_function__(
        cls, op: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Output:
        if op in _OF_THE_FORM:
            with without_torch_function():
                return op(*args)
        if op is Tensor.float and len(args) == 1 and not kwargs:
            return PendingLogits(args[0].later, torch.float32)
        args, kwargs = zipped(_computed, [(args, kwargs or {})])
        return op(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Output:
        _refuse_a_gradient(None)


def _refuse_a_gradient(_: object) -> None:
    raise RuntimeError("these logits have not been computed. Take them as `output.logits`")


def _computed(value: Output) -> Output:
    return value.value() if type(value) is PendingLogits else value


@functools.cache
def output_class(stock: Output) -> type:
    """An output class whose logits are an ordinary tensor, unless they are read by `items()`."""

    def store(self: Output, value: object) -> None:
        self.__dict__["logits"] = value

    def item(self: Output, key: object) -> Output:
        if type(key) is int:
            key = list(self.keys())[key]
        return _computed(stock.__getitem__(self, key))

    def as_stock(self: Output, *protocol: int) -> tuple:
        return stock, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    members = {
        "__module__": __name__,
        "logits": property(lambda self: _computed(vars(self).get("logits")), store),
        "__getitem__": item,
        "get": lambda self, *key: _computed(stock.get(self, *key)),
        "values": lambda self: {key: self[key] for key in self}.values(),
        "__reduce__": as_stock,
    }
    return type(stock)(stock.__name__, (stock,), members)
