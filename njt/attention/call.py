"""One attention call on packed tensors, in the form that every backend takes."""

from typing import NamedTuple, Protocol

from torch import Tensor

from njt.kernels._indices import positions_of, segment_ids

Results = tuple[Tensor, Tensor | None, Tensor | None]  # out, and lse and max scores if wanted


class Sequences(Protocol):
    """What attention reads of a ragged structure. None of it waits for the device."""

    @property
    def offsets(self) -> Tensor: ...
    @property
    def offsets32(self) -> Tensor: ...
    @property
    def lengths(self) -> Tensor: ...
    @property
    def total(self) -> int: ...
    @property
    def count(self) -> int: ...
    @property
    def max_length_bound(self) -> int: ...
    @property
    def may_have_empty(self) -> bool: ...


class Options(NamedTuple):
    """Query i sees keys i - left to i + right, where -1 is no limit. Causal is `right=0`."""

    scale: float | None = None
    left: int = -1
    right: int = -1
    bottom_right: bool = False
    softcap: float = 0.0
    dropout_p: float = 0.0
    want_lse: bool = False
    want_max_scores: bool = False


class Call(NamedTuple):
    """Tensors are (rows, heads, size)."""

    q: Tensor
    k: Tensor
    v: Tensor
    rows: Sequences
    columns: Sequences  # the same object as `rows`, if the lengths are known to be equal
    options: Options
    alibi_slopes: Tensor | None = None  # (H,) or (B, H)
    key_bias: Tensor | None = None  # (keys, H or 1)
    pair_bias: Tensor | None = None  # (H or 1, cells)
    key_starts: Tensor | None = None  # (B + 1,), if k and v are buffers with gaps
    qkv: Tensor | None = None  # (rows, 3, H, size), if q, k and v are its parts

    def without_gaps(self) -> "Call":
        assert self.key_starts is not None
        ids = segment_ids(self.columns.offsets, self.columns.total)
        kept = self.key_starts.index_select(0, ids) + positions_of(self.columns.offsets, ids)
        k, v = self.k.index_select(0, kept), self.v.index_select(0, kept)
        return self._replace(k=k, v=v, key_starts=None)
