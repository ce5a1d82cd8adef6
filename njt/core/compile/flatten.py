"""How `torch.compile` takes a jagged tensor apart into dense ones, and puts it together again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt._torch import dynamo
from njt._torch.autograd import any_requires_grad
from njt._torch.functorch import outside_transforms
from njt._torch.symbolic import apply_pending_changes, check_symbolic, is_traced
from njt.core.compile.source import source_hash
from njt.core.structure.grid import Grid
from njt.core.structure.layout import Gaps, Layout
from njt.core.structure.nested_int import EXPORT_RECIPE, is_ragged_size
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size
from njt.kernels.common.host_lengths import attach_host_lengths, attached_to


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


class Traceable(Tensor):
    """The compiler's protocol for subclasses."""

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

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        if torch.compiler.is_exporting() and (
            not self._layout.ragged.traced or dynamo.export_is_taking_a_result()
        ):
            raise RuntimeError(EXPORT_RECIPE)
        layout, names = self._layout, ["_inner_data", "_inner_offsets"]
        if layout.grid is not None:
            names += [
                "_inner_minor_offsets",
                "_inner_major_size_carrier",
                "_inner_minor_size_carrier",
            ]
        if layout.gaps is not None:
            names.append("_inner_rows")
            if layout.gaps.offsets is not None:
                names.append("_inner_gap_offsets")
        if not layout.ragged.traced:
            from njt.core.autograd.link import refresh

            refresh(self)  # type: ignore[arg-type]
        elif type(layout.ragged.count) is int and layout.ragged.count == 1:
            # Torch 2.14 compares the shape with the data's, and cannot guard on a size made inside.
            dynamo.assume(layout.ragged.size != self._data.shape[layout.dim])
        from_slice = layout.gaps is not None and layout.gaps.from_slice
        return names, (layout.dim, layout.minor_dim, layout.sequence_first, from_slice, len(names))

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], metadata: tuple, sizes: Any, _: Any
    ) -> Tensor:
        from njt.core.compile.backend import enter_graph
        from njt.core.tensor import make_wrapper

        dim, minor_dim, sequence_first, from_slice, _ = metadata
        data, rows = inner["_inner_data"], inner.get("_inner_rows")
        if sequence_first:
            sizes = (sizes[1], sizes[0], *sizes[2:])
        total = data.shape[dim] if rows is None else rows.shape[0]
        grid = gaps = None
        if minor_dim:
            size_carriers = inner["_inner_major_size_carrier"], inner["_inner_minor_size_carrier"]
            major_total, minor_total = (carrier.shape[0] for carrier in size_carriers)
            ragged = _ragged(inner["_inner_offsets"], major_total, sizes[0], sizes[dim])
            minor = _ragged(inner["_inner_minor_offsets"], minor_total, sizes[0], sizes[minor_dim])
            grid = Grid(ragged, minor, total, size_carriers)
        else:
            ragged = _ragged(inner["_inner_offsets"], total, sizes[0], sizes[dim])
        if rows is not None:
            gaps = Gaps(
                ragged, offsets=inner.get("_inner_gap_offsets"), rows=rows, from_slice=from_slice
            )
        layout = Layout(ragged, dim, gaps, grid, minor_dim, sequence_first)
        x = make_wrapper(data, layout)
        if ragged.traced:
            enter_graph()
            for axis in range(1, data.ndim):
                if axis not in layout.dims:
                    check_symbolic(sizes[axis] == data.shape[axis])
            vars(x).update(inner)
        return x

    def __coerce_tangent_metadata__(self) -> Tensor:
        """A backward graph takes each gradient in one layout, whatever the layout of the result."""
        from njt.core.autograd.link import standard_form

        return standard_form(self)  # type: ignore[arg-type]

    def __coerce_same_metadata_as_tangent__(self, metadata: tuple, kind: type | None = None) -> Any:
        standard: Any = self.__coerce_tangent_metadata__()
        return standard if kind is None and standard.__tensor_flatten__()[1] == metadata else None

    def _stable_hash_for_caching(self) -> str:
        names, metadata = self.__tensor_flatten__()
        parts = [
            (part.shape, part.stride(), part.storage_offset(), part.dtype, part.device)
            for part in (getattr(self, name) for name in names)
        ]
        return repr((source_hash(), metadata, any_requires_grad(self), self.shape, parts))


def _ragged(offsets: Tensor, total: Size, count: Size, size: Size) -> Ragged:
    if is_traced(offsets):
        check_symbolic(count == offsets.shape[0] - 1)
        if is_ragged_size(size) and hasattr(size.node, "expr"):
            dynamo.bind_nested_int(offsets, size)
        return Ragged(offsets, total, from_outside=True)
    attached = attached_to(offsets)
    return attached if isinstance(attached, Ragged) else Ragged(offsets, total)


# The batch size is dynamic from the first compile too. Dynamo sets these, to no effect.
for _attribute in dynamo.DYNAMIC_DIMS_ATTRIBUTES:
    setattr(
        Traceable,
        _attribute,
        property(lambda x: {int(x._layout.sequence_first)}, lambda x, dims: None),
    )
