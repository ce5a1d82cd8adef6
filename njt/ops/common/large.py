"""The route for large sequences: the dense op on each, whose call costs nothing beside its work.

A packed route saves a call for each sequence, and pays for that on each element, with copies and
indices. A rule says how much its own route pays, and `loop_is_faster` weighs the two. This is a
choice of speed alone, so it neither warns nor counts under `njt.strict()`.
"""

from collections.abc import Callable, Iterator
from itertools import chain

import torch
from torch import Tensor

from njt._torch.functorch import forward_ad_is_active, functorch_is_active
from njt._torch.symbolic import is_traced
from njt.core.autograd.link import wrap
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor
from njt.kernels.common import native
from njt.kernels.common.results import stays_channels_last, unviewed
from njt.ops.common.fallback import naming_sequence
from njt.ops.common.sequences import packed_sequences, sequences

# Nanoseconds on a CPU for one turn of the loop: the views, the dense call and the copy. A call that
# goes to oneDNN or MKL's Fourier transforms also has to find or build its kernel.
LIGHT_CALL, HEAVY_CALL = 12_000, 60_000


def loop_is_faster(
    x: Tensor, excess: float, call: int = LIGHT_CALL, elements: int | None = None
) -> bool:
    """Whether to run the dense op on each sequence.

    Args:
        excess: The nanoseconds that the packed route takes beyond the dense op, for each element.
        elements: How many the op works on, if not those of `x`.
    """
    if not isinstance(x, JaggedTensor):
        return False
    data, layout = x._data, x._layout
    # A GPU has far more time for elements than for calls, and a graph must serve any batch.
    if not data.is_cpu or layout.ragged.traced or is_traced(data) or not data.numel():
        return False
    if elements is None:
        elements = data.numel() // data.shape[layout.dim] * layout.total
    if not _outweighs(elements * excess, layout.ragged.count * call):
        return False
    if any(layout.ragged_at(dim).may_have_empty for dim in layout.dims):
        return False  # many dense ops refuse one that a rule takes
    return not (functorch_is_active() or forward_ad_is_active())


def line_up(x: Tensor, *others: object) -> bool:
    """Whether all are batches of as many sequences, none empty, ragged in the same dims."""
    if not isinstance(x, JaggedTensor) or x._layout.ragged.traced:
        return False
    return all(
        type(other) is JaggedTensor
        and (other.ndim, other._layout.dims, len(other)) == (x.ndim, x._layout.dims, len(x))
        and other._data.is_cpu
        and not other._layout.blocks.may_have_empty
        for other in others
    )


def _outweighs(on_elements: float, on_calls: int) -> bool:
    return on_elements >= on_calls > 0


def on_each_sequence(dense: Callable, layout: Layout | None, *batches: JaggedTensor) -> Tensor:
    """`dense` on each sequence as a batch of one, with the results in the packed `layout`.

    With no layout they all have one shape, and make a dense batch. A tuple gives a tuple.
    """
    results = _results(dense, batches)
    first, count = next(results), len(batches[0])
    if isinstance(first, Tensor):
        return _joined(first, results, layout, count)
    return tuple(_joined(own, iter(rest), layout, count) for own, *rest in zip(first, *results))


def _results(dense: Callable, batches: tuple[JaggedTensor, ...]) -> Iterator[Tensor]:
    for at, parts in enumerate(zip(*map(sequences, batches), strict=True)):
        with naming_sequence(at):
            result = dense(*(own[None] for own in parts))
        yield result


def _joined(first: Tensor, rest: Iterator[Tensor], layout: Layout | None, count: int) -> Tensor:
    """Without autograd, each result is copied while it is in the cache, and is then freed."""
    if layout is None:
        if first.requires_grad:
            return torch.cat([first, *rest]).contiguous()
        batch = native.empty([count, *first.shape[1:]], first.dtype)
        for target, result in zip(batch.split(1), chain([first], rest)):
            target.copy_(result)
        return batch
    dim, shapes = layout.dim, zip(*(layout.ragged_at(d).length_list() for d in layout.dims))
    results = (_checked(own, layout, shape) for own, shape in zip(chain([first], rest), shapes))
    # As the dense op laid out its result, so that each copy goes straight through memory.
    line = first if layout.grid is None else first.narrow(layout.minor_dim, 0, 1)
    place = 1 if stays_channels_last(line, dim) else dim
    if first.requires_grad:
        cells = [_as_cells(result, layout).movedim(dim, place) for result in results]
        return wrap(torch.cat(cells, place).contiguous().movedim(place, dim), layout)
    shape = [1 if d in layout.dims else size for d, size in enumerate(first.shape) if d != dim]
    shape.insert(place, layout.total)
    data = native.empty(shape, first.dtype).movedim(place, dim)
    for target, result in zip(packed_sequences(data, layout), results):
        target.copy_(result[0])
    return wrap(unviewed(data), layout)


def _checked(result: Tensor, layout: Layout, shape: tuple[int, ...]) -> Tensor:
    if tuple(result.shape[dim] for dim in layout.dims) != shape:
        raise RuntimeError(f"the dense op gave {list(result.shape)}, where njt expected {shape}")
    return result


def _as_cells(result: Tensor, layout: Layout) -> Tensor:
    if layout.grid is None:
        return result
    major = layout.dim - (layout.minor_dim < layout.dim)
    cells = result.movedim(layout.minor_dim, major + 1).flatten(major, major + 1)
    return cells.unsqueeze(layout.minor_dim)
