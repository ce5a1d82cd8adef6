"""Attention that many layers call alike. The choice and the checks are made once, for the first.

A model spends as long on those as on a small kernel. The functions here take `(1, H, total, D)`
operands of the shapes, dtypes and classes of that first call, and give `(1, total, H, D)`.
"""

from collections.abc import Callable

from torch import Tensor

from njt._torch.attention import flash_attention_forward
from njt._torch.dispatch import reaches_kernel_unchanged
from njt.attention.backends import Backend, flash
from njt.attention.backends.own import native
from njt.attention.call import Call
from njt.attention.facts import trains
from njt.kernels.attention import cpu
from njt.kernels.attention.cuda_launch import aligned, padded_head_sizes

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def rows_first(x: Tensor) -> Tensor:
    return x.squeeze(0).transpose(0, 1)


def attend_once(call: Call, backend: Backend) -> Tensor:
    is_in_place = call.key_starts is None or backend.reads_gaps(call)
    return backend.run(call if is_in_place else call.without_gaps())[0].unsqueeze(0).contiguous()


def repeater(call: Call, backend: Backend) -> Attend:
    """For a call with no empty sequence, whose kind of operands `attend_once` has checked."""
    (q, k, v), rest, options = call[:3], call[3:], call.options
    sizes = q.shape[2], v.shape[2]

    def by_the_backend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend_once(Call(rows_first(q), rows_first(k), rows_first(v), *rest), backend)

    is_in_place = call.key_starts is None or backend.reads_gaps(call)
    if call.sinks is not None or not is_in_place or not reaches_kernel_unchanged((q, k, v)):
        return by_the_backend
    if backend is native and not (trains(call) or options.dropout_p):
        has_gaps = call.key_starts is not None
        keys = (call.key_starts, call.keys.lengths) if has_gaps else (call.keys.offsets, None)
        places = call.queries.offsets, *keys, call.page_table
        return cpu.heads_first(q, sizes[1], places, call.page_size, options)
    is_plain = options.left < 0 and options.right <= 0 and call.page_table is None
    if backend is flash and is_plain and padded_head_sizes("flash", k.dtype, *sizes) == sizes:
        return _flash(call)
    return by_the_backend


def _flash(call: Call) -> Attend:
    """Calls flash directly.

    With so few options PyTorch's derivative is right, and runs no Python.
    """
    queries, keys, options, size = call.queries, call.keys, call.options, call.q.shape[2]
    starts, used = keys.offsets32, None
    if call.key_starts is not None:  # such a call has no gradient
        starts, used = call.key_starts.int(), keys.lengths.int()
    lengths = queries.offsets32, starts, queries.max_length, keys.max_length
    rest = *lengths, options.dropout_p, options.right == 0, False
    scale = options.scale_for(size)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (aligned(rows_first(x), size) for x in (q, k, v))
        return flash_attention_forward(q, k, v, *rest, scale=scale, seqused_k=used)[0].unsqueeze(0)

    return attend
