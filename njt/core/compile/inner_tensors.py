"""The dense tensors that `torch.compile` sees inside a jagged one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from njt._torch import dynamo
from njt._torch.functorch import outside_transforms
from njt._torch.symbolic import apply_pending_changes, is_traced
from njt.core.bases import JaggedBase
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.kernels.common.host_lengths import attach_host_lengths


class _inner:
    """One of the dense tensors that the compiler sees. Made when first asked for, then kept."""

    def __init__(self, make: Callable[[Any], Tensor]) -> None:
        self.make = make

    def __get__(self, x: Any, owner: type | None = None) -> Any:
        if x is None:
            return self
        tensor = vars(x)[self.make.__name__] = self.make(x)
        return tensor


def _alias(tensor: Tensor, dynamic_dim: int = 0, structure: Ragged | None = None) -> Tensor:
    """An alias for one jagged tensor alone, dynamic from the first compile.

    The key of a cached graph ignores which inner tensors are the same object, so a graph traced on
    shared offsets would be reused, without its checks, for unequal ones.
    """
    if is_traced(tensor):
        return tensor
    with outside_transforms():
        alias: Any = tensor.detach()
    for attribute in dynamo.DYNAMIC_DIMS_ATTRIBUTES:
        setattr(alias, attribute, {dynamic_dim})
    if structure is not None:  # for kernel ops, and for a result that has these offsets
        attach_host_lengths(alias, structure)
    return alias


class InnerTensors(JaggedBase):
    """The attributes that `__tensor_flatten__` names."""

    _data: Tensor
    _layout: Layout

    @_inner
    def _inner_data(self) -> Tensor:
        if self._layout.ragged.traced and self._data.requires_grad and dynamo.aot_is_tracing():
            apply_pending_changes(self._data)  # torch 2.14 needs the strides they leave
            # AOTAutograd would count a tensor that two results view as one more result, and go
            # wrong. It leaves the pieces of a split alone. Dim 0 has size 1, so this is all of it.
            return self._data.detach().split(1)[0]
        return _alias(self._data, self._layout.dim)

    @_inner
    def _inner_offsets(self) -> Tensor:
        return _alias(self._layout.ragged.offsets, structure=self._layout.ragged)

    @_inner
    def _inner_rows(self: Any) -> Tensor:
        return _alias(self._layout.gaps.rows)

    @_inner
    def _inner_gap_offsets(self: Any) -> Tensor:
        return _alias(self._layout.gaps.offsets)

    @_inner
    def _inner_minor_offsets(self: Any) -> Tensor:
        return _alias(self._layout.grid.minor.offsets, structure=self._layout.grid.minor)

    @_inner
    def _inner_major_size_carrier(self: Any) -> Tensor:
        return _alias(self._layout.grid.size_carriers[0])

    @_inner
    def _inner_minor_size_carrier(self: Any) -> Tensor:
        return _alias(self._layout.grid.size_carriers[1])

    def _forget_inner_tensors(self) -> None:
        """AOTAutograd may replace a gradient's inner data by a copy, which a change outdates."""
        if not self._layout.ragged.traced:
            vars(self).pop("_inner_data", None)


# The batch size is dynamic from the first compile too. Dynamo sets these, to no effect.
for _attribute in dynamo.DYNAMIC_DIMS_ATTRIBUTES:
    setattr(
        InnerTensors,
        _attribute,
        property(lambda x: {int(x._layout.sequence_first)}, lambda x, dims: None),
    )
