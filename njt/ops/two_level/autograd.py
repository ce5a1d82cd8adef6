"""Autograd's own interface, which is given the inner batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.core.rules import Op
from njt.core.two_level.tensor import TwoLevelTensor, two_level_rule
from njt.ops.common.two_level import inner_batch


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]


def _inner_batches(tensors: Any) -> list[Any]:
    return [x._inner if isinstance(x, TwoLevelTensor) else x for x in _listed(tensors)]


def _inner_gradient(gradient: Any, x: Any) -> Any:
    if gradient is None or not (
        isinstance(x, TwoLevelTensor) or isinstance(gradient, TwoLevelTensor)
    ):
        return gradient
    if not isinstance(x, TwoLevelTensor):
        raise RuntimeError("the gradient has two levels, so the tensor must have two levels too")
    return inner_batch(gradient, x)


def _inner_gradients(gradients: Any, outputs: Any) -> list[Any] | None:
    if gradients is None:
        return None
    return [
        _inner_gradient(*pair) for pair in zip(_listed(gradients), _listed(outputs), strict=True)
    ]


@two_level_rule("backward")
def _backward(op: Op, tensors: Any, *args: Any, **kwargs: Any) -> None:
    """The method and the function, which differ only in the name of the gradient."""
    options = dict(zip(("grad_tensors", "retain_graph", "create_graph", "inputs"), args)) | kwargs
    gradients = options.pop("gradient", options.pop("grad_tensors", None))
    if options.get("inputs") is not None:
        options["inputs"] = _inner_batches(options["inputs"])
    torch.autograd.backward(
        _inner_batches(tensors), _inner_gradients(gradients, tensors), **options
    )


@two_level_rule("grad")
def _grad(op: Op, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    gradients = _inner_gradients(grad_outputs, outputs)
    found = op(_inner_batches(outputs), _inner_batches(inputs), gradients, **options)
    return tuple(
        x._around(gradient) if isinstance(x, TwoLevelTensor) else gradient
        for x, gradient in zip(_listed(inputs), found)
    )


@two_level_rule("grad.__set__")
def _set_grad(op: Op, x: TwoLevelTensor, gradient: Any) -> None:
    x._inner.grad = _inner_gradient(gradient, x)


@two_level_rule("register_hook")
def _register_hook(op: Op, x: TwoLevelTensor, hook: Callable[[TwoLevelTensor], Any]) -> Any:
    outer = x._outer  # not x, which would keep its own graph alive

    def on_the_inner_batch(gradient: Any) -> Tensor | None:
        grouped = None if gradient is None else TwoLevelTensor(outer, gradient)
        return _inner_gradient(hook(grouped), grouped)  # type: ignore[arg-type]

    return op(x._inner, on_the_inner_batch)
