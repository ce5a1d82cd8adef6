"""Calls to the C++ attention kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from njt.kernels.attention.inputs import Incoming, Inputs
from njt.kernels.attention.options import Options
from njt.kernels.common import native
from njt.kernels.common.native import array


class Pattern(NamedTuple):
    """What flex attention and a mask of pairs add to the options.

    Attributes:
        key_ranges: int64 (Tq, 2), contiguous: the first key that each query sees, and one past its
            last. Within a sequence neither may fall. They take the window's place.
        pair_bias: (B, H, keys, queries) for the longest sequences, in the accumulator's dtype. It
            is read fastest with adjacent queries. -inf hides a key. Or (H, cells), with adjacent
            cells, as `pair_attention` takes it.
    """

    key_ranges: Tensor | None = None
    pair_bias: Tensor | None = None


_NO_PATTERN = Pattern()


def forward(
    inputs: Inputs,
    out: Tensor,
    lse: Tensor,
    max_scores: Tensor,
    pattern: Pattern = _NO_PATTERN,
    totals: Tensor | None = None,
) -> None:
    """Fills `out`, `lse`, `max_scores` and the `totals` of the weights, as if without sinks."""
    options = inputs.options
    statistics = lse if options.want_lse else None, max_scores if options.want_max_scores else None
    _run(native.C.attention_forward, inputs, *pattern, out, *statistics, totals=totals)


def heads_first(
    like: Tensor, v_size: int, places: tuple[Tensor | None, ...], page_size: int, options: Options
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Attention without gradients or dropout, on `(1, H, T, D)` operands that are checked.

    `like` is `(T, H, D)` as the queries are. `places` are the offsets of the queries and of the
    keys, the lengths of keys with gaps, and the page table.
    """
    places = tuple(x if x is None else x.contiguous() for x in places)
    _, code, (rows, heads, size), _ = array(like)  # type: ignore[misc]
    out_shape, out_strides = (rows, heads, v_size), (heads * v_size, v_size, 1)
    shape, dtype = (1, *out_shape), like.dtype
    window = options.left, options.right, options.bottom_right
    scores = options.scale_for(size), *window, options.softcap, 0.0
    *sequences, pages = map(array, places)
    middle: tuple = *sequences, None, None, pages, page_size, 0, *scores, *_NO_PATTERN

    def rows_first(x: Tensor) -> tuple:
        (_, heads, rows, size), (_, head, row, feature) = x.shape, x.stride()
        return x.data_ptr(), code, (rows, heads, size), (row, head, feature)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, operands = native.empty(shape, dtype), map(rows_first, (q, k, v))
        results = (out.data_ptr(), code, out_shape, out_strides), None, None
        native.C.attention_forward(*operands, *middle, *results, torch.get_num_threads())
        return out

    vars(attend)["places"] = places  # C++ reads their memory
    return attend


def backward(
    inputs: Inputs,
    incoming: Incoming,
    *grads: Tensor | None,
    pattern: Pattern = _NO_PATTERN,
    for_pairs: Tensor | None = None,
    totals: Tensor | None = None,
) -> None:
    """Fills the gradients of q, k, v and, unless that is None, `key_bias`.

    `for_pairs` must hold zeros, and gets the gradient of `pair_bias`. With `totals`, the `lse` of
    `incoming` holds the highest scores.
    """
    _run(native.C.attention_backward, inputs, *pattern, *incoming, *grads, for_pairs, totals=totals)


def _run(kernel: Any, inputs: Inputs, *tensors: Tensor | None, totals: Tensor | None) -> None:
    """In the order of `read_attention` in csrc/attention/attention.cpp."""
    q, k, v, q_offsets, k_offsets, k_lengths, slopes, bias, seed, options = inputs[:10]
    pages, page_size = (inputs.page_table, inputs.page_size)
    if k_lengths is not None:
        k_lengths = k_lengths.contiguous()
    if slopes is not None:
        slopes = slopes.to(inputs.accumulator).expand(q_offsets.shape[0] - 1, q.shape[1])
    if bias is not None:
        bias = bias.to(inputs.accumulator).expand(-1, q.shape[1])
    operands = q, k, v, q_offsets.contiguous(), k_offsets.contiguous(), k_lengths, slopes, bias
    pages = None if pages is None else pages.contiguous()
    kernel(
        *map(array, operands),
        array(pages),
        page_size,
        int(seed) if seed is not None and options.dropout_p else 0,
        inputs.score_scale,
        options.left,
        options.right,
        options.bottom_right,
        options.softcap,
        options.dropout_p,
        *map(array, tensors),
        torch.get_num_threads(),
        array(totals),
    )
