"""Attention within each sequence of a packed batch."""

import torch
from torch import Tensor

from njt.kernels import _attention_cells, _attention_ops
from njt.kernels._attention_problem import Problem, draw_seed
from njt.kernels._define import require

__all__ = ["attention", "attention_qkvpacked", "differentiable_attention"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    *,
    k_lengths: Tensor | None = None,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    bottom_right: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    key_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    want_lse: bool = False,
    want_max_scores: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Fused attention, in memory linear in the tokens. It can be differentiated once.

    A score is `softcap(scale * q . k) - slope * |i - j| + key_bias`. A query that sees no key
    gives zeros, and -inf for its `lse` and `max_scores`.

    Args:
        q, k, v: (Tq, H, D), (Tk, Hkv, D) and (Tk, Hkv, Dv), with any strides. Hkv divides H.
        q_offsets, k_offsets: int64 (B + 1). Those of q run from 0 to Tq.
        k_lengths: int64 (B), for keys with gaps. Rows in gaps are never read.
        scale: By default 1 / sqrt(D).
        window: Query i sees keys i - left to i + right; -1 is no limit. Causal is (-1, 0).
        bottom_right: Aligns the last query with the last key, for the window and the slopes.
        softcap: If not 0, scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: (H) or (B, H). They get no gradient, and must not ask for one.
        key_bias: (Tk, H) or (Tk, 1). -inf hides a key.
        dropout_p: The mask depends only on PyTorch's seed and each weight's place.

    Returns:
        The contiguous output (Tq, H, Dv), then `lse` and `max_scores`: (Tq, H) if wanted and
        (0, H) if not, in float32, or float64 for float64. `max_scores` has no gradient.
    """
    seed = draw_seed(dropout_p, q.device)
    out, lse, max_scores = _attention_ops.separate(
        *(q, k, v, q_offsets, k_offsets, k_lengths),
        *(alibi_slopes, key_bias, seed, scale, *window, bottom_right, softcap, dropout_p),
        want_lse or _needs_grad(q, k, v, key_bias),
        want_max_scores,
    )
    return out, _only_if(want_lse, lse), max_scores


def attention_qkvpacked(
    qkv: Tensor,
    offsets: Tensor,
    *,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    bottom_right: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    key_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    want_lse: bool = False,
    want_max_scores: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """`attention` of (T, 3, H, D) with itself. Backward writes one gradient of that shape."""
    seed = draw_seed(dropout_p, qkv.device)
    out, lse, max_scores = _attention_ops.packed(
        *(qkv, offsets),
        *(alibi_slopes, key_bias, seed, scale, *window, bottom_right, softcap, dropout_p),
        want_lse or _needs_grad(qkv, key_bias),
        want_max_scores,
    )
    return out, _only_if(want_lse, lse), max_scores


def differentiable_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    *,
    k_lengths: Tensor | None = None,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    bottom_right: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    key_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    want_lse: bool = False,
    want_max_scores: bool = False,
    pair_bias: Tensor | None = None,
    cells: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`attention` from ops that can be differentiated any number of times, slopes included.

    It holds every score, so memory follows `cells`, the sum of Lq * Lk over the sequences.
    Without `k_lengths`, `k_offsets` must run from 0 to Tk.

    Args:
        pair_bias: (H or 1, cells), added last: each sequence's (Lq, Lk) block in row-major order.
        cells: Saves reading that sum back from the device, if the caller knows it.
    """
    seed = draw_seed(dropout_p, q.device)
    options = alibi_slopes, key_bias, seed, scale, *window, bottom_right, softcap, dropout_p
    problem = Problem(q, k, v, q_offsets, k_offsets, k_lengths, *options)
    problem.check()
    if pair_bias is not None:
        heads, shape = q.shape[1], pair_bias.shape
        require(
            pair_bias.is_floating_point() and len(shape) == 2 and shape[0] in (1, heads),
            lambda: f"attention: pair_bias must be floating, of shape ({heads} or 1, cells)",
        )
    out, lse, max_scores = _attention_cells.attend(problem, pair_bias, cells)
    out = out.to(q.dtype).contiguous()
    return out, _only_if(want_lse, lse), _only_if(want_max_scores, max_scores)


def _needs_grad(*tensors: Tensor | None) -> bool:
    """Whether backward may run, which otherwise has to compute `lse` again."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _only_if(wanted: bool, statistic: Tensor) -> Tensor:
    return statistic if wanted else statistic.new_empty((0, statistic.shape[1]))
