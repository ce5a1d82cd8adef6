"""Matrix products with one matrix, or one pair of operands, for each sequence.

G is an axis of independent groups, such as heads. A result with two ragged dims is (G, cells):
each sequence's (Lq, Lk) block in row-major order, one block after another.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from njt.kernels.common.checks import sequence_count
from njt.kernels.common.sizes import require
from njt.kernels.common.triton_switch import late_kernel
from njt.kernels.common.vmap import mapped_to, refuse_mapped_offsets
from njt.kernels.define import TensorSpec, define_op
from njt.kernels.products import cpu, cuda, export, reference


def segment_matmul(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    """Each sequence times its own matrix: (T, G, K), (B, G, K, N) -> (T, G, N)."""
    return _matmul(x, w, offsets)


def segment_contract(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """`a.mT @ b` for each sequence: (T, G, M), (T, G, N) -> (B, G, M, N)."""
    return _contract(a, b, offsets)


def pair_product(
    a: Tensor, b: Tensor, row_offsets: Tensor, col_offsets: Tensor, cells: int
) -> Tensor:
    """`a @ b.mT` for each sequence: (Tq, G, K), (Tk, G, K) -> (G, cells)."""
    return _pair_product(a, b, row_offsets, col_offsets, cells)


def pair_apply(
    p: Tensor,
    x: Tensor,
    row_offsets: Tensor,
    col_offsets: Tensor,
    out_rows: int,
    transpose: bool = False,
) -> Tensor:
    """`p @ x` for each sequence: (G, cells), (Tk, G, N) -> (Tq, G, N).

    With `transpose` it is `p.mT @ x`: (G, cells), (Tq, G, N) -> (Tk, G, N).
    """
    return _pair_apply(p, x, row_offsets, col_offsets, out_rows, transpose)


def _sizes(name: str, count: int, *operands: tuple[Tensor, str]) -> dict[str, int]:
    """The size of each letter in the operands' patterns. B is `count`, and dtypes must agree."""

    def message() -> str:
        wanted = " and ".join(f"({', '.join(pattern)})" for _, pattern in operands)
        got = " and ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor, _ in operands)
        return f"{name}: expected {wanted} of one dtype for {count} sequences, got {got}"

    sizes = {"B": count}
    for tensor, pattern in operands:
        require(tensor.ndim == len(pattern) and tensor.dtype is operands[0][0].dtype, message)
        for letter, size in zip(pattern, tensor.shape):
            require(sizes.setdefault(letter, size) == size, message)
    return sizes


def _pair_count(name: str, row_offsets: Tensor, col_offsets: Tensor) -> int:
    rows, cols = sequence_count(name, row_offsets), sequence_count(name, col_offsets)
    require(rows == cols, lambda: f"{name}: got {rows} sequences of rows and {cols} of columns")
    return rows


def _save_operands(ctx: Any, inputs: tuple, output: Tensor) -> None:
    """Each operand is needed only for the gradient of the other."""
    first, second, *rest = inputs
    ctx.shapes = first.shape, second.shape
    ctx.transpose = rest[-1] is True
    ctx.save_for_backward(
        first if ctx.needs_input_grad[1] else None,
        second if ctx.needs_input_grad[0] else None,
        *(arg for arg in rest if isinstance(arg, Tensor)),
    )


def _vmap_as_groups(*axes: int) -> Callable[..., tuple[Tensor, int]]:
    """A vmap rule that folds the mapped dim into G, given G's axis in the operands and result."""

    def rule(op: Callable[..., Tensor], size: int, dims: tuple, *args: Any) -> tuple[Tensor, int]:
        refuse_mapped_offsets(*dims[2:])
        first, second = (mapped_to(axes[i], size, args[i], dims[i]) for i in range(2))
        groups = first.shape[axes[0] + 1]
        result = op(
            first.flatten(axes[0], axes[0] + 1), second.flatten(axes[1], axes[1] + 1), *args[2:]
        )
        return result.unflatten(axes[2], (size, groups)), axes[2]

    return rule


def _matmul_meta(x: Tensor, w: Tensor, offsets: Tensor) -> TensorSpec:
    count = sequence_count("segment_matmul", offsets)
    sizes = _sizes("segment_matmul", count, (x, "TGK"), (w, "BGKN"))
    return (sizes["T"], sizes["G"], sizes["N"]), x.dtype


def _matmul_flops(first: Tensor, second: Tensor, *rest: Any) -> int:
    """Serves `segment_contract` and `pair_apply` too: each element meets a row of `second`."""
    return 2 * first.numel() * second.shape[-1]


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, w, offsets = ctx.saved_tensors
    for_x = None if w is None else _matmul(grad, w.mH, offsets)
    for_w = None if x is None else _contract(x.conj(), grad, offsets)
    return for_x, for_w, None


