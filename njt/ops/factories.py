"""Copies, casts and new tensors."""

from typing import Any

import torch
from torch import Tensor

from njt import _torch_subclass as private
from njt.core.bridge import stored, unpack, wrap
from njt.core.grid import Grid
from njt.core.layout import Layout
from njt.core.nested_int import is_ragged_size, ragged_of
from njt.core.ragged import Ragged
from njt.core.rules import Op, name_of, rule
from njt.core.sizes import Size, as_sizes, require
from njt.core.tensor import JaggedTensor


def _as_template(other: Any) -> Any:
    """An argument that only lends its dtype and device."""
    return other._data.detach() if isinstance(other, JaggedTensor) else other


def _drop_jagged_layout(options: dict[str, Any]) -> None:
    if options.get("layout") is torch.jagged:
        del options["layout"]
    elif options.get("layout") not in (None, torch.strided):
        raise RuntimeError(f"a jagged tensor cannot have the layout {options['layout']}")


@rule(
    "to _to_copy type_as Tensor.type clone pin_memory _pin_memory",
    "Tensor.cpu Tensor.cuda Tensor.xpu",
    *(f"Tensor.{name}" for name in "float double half bfloat16 cfloat cdouble chalf".split()),
    *(f"Tensor.{name}" for name in ["long", "int", "short", "char", "byte", "bool"]),
)
def _convert(op: Op, x: Tensor, *args: Any, **options: Any) -> Any:
    args = tuple(map(_as_template, args))
    if options:
        _drop_jagged_layout(options)
        options = {key: _as_template(value) for key, value in options.items()}
    if not isinstance(x, JaggedTensor):
        return op(x, *args, **options)
    if x._layout.gaps is not None and x._layout.gaps.traced and private.aot_is_cloning_an_input():
        return wrap(stored(x).clone(), x._layout)
    data, layout = unpack(x)
    result = op(data, *args, **options)
    if result is data:
        return x
    return result if isinstance(result, str) else wrap(result, layout.to(result.device))


@rule("contiguous")
def _contiguous(op: Op, x: JaggedTensor, memory_format: Any = torch.contiguous_format) -> Tensor:
    if x.is_contiguous(memory_format=memory_format):
        return x
    data, layout = unpack(x)
    data, layout = layout.with_major(min(layout.dims), data)
    return wrap(data.contiguous(memory_format=memory_format), layout)


@rule("empty_like zeros_like ones_like full_like rand_like randn_like randint_like")
def _like(op: Op, x: JaggedTensor, *args: Any, requires_grad: bool = False, **options: Any) -> Any:
    _drop_jagged_layout(options)
    template, layout = x._data.detach(), x._layout
    if layout.gaps is not None:
        template = layout.pack(template)
    result = op(template, *args, **options)
    return _new(result, layout, requires_grad)


def _new(data: Tensor, layout: Layout, requires_grad: bool) -> Tensor:
    x = wrap(data, layout.to(data.device))
    return x.requires_grad_() if requires_grad else x


def structure_of(size: Size) -> Ragged:
    """The lengths that a ragged size stands for."""
    ragged, factor = ragged_of(size)
    return ragged if factor == 1 else Ragged(ragged.offsets * factor, ragged.total * factor)


def layout_for(sizes: list[Size]) -> tuple[Layout, list[Size]]:
    """The layout of a batch whose shape is `sizes`, and the shape of its joined form."""
    dims = [dim for dim, size in enumerate(sizes) if is_ragged_size(size)]
    if dims[0] == 0 or len(dims) > 2:
        raise RuntimeError("a shape needs the batch size first, and at most two ragged sizes")
    raggeds = [structure_of(sizes[dim]) for dim in dims]
    count = raggeds[0].count
    require(
        sizes[0] == count,
        lambda: (
            f"{sizes[dims[0]]} holds {count} lengths, but the batch size is {sizes[0]}. Was a "
            "recurrent layer built without batch_first=True?"
        ),
    )
    layout = Layout(raggeds[0], dims[0])
    if len(dims) == 2:
        layout = _grid_layout(dims, raggeds, [getattr(sizes[dim], "grid", None) for dim in dims])
    shape = [1 if dim == 0 or dim in dims else size for dim, size in enumerate(sizes)]
    shape[layout.dim] = layout.total
    return layout, shape


def _grid_layout(dims: list[int], raggeds: list[Ragged], known: list[Grid | None]) -> Layout:
    """On a grid that the sizes came from, if there is one: see `JaggedTensor.size`."""
    for major, grid in enumerate(known):
        if grid is not None and grid.major is raggeds[major] and grid.minor is raggeds[1 - major]:
            return Layout.of_grid(grid, dims[major], dims[1 - major])
    return Layout.of_grid(Grid(raggeds[0], raggeds[1]), dims[0], dims[1])


# Where the shape stands among the arguments; None if it may be given size by size.
_SHAPE_AT = dict.fromkeys("zeros ones empty rand randn new_zeros new_ones new_empty".split())
_SHAPE_AT |= {"full": 0, "new_full": 0, "randint": -1}


@rule(*_SHAPE_AT, takes_ragged_size=True)
def _of_a_shape(op: Op, *args: Any, requires_grad: bool = False, **options: Any) -> Tensor:
    name = name_of(op)
    before: list[Any] = [_as_template(args[0])] if name.startswith("new_") else []
    rest, at = list(args[len(before) :]), _SHAPE_AT[name]
    after: list[Any] = []
    if "size" in options:
        sizes, before = list(options.pop("size")), before + rest
    elif at is None:
        sizes = as_sizes(rest)
    else:
        sizes, before, after = list(rest[at]), before + rest[:at], rest[at:][1:]
    if not any(map(is_ragged_size, sizes)):
        result = op(*before, sizes, *after, **options)
        return result.requires_grad_() if requires_grad else result
    _drop_jagged_layout(options)
    layout, shape = layout_for(sizes)
    return _new(op(*before, shape, *after, **options), layout, requires_grad)


@rule("new_tensor Tensor.new")
def _new_tensor(op: Op, x: JaggedTensor, *args: Any, **options: Any) -> Tensor:
    if any(isinstance(arg, JaggedTensor) for arg in (*args, *options.values())):
        raise RuntimeError("to copy a jagged tensor, use clone()")
    return op(_as_template(x), *args, **options)
