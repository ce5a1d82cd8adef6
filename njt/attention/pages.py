"""Keys and values that lie in pages of a pool, which sequences may share."""

from typing import Any

import torch
from torch import Tensor

from njt.attention.operands import Operands, pack_operands
from njt.core.structure import validation
from njt.core.structure.checks import require_all
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import require
from njt.core.tensor import JaggedTensor
from njt.kernels.common.streams import upload


def pack_paged_operands(
    q: Tensor, k: Tensor, v: Tensor, page_table: Tensor | None, key_lengths: Any
) -> tuple[Operands, Tensor]:
    """Operands whose keys are the whole pool, and the flat table that `key_starts` counts along."""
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
    k, v = (x.flatten(0, 1).to(operands.q.dtype) for x in (k, v))
    keys = Ragged.from_lengths(lengths).to(q.device)
    starts = torch.arange(count + 1, device=q.device) * room
    return operands._replace(k=k, v=v, keys=keys, key_starts=starts), upload(
        table.flatten(), q.device
    )
