"""What one attention call computes: its arguments, their checks, and the meaning of each option."""

from typing import NamedTuple

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.kernels.attention.options import Options
from njt.kernels.common.checks import check_offsets, sequence_count
from njt.kernels.common.indices import lengths_of
from njt.kernels.common.native import FLOATING_DTYPES
from njt.kernels.common.sizes import require

_LOW_BITS = 0xFFFFFFFF


class Inputs(NamedTuple):
    """The arguments of `attention`, in the order of its schema."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_offsets: Tensor
    k_offsets: Tensor
    k_lengths: Tensor | None
    alibi_slopes: Tensor | None
    key_bias: Tensor | None
    seed: Tensor | None
    options: Options
    sinks: Tensor | None = None
    page_table: Tensor | None = None
    page_size: int = 0
    pair_bias: Tensor | None = None  # (H or 1, cells). `attention` itself has none

    @property
    def key_count(self) -> int:
        """How many keys have a number, gaps included. Pages are numbered in the table's order."""
        if self.page_table is None:
            return self.k.shape[0]
        return self.page_table.shape[0] * self.page_size

    def key_rows(self, keys: Tensor) -> Tensor:
        """Where the keys with these numbers lie in k and v."""
        return (
            keys if self.page_table is None else paged_rows(keys, self.page_table, self.page_size)
        )

    @property
    def accumulator(self) -> torch.dtype:
        return torch.float64 if self.q.dtype is torch.float64 else torch.float32

    @property
    def score_scale(self) -> float:
        return self.options.scale_for(self.q.shape[2])

    def check(self) -> None:
        """Raise unless dtypes, shapes and options fit together. Reads no data."""
        self._check_operands()
        self._check_sequences()
        self._check_options()

    def _check_operands(self) -> None:
        q, k, v = self[:3]
        if not (q.dtype is k.dtype is v.dtype and q.dtype in FLOATING_DTYPES):
            raise RuntimeError(
                "attention: q, k and v must all be float32, float64, bfloat16 or float16, got "
                f"{q.dtype}, {k.dtype} and {v.dtype}"
            )

        def message() -> str:
            return (
                "attention: expected q (Tq, H, D), k (Tk, Hkv, D) and v (Tk, Hkv, Dv), where Hkv "
                f"divides H, got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
            )

        require(q.ndim == k.ndim == v.ndim == 3, message)
        (_, heads, size), (rows, kv_heads, key_size), value_shape = q.shape, k.shape, v.shape
        require(size == key_size, message)
        require(rows == value_shape[0], message)
        require(kv_heads == value_shape[1], message)
        require(heads == 0 if kv_heads == 0 else heads % kv_heads == 0, message)

    def _check_sequences(self) -> None:
        count = sequence_count("attention", self.q_offsets)
        if self.k_offsets is not self.q_offsets:
            keys = sequence_count("attention", self.k_offsets)
            require(count == keys, lambda: f"attention: got {count} sequences of q and {keys} of k")
        if (lengths := self.k_lengths) is not None:

            def message() -> str:
                return (
                    f"attention: k_lengths must be int64 of shape ({count},), got {lengths.dtype} "
                    f"of shape {tuple(lengths.shape)}"
                )

            require(lengths.dtype is torch.int64 and lengths.ndim == 1, message)
            require(lengths.shape[0] == count, message)

    def _check_options(self) -> None:
        self.options.check()
        seed = self.seed
        is_usable = seed is not None and seed.dtype is torch.int64 and seed.numel() == 1
        if self.options.dropout_p and not is_usable:
            raise RuntimeError("attention: dropout needs a seed, as one int64")
        heads = self.q.shape[1]
        if self.alibi_slopes is not None:
            count = self.q_offsets.shape[0] - 1
            _check_shape("alibi_slopes", self.alibi_slopes, (heads,), (count, heads))
        if self.key_bias is not None:
            rows = self.k.shape[0]
            _check_shape("key_bias", self.key_bias, (rows, heads), (rows, 1))
        if (pair_bias := self.pair_bias) is not None:
            require(
                pair_bias.is_floating_point()
                and pair_bias.ndim == 2
                and pair_bias.shape[0] in (1, heads),
                lambda: f"attention: pair_bias must be floating, of shape ({heads} or 1, cells)",
            )
        if self.sinks is not None:
            _check_shape("sinks", self.sinks, (heads,))
        if (table := self.page_table) is not None:
            is_table = table.dtype is torch.int64 and table.ndim == 1 and self.page_size > 0
            if not is_table or self.key_bias is not None:
                raise RuntimeError(
                    "attention: pages need a flat int64 table, a positive size and no key_bias"
                )

    def key_lengths(self) -> Tensor:
        """Each sequence's number of keys. On the CPU, where reading is free, checks offsets."""
        offsets, rows = self.k_offsets, self.key_count
        room = lengths_of(offsets)
        lengths = room if self.k_lengths is None else self.k_lengths
        if offsets.is_cpu and not torch.compiler.is_compiling() and not is_traced(offsets):
            check_offsets(self.q_offsets, self.q.shape[0])
            if offsets[0] < 0 or offsets[-1] > rows or ((lengths < 0) | (lengths > room)).any():
                raise ValueError(
                    f"attention: keys must lie in order within the buffer's {rows} rows, got "
                    f"offsets {offsets} and lengths {lengths}"
                )
        return lengths

    def modify(
        self, products: Tensor, distance: Tensor, slopes: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        """The scores for `q . k`, where `distance` is a key's position less its query's."""
        scores = products * self.score_scale
        if softcap := self.options.softcap:
            scores = torch.tanh(scores / softcap) * softcap
        if slopes is not None:
            scores = scores - slopes.to(scores.dtype) * distance.abs()
        return scores if bias is None else scores + bias.to(scores.dtype)

    def in_window(self, distance: Tensor) -> Tensor:
        left, right = self.options.left, self.options.right
        visible = torch.ones_like(distance, dtype=torch.bool)
        if left >= 0:
            visible = visible & (distance >= -left)
        return visible & (distance <= right) if right >= 0 else visible

    def dropout_factors(self, rows: Tensor, heads: Tensor, columns: Tensor) -> Tensor:
        """0 or 1 / (1 - p) for each packed query row, head and key position, which broadcast.

        It is a hash of the seed and those three, the same as that of csrc/attention/tile.h.
        """
        assert self.seed is not None
        seed, counter = self.seed.reshape(()), rows * self.q.shape[1] + heads
        low, high = seed & _LOW_BITS, _shifted(seed, 32) & _LOW_BITS
        row_keys = _mix(_mix((counter & _LOW_BITS) ^ low) ^ _shifted(counter, 32) ^ high)
        p = self.options.dropout_p
        kept = _mix(row_keys ^ _mix((columns & _LOW_BITS) ^ high)) >= int(p * 2**32)
        return kept.to(self.accumulator) * (1 / (1 - p) if p < 1 else 0)


class Incoming(NamedTuple):
    """What backward gets besides the inputs: the results of forward, and their gradients."""

    grad_out: Tensor
    grad_lse: Tensor | None
    out: Tensor
    lse: Tensor


def paged_rows(keys: Tensor, table: Tensor, page_size: int) -> Tensor:
    return table[keys // page_size] * page_size + keys % page_size


def draw_seed(dropout_p: float, like: Tensor) -> Tensor | None:
    """A seed from PyTorch's generator, made by an op so that it compiles and checkpoints."""
    return torch.randint(2**62, (1,), device=like.device) if dropout_p else None


def _shifted(bits: Tensor, places: int) -> Tensor:
    """`bits >> places`, which core ATen lacks."""
    return torch.div(bits, 1 << places, rounding_mode="floor")


def _mix(bits: Tensor) -> Tensor:
    """Scrambles 32 bits held in an int64. The factors are below 2^31, so nothing overflows."""
    bits = (bits ^ _shifted(bits, 16)) * 0x21F0AAAD & _LOW_BITS
    return (bits ^ _shifted(bits, 15)) * 0x735A2D97 & _LOW_BITS


def _check_shape(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    fits: bool | torch.SymBool = False
    for shape in shapes:
        if tensor.ndim == len(shape):
            same = tensor.shape[0] == shape[0]
            fits = fits | (same & (tensor.shape[-1] == shape[-1]))
    require(
        tensor.is_floating_point() and fits,
        lambda: (
            f"attention: {name} must be floating, of shape {' or '.join(map(str, shapes))}, got "
            f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        ),
    )
