"""Layers that resample images, where a size may be a length and the image may be shared."""

from torch import Tensor

from njt.core.autograd.link import wrap
from njt.core.tensor import JaggedTensor
from njt.ops.common.layouts import ragged_in
from njt.ops.common.windows.grid_sampling import sample_at_points
from njt.vectorize.call import Argument, Call, Declined, rule
from njt.vectorize.containers import leaves
from njt.vectorize.values.count import is_count
from njt.vectorize.values.length import Length, is_literally
from njt.vectorize.values.per_sequence import (
    Operands,
    axis_of,
    count_among,
    differs,
    for_each,
    for_njt,
    from_stack,
    has_length,
    sizes_for_one,
    stack_of,
)


@rule("interpolate adaptive_avg_pool1d adaptive_avg_pool2d")
def _resize(call: Call) -> Argument:
    """Such as a table of positions that is brought to the size of each image."""
    x, axis = call.args[0], axis_of(call.args[0])
    own, is_pooled = sizes_for_one(x), call.name != "interpolate"
    sizes = leaves([call.argument(1, "output_size" if is_pooled else "size")])
    has_spatial_dims = x.ndim == int(call.name[-2]) + 2 if is_pooled else x.ndim in (3, 4)
    if not has_spatial_dims or has_length(own[:2]) or (axis is not None and axis.dim > 1):
        raise Declined
    if len(call.tensors) > 1 or any(map(is_count, call.found)):
        raise Declined
    if sum(type(n) is Length for n in call.found) > sum(type(n) is Length for n in sizes):
        raise Declined  # a scale factor
    if not has_length(sizes) and (type(x) is JaggedTensor or not has_length(own)):
        raise Declined
    is_blended = not call.kwargs.get("mode", "area").startswith("nearest")
    if (is_blended and not x.is_floating_point()) or _has_a_narrow_result(call, sizes[-1]):
        raise Declined
    # Each channel is resampled alone, so the rows of dim 0 pass for more channels.
    stack = for_each(stack_of(x), count_among(call.found)).flatten(1, 2)
    if has_length(sizes):
        stack = wrap(*ragged_in(stack, range(2, x.ndim)))
    result = call.op(stack, *for_njt(call.args[1:], x.device), **for_njt(call.kwargs, x.device))
    return from_stack(result.unflatten(1, own[:2]), axis)


def _has_a_narrow_result(call: Call, width: Argument) -> bool:
    """With antialias the dense op has a case of its own for a width of 1, which only a loop has."""
    if not call.kwargs.get("antialias"):
        return False
    if type(width) is not Length:
        return is_literally(width, 1)
    ragged = width.structure()
    return not ragged.traced and 1 in ragged.length_list()


@rule("grid_sample")
def _grid_sample(call: Call) -> Argument:
    """Deformable attention folds its heads into the batch dim first."""
    tensors: list[Tensor] = [call.args[0], call.argument(1, "grid")]
    (images, points), count = map(sizes_for_one, tensors), count_among(call.found)
    if len(images) != 4 or len(points) != 4 or not any(map(differs, tensors)):
        raise Declined
    if not has_length(images[2:], points[1:3]) or has_length(images[:2], points[::3]):
        raise Declined
    operands = Operands(tensors, count)
    if operands.would_mix or (operands.axis is not None and operands.axis.dim != 0):
        raise Declined
    x, grid = (for_each(operands.stack(each), count) for each in tensors)
    mode, padding_mode = (
        call.argument(2, "mode", "bilinear"),
        call.argument(3, "padding_mode", "zeros"),
    )
    align_corners = bool(call.argument(4, "align_corners"))
    return operands.finish(sample_at_points(x, grid, mode, padding_mode, align_corners))


@rule("fold")
def _fold(call: Call) -> Argument:
    x, sizes = call.args[0], call.argument(1, "output_size")
    if type(x) is not JaggedTensor or not has_length(sizes) or any(map(is_count, call.found)):
        raise Declined
    if sum(type(n) is Length for n in call.found) > sum(type(n) is Length for n in leaves([sizes])):
        raise Declined
    return call.run_on(lambda value: for_njt(value, x.device))
