"""Runs one op's Triton kernel, and compares it with the reference in float64 on the CPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from njt.kernels.define import DEFINITIONS, Definition


class Check(NamedTuple):
    """A call of `torch.ops.njt.<op>` on CPU tensors, and how to judge its results.

    Attributes:
        judge: Raises unless its first argument is near its second.
        any_lengths: Whether the arguments stay valid when the sequences' lengths are reversed.
    """

    label: str
    op: str
    args: tuple
    judge: Callable[[Tensor, Tensor], None]
    any_lengths: bool = True

    @property
    def definition(self) -> Definition:
        return DEFINITIONS[getattr(torch.ops.njt, self.op).default]


def offsets_of(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *lengths]).cumsum(0)


def reference(definition: Definition, args: tuple) -> tuple[Tensor, ...]:
    wide = [
        x.cpu().double() if _is_float(x) else x.cpu() if isinstance(x, Tensor) else x for x in args
    ]
    return _as_tuple(definition.reference(*wide))


def on_device(args: tuple, device: torch.device) -> list[Any]:
    """Strides are kept, so that a kernel must use them."""
    return [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).copy_(x)
        if isinstance(x, Tensor)
        else x
        for x in args
    ]


def launch(definition: Definition, args: list[Any]) -> tuple[Tensor, ...]:
    assert definition.triton is not None
    results = definition.triton(definition.meta(*args), *args)
    assert results is not None, "the kernel declined the call"
    return _as_tuple(results)


def run(check: Check, device: torch.device) -> None:
    """Raises if the kernel is wrong, differs between runs, or cannot be captured in a graph."""
    definition, args = check.definition, on_device(check.args, device)

    def judge(results: tuple[Tensor, ...]) -> None:
        for got, expected in zip(results, reference(definition, tuple(args)), strict=True):
            check.judge(got.cpu(), expected)

    first = launch(definition, args)
    judge(first)
    if device.type != "cuda" or not first[0].numel():
        return
    graph = torch.cuda.CUDAGraph()  # a capture fails if anything is read back
    with torch.cuda.graph(graph):
        replayed = launch(definition, args)
    graph.replay()
    for one, other in zip(first, replayed):
        assert ((one == other) | (one != one)).all(), "two runs differ"
    if check.any_lengths:
        for offsets in args:
            if isinstance(offsets, Tensor) and offsets.dtype is torch.int64 and offsets.ndim == 1:
                offsets.copy_(offsets[-1] - offsets.flip(0))
        graph.replay()
        judge(replayed)


def _is_float(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point()


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)
