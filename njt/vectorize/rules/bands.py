"""Reads a causal mask, a window and ALiBi off a `LazyMask`, for the fused kernels."""

import torch
from torch import Tensor

from njt.attention.masks import BandMask
from njt.kernels.common.streams import upload
from njt.vectorize.call import Argument, Call, Declined
from njt.vectorize.rules.folded import attend_on_each_row, rows_after_time
from njt.vectorize.rules.masks import keeps_lazy
from njt.vectorize.rules.nn import attend, sdpa_arguments, time_first
from njt.vectorize.values.lazy_mask import (
    LazyMask,
    is_in_a_graph,
    on_the_host,
    require_within_reach,
)
from njt.vectorize.values.length import Length, Number
from njt.vectorize.values.per_sequence import Axis, axis_of, sizes_for_one

_HIDDEN = -1e9  # a weight this far below the main diagonal's is exactly 0


def band_of(
    mask: object, queries: Number, keys: Number, heads: list[Number], seen: bool
) -> BandMask | None:
    """`heads` are the dims before the lengths, and `seen` is the bool that lets a key be seen."""
    if type(mask) is not LazyMask or sorted(mask.dims) != [mask.ndim - 2, mask.ndim - 1]:
        return None
    mask.require_fresh()
    if mask.is_written:
        return None
    if not all(length.is_surely(size) for length in mask.lengths for size in (queries, keys)):
        return None
    if type(queries) is not Length or mask.ndim - 2 > len(heads):
        return None
    if any(n != 1 and n != size for n, size in zip(mask.line.shape[-3::-1], heads[::-1])):
        return None
    with on_the_host(mask.lengths):
        line = mask.line.flatten(-2)
        line = line if mask.dims[0] < mask.dims[1] else line.flip(-1)
        band = read_band(line == seen if line.dtype is torch.bool else line, mask.reach)
        slopes = band and band.alibi_slopes
        listed = None if slopes is None else slopes.expand(heads).flatten().tolist()
    if band is not None and is_in_a_graph(mask.lengths):
        require_within_reach(mask)
    if band is None or listed is None:
        return band
    slopes = torch.tensor(listed, dtype=torch.float32, device="cpu")
    return band._replace(alibi_slopes=upload(slopes, mask.home))


def hidden_below(dtype: torch.dtype) -> float:
    """The largest bias that hides a key."""
    return max(_HIDDEN, torch.finfo(dtype).min)


def read_band(line: Tensor, reach: int) -> BandMask | None:
    """`line` is a bias or says what is seen, at each distance. Slopes stay on the host."""
    if not (line.dtype is torch.bool or line.is_floating_point()):
        return None
    is_bias = line.is_floating_point()
    is_seen = ~(line <= hidden_below(line.dtype)) if is_bias else line
    rows = is_seen.flatten(0, -2) if line.ndim > 1 else is_seen[None]
    places = rows[0].nonzero().flatten().tolist()
    if not (rows == rows[0]).all() or reach not in places or places[-1] - places[0] >= len(places):
        return None
    first, last = places[0], places[-1]
    band = BandMask(reach - first if first else -1, last - reach if last < 2 * reach else -1)
    bias = line[..., first : last + 1].double()
    if not is_bias or not bias.any():
        return band
    if line.dtype is torch.float64 or first == last:  # kernels keep slopes in float32
        return None
    away = torch.arange(first - reach, last - reach + 1, device="cpu").abs()
    slopes = -bias[..., int(away.argmax())] / away.max()
    is_linear = torch.allclose(bias, -slopes[..., None] * away, rtol=1e-6, atol=0)
    return band._replace(alibi_slopes=slopes) if is_linear else None


@keeps_lazy("scaled_dot_product_attention")
def _sdpa(call: Call, x: LazyMask) -> Argument:
    arguments = sdpa_arguments(call)
    query, mask = arguments["query"], arguments.get("attn_mask")
    if mask is not x or arguments.get("is_causal") or x.dtype not in _mask_dtypes(query):
        raise Declined
    *heads, queries, _ = sizes_for_one(query)
    band = band_of(x, queries, sizes_for_one(arguments["key"])[-2], heads, seen=True)
    if band is None:
        raise Declined
    return attend(call, band)


def _mask_dtypes(query: Tensor) -> tuple[torch.dtype, ...]:
    return torch.bool, torch.float32, query.dtype


@keeps_lazy("multi_head_attention_forward")
def _multi_head(call: Call, x: LazyMask) -> Argument:
    query, key = call.args[:2]
    if call.kwargs.get("attn_mask") is not x or axis_of(query) != Axis(1):
        raise Declined
    has_more_keys = call.args[7] is not None or call.args[9]  # bias_k, add_zero_attn
    if has_more_keys or x.dtype not in _mask_dtypes(query):
        raise Declined
    band = band_of(x, sizes_for_one(query)[0], sizes_for_one(key)[0], [call.args[4]], seen=False)
    if band is None:
        raise Declined
    is_causal_or_all = band.left == -1 and band.right <= 0 and band.alibi_slopes is None
    if call.kwargs.get("need_weights", True) and not is_causal_or_all:
        raise Declined  # the weights take all pairs anyway, and that route knows no window
    call = Call(call.op, call.args, call.kwargs | {"attn_mask": band})
    return attend_on_each_row(call) if rows_after_time(query) else time_first(call)
