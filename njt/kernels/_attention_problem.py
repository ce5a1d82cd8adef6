"""What one attention call computes: its arguments, their checks, and the meaning of each option."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from njt._torch import is_traced
from njt.kernels._define import require, sequence_count
from njt.kernels._indices import check_offsets, lengths_of
from njt.kernels.native import FLOATING_DTYPES

_LOW_BITS = 0xFFFFFFFF


class Problem(NamedTuple):
    """The arguments of `attention`, in the order of the ops' schemas and of csrc/attention.cpp."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_offsets: Tensor
    k_offsets: Tensor
    k_lengths: Tensor | None
    alibi_slopes: Tensor | None
    key_bias: Tensor | None
    seed: Tensor | None
    scale: float | None
    left: int
    right: int
    bottom_right: bool
    softcap: float
    dropout_p: float

    @property
    def accumulator(self) -> torch.dtype:
        return torch.float64 if self.q.dtype is torch.float64 else torch.float32

    @property
    def score_scale(self) -> float:
        if self.scale is not None:
            return self.scale
        size = self.q.shape[2]
        return 1 / math.sqrt(size) if size else 1.0

    def check(self) -> None:
        """Raise unless dtypes, devices, shapes and options fit together. Reads no data."""
        self._check_operands()
        self._check_sequences()
        self._check_options()
        device = self.q.device
        for name, tensor in zip(self._fields, self[:9]):
            if isinstance(tensor, Tensor) and tensor.device != device:
                raise RuntimeError(f"attention: q is on {device} but {name} is on {tensor.device}")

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
        (_, heads, size), (rows, kv_heads, key_size) = q.shape, k.shape
        require(size == key_size, message)
        require(rows == v.shape[0], message)
        require(kv_heads == v.shape[1], message)
        require(heads == 0 if kv_heads == 0 else heads % kv_heads == 0, message)

    def _check_sequences(self) -> None:
        count = sequence_count("attention", self.q_offsets)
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
        if self.left < -1 or self.right < -1:
            raise ValueError(
                "attention: each side of the window must be at least 0, or -1 for no limit, got "
                f"{(self.left, self.right)}"
            )
        if not 0 <= self.softcap < math.inf:
            raise ValueError(f"attention: softcap must be positive, or 0, got {self.softcap}")
        if not 0 <= self.dropout_p <= 1:
            raise ValueError(f"attention: dropout_p must be from 0 to 1, got {self.dropout_p}")
        seed = self.seed
        if self.dropout_p and (seed is None or seed.dtype is not torch.int64 or seed.numel() != 1):
            raise RuntimeError("attention: dropout needs a seed, as one int64")
        heads = self.q.shape[1]
        if self.alibi_slopes is not None:
            count = self.q_offsets.shape[0] - 1
            _check_shape("alibi_slopes", self.alibi_slopes, (heads,), (count, heads))
        if self.key_bias is not None:
            rows = self.k.shape[0]
            _check_shape("key_bias", self.key_bias, (rows, heads), (rows, 1))

    def key_lengths(self) -> Tensor:
        """Each sequence's number of keys. On the CPU, where reading is free, checks offsets."""
        offsets, rows = self.k_offsets, self.k.shape[0]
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
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        if slopes is not None:
            scores = scores - slopes.to(scores.dtype) * distance.abs()
        return scores if bias is None else scores + bias.to(scores.dtype)

    def in_window(self, distance: Tensor) -> Tensor:
        visible = torch.ones_like(distance, dtype=torch.bool)
        if self.left >= 0:
            visible = visible & (distance >= -self.left)
        return visible & (distance <= self.right) if self.right >= 0 else visible

    def dropout_factors(self, rows: Tensor, heads: Tensor, columns: Tensor) -> Tensor:
        """0 or 1 / (1 - p) for each packed query row, head and key position, which broadcast.

        It is a hash of the seed and those three, the same as that of csrc/attention_tile.h.
        """
        assert self.seed is not None
        seed, counter = self.seed.reshape(()), rows * self.q.shape[1] + heads
        low, high = seed & _LOW_BITS, _shifted(seed, 32) & _LOW_BITS
        row_keys = _mix(_mix((counter & _LOW_BITS) ^ low) ^ _shifted(counter, 32) ^ high)
        kept = _mix(row_keys ^ _mix((columns & _LOW_BITS) ^ high)) >= int(self.dropout_p * 2**32)
        return kept.to(self.accumulator) * (1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0)


def draw_seed(dropout_p: float, device: torch.device) -> Tensor | None:
    """A seed from PyTorch's generator, made by an op so that it compiles and checkpoints."""
    return torch.randint(2**62, (1,), device=device) if dropout_p else None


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
