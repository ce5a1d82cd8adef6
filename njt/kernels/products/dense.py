"""Products of many rows with one matrix, by the faster of the two libraries that PyTorch ships.

PyTorch gives float32 products to MKL, which leaves AVX-512 unused on AMD's processors. There oneDNN
is twice as fast. It reads the weight in place, so there is no copy that could go stale.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx

from njt._torch.autograd import any_requires_grad, bare_apply
from njt._torch.dispatch import reaches_kernel_unchanged
from njt._torch.tensors import onednn_linear
from njt.kernels.common.results import unviewed

_PROCESSOR = torch.cpu.get_capabilities()
ONEDNN_IS_FASTER = bool(
    str(_PROCESSOR.get("cpu_name")).startswith("AMD")
    and _PROCESSOR.get("avx512_f")
    and torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
)
# oneDNN builds a kernel for each new shape, in about half a millisecond. This many multiply-adds
# pay for that. With few rows, as in decoding, the shapes recur and a large weight is enough.
_LEAST_WORK = 1 << 25
_FEW_ROWS, _LARGE_WEIGHT = 64, 1 << 17
# A weight's gradient first needs the rows transposed, which a narrower product does not pay for.
_LEAST_WIDTH_TO_TRANSPOSE = 128


def pays_off(rows: int, weights: int) -> bool:
    """Whether oneDNN is the faster on `rows` rows and a matrix of `weights` elements."""
    is_large = rows * weights >= _LEAST_WORK or (0 < rows <= _FEW_ROWS and weights >= _LARGE_WEIGHT)
    return is_large and ONEDNN_IS_FASTER


def is_left_to_njt() -> bool:
    """Whether the user has not chosen how products run."""
    settings = torch.backends.mkldnn
    is_exact = settings.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    return is_exact and bool(settings.enabled) and not torch.is_autocast_enabled("cpu")


def _suits(x: Tensor, matrix: Tensor, bias: Tensor | None, inner_dim: int) -> bool:
    """Whatever the dense op would refuse is left to it."""
    if not (ONEDNN_IS_FASTER and type(x) is Tensor and x.is_cpu) or torch.compiler.is_compiling():
        return False
    if not isinstance(matrix, Tensor) or matrix.ndim != 2 or x.ndim < 2:
        return False
    operands = (x, matrix) if bias is None else (x, matrix, bias)
    if not reaches_kernel_unchanged(operands):
        return False
    width = x.shape[-1]
    if not (width and pays_off(x.numel() // width, matrix.numel())):
        return False
    return (
        width == matrix.shape[inner_dim]
        and (
            bias is None or (bias.shape == (matrix.shape[1 - inner_dim],) and bias.is_contiguous())
        )
        and all(t.dtype is torch.float32 and t.is_cpu and not t.is_nested for t in operands)
        and (matrix.is_contiguous() or matrix.T.is_contiguous())
        and is_left_to_njt()
    )


def _product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    if torch.is_grad_enabled() and any_requires_grad(rows, matrix, bias):
        result = _recorded(rows, matrix, bias)
    else:
        result = onednn_linear(rows, matrix.T, bias)
    return result if x.ndim == 2 else unviewed(result.view(*x.shape[:-1], -1))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if not _suits(input, weight, bias, 1):
        return F.linear(input, weight, bias)
    if bias is not None and input.ndim > 2 and not input.is_contiguous():
        return _product(input, weight.T, None) + bias  # in two steps, as the dense op
    return _product(input, weight.T, bias)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """`torch.matmul`."""
    return _product(input, other, None) if _suits(input, other, None, 0) else input @ other


def addmm(*args: Tensor, **options: object) -> Tensor:
    """`torch.addmm`, which GPT-2 calls in place of `F.linear`."""
    if (
        len(args) == 3
        and not options
        and _suits(args[1], args[2], args[0], 0)
        and args[1].ndim == 2
    ):
        return _product(args[1], args[2], args[0])
    return torch.addmm(*args, **options)  # type: ignore[call-overload]


class _Product(torch.autograd.Function):
    """It saves what `addmm` or `mm` does, in the same order, since a checkpoint may run both."""

    @staticmethod
    def forward(ctx: FunctionCtx, rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        for_rows, for_matrix, _ = ctx.needs_input_grad  # type: ignore[attr-defined]
        saved = rows if for_matrix else None, matrix if for_rows else None
        step = -1 if bias is None else 1
        ctx.form = step, matrix.is_contiguous()  # type: ignore[attr-defined]
        ctx.save_for_backward(*saved[::step])  # type: ignore[arg-type]
        return onednn_linear(rows, matrix.T, bias)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        step, is_row_major = ctx.form  # type: ignore[attr-defined]
        rows, matrix = ctx.saved_tensors[::step]  # type: ignore[attr-defined]
        of_rows = None if matrix is None else matmul(gradient, matrix.T)
        of_matrix = None
        if rows is not None:  # laid out as the matrix is, so that autograd need not copy it
            of_matrix = _over_rows(rows, gradient) if is_row_major else _over_rows(gradient, rows).T
        return of_rows, of_matrix, gradient.sum(0) if ctx.needs_input_grad[2] else None  # type: ignore[attr-defined]


def _over_rows(a: Tensor, b: Tensor) -> Tensor:
    is_wide = b.shape[1] >= _LEAST_WIDTH_TO_TRANSPOSE and a.numel() * b.shape[1] >= _LEAST_WORK
    return matmul(a.T, b) if is_wide else a.T @ b


_recorded = bare_apply(_Product)
