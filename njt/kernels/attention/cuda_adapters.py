"""PyTorch's three varlen CUDA attention kernels, each behind the same two functions.

`forward(q, k, v, launch)` gives (out, lse, state), and `backward(grad, q, k, v, out, lse,
state, launch)` gives (dq, dk, dv). Tensors are (rows, heads, size), aligned and not empty.
`lse` is (heads, rows), and +inf where a row sees no key.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from njt._torch.attention import (
    cudnn_attention_backward,
    cudnn_attention_forward,
    efficient_attention_backward,
    efficient_attention_forward,
    flash_attention_backward,
    flash_attention_forward,
)
from njt.kernels.attention.options import Options
from njt.kernels.common.indices import positions_of, segment_ids

Triple = tuple[Tensor, Tensor, Tensor]


class Launch(NamedTuple):
    """What forward and backward must agree on. An adapter gets int32 indices and one kernel.

    Attributes:
        kernel: "flash", whose window lies about the bottom-right diagonal, or "efficient" or
            "cudnn", where it lies about the top-left one. With "A or B", B runs unless the
            offsets are known to describe no empty sequence.
        k_lengths: The lengths of keys that have gaps.
        max_q, max_k: Upper bounds on the lengths.
        unpaired: Whether a sequence may have queries and no keys, or the reverse.
        page_table, page_size: As in `Inputs`. Only flash reads pages, and not for backward.
    """

    kernel: str
    q_offsets: Tensor
    k_offsets: Tensor
    k_lengths: Tensor | None
    max_q: int
    max_k: int
    unpaired: bool
    options: Options
    page_table: Tensor | None = None
    page_size: int = 0

    @property
    def sequences(self) -> int:
        return self.q_offsets.shape[0] - 1


class Adapter(NamedTuple):
    forward: Callable[..., Triple]
    backward: Callable[..., Triple]


def _no_random_state(like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.int64)


def _flash_arguments(q: Tensor, launch: Launch) -> tuple[tuple, dict]:
    max_q, max_k, left, right = (
        launch.max_q,
        launch.max_k,
        launch.options.left,
        launch.options.right,
    )
    if max_q == 1 and q.shape[0] != launch.sequences:
        # Told that the longest is 1, the kernel assumes that no sequence is shorter.
        max_q = 2
    keywords: dict = {"scale": launch.options.scale}
    if left >= 0 or right > 0:
        # The kernel takes a reach of max_k for unbounded, which longer queries can exceed.
        max_k = max(max_q, max_k)
        keywords.update(window_size_left=left, window_size_right=right)
    sizes = launch.q_offsets, launch.k_offsets, max_q, max_k, launch.options.dropout_p, right == 0
    return sizes, keywords


def _flash_forward(q: Tensor, k: Tensor, v: Tensor, launch: Launch) -> Triple:
    sizes, keywords = _flash_arguments(q, launch)
    if launch.page_table is not None:
        keywords["block_table"] = launch.page_table.view(launch.sequences, -1)
        k, v = (x.unflatten(0, (-1, launch.page_size)) for x in (k, v))
    out, lse, state, *_ = flash_attention_forward(
        q, k, v, *sizes, False, seqused_k=launch.k_lengths, **keywords
    )
    return out, lse, state.view(torch.int64) if launch.options.dropout_p else _no_random_state(q)


def _flash_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    state: Tensor,
    launch: Launch,
) -> Triple:
    sizes, keywords = _flash_arguments(q, launch)
    state = (state if launch.options.dropout_p else state.new_empty(2)).view(torch.uint64)
    return flash_attention_backward(
        grad, q, k, v, out, lse, *sizes, state, state.new_empty(()), **keywords
    )


def _efficient_arguments(q: Tensor, k: Tensor, launch: Launch) -> tuple[tuple, int, dict]:
    # Backward refuses a longest length above the total.
    max_q, max_k = min(launch.max_q, q.shape[0]), min(launch.max_k, k.shape[0])
    top_left_causal = int(launch.options.right == 0)
    window = launch.options.left + 1 if launch.options.left >= 0 else None
    keywords = {"scale": launch.options.scale, "window_size": window}
    return (launch.q_offsets, launch.k_offsets, max_q, max_k), top_left_causal, keywords


def _one_per_query_head(keys: Tensor, q: Tensor) -> Tensor:
    group = q.shape[1] // keys.shape[1]
    if group == 1:
        return keys
    # A copy even of one head: the kernel takes a head stride of 0 for decoding, and drops the mask.
    return keys.unsqueeze(2).expand(-1, -1, group, -1).contiguous().flatten(1, 2)


def _sum_over_group(grad: Tensor, keys: Tensor) -> Tensor:
    heads = keys.shape[1]
    return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2)


def _sequence_and_position(q: Tensor, launch: Launch) -> tuple[Tensor, Tensor]:
    offsets = launch.q_offsets.long()
    ids = segment_ids(offsets, q.shape[0])
    return ids, positions_of(offsets, ids)


def _efficient_forward(q: Tensor, k: Tensor, v: Tensor, launch: Launch) -> Triple:
    sizes, mask_type, keywords = _efficient_arguments(q, k, launch)
    want_lse = launch.options.want_lse
    operands = q[None], _one_per_query_head(k, q)[None], _one_per_query_head(v, q)[None]
    out, padded_lse, *_ = efficient_attention_forward(
        *operands, None, *sizes, 0.0, mask_type, want_lse, seqlen_k=launch.k_lengths, **keywords
    )
    if not want_lse:
        return out[0], padded_lse, _no_random_state(q)
    ids, positions = _sequence_and_position(q, launch)
    return out[0], padded_lse[ids, :, positions].mT, _no_random_state(q)


def _efficient_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    state: Tensor,
    launch: Launch,
) -> Triple:
    sizes, mask_type, keywords = _efficient_arguments(q, k, launch)
    padded_lse = lse.new_full((launch.sequences, q.shape[1], -(-sizes[2] // 32) * 32), math.inf)
    ids, positions = _sequence_and_position(q, launch)
    padded_lse[ids, :, positions] = lse.mT
    operands = q[None], _one_per_query_head(k, q)[None], _one_per_query_head(v, q)[None]
    seed = torch.zeros((), dtype=torch.int64, device="cpu")
    dropout = 0.0, seed, seed
    dq, dk, dv, _ = efficient_attention_backward(
        grad[None],
        *operands,
        None,
        out[None],
        *sizes,
        padded_lse,
        *dropout,
        mask_type,
        False,
        **keywords,
    )
    return dq[0], _sum_over_group(dk[0], k), _sum_over_group(dv[0], v)


def _cudnn_sizes(launch: Launch) -> tuple:
    # Each new pair of lengths builds a new plan, and torch 2.14 refuses 128 or less.
    longest = (max(256, 1 << (n - 1).bit_length()) for n in (launch.max_q, launch.max_k))
    return launch.q_offsets, launch.k_offsets, *longest


def _cudnn_forward(q: Tensor, k: Tensor, v: Tensor, launch: Launch) -> Triple:
    # Contiguous, so that rows x stride, which must fit int32, follows from the sizes.
    operands = q.contiguous(), k.contiguous(), v.contiguous()
    out, lse, *_ = cudnn_attention_forward(
        *operands,
        None,
        *_cudnn_sizes(launch),
        True,
        0.0,
        launch.options.right == 0,
        scale=launch.options.scale,
    )
    rows_first = lse.ndim == 3  # before torch 2.14
    return out, lse[..., 0].mT if rows_first else lse, _no_random_state(q)


def _cudnn_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    state: Tensor,
    launch: Launch,
) -> Triple:
    operands = q.contiguous(), k.contiguous(), v.contiguous()
    seed = state.new_zeros(())
    options = *_cudnn_sizes(launch), 0.0, launch.options.right == 0
    return cudnn_attention_backward(
        grad, *operands, out, lse, seed, seed, None, *options, scale=launch.options.scale
    )


ADAPTERS = {
    "flash": Adapter(_flash_forward, _flash_backward),
    "efficient": Adapter(_efficient_forward, _efficient_backward),
    "cudnn": Adapter(_cudnn_forward, _cudnn_backward),
}
