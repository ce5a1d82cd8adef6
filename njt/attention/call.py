"""One attention call on packed tensors, in the form that every backend takes."""

from typing import NamedTuple

from torch import Tensor

from njt.core.structure.grid import Grid
from njt.core.structure.ragged import Ragged
from njt.kernels.attention.inputs import paged_rows
from njt.kernels.attention.options import Options


class Call(NamedTuple):
    """Tensors are (rows, heads, size)."""

    q: Tensor
    k: Tensor
    v: Tensor
    queries: Ragged
    keys: Ragged  # the same object as `queries`, if the lengths are known to be equal
    options: Options
    alibi_slopes: Tensor | None = None  # (H,) or (B, H)
    key_bias: Tensor | None = None  # (keys, H or 1)
    pair_bias: Tensor | None = None  # (H or 1, cells)
    key_starts: Tensor | None = None  # (B + 1,), if k and v are buffers with gaps
    qkv: Tensor | None = None  # (rows, 3, H, size), if q, k and v are its parts
    sinks: Tensor | None = None  # (H,)
    page_table: Tensor | None = None  # flat. `key_starts` then counts along its pages
    page_size: int = 0

    def with_one_bias(self) -> "Call":
        """Adds a bias for each key to that for each pair, if there are both."""
        if self.key_bias is None or self.pair_bias is None:
            return self
        keys = Grid.of(self.queries, self.keys, self.pair_bias.shape[1]).minor_rows
        pair_bias = self.pair_bias + self.key_bias.mT.index_select(1, keys)
        return self._replace(key_bias=None, pair_bias=pair_bias)

    def without_gaps(self) -> "Call":
        assert self.key_starts is not None
        kept = self.keys.rows_from(self.key_starts)
        if self.page_table is not None:
            kept = paged_rows(kept, self.page_table, self.page_size)
        k, v = self.k.index_select(0, kept), self.v.index_select(0, kept)
        return self._replace(k=k, v=v, key_starts=None, page_table=None, page_size=0)
