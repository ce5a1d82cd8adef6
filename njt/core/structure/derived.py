"""Caches for what derives from an immutable structure."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import Tensor

from njt._torch.functorch import functorch_is_active, outside_transforms, without_functorch_wrappers
from njt._torch.symbolic import is_traced
from njt.kernels.common.batch_cache import MOST_KEPT
from njt.kernels.common.streams import stream_cache

_T = TypeVar("_T")


class derived_on_host(Generic[_T]):
    """A property of an immutable structure that is computed once, except in a traced graph.

    There a cached tensor could leak from one subgraph to another, and the compiler merges
    repeated work anyway. Nor is it kept if each replay of a CUDA graph writes the offsets anew.
    """

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, structure: Any, owner: type | None = None) -> _T:
        if structure is None:
            return self  # type: ignore[return-value]
        if structure.traced:
            return self.compute(structure)
        with outside_transforms():
            return self.compute(structure) if structure.is_replayed else self.cached(structure)

    def cached(self, structure: Any) -> _T:
        value = vars(structure)[self.compute.__name__] = self.compute(structure)
        return value


class derived(derived_on_host[_T]):
    """As `derived_on_host`, for a value on the structure's device. Each stream has its own copy."""

    def cached(self, structure: Any) -> _T:
        if structure.device.type == "cpu":
            return super().cached(structure)
        cache, name = stream_cache(structure, structure.device), self.compute.__name__
        if name not in cache:
            cache[name] = self.compute(structure)
        return cache[name]


class derived_while_used(derived[Tensor]):
    """As `derived`, for a tensor too large to keep: it is shared only while something holds it.

    Off the CPU a small one is kept all the same, since it would cost launches in each layer.
    """

    def cached(self, structure: Any) -> Tensor:
        cache, name = stream_cache(structure, structure.device), self.compute.__name__
        tensor = cache[name]() if name in cache else None
        if tensor is None:
            tensor = self.compute(structure)
            is_kept = not tensor.is_cpu and tensor.numel() <= MOST_KEPT
            cache[name] = (lambda: tensor) if is_kept else weakref.ref(tensor)
        return tensor


def make_cacheable(indices: Tensor) -> Tensor:
    """`indices`, fit to outlive the inference mode or `torch.func` transform that made them."""
    if functorch_is_active():
        indices = without_functorch_wrappers(indices)
    if indices.is_inference() and not is_traced(indices):
        with outside_transforms():
            return indices.clone()
    return indices
