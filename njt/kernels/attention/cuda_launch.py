"""What all three of PyTorch's varlen kernels need around them.

That is to align and pad the operands, and to write the rows that a kernel may leave unwritten. The
caller is trusted to name a kernel that suits the options.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.kernels.attention.cuda_adapters import ADAPTERS, Launch, Triple
from njt.kernels.attention.inputs import Incoming
from njt.kernels.common.host_lengths import host_lengths_of
from njt.kernels.common.indices import lengths_of, segment_ids
from njt.kernels.common.streams import is_capturing

MAX_ROWS = 2**31 - 1  # the kernels take int32 offsets

_ALIGNMENT = 16  # bytes
_FARTHEST = 2**30  # the kernels add a window's reach to a position in 32 bits
# Sequences x heads x longest length. Flash launches blocks for all of them, and the efficient
# kernel's backward allocates for all. Beyond this, a read-back of the longest length is cheaper.
_MOST_SLOTS = 1 << 23
_MOST_EFFICIENT_SLOTS = 1 << 20


def padded_head_sizes(kernel: str, dtype: torch.dtype, size: int, v_size: int) -> tuple[int, int]:
    """The sizes of keys and values that `kernel` is given, once zeros are appended."""
    step = _ALIGNMENT // dtype.itemsize
    size, v_size = (max(step, -(-n // step) * step) for n in (size, v_size))
    return (size, v_size) if kernel == "efficient" else (max(size, v_size),) * 2


def is_vacuous(q: Tensor, k: Tensor, launch: Launch) -> bool:
    """Whether no query sees a key. The kernels refuse that."""
    return not (q.shape[0] and q.shape[1] and k.shape[0] and launch.max_k)


def forward(q: Tensor, k: Tensor, v: Tensor, launch: Launch) -> Triple:
    """The output, the (heads, rows) lse, which is +inf for a row with no key, and the RNG state."""
    ready, want_lse = _prepared(q, k, launch), launch.options.want_lse
    size, v_size = padded_head_sizes(ready.kernel, q.dtype, q.shape[2], v.shape[2])
    out, lse, state = ADAPTERS[ready.kernel].forward(
        aligned(q, size), aligned(k, size), aligned(v, v_size), ready
    )
    lse = lse.contiguous().detach() if want_lse else lse.new_empty((q.shape[1], 0))
    if launch.unpaired and ready.kernel != "flash":  # only flash says what it writes for such rows
        key_counts = lengths_of(launch.k_offsets) if launch.k_lengths is None else launch.k_lengths
        keyless = _rows_without(key_counts, launch.q_offsets, q.shape[0])
        out.masked_fill_(keyless, 0)
        if want_lse:
            lse.masked_fill_(keyless[:, 0, 0], math.inf)
    return _trimmed(out, v.shape[2]), lse, state


def backward(
    q: Tensor, k: Tensor, v: Tensor, incoming: Incoming, state: Tensor, launch: Launch
) -> Triple:
    ready = _prepared(q, k, launch)
    size, v_size = padded_head_sizes(ready.kernel, q.dtype, q.shape[2], v.shape[2])
    operands = aligned(q, size), aligned(k, size), aligned(v, v_size)
    grad, out = (aligned(t.contiguous(), v_size) for t in (incoming.grad_out, incoming.out))
    lse, run = incoming.lse.contiguous(), ADAPTERS[ready.kernel].backward
    dq, dk, dv = run(grad, *operands, out, lse, state, ready)
    if incoming.grad_lse is not None:
        carrier, factor = _carrier(incoming.grad_lse, q.dtype, v_size)
        ones, zeros = v.new_ones(operands[2].shape), torch.zeros_like(out)
        undropped = ready._replace(options=ready.options._replace(dropout_p=0.0))
        more = run(carrier, *operands[:2], ones, zeros, lse, state, undropped)
        dq, dk = ((own + part.float() * factor).to(q.dtype) for own, part in zip((dq, dk), more))
    if launch.unpaired:
        q_offsets, k_offsets = launch.q_offsets, launch.k_offsets
        dq.masked_fill_(_rows_without(lengths_of(k_offsets), q_offsets, q.shape[0]), 0)
        unseen = _rows_without(lengths_of(q_offsets), k_offsets, k.shape[0])
        dk.masked_fill_(unseen, 0)
        dv.masked_fill_(unseen, 0)
    return _trimmed(dq, q.shape[2]), _trimmed(dk, k.shape[2]), _trimmed(dv, v.shape[2])


def _carrier(grad_lse: Tensor, dtype: torch.dtype, size: int) -> tuple[Tensor, Tensor]:
    """A gradient for the output that stands for that of lse, and the factor that it lacks.

    The kernels form dscores = p * (grad . v - grad . out), and lse needs p * grad_lse. So they are
    run again with values of one and an output of zero. The factor keeps float16 in range, and a
    second feature holds what the first one rounds away.
    """
    largest = grad_lse.nan_to_num(0, 0, 0).abs().amax()
    factor = largest.clamp(min=2.0**-100).log2().floor().exp2()
    scaled = grad_lse.mT / factor
    rounded = scaled.to(dtype)
    parts = torch.stack([rounded, (scaled - rounded).nan_to_num(0, 0, 0).to(dtype)], 2)
    return F.pad(parts, (0, size - 2)).contiguous(), factor


def _prepared(q: Tensor, k: Tensor, launch: Launch) -> Launch:
    """Makes the indices int32, and fits the kernel and longest lengths to what the host knows."""
    if max(q.shape[0], k.shape[0]) > MAX_ROWS:
        raise RuntimeError(
            f"PyTorch's attention kernels take at most {MAX_ROWS} rows, got {q.shape[0]} queries "
            f"and {k.shape[0]} keys"
        )
    queries, keys = host_lengths_of(launch.q_offsets), host_lengths_of(launch.k_offsets)
    kernel, _, spare = launch.kernel.partition(" or ")
    if spare and any(side is None or side.may_have_empty for side in (queries, keys)):
        kernel = spare
    most_slots = _MOST_EFFICIENT_SLOTS if kernel == "efficient" else _MOST_SLOTS
    max_q, max_k = (
        _longest(offsets, bound, len(rows), most_slots // q.shape[1])
        for offsets, bound, rows in (
            (launch.q_offsets, launch.max_q, q),
            (launch.k_offsets, launch.max_k, k),
        )
    )
    left, right = (min(side, _FARTHEST) for side in (launch.options.left, launch.options.right))
    return launch._replace(
        kernel=kernel,
        q_offsets=launch.q_offsets.int().contiguous(),
        k_offsets=launch.k_offsets.int().contiguous(),
        k_lengths=None if launch.k_lengths is None else launch.k_lengths.int().contiguous(),
        page_table=None if launch.page_table is None else launch.page_table.int().contiguous(),
        max_q=max_q,
        max_k=max_k,
        options=launch.options._replace(left=left, right=right),
    )


def _longest(offsets: Tensor, bound: int, rows: int, most_slots: int) -> int:
    """A tighter `bound`. A graph that made the lengths itself knows only the total, `rows`."""
    known = host_lengths_of(offsets)
    if known is not None:
        return min(bound, known.max_length_bound)
    is_wasteful = bound >= rows and (len(offsets) - 1) * bound > most_slots
    if is_wasteful and not is_capturing(offsets.device):
        return min(bound, int(offsets.diff().max()))
    return bound


def has_aligned_layout(tensor: Tensor) -> bool:
    """Whether `aligned` leaves it in place, if its storage is aligned. A graph can ask this."""
    row, head, feature = tensor.stride()
    step = _ALIGNMENT // tensor.element_size()
    if feature != 1 or row == 0 or head == 0:
        return False
    return all(place % step == 0 for place in (row, head, tensor.storage_offset()))


def aligned(tensor: Tensor, size: int) -> Tensor:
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
