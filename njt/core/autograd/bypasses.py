"""Gradients of a tensor that a fused kernel went around, so that no edge leads from its result."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.weak import WeakIdKeyDictionary

from njt.core.tensor import JaggedTensor


class Bypass(Protocol):
    """A result that a kernel computed without some tensors that the dense code goes through."""

    def edge(self) -> GradientEdge | None:
        """Where the gradient of the result arrives. None if the result is gone.

        It raises if `gradient_of` would miss a part.
        """

    def gradient_of(self, data: Tensor, gradient: Tensor, create_graph: bool) -> Tensor | None:
        """What `data` gets from this `gradient` of the result."""


_BYPASSES = WeakIdKeyDictionary()


def note_bypasses(data: Tensor, bypasses: Iterable[Bypass]) -> None:
    _BYPASSES[data] = bypasses


def bypasses_of(x: object) -> list[Bypass]:
    found = _BYPASSES.get(x._data, ()) if isinstance(x, JaggedTensor) else ()
    return [bypass for bypass in found if bypass.edge() is not None]


def gradients_with_bypasses(
    roots: Sequence[Tensor],
    targets: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    bypasses: Sequence[list[Bypass]],
    *,
    create_graph: bool,
    allow_unused: bool,
) -> list[Tensor | None]:
    """`torch.autograd.grad`, where each target has a list of bypasses. It retains the graph."""
    pairs = [(at, bypass) for at, own in enumerate(bypasses) for bypass in own]
    edges = [bypass.edge() for _, bypass in pairs]
    options = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
    results = torch.autograd.grad(roots, [*targets, *edges], gradients, **options)  # type: ignore[arg-type]
    found: list[Tensor | None] = list(results[: len(targets)])
    for (at, bypass), gradient in zip(pairs, results[len(targets) :]):
        part = None if gradient is None else bypass.gradient_of(targets[at], gradient, create_graph)
        if part is not None:
            with torch.set_grad_enabled(create_graph):
                found[at] = part if (known := found[at]) is None else known + part
    unused = [at for at, gradient in enumerate(found) if gradient is None]
    if unused and not allow_unused:
        raise RuntimeError(
            f"input {unused[0]} was not used in the graph. Set allow_unused=True if that is meant"
        )
    return found
