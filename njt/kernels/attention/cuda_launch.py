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
from njt.kernels.host_lengths import host_lengths_of
from njt.kernels.indices import lengths_of, segment_ids

MAX_ROWS = 2**31 - 1  # the kernels take int32 offsets

_ALIGNMENT = 16  # bytes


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
        _aligned(q, size), _aligned(k, size), _aligned(v, v_size), ready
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
    operands = _aligned(q, size), _aligned(k, size), _aligned(v, v_size)
    grad, out = (_aligned(t.contiguous(), v_size) for t in (incoming.grad_out, incoming.out))
    lse, run = incoming.lse.contiguous(), ADAPTERS[ready.kernel].backward
    dq, dk, dv = run(grad, *operands, out, lse, state, ready)
    if incoming.grad_lse is not None:
        # The kernels form dscores = p * (grad . v - grad . out), and lse needs p * grad_lse.
        # So they are run again with grad_lse in one feature, values of one and an output of zero.
        carrier = F.pad(incoming.grad_lse.mT.to(q.dtype)[..., None], (0, v_size - 1)).contiguous()
        ones, zeros = v.new_ones(operands[2].shape), torch.zeros_like(out)
        undropped = ready._replace(options=ready.options._replace(dropout_p=0.0))
        more = run(carrier, *operands[:2], ones, zeros, lse, state, undropped)
        dq, dk = dq + more[0], dk + more[1]
    if launch.unpaired:
        q_offsets, k_offsets = launch.q_offsets, launch.k_offsets
        dq.masked_fill_(_rows_without(lengths_of(k_offsets), q_offsets, q.shape[0]), 0)
        unseen = _rows_without(lengths_of(q_offsets), k_offsets, k.shape[0])
        dk.masked_fill_(unseen, 0)
        dv.masked_fill_(unseen, 0)
    return _trimmed(dq, q.shape[2]), _trimmed(dk, k.shape[2]), _trimmed(dv, v.shape[2])


def _prepared(q: Tensor, k: Tensor, launch: Launch) -> Launch:
    """With int32 indices, and the kernel and longest lengths that suit what the host knows."""
    if max(q.shape[0], k.shape[0]) > MAX_ROWS:
        raise RuntimeError(
            f"PyTorch's attention kernels take at most {MAX_ROWS} rows, got {q.shape[0]} queries "
            f"and {k.shape[0]} keys"
        )
    queries, keys = host_lengths_of(launch.q_offsets), host_lengths_of(launch.k_offsets)
    kernel, _, spare = launch.kernel.partition(" or ")
    if spare and any(side is None or side.may_have_empty for side in (queries, keys)):
        kernel = spare
    return launch._replace(
        kernel=kernel,
        q_offsets=launch.q_offsets.int().contiguous(),
        k_offsets=launch.k_offsets.int().contiguous(),
        k_lengths=None if launch.k_lengths is None else launch.k_lengths.int().contiguous(),
        max_q=launch.max_q if queries is None else min(launch.max_q, queries.max_length_bound),
        max_k=launch.max_k if keys is None else min(launch.max_k, keys.max_length_bound),
    )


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
