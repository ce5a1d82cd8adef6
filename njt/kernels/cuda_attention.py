"""`torch.ops.njt.cuda_attention` and its backward: PyTorch's varlen kernels, made safe to compile.

PyTorch's own derivative formulas drop arguments, and some of its kernels have no fake. These ops
also do what all three kernels need: align and pad the operands, and write the rows that a kernel
may leave unwritten. They trust the caller to name a kernel that suits the options.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from njt._torch import is_traced
from njt.kernels._indices import lengths_of, segment_ids
from njt.kernels.cuda_adapters import ADAPTERS, Launch, Triple

MAX_ROWS = 2**31 - 1  # the kernels take int32 offsets

_ALIGNMENT = 16  # bytes
_OPTIONS = (
    "SymInt max_q, SymInt max_k, str kernel, float scale, int left, int right, float dropout_p, "
    "bool unpaired"
)

_library = torch.library.Library("njt", "FRAGMENT")
_library.define(
    "cuda_attention(Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets, "
    f"Tensor? k_lengths, Tensor? nonce, {_OPTIONS}, bool want_lse) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded),
)
_library.define(
    "cuda_attention_backward(Tensor grad, Tensor? grad_lse, Tensor q, Tensor k, Tensor v, "
    "Tensor out, Tensor lse, Tensor state, Tensor q_offsets, Tensor k_offsets, "
    f"{_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_forward_op = torch.ops.njt.cuda_attention.default
_backward_op = torch.ops.njt.cuda_attention_backward.default


def cuda_attention(
    kernel: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    max_q: int,
    max_k: int,
    *,
    k_lengths: Tensor | None = None,
    scale: float,
    window: tuple[int, int] = (-1, -1),
    dropout_p: float = 0.0,
    unpaired: bool = True,
    want_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Attention on packed (rows, heads, size) tensors: the output and the (rows, heads) lse.

    Args:
        kernel: "flash", whose window lies about the bottom-right diagonal, or "efficient" or
            "cudnn", where it lies about the top-left one. With "A or B", B runs unless the
            offsets are known to describe no empty sequence.
        max_q, max_k: Upper bounds on the lengths.
        k_lengths: The lengths of keys that have gaps. There is no backward with them.
        unpaired: Whether a sequence may have queries and no keys, or the reverse.
    """
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    options = max_q, max_k, kernel, scale, *window, dropout_p, unpaired, want_lse or trains
    # The compiler merges equal calls, which would share a dropout mask, unless an input is random.
    nonce = torch.rand((), device=q.device) if dropout_p and is_traced(q) else None
    out, lse, _ = _forward_op(q, k, v, q_offsets, k_offsets, k_lengths, nonce, *options)
    return out, lse.masked_fill(lse == math.inf, -math.inf).mT if want_lse else None


