"""`svd`, `qr`, `inv`, `det` and the other functions of whole matrices."""

from typing import Any

from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor
from njt.ops.common.broadcasting import broadcast, common_layout
from njt.ops.common.fallback import run_per_sequence


@rule(
    "linalg_svd linalg_svdvals linalg_qr linalg_pinv linalg_matrix_rank linalg_inv linalg_det",
    "linalg_slogdet linalg_cholesky linalg_eigh linalg_eigvalsh linalg_matrix_exp",
    "linalg_matrix_power inverse det logdet slogdet pinverse matrix_exp matrix_power",
)
def _of_each_matrix(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    """Ops on the last two dims."""
    if x.ndim < 3 or any(isinstance(arg, Tensor) for arg in (*args, *kwargs.values())):
        raise RuntimeError("expected a batch of matrices, and no other tensor")
    if max(x._layout.dims) >= x.ndim - 2:
        return run_per_sequence(op, (x, *args), kwargs)
    data, layout = to_packed(x)
    results = op(data, *args, **kwargs)
    if isinstance(results, Tensor):
        return wrap(results, layout)
    return type(results)([wrap(result, layout) for result in results])


@rule("linalg_solve_triangular")
def _solve_triangular(op: Op, input: Tensor, B: Tensor, **options: bool) -> Tensor:
    """A system for each token, or for each chunk of tokens as in the delta rule."""
    layout, ndim = common_layout((input, B))
    if max(layout.dims) >= ndim - 2:
        raise NotImplementedError("the dims of the matrices must be feature dims")
    dense, layout = broadcast((input, B))
    return wrap(op(*dense, **options), layout)
