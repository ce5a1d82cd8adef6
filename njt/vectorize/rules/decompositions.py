"""Ops that are defined by others. This is dense code, and runs in the scope as the user's does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.kernels.common.dtypes import autocast_to_float32, widest_float
from njt.vectorize.call import ALL, Argument, Call, Declined, decomposition
from njt.vectorize.containers import leaves
from njt.vectorize.rules.pointwise import first_of_arange
from njt.vectorize.values.count import is_count
from njt.vectorize.values.length import Length, is_literally
from njt.vectorize.values.per_sequence import differs, has_length


def _sliced(x: Tensor, dim: int, start: Argument, stop: Argument) -> Tensor:
    return x[(*[ALL] * (dim % x.ndim), slice(start, stop))]


def _require(condition: Argument, message: str) -> None:
    try:
        holds = bool(condition)
    except RuntimeError:
        raise RuntimeError(f"{message}, for some of the sequences") from None
    if not holds:
        raise RuntimeError(message)


@decomposition("narrow")
def _narrow(call: Call) -> Argument:
    x, dim, start, length = (
        call.argument(*pair) for pair in enumerate(["input", "dim", "start", "length"])
    )
    start = start + x.shape[dim] if start < 0 else start
    _require(start + length <= x.shape[dim], "start + length must not pass the size of the dim")
    return _sliced(x, dim, start, start + length)


@decomposition("select")
def _select(call: Call) -> Argument:
    x = call.args[0]
    return x[(*[ALL] * (call.argument(1, "dim") % x.ndim), call.argument(2, "index"))]


@decomposition("index_select")
def _index_select(call: Call) -> Argument:
    x, index = call.args[0], call.argument(2, "index")
    first = first_of_arange(index)
    if first is not None and index.ndim == 1 and first >= 0:
        return x.narrow(call.argument(1, "dim"), first, index.shape[0]).clone()
    return x[(*[ALL] * (call.argument(1, "dim") % x.ndim), index if index.ndim else index[None])]


@decomposition("split split_with_sizes")
def _split(call: Call) -> Argument:
    x, sizes, dim = call.args[0], call.argument(1, "split_size"), call.argument(2, "dim", 0)
    if not has_length(sizes):
        raise Declined
    if type(sizes) is Length:
        sizes = [sizes] * int(x.shape[dim] // sizes)
    _require(sum(sizes) == x.shape[dim], "the sizes must add up to that of the dim")
    return tuple(_sliced(x, dim, sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(len(sizes)))


@decomposition("tensor_split")
def _tensor_split(call: Call) -> Argument:
    x, places, dim = call.args[0], call.argument(1, "indices"), call.argument(2, "dim", 0)
    if not isinstance(places, (tuple, list)) or not has_length(places):
        raise Declined
    return tuple(_sliced(x, dim, *ends) for ends in zip([None, *places], [*places, None]))


@decomposition("cross_entropy nll_loss")
def _loss_that_ignores_a_length(call: Call) -> Argument:
    """The heads that find a span mark a missing answer by the length."""
    ignored = call.kwargs.get("ignore_index")
    if type(ignored) is not Length or len(call.args) != 2:
        raise Declined
    labels = call.args[1].masked_fill(call.args[1] == ignored, -100)
    return call.op(call.args[0], labels, **call.kwargs | {"ignore_index": -100})


@decomposition("topk")
def _topk(call: Call) -> Argument:
    x, k, dim = call.args[0], call.argument(1, "k"), call.argument(2, "dim", -1)
    if type(k) is not Length:
        raise Declined
    _require(k <= x.shape[dim], "k must not pass the size of the dim")
    ordered = x.sort(dim=dim, descending=call.argument(3, "largest", True), stable=True)
    return torch.return_types.topk((_sliced(ordered[0], dim, 0, k), _sliced(ordered[1], dim, 0, k)))


@decomposition("pad")
def _pad(call: Call) -> Argument:
    x, widths = call.args[0], call.argument(1, "pad")
    mode, padded, value = call.argument(2, "mode", "constant"), x, call.argument(3, "value") or 0
    if any(map(_is_a_width, widths)):  # codecs keep their strides in buffers
        return F.pad(x, [n.item() if _is_a_width(n) else n for n in widths], mode, value)
    if not has_length(widths) or (value and mode != "constant"):
        raise Declined
    if all(n.is_surely(n.values[:1]) for n in widths if type(n) is Length):
        return F.pad(x, [int(n) for n in widths], mode, value)  # such as to a multiple of a window
    if mode != "constant":
        return _pad_with_own_elements(x, widths, mode)
    for dim, before, after in zip(range(-1, -x.ndim - 1, -1), widths[::2], widths[1::2]):
        for is_before, width in (True, before), (False, after):
            if is_literally(width, 0):
                continue
            added, size = (width + abs(width)) // 2, padded.shape[dim]
            dropped = added - width  # a negative width crops
            if not (dropped.is_surely(0) if type(dropped) is Length else dropped == 0):
                _require(dropped <= size, "a negative width must not pass the size of its dim")
                padded = _sliced(
                    padded, dim, *((dropped, size) if is_before else (0, size - dropped))
                )
            shape = list(padded.shape)
            shape[dim] = added
            padded = torch.cat([x.new_full(shape, value), padded][:: 1 if is_before else -1], dim)
    return padded


def _is_a_width(x: Argument) -> bool:
    return isinstance(x, Tensor) and x.ndim == 0 and x.dtype in (torch.int32, torch.int64)


def _pad_with_own_elements(x: Tensor, widths: list[Argument], mode: str) -> Tensor:
    count = len(widths) // 2
    if mode not in ("reflect", "replicate", "circular") or x.ndim - count not in (1, 2):
        raise Declined
    if mode != "circular":
        kind = "reflection" if mode == "reflect" else "replication"
        x = autocast_to_float32(f"{kind}_pad{count}d", x)
    elif any(width < 0 for width in widths):
        raise Declined
    for dim, before, after in zip(range(-1, -x.ndim - 1, -1), widths[::2], widths[1::2]):
        last = x.shape[dim] - 1
        _require(last + before + after >= 0, "a negative width must not pass the size of its dim")
        places = torch.arange(last + 1 + before + after, device=x.device) - before
        if mode == "reflect":
            _require(before <= last and after <= last, "a width must be below the size of its dim")
            places = last - (last - places.abs()).abs()
        elif mode == "circular":
            _require(before <= last + 1 and after <= last + 1, "a width may wrap around only once")
            places = places % (last + 1)
        x = x.index_select(dim, places.clamp(min=0).clamp(max=last))
    return x


@decomposition("max_pool1d avg_pool1d max_pool2d avg_pool2d")
def _pool_over_the_whole_length(call: Call) -> Argument:
    x, window = call.args[0], leaves([call.argument(1, "kernel_size")])
    dims = int(call.name[-2])
    window = window * dims if len(window) == 1 else window
    padding, dilation = call.argument(3, "padding", 0), call.kwargs.get("dilation", 1)
    if not has_length(window) or any(leaves([padding])) or set(leaves([dilation])) != {1}:
        raise Declined
    for dim, size in zip(range(-dims, 0), window):
        is_whole = (
            size.is_surely(x.shape[dim])
            if type(size) is Length
            else is_literally(x.shape[dim], size)
        )
        if not is_whole or len(call.args) > 4 or call.kwargs.get("divisor_override"):
            raise Declined
    for dim in range(-dims, 0):  # the gradient of a maximum goes to its first place alone
        x = (
            x.max(dim, keepdim=True)[0]
            if call.name.startswith("max")
            else x.mean(dim, keepdim=True)
        )
    return x


@decomposition("triu tril")
def _triangle(call: Call) -> Argument:
    x, diagonal = call.args[0], call.argument(1, "diagonal", 0)
    if not has_length(diagonal):
        raise Declined
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    above = columns - rows[:, None] - diagonal
    return torch.where(above < 0 if call.name == "triu" else above > 0, x.new_zeros(()), x)


@decomposition("roll")
def _roll(call: Call) -> Argument:
    x, shift, dim = call.args[0], call.argument(1, "shifts"), call.argument(2, "dims")
    if not has_length(shift) or type(dim) is not int:
        raise Declined
    size = x.shape[dim]
    return x.index_select(dim, (torch.arange(size, device=x.device) - shift) % size)


@decomposition("eye")
def _eye(call: Call) -> Argument:
    options = {key: value for key, value in call.kwargs.items() if key not in ("n", "m")}
    like, n = torch.eye(0, **options), call.argument(0, "n")
    rows, columns = (
        torch.arange(size, device=like.device) for size in (n, call.argument(1, "m", n))
    )
    return (rows[:, None] == columns).to(like.dtype)


@decomposition("linspace")
def _linspace(call: Call) -> Argument:
    names = "start", "end", "steps"
    start, end, steps = (call.argument(*pair) for pair in enumerate(names))
    like = torch.linspace(0, 1, 0, **{k: v for k, v in call.kwargs.items() if k not in names})
    if not like.is_floating_point():
        raise Declined
    counting = torch.arange(steps, device=like.device, dtype=widest_float(like.device))
    intervals = (steps + abs(steps - 2)) // 2  # steps - 1, or 1 for one step
    return (counting * (end - start) / intervals + start).to(like.dtype)


@decomposition("outer ger")
def _outer(call: Call) -> Argument:
    a, b = call.tensors
    if a.ndim != 1 or b.ndim != 1:
        raise Declined
    return a[:, None] * b[None]


@decomposition("baddbmm addmm")
def _add_a_product(call: Call) -> Argument:
    added, a, b = (
        call.tensors
        if len(call.args) != 1
        else (call.args[0], call.kwargs["batch1"], call.kwargs["batch2"])
    )
    beta, product = call.kwargs.get("beta", 1), (a @ b) * call.kwargs.get("alpha", 1)
    return product + added.to(product.dtype) * beta if beta else product


@decomposition("hstack vstack")
def _stack_along_a_fixed_dim(call: Call) -> Argument:
    parts = call.args[0]
    if call.name == "hstack":
        return torch.cat(parts, int(parts[0].ndim > 1))
    return torch.cat([part if part.ndim > 1 else part.reshape(1, -1) for part in parts])


@decomposition("meshgrid")
def _meshgrid(call: Call) -> Argument:
    if len(call.tensors) != 2:
        raise Declined
    a, b = call.tensors
    if call.kwargs.get("indexing") == "xy":
        return torch.broadcast_tensors(a[None], b[:, None])
    return torch.broadcast_tensors(a[:, None], b[None])


@decomposition("broadcast_tensors")
def _broadcast_tensors(call: Call) -> Argument:
    ndim = max(x.ndim for x in call.tensors)
    shapes = ([1] * (ndim - x.ndim) + list(x.shape) for x in call.tensors)
    sizes = [next((n for n in each if not is_literally(n, 1)), 1) for each in zip(*shapes)]
    return tuple(x.expand(sizes) for x in call.tensors)


@decomposition("uniform_ normal_")
def _random_between_own_numbers(call: Call) -> Argument:
    if not any(map(differs, call.found[1:])):
        raise Declined
    x, is_uniform = call.args[0], call.name == "uniform_"
    shift = call.argument(1, "from" if is_uniform else "mean", call.kwargs.get("a", 0))
    high = call.argument(2, "to", call.kwargs.get("b", 1))
    scale = high - shift if is_uniform else call.argument(2, "std", 1)
    return call.op(x, generator=call.kwargs.get("generator")).mul_(scale).add_(shift)


@decomposition("fill_diagonal_")
def _fill_diagonal(call: Call) -> Argument:
    x = call.args[0]
    if x.ndim != 2 or call.argument(2, "wrap", False):
        raise Declined
    diagonal = torch.eye(*x.shape, dtype=torch.bool, device=x.device)
    return x.masked_fill_(diagonal, call.argument(1, "fill_value"))


@decomposition("full_like")
def _full_like(call: Call) -> Argument:
    x, value = call.args[0], call.argument(1, "fill_value")
    if not differs(value):
        raise Declined
    options = {"dtype": x.dtype, "device": x.device} | call.kwargs
    options.pop("fill_value", None)
    return torch.full(x.shape, value, **options)


@decomposition("layer_norm")
def _layer_norm(call: Call) -> Argument:
    x, shape = call.args[0], call.argument(1, "normalized_shape")
    if not has_length(shape) or len(call.tensors) > 1:
        raise Declined
    variance, mean = torch.var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    return (x - mean) * (variance + call.argument(4, "eps", 1e-5)).rsqrt()


@decomposition("__contains__")
def _contains(call: Call) -> Argument:
    return bool((call.args[0] == call.args[1]).any())


@decomposition("add sub add_ sub_ addcmul addcdiv addcmul_ addcdiv_")
def _scaled_by_a_length(call: Call) -> Argument:
    x, *others = call.tensors
    name = call.name.rstrip("_")
    term = (
        others[0] * others[1]
        if name == "addcmul"
        else others[0] / others[1]
        if name == "addcdiv"
        else call.argument(1, "other")
    )
    term = term * call.kwargs["value" if "value" in call.kwargs else "alpha"]
    return getattr(x, ("sub" if name == "sub" else "add") + "_" * call.is_in_place)(term)


@decomposition("constant_")
def _initialise(call: Call) -> Argument:
    with torch.no_grad():
        return call.args[0].fill_(call.argument(1, "val"))


@decomposition("masked_select")
def _masked_select(call: Call) -> Argument:
    x, mask = torch.broadcast_tensors(*call.tensors)
    return x[mask]


@decomposition("repeat_interleave")
def _repeat_each_row(call: Call) -> Argument:
    x, times, dim = call.args[0], call.argument(1, "repeats"), call.argument(2, "dim")
    if type(times) is not Length:
        raise Declined
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.ndim)
    sizes = [times if at == dim + 1 else -1 for at in range(x.ndim + 1)]
    return x.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1)


@decomposition("equal")
def _equal(call: Call) -> Argument:
    a, b = call.tensors
    return a.shape == b.shape and bool((a == b).all())


@decomposition("diag")
def _diag(call: Call) -> Argument:
    x = call.args[0]
    if x.ndim != 1 or call.argument(1, "diagonal", 0):
        raise Declined
    return torch.where(torch.eye(x.shape[0], dtype=torch.bool, device=x.device), x, x.new_zeros(()))


@decomposition("repeat tile")
def _repeat_by_a_length(call: Call) -> Argument:
    """Such as a table of positions that is tiled over each image."""
    x, times = call.args[0], leaves([*call.args[1:], *call.kwargs.values()])
    if not has_length(times) or any(map(is_count, times)):
        raise Declined
    x = x.tile([1 if type(n) is Length else n for n in times])
    for dim, n in enumerate(times, x.ndim - len(times)):
        if type(n) is Length:
            size = x.shape[dim]
            x = x.index_select(dim, torch.arange(size * n, device=x.device) % size)
    return x