def padded_head_sizes(kernel: str, dtype: torch.dtype, size: int, v_size: int) -> tuple[int, int]:
    """The sizes of keys and values that `kernel` is given, once zeros are appended."""
    step = _ALIGNMENT // dtype.itemsize
    size, v_size = (max(step, -(-n // step) * step) for n in (size, v_size))
    return (size, v_size) if kernel == "efficient" else (max(size, v_size),) * 2


def _aligned(tensor: Tensor, size: int) -> Tensor:
    """`tensor` with `size` features, which are adjacent and start on a 16-byte boundary."""
    if tensor.shape[2] != size:
        return F.pad(tensor, (0, size - tensor.shape[2])).contiguous()
    row, head, feature = tensor.stride()
    misfit = tensor.data_ptr() | (row | head) * tensor.element_size()
    if feature == 1 and row and head and not misfit % _ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _trimmed(tensor: Tensor, size: int) -> Tensor:
    """A contiguous result with `size` features. Autograd must not take it for a view."""
    if tensor.shape[2] != size:
        return tensor[..., :size].clone(memory_format=torch.contiguous_format)
    return tensor.contiguous().detach()


def _rows_without(partner_lengths: Tensor, offsets: Tensor, total: int) -> Tensor:
    """A (total, 1, 1) mask of the rows whose sequence is empty on the other side."""
    return (partner_lengths == 0)[segment_ids(offsets.long(), total), None, None]


def _structure_of(offsets: Tensor) -> Any:
    """What the host knows of offsets that were handed to a compiled graph, which knows nothing."""
    return getattr(offsets, "_njt_structure", None)


def _longest(offsets: Tensor, bound: int) -> int:
    structure = _structure_of(offsets)
    return bound if structure is None else min(bound, structure.max_length_bound)


def _resolve(kernel: str, *offsets: Tensor) -> str:
    first, _, spare = kernel.partition(" or ")
    if spare and any(s is None or s.may_have_empty for s in map(_structure_of, offsets)):
        return spare
    return first


def _launch(
    q: Tensor,
    k: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    k_lengths: Tensor | None,
    max_q: int,
    max_k: int,
    *options: Any,
) -> Launch:
    if max(q.shape[0], k.shape[0]) > MAX_ROWS:
        raise RuntimeError(
            f"PyTorch's attention kernels take at most {MAX_ROWS} rows, got {q.shape[0]} queries "
            f"and {k.shape[0]} keys"
        )
    return Launch(
        q_offsets.int().contiguous(),
        k_offsets.int().contiguous(),
        None if k_lengths is None else k_lengths.int().contiguous(),
        _longest(q_offsets, max_q),
        _longest(k_offsets, max_k),
        *options,
    )


def _is_vacuous(q: Tensor, k: Tensor, max_k: int) -> bool:
    return not (q.shape[0] and q.shape[1] and k.shape[0] and max_k)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Triple:
    *_, dropout_p, _, want_lse = rest
    rows, heads = q.shape[:2]
    return (
        q.new_empty((rows, heads, v.shape[2])),
        q.new_empty((heads, rows if want_lse else 0), dtype=torch.float32),
        q.new_empty(2 if dropout_p else 0, dtype=torch.int64),
    )


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    k_lengths: Tensor | None,
    nonce: Tensor | None,
    max_q: int,
    max_k: int,
    kernel: str,
    scale: float,
    left: int,
    right: int,
    dropout_p: float,
    unpaired: bool,
    want_lse: bool,
) -> Triple:
    if _is_vacuous(q, k, max_k):
        out, lse, state = _fake_forward(q, k, v, dropout_p, unpaired, want_lse)
        return out.zero_(), lse.fill_(math.inf), state.zero_()
    kernel = _resolve(kernel, q_offsets, k_offsets)
    options = max_q, max_k, scale, left, right, dropout_p
    launch = _launch(q, k, q_offsets, k_offsets, k_lengths, *options)
    size, v_size = padded_head_sizes(kernel, q.dtype, q.shape[2], v.shape[2])
    out, lse, state = ADAPTERS[kernel].forward(
        _aligned(q, size), _aligned(k, size), _aligned(v, v_size), launch, want_lse
    )
    lse = lse.contiguous().detach() if want_lse else lse.new_empty((q.shape[1], 0))
    if unpaired and kernel != "flash":  # only flash says what it writes for a row with no keys
        key_counts = lengths_of(k_offsets) if k_lengths is None else k_lengths
        keyless = _rows_without(key_counts, q_offsets, q.shape[0])
        out.masked_fill_(keyless, 0)
        if want_lse:
            lse.masked_fill_(keyless[:, 0, 0], math.inf)
    return _trimmed(out, v.shape[2]), lse, state


def _fake_backward(
    grad: Tensor, grad_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> Triple:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _backward(
    grad: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    state: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    max_q: int,
    max_k: int,
    kernel: str,
    scale: float,
    left: int,
    right: int,
    dropout_p: float,
    unpaired: bool,
) -> Triple:
    if _is_vacuous(q, k, max_k):
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    kernel = _resolve(kernel, q_offsets, k_offsets)
    options = max_q, max_k, scale, left, right, dropout_p
    launch = _launch(q, k, q_offsets, k_offsets, None, *options)
    size, v_size = padded_head_sizes(kernel, q.dtype, q.shape[2], v.shape[2])
    operands = _aligned(q, size), _aligned(k, size), _aligned(v, v_size)
    grad, out = (_aligned(tensor.contiguous(), v_size) for tensor in (grad, out))
    lse = lse.contiguous()
    run = ADAPTERS[kernel].backward
    dq, dk, dv = run(grad, *operands, out, lse, state, launch)
    if grad_lse is not None:
        # The kernels form dscores = p * (grad . v - grad . out), and lse needs p * grad_lse.
        # So they are run again with grad_lse in one feature, values of one and an output of zero.
        carrier = F.pad(grad_lse.mT.to(q.dtype)[..., None], (0, v_size - 1)).contiguous()
        ones, zeros = v.new_ones(operands[2].shape), torch.zeros_like(out)
        more = run(carrier, *operands[:2], ones, zeros, lse, state, launch._replace(dropout_p=0.0))
        dq, dk = dq + more[0], dk + more[1]
    if unpaired:
        dq.masked_fill_(_rows_without(lengths_of(k_offsets), q_offsets, q.shape[0]), 0)
        unseen = _rows_without(lengths_of(q_offsets), k_offsets, k.shape[0])
        dk.masked_fill_(unseen, 0)
        dv.masked_fill_(unseen, 0)
    return _trimmed(dq, q.shape[2]), _trimmed(dk, k.shape[2]), _trimmed(dv, v.shape[2])


def _save(ctx: Any, inputs: tuple, output: Triple) -> None:
    q, k, v, q_offsets, k_offsets, k_lengths, _, *ctx.options, want_lse = inputs
    if k_lengths is not None or not want_lse:
        raise RuntimeError("cuda_attention: backward needs want_lse, and keys without gaps")
    ctx.save_for_backward(q, k, v, *output, q_offsets, k_offsets)
    ctx.set_materialize_grads(False)


@once_differentiable
def _differentiate(
    ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    grad = torch.zeros_like(saved[3]) if grad is None else grad
    return *_backward_op(grad, grad_lse, *saved, *ctx.options), *[None] * 13


_library.impl("cuda_attention", _forward, "CompositeExplicitAutograd")
_library.impl("cuda_attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(_forward_op, _fake_forward, lib=_library)
torch.library.register_fake(_backward_op, _fake_backward, lib=_library)
torch.library.register_autograd(_forward_op, _differentiate, setup_context=_save, lib=_library)
