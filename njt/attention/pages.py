"""Keys and values that lie in pages of a pool, which sequences may share."""

from typing import Any

import torch
from torch import Tensor

from njt._torch.functorch import forward_ad_is_active, functorch_is_active
from njt._torch.symbolic import is_traced
from njt.attention.operands import Operands, pack_operands
from njt.core.structure import validation
from njt.core.structure.checks import require_all
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import guard_or_false, require
from njt.core.tensor import JaggedTensor
from njt.kernels.attention.ops import needs_grad
from njt.kernels.common.streams import upload


def pack_paged_operands(
    q: Tensor, k: Tensor, v: Tensor, page_table: Tensor | None, key_lengths: Any
) -> tuple[Operands, Tensor | None]:
    """Operands whose keys view the pool, and the flat table that `key_starts` counts along.

    Pools that need a cast, or have no such view, give a copy of their real keys and no table.
    """
    if page_table is None or key_lengths is None:
        raise ValueError("page_table and key_lengths must be given together")
    if any(isinstance(x, JaggedTensor) for x in (k, v, page_table)):
        raise TypeError("with a page_table, it and the pools k and v must be dense")
    if not (q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and k.shape[1] > 0):
        raise RuntimeError(
            "with a page_table, q must be (B, H, j, D), and k and v (pages, page size, Hkv, D)"
        )
    lengths = validation.readable(validation.as_indices("key_lengths", key_lengths))
    count, (pages, page_size) = q.shape[0], k.shape[:2]
    require(
        page_table.ndim == 2 and page_table.shape[0] == count and lengths.shape[0] == count,
        lambda: (
            f"{count} sequences need a page_table of {count} rows and as many key_lengths, got "
            f"shapes {tuple(page_table.shape)} and {tuple(lengths.shape)}"
        ),
    )
    table = validation.as_indices("page_table", page_table.flatten()).view(page_table.shape)
    room = table.shape[1] * page_size
    validation.check_lengths(lengths, room, "their rows of the page_table")
    firsts = torch.arange(table.shape[1], device=table.device) * page_size
    require_all(
        (firsts >= upload(lengths, table.device)[:, None]) | ((table >= 0) & (table < pages)),
        "a page that holds keys must lie in the pool",
        lambda b, page: f"sequence {b} names page {page}, and the pool has {pages}",
        torch.arange(count, device=table.device)[:, None],
        table,
    )

    # With no keys at all, the pools are checked and cast as any dense keys are.
    no_keys, no_values = (x.new_empty(1, x.shape[2], 0, x.shape[3]) for x in (k, v))
    operands = pack_operands(q, no_keys, no_values, grouped=True)
    keys, table = Ragged.from_lengths(lengths).to(q.device), upload(table, q.device)
    dtype, step = operands.q.dtype, _page_step(k, v)
    if step is None or not k.dtype is v.dtype is dtype:
        positions = keys.positions
        places = table[keys.ids, positions // page_size], positions % page_size
        return operands._replace(k=k[places].to(dtype), v=v[places].to(dtype), keys=keys), None
    starts = torch.arange(count + 1, device=q.device) * room
    operands = operands._replace(k=_rows(k, step), v=_rows(v, step), keys=keys, key_starts=starts)
    return operands, table.flatten() if step == 1 else table.flatten() * step


def _page_step(k: Tensor, v: Tensor) -> int | None:
    """How many pages' worth of rows lie between the starts of two pages, if a view can tell.

    That is more than 1 if other heads, the values or other layers lie between them.
    """
    if _is_flat(k) and _is_flat(v):
        return 1
    # The rows between two pages overlap other data, which no derivative or graph could follow.
    if is_traced(k) or is_traced(v) or needs_grad(k, v):
        return None
    if functorch_is_active() or forward_ad_is_active():
        return None
    k_span, v_span = (x.stride(1) * x.shape[1] for x in (k, v))
    step = k.stride(0) // k_span if k_span else 0
    fits = step > 0 and (k.stride(0), v.stride(0)) == (step * k_span, step * v_span)
    return step if fits and k.numel() and v.numel() else None


def _is_flat(pool: Tensor) -> bool:
    """Whether its pages and their rows merge into one dim without a copy."""
    pages, page_size = pool.shape[:2]
    return (
        guard_or_false(pool.stride(0) == pool.stride(1) * page_size)
        or guard_or_false(pages <= 1)
        or guard_or_false(page_size == 1)
    )


def _rows(pool: Tensor, step: int) -> Tensor:
    """A (rows, heads, size) view of the pool, in which its page `p` is page `p * step`."""
    if step == 1:
        return pool.flatten(0, 1)
    pages, page_size, *rest = pool.shape
    return pool.as_strided([((pages - 1) * step + 1) * page_size, *rest], pool.stride()[1:])
