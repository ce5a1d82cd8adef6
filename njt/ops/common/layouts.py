"""Makes the layouts of results, and describes dense dims as ragged ones."""

from collections.abc import Sequence

from torch import Tensor

from njt.core.autograd.link import to_packed
from njt.core.structure.grid import Grid
from njt.core.structure.layout import Layout
from njt.core.structure.nested_int import is_ragged_size
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false, is_negative, require
from njt.core.structure.traced_size import ragged_of
from njt.core.tensor import JaggedTensor
from njt.core.two_level.outer import are_two_levels


def structure_of(size: Size) -> Ragged:
    """The lengths that a ragged size stands for."""
    ragged, factor = ragged_of(size)
    if is_negative(factor):
        raise RuntimeError(f"a size cannot be negative, got {size}")
    return ragged if factor == 1 else ragged.scaled(factor)


def layout_for(sizes: list[Size]) -> tuple[Layout, list[Size]]:
    """The layout of a batch whose shape is `sizes`, and the shape of its packed values."""
    dims = [dim for dim, size in enumerate(sizes) if is_ragged_size(size)]
    if dims[0] == 0 or len(dims) > 2:
        raise RuntimeError("a shape needs the batch size first, and at most two ragged sizes")
    raggeds = [structure_of(sizes[dim]) for dim in dims]
    count = raggeds[0].count
    require(
        sizes[0] == count,
        lambda: (
            f"{sizes[dims[0]]} holds {count} lengths, so a shape with it must start with {count}, "
            f"not {sizes[0]}. One table cannot serve sequences of different lengths: use the batch "
            "size, or index a table with x.positions(). A recurrent layer needs batch_first=True"
        ),
    )
    layout = Layout(raggeds[0], dims[0])
    if len(dims) == 2:
        if are_two_levels(*raggeds):
            raise RuntimeError("a shape cannot make two levels: use an op such as zeros_like")
        layout = _grid_layout(dims, raggeds, [getattr(sizes[dim], "grid", None) for dim in dims])
    shape = [1 if dim == 0 or dim in dims else size for dim, size in enumerate(sizes)]
    shape[layout.dim] = layout.total
    return layout, shape


def _grid_layout(dims: list[int], raggeds: list[Ragged], grids: list[Grid | None]) -> Layout:
    """On a grid that the sizes came from, if there is one: see `JaggedTensor.size`."""
    for major, grid in enumerate(grids):
        if grid is not None and grid.major is raggeds[major] and grid.minor is raggeds[1 - major]:
            return Layout.of_grid(grid, dims[major], dims[1 - major])
    # A size that was worked out on the host joins the other on its device.
    device = raggeds[raggeds[0].device.type == "cpu"].device
    return Layout.of_grid(Grid.of(raggeds[0].to(device), raggeds[1].to(device)), dims[0], dims[1])


# A buffer and its layout: a jagged tensor that has not been wrapped yet.
Batch = tuple[Tensor, Layout]


def layout_of(raggeds: dict[int, Ragged], total: Size | None = None) -> Layout:
    """The packed layout with these lengths in these dims. The first is major."""
    (dim, ragged), *others = raggeds.items()
    if not others:
        return Layout(ragged, dim)
    return Layout.of_grid(Grid.of(ragged, others[0][1], total), dim, others[0][0])


def with_lengths(layout: Layout, dim: int, ragged: Ragged, total: Size | None = None) -> Layout:
    """The packed layout that has other lengths in one of its ragged dims."""
    return layout_of({d: ragged if d == dim else layout.ragged_at(d) for d in layout.dims}, total)


def with_affine_lengths(layout: Layout, dim: int, times: Size, extra: Size) -> Layout:
    """The packed layout with the lengths `times * length + extra` in `dim`. Reads no size."""
    if guard_or_false(times == 1) and guard_or_false(extra == 0):
        return layout.packed
    ragged = layout.ragged_at(dim).affine(times, extra)
    across = sum(layout.ragged_at(other).total for other in layout.dims if other != dim)
    return with_lengths(layout, dim, ragged, layout.total * times + across * extra)


def parts_of(tensor: Tensor) -> tuple[Tensor, Layout | None]:
    return to_packed(tensor) if isinstance(tensor, JaggedTensor) else (tensor, None)


def ragged_in(tensor: Tensor, dims: Sequence[int]) -> Batch:
    """A dense or jagged tensor, packed with `dims` ragged and the first of them major."""
    data, layout = parts_of(tensor)
    for dim in dims:
        if layout is None or dim not in layout.dims:
            data, layout = made_ragged(data, layout, dim)
    assert layout is not None
    return layout.with_major(dims[0], data)


def made_ragged(data: Tensor, layout: Layout | None, dim: int) -> Batch:
    """The same elements, with the regular `dim` described as a ragged one. No gaps."""
    count, size = data.shape[0] if layout is None else layout.ragged.count, data.shape[dim]
    ragged = Ragged.uniform(count, size, data.device)
    if layout is None:
        return data.movedim(0, dim - 1).flatten(dim - 1, dim).unsqueeze(0), Layout(ragged, dim)
    if layout.grid is not None:
        raise RuntimeError("the result would have more than two ragged dims")
    major = layout.dim - (dim < layout.dim)
    cells = data.movedim(dim, major + 1).flatten(major, major + 1).unsqueeze(dim)
    return cells, layout_of({layout.dim: layout.ragged, dim: ragged}, layout.total * size)


def for_each_sequence(dense: Tensor, count: Size) -> Tensor:
    """A dense operand with one row per sequence. One that has a single row serves them all."""
    if guard_or_false(dense.shape[0] == 1):
        return dense.expand(count, *dense.shape[1:])
    require(
        dense.shape[0] == count,
        lambda: f"dim 0 of a dense operand must have size 1 or {count}, got {dense.shape[0]}",
    )
    return dense


def require_shape_of(target: Tensor, src: Tensor) -> None:
    """Refuse a `src` that would only fit by broadcasting. Assigning it compares the lengths."""
    if src.ndim != target.ndim:
        raise RuntimeError(f"src must have {target.ndim} dims")
    ragged = {d for t in (target, src) if isinstance(t, JaggedTensor) for d in t._layout.dims}
    for dim in set(range(src.ndim)) - ragged:
        require(src.size(dim) == target.size(dim), lambda: f"src must be {list(target.shape)}")
    if isinstance(target, JaggedTensor):
        target._layout.require_same(ragged_in(src.detach(), target._layout.dims)[1])
