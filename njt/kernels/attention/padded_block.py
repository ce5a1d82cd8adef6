"""One call of PyTorch's dense attention, on a block of padded sequences."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.kernels.attention.blocks import Block
from njt.kernels.attention.inputs import Inputs
from njt.kernels.common.slots import CellSlots, RowSlots

_ALIGNMENT = 8  # CUDA's kernel copies a mask whose rows do not start at multiples of this


class Operands(NamedTuple):
    """The first three are (members, rows, heads, size).

    Attributes:
        bias: (members, columns, heads or 1) for keys, or (heads or 1, members, rows, columns).
    """

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    sinks: Tensor | None


class PaddedBlock:
    """It holds indices alone, so every layer can use it on the same batch."""

    def __init__(
        self,
        block: Block,
        lengths: tuple[Tensor, Tensor],
        device: torch.device,
        is_plainly_causal: bool,
        has_pair_bias: bool,
    ) -> None:
        """If it `is_plainly_causal`, the kernel's own causal mask hides the padding too."""
        members, rows, columns = block
        shortest, longest = map(int, lengths[1][members].aminmax())
        # With a mask anyway. The new columns must be padding, and not those of another block.
        if not is_plainly_causal and shortest < longest <= columns.stop:
            columns = range(columns.start, columns.stop + -len(columns) % _ALIGNMENT)
        self.rows = RowSlots(lengths[0], members, rows, device)
        is_square = lengths[0] is lengths[1] and rows == columns
        self.columns = self.rows if is_square else RowSlots(lengths[1], members, columns, device)
        self.cells = (
            CellSlots(*lengths, members, self.rows, self.columns) if has_pair_bias else None
        )
        self.is_plainly_causal = is_plainly_causal
        self.shares_keys = len(rows) < int(lengths[0][members].max())  # with another block

    def operands(self, inputs: Inputs) -> Operands:
        bias = None if inputs.key_bias is None else self.columns.take(inputs.key_bias)
        if self.cells is not None and inputs.pair_bias is not None:
            bias = self.cells.take(inputs.pair_bias, 1)
        q, k, v = self.rows.take(inputs.q), self.columns.take(inputs.k), self.columns.take(inputs.v)
        return Operands(q, k, v, bias, inputs.sinks)

    def attend(self, inputs: Inputs, operands: Operands) -> Tensor:
        """(members, rows, heads, size)"""
        q, k, v = (x.transpose(1, 2) for x in operands[:3])
        if q.shape[1] != k.shape[1]:  # not every fused kernel takes groups beside a mask
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scale, bias, blind = inputs.score_scale, None, None
        if scale <= 0:  # some kernels scale after they mask
            q, scale = q * scale, 1.0
        if not self.is_plainly_causal:
            bias = self._bias(inputs, operands.bias)
        if operands.sinks is not None:
            bias = q.new_zeros((1, 1, 1, 1), dtype=inputs.accumulator) if bias is None else bias
            shape = *q.shape[:2], bias.shape[2]
            sinks = operands.sinks[:, None, None].expand(*shape, 1)
            bias = torch.cat([bias.expand(*shape, k.shape[2]), sinks], 3)
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        if bias is not None and not _needs_no_shift(inputs):
            # A shift changes no weight. It keeps the largest biases exact in half precision.
            highest = bias.detach().amax(3, keepdim=True)
            blind = highest == -math.inf
            bias = (bias - highest).masked_fill(blind, 0).to(q.dtype)
        out = F.scaled_dot_product_attention(
            q, k, v, bias, inputs.options.dropout_p, self.is_plainly_causal, scale=scale
        )
        return (out if blind is None else out.masked_fill(blind, 0)).transpose(1, 2)

    def _bias(self, inputs: Inputs, given: Tensor | None) -> Tensor | None:
        """(members, heads or 1, rows or 1, columns)"""
        hidden = self.columns.is_padding[:, None, None]
        if given is None and not (self.columns.has_padding or varies_with_distance(inputs)):
            return None
        dtype = inputs.q.dtype if _needs_no_shift(inputs) else inputs.accumulator
        if given is None:
            bias = inputs.q.new_zeros((), dtype=dtype)
        else:
            bias = (given.mT[:, :, None] if self.cells is None else given.transpose(0, 1)).to(dtype)
        if varies_with_distance(inputs):
            diagonal = self.rows.positions
            if inputs.options.bottom_right:
                diagonal = diagonal + self.columns.lengths - self.rows.lengths
            distance = (self.columns.positions[:, None] - diagonal[..., None])[:, None]
            hidden = hidden | ~inputs.in_window(distance)
            if (slopes := inputs.alibi_slopes) is not None:
                slopes = slopes[self.rows.members] if slopes.ndim == 2 else slopes
                bias = bias - slopes[..., None, None].to(dtype) * distance.abs()
        return torch.where(hidden, -math.inf, bias)


def varies_with_distance(inputs: Inputs) -> bool:
    return inputs.alibi_slopes is not None or inputs.options.left >= 0 or inputs.options.right >= 0


def _needs_no_shift(inputs: Inputs) -> bool:
    """Whether each sequence's bias is none, or the very mask that dense attention would get."""
    if varies_with_distance(inputs) or inputs.key_bias is not None or inputs.sinks is not None:
        return False
    return inputs.pair_bias is None or inputs.pair_bias.dtype is inputs.q.dtype