_matmul = define_op(
    "segment_matmul(Tensor x, Tensor w, Tensor offsets) -> Tensor",
    meta=_matmul_meta,
    reference=reference.matmul,
    kernels={"cpu": cpu.product("segment_matmul", 1), "cuda": cuda.matmul},
    triton=late_kernel("product", "products.triton.matmul"),
    decomposition=export.matmul,
    flops=_matmul_flops,
    vmap=_vmap_as_groups(1, 1, 1),
    save=_save_operands,
    backward=_matmul_backward,
)


def _contract_meta(a: Tensor, b: Tensor, offsets: Tensor) -> TensorSpec:
    count = sequence_count("segment_contract", offsets)
    sizes = _sizes("segment_contract", count, (a, "TGM"), (b, "TGN"))
    return (count, sizes["G"], sizes["M"], sizes["N"]), a.dtype


def _contract_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, offsets = ctx.saved_tensors
    for_a = None if b is None else _matmul(b.conj(), grad.mT, offsets)
    for_b = None if a is None else _matmul(a.conj(), grad, offsets)
    return for_a, for_b, None


_contract = define_op(
    "segment_contract(Tensor a, Tensor b, Tensor offsets) -> Tensor",
    meta=_contract_meta,
    reference=reference.contract,
    kernels={"cpu": cpu.product("segment_contract", 1), "cuda": cuda.contract},
    triton=late_kernel("product", "products.triton.contract"),
    decomposition=export.contract,
    flops=_matmul_flops,
    vmap=_vmap_as_groups(1, 1, 1),
    save=_save_operands,
    backward=_contract_backward,
)


def _pair_product_meta(
    a: Tensor, b: Tensor, row_offsets: Tensor, col_offsets: Tensor, cells: int
) -> TensorSpec:
    count = _pair_count("pair_product", row_offsets, col_offsets)
    return (_sizes("pair_product", count, (a, "QGK"), (b, "TGK"))["G"], cells), a.dtype


def _pair_product_flops(
    a: Tensor, b: Tensor, row_offsets: Tensor, col_offsets: Tensor, cells: int
) -> int:
    return 2 * a.shape[1] * cells * a.shape[2]


def _pair_product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, rows, cols = ctx.saved_tensors
    a_shape, b_shape = ctx.shapes
    for_a = None if b is None else _pair_apply(grad, b.conj(), rows, cols, a_shape[0], False)
    for_b = None if a is None else _pair_apply(grad, a.conj(), rows, cols, b_shape[0], True)
    return for_a, for_b, None, None, None


_pair_product = define_op(
    "pair_product(Tensor a, Tensor b, Tensor row_offsets, Tensor col_offsets, SymInt cells)"
    " -> Tensor",
    meta=_pair_product_meta,
    reference=reference.pair_product,
    kernels={"cpu": cpu.product("pair_product", 2), "cuda": cuda.pair_product},
    triton=late_kernel("product", "products.triton.pair_product"),
    decomposition=export.pair_product,
    flops=_pair_product_flops,
    vmap=_vmap_as_groups(1, 1, 0),
    save=_save_operands,
    backward=_pair_product_backward,
)


def _pair_apply_meta(
    p: Tensor, x: Tensor, row_offsets: Tensor, col_offsets: Tensor, out_rows: int, transpose: bool
) -> TensorSpec:
    count = _pair_count("pair_apply", row_offsets, col_offsets)
    sizes = _sizes("pair_apply", count, (p, "GC"), (x, "TGN"))
    return (out_rows, sizes["G"], sizes["N"]), x.dtype


def _pair_apply_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    p, x, rows, cols = ctx.saved_tensors
    p_shape, x_shape = ctx.shapes
    for_p = for_x = None
    if x is not None:
        left, right = (x.conj(), grad) if ctx.transpose else (grad, x.conj())
        for_p = _pair_product(left, right, rows, cols, p_shape[1])
    if p is not None:
        for_x = _pair_apply(p.conj(), grad, rows, cols, x_shape[0], not ctx.transpose)
    return for_p, for_x, None, None, None, None


_pair_apply = define_op(
    "pair_apply(Tensor p, Tensor x, Tensor row_offsets, Tensor col_offsets, SymInt out_rows,"
    " bool transpose) -> Tensor",
    meta=_pair_apply_meta,
    reference=reference.pair_apply,
    kernels={"cpu": cpu.product("pair_apply", 2, flags=1), "cuda": cuda.pair_apply},
    triton=late_kernel("product", "products.triton.pair_apply"),
    decomposition=export.pair_apply,
    flops=_matmul_flops,
    vmap=_vmap_as_groups(0, 1, 1),
    save=_save_operands,
    backward=_pair_apply_backward,
)
