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
    """What flex attention adds to the options.

    Attributes:
        key_ranges: int64 (Tq, 2), contiguous: the first key that each query sees, and one past its
            last. Within a sequence neither may fall. They take the window's place.
        pair_bias: (B, H, keys, queries) for the longest sequences, in the accumulator's dtype. It
            is read fastest with adjacent queries. -inf hides a key.
    """

    key_ranges: Tensor | None = None
    pair_bias: Tensor | None = None


_NO_PATTERN = Pattern()


def forward(
    inputs: Inputs, out: Tensor, lse: Tensor, max_scores: Tensor, pattern: Pattern = _NO_PATTERN
) -> None:
    """Fills `out`, `lse` and `max_scores`, as if there were no sinks."""
    options = inputs.options
    statistics = lse if options.want_lse else None, max_scores if options.want_max_scores else None
    _run(native.C.attention_forward, inputs, *pattern, out, *statistics)


def heads_first(
    like: Tensor, offsets: Tensor, options: Options, size: int
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Self-attention without gradients or dropout, on `(1, H, T, size)` operands that are checked.

    Its results are as `like`, which is `(1, T, H, Dv)`.
    """
    offsets, shape, dtype = offsets.contiguous(), like.shape, like.dtype
    _, code, out_shape, out_strides = array(like[0])  # type: ignore[misc]
    scores = options.scale_for(size), options.left, options.right, False, options.softcap, 0.0
    middle: tuple = None, None, None, None, 0, 0, *scores, *_NO_PATTERN

    def rows_first(x: Tensor) -> tuple:
        (_, heads, rows, size), (_, head, row, feature) = x.shape, x.stride()
        return x.data_ptr(), code, (rows, heads, size), (row, head, feature)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, sequences = native.empty(shape, dtype), array(offsets)
        operands = rows_first(q), rows_first(k), rows_first(v), sequences, sequences
        results = (out.data_ptr(), code, out_shape, out_strides), None, None
        native.C.attention_forward(*operands, *middle, *results, torch.get_num_threads())
        return out

    return attend


def backward(
    inputs: Inputs,
    incoming: Incoming,
    *grads: Tensor | None,
    pattern: Pattern = _NO_PATTERN,
    for_pairs: Tensor | None = None,
) -> None:
    """Fills the gradients of q, k, v and, unless that is None, `key_bias`.

    `for_pairs` must hold zeros, and gets the gradient of `pair_bias`.
    """
    _run(native.C.attention_backward, inputs, *pattern, *incoming, *grads, for_pairs)


def _run(kernel: Any, inputs: Inputs, *tensors: Tensor | None) -> None:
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
    )
