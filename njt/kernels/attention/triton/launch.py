"""Runs the kernels. `forward` and `backward` have the signatures of those that call the C++ ones.

Nothing is read back from the device, and every grid follows from the shapes alone. Inputs may have
any strides. Results must have a last stride of 1, and those with two dims must be contiguous.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from njt.kernels.attention.inputs import Incoming, Inputs
from njt.kernels.attention.regimes import MOST_TOKENS
from njt.kernels.attention.triton.backward import key_gradient_kernel, query_gradient_kernel
from njt.kernels.attention.triton.configs import Config, choose
from njt.kernels.attention.triton.forward import forward_kernel, merge_kernel
from njt.kernels.attention.triton.memory import Paged, Strided, padded
from njt.kernels.attention.triton.scores import Dropout, Matrix, Scoring
from njt.kernels.attention.triton.tiles import NEIGHBOURS

_MOST_PARTS = 32
_LEAST_PART = 256  # Keys.


@functools.cache  # Equal specs are then one object, which Triton's cache finds quickly.
@dataclass(frozen=True, eq=False)
class Spec:
    """What a kernel is compiled for, beside the dtypes and the arguments that are None."""

    group: int  # Query heads for each key head.
    size: int
    value_size: int
    page_size: int
    alignment: int  # Divides every stride.
    modified: bool  # Scores are more than a positive multiple of q . k.
    precision: str
    rows_are_keys: bool
    rows: int
    columns: int
    fold: int  # Heads in a tile.
    spanning: bool
    split: bool
    tma: bool


def forward(inputs: Inputs, out: Tensor, lse: Tensor | None, max_scores: Tensor | None) -> None:
    """Fills the last three arguments."""
    tokens, heads, value_size = out.shape
    config = choose(inputs).forward
    sinks = None if inputs.sinks is None else inputs.sinks.float().contiguous()
    parts = _count_parts(inputs, config) if config.programs else 1
    if parts == 1:
        _run(forward_kernel, inputs, config, (*inputs[:3], out), (lse, max_scores, sinks))
        return

    part_out = out.new_empty((parts * tokens, heads, value_size), dtype=torch.float32)
    part_lse = part_out.new_empty((parts * tokens, heads))
    part_max_scores = None if max_scores is None else torch.empty_like(part_lse)
    arrays = part_lse, part_max_scores, sinks
    _run(forward_kernel, inputs, config, (*inputs[:3], part_out), arrays, parts)
    merge_kernel[(tokens * heads,)](
        part_out, part_lse, part_max_scores, _strided(out), lse, max_scores, heads, parts,
        _MOST_PARTS, value_size, num_warps=2,
    )  # fmt: skip


def backward(
    inputs: Inputs,
    incoming: Incoming,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_bias: Tensor | None,
) -> None:
    """Fills the last four arguments. `grad_bias` has a column for each head."""
    grad_out, grad_lse, out, lse = incoming
    plan, summary = choose(inputs), lse.new_empty((lse.shape[1], lse.shape[0], 4))
    arrays = lse.contiguous(), None if grad_lse is None else grad_lse.contiguous(), summary
    operands = *inputs[:3], out, grad_out, grad_q
    _run(query_gradient_kernel, inputs, plan.query_gradient, operands, arrays)
    operands = *inputs[:3], grad_out, grad_k, grad_v
    _run(key_gradient_kernel, inputs, plan.key_gradient, operands, (grad_bias, summary))


def _run(
    kernel: Any,
    inputs: Inputs,
    config: Config,
    operands: tuple[Tensor, ...],
    arrays: tuple[Tensor | None, ...],
    parts: int = 1,
) -> None:
    """Launches a kernel whose first arguments are (tokens, heads, size) operands, then arrays."""
    (q_size, heads, size), (_, key_heads, value_size) = inputs.q.shape, inputs.v.shape
    k_size, sequences = inputs.key_count, inputs.q_offsets.shape[0] - 1
    rows_are_keys = kernel is key_gradient_kernel

    arguments: list[Any] = [_strided(x) for x in operands]
    alignment = math.gcd(8, *[stride for x in arguments for stride in x[1:]])
    streamed = (0, 3) if rows_are_keys else (1, 2)  # The operands that the kernel loops over.
    tma = config.tma and inputs.page_table is None and alignment == 8
    tma = tma and all(_suits_tma(arguments[i]) for i in streamed)
    for i in streamed:
        if tma:
            arguments[i] = _descriptor(arguments[i], config.columns)
        elif inputs.page_table is not None:
            last_page = len(inputs.k) // inputs.page_size - 1
            arguments[i] = Paged(arguments[i], inputs.page_table.clamp(0, last_page))

    group, fold = heads // key_heads, _fold(inputs, config)
    scoring = _scoring(inputs)
    modified = scoring.scale <= 0 or scoring[1:4] != (None, None, None)
    # One TF32 product would keep only 10 bits of float32. Other dtypes ignore this.
    precision = "tf32x3" if inputs.q.dtype is torch.float32 else "tf32"
    spec = Spec(
        group, size, value_size, inputs.page_size, alignment, modified, precision, rows_are_keys,
        config.rows, config.columns, fold, config.spanning, parts > 1, tma,
    )  # fmt: skip

    tokens, head_slots = (k_size, key_heads) if rows_are_keys else (q_size, heads // fold)
    slots = tokens // (config.rows // fold) + (1 if config.spanning else sequences)
    slots += -slots % NEIGHBOURS.value
    # Options need more registers than a cap leaves, and would spill.
    registers = None if modified or inputs.options.dropout_p else config.registers
    lengths = None if inputs.k_lengths is None else inputs.k_lengths.contiguous()
    options = inputs.options
    kernel[(slots * head_slots, parts)](
        *arguments, *arrays, inputs.q_offsets.contiguous(), inputs.k_offsets.contiguous(), lengths,
        q_size, k_size, sequences, heads,
        _reach(options.left), _reach(options.right), int(options.bottom_right), scoring, spec,
        num_warps=config.warps, num_stages=config.stages, maxnreg=registers,
    )  # fmt: skip


def _fold(inputs: Inputs, config: Config) -> int:
    """How many query heads share a tile. With a key bias each would need a load of its own."""
    group = inputs.q.shape[1] // inputs.k.shape[1]
    return group if config.fold and group <= config.rows and inputs.key_bias is None else 1


def _count_parts(inputs: Inputs, config: Config) -> int:
    """How many programs share the keys of a sequence, judging by the room that they have."""
    sequences = inputs.q_offsets.shape[0] - 1
    programs = sequences * inputs.q.shape[1] // _fold(inputs, config)
    most = min(_MOST_PARTS, inputs.key_count // (sequences * _LEAST_PART))
    return max(1, min(most, config.programs // programs))


def _scoring(inputs: Inputs) -> Scoring:
    slopes = bias = dropout = None
    if inputs.alibi_slopes is not None:
        slopes = _matrix(inputs.alibi_slopes, inputs.q_offsets.shape[0] - 1, inputs.q.shape[1])
    if inputs.key_bias is not None:
        bias = _matrix(inputs.key_bias, inputs.key_count, inputs.q.shape[1])
    if p := inputs.options.dropout_p:
        threshold = min(int(p * 2**32), 2**32 - 1)
        dropout = Dropout(inputs.seed, threshold, 1 / (1 - p) if p < 1 else 0.0)
    softcap = float(inputs.options.softcap) or None
    return Scoring(float(inputs.score_scale), softcap, slopes, bias, dropout)


def _matrix(tensor: Tensor, rows: int, heads: int) -> Matrix:
    tensor = tensor.float().expand(rows, heads)
    return Matrix(tensor, *tensor.stride())


def _reach(side: int) -> int:
    return MOST_TOKENS if side < 0 else min(side, MOST_TOKENS)


def _strided(tensor: Tensor) -> Strided:
    token_stride, head_stride, last_stride = tensor.stride()
    if last_stride != 1 and not tensor.is_contiguous() and tensor.shape[2] > 1:
        return _strided(tensor.contiguous())
    return Strided(tensor, token_stride, head_stride)


def _suits_tma(operand: Strided) -> bool:
    tensor, *strides = operand
    return tensor.numel() > 0 and tensor.data_ptr() % 16 == 0 and 0 not in strides


def _descriptor(operand: Strided, columns: int) -> TensorDescriptor:
    """Describes `tensor[i + j, head]` at [i, j, head], so that a negative j reads nothing."""
    tensor, token_stride, head_stride = operand
    tokens, heads, size = tensor.shape
    shape, strides = [tokens, tokens, heads, size], [token_stride, token_stride, head_stride, 1]
    return TensorDescriptor(tensor, shape, strides, [1, columns, 1, padded.fn(size)])
