"""What `out=` does, for every rule."""

from typing import Any

import torch


def write_to_out(result: Any, out: Any) -> Any:
    """Copy a rule's result, or each of several, into `out`."""
    if isinstance(out, (tuple, list)):
        results = result if isinstance(result, (tuple, list)) else (result,)
        written = [write_to_out(*pair) for pair in zip(results, out, strict=True)]
        return type(result)(written) if results is result else written[0]
    if torch.is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError("out= does not support autograd, but an argument requires grad")
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"a result of {result.dtype} cannot be stored in {out.dtype}")
    jagged = [hasattr(tensor, "_layout") for tensor in (result, out)]
    if not any(jagged):
        return out.resize_(result.shape).copy_(result)
    if not all(jagged):
        raise RuntimeError("out must be jagged if the result is, and dense if not")
    result._layout.require_same(out._layout)
    if any(
        result.size(dim) != out.size(dim) for dim in range(out.ndim) if dim not in out._layout.dims
    ):
        raise RuntimeError(f"out must have the result's shape, {list(result.shape)}")
    return out.copy_(result)
