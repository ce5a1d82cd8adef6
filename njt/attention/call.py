"""One attention call on packed tensors, in the form that every backend takes."""

from typing import NamedTuple

from torch import Tensor

from njt.core.structure.ragged import Ragged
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

    def without_gaps(self) -> "Call":
        assert self.key_starts is not None
        kept = self.keys.rows_from(self.key_starts)
        k, v = self.k.index_select(0, kept), self.v.index_select(0, kept)
        return self._replace(k=k, v=v, key_starts=None)
