"""Attention that many layers call alike. The choice and the checks are made once, for the first.

A model spends as long on those as on a small kernel. The functions here take `(1, H, total, D)`
operands of the shapes, dtypes and classes of that first call, and give `(1, total, H, D)`.
"""

from collections.abc import Callable

from torch import Tensor

from njt._torch.attention import flash_attention_forward
from njt._torch.dispatch import reaches_kernel_unchanged
from njt.attention.backends import flash
from njt.attention.backends.own import native
from njt.attention.call import Call
from njt.attention.choice import backend_for
from njt.attention.facts import trains
from njt.kernels.attention import cpu
from njt.kernels.attention.cuda_launch import aligned, padded_head_sizes

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def rows_first(x: Tensor) -> Tensor:
    return x.squeeze(0).transpose(0, 1)


def first_of_many(call: Call) -> tuple[Tensor, Attend]:
    """The result of self-attention with no empty sequence, and the function for later layers."""
    backend, (q, k, v, ragged, _, options, *_) = backend_for(call), call
    sinks = call.sinks

    def by_the_backend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        again = Call(
            rows_first(q), rows_first(k), rows_first(v), ragged, ragged, options, sinks=sinks
        )
        return backend.run(again)[0].unsqueeze(0).contiguous()

    result, sizes = backend.run(call)[0].unsqueeze(0).contiguous(), (q.shape[2], v.shape[2])
    if sinks is not None or not reaches_kernel_unchanged((q, k, v)):
        return result, by_the_backend
    if backend is native and not (trains(call) or options.dropout_p):
        return result, cpu.heads_first(result, ragged.offsets, options, sizes[0])
    has_a_window = options.left >= 0 or options.right > 0
    if (
        backend is flash
        and not has_a_window
        and padded_head_sizes("flash", k.dtype, *sizes) == sizes
    ):
        return result, _flash(call)
    return result, by_the_backend


def _flash(call: Call) -> Attend:
    """With so few options PyTorch's own derivative is right, and it runs no Python."""
    ragged, options, size = call.queries, call.options, call.q.shape[2]
    lengths = ragged.offsets32, ragged.offsets32, ragged.max_length, ragged.max_length
    rest = *lengths, options.dropout_p, options.right == 0, False
    scale = options.scale_for(size)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (aligned(rows_first(x), size) for x in (q, k, v))
        return flash_attention_forward(q, k, v, *rest, scale=scale)[0].unsqueeze(0)

    return attend
