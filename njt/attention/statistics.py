"""What attention can return beside its output."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class AuxRequest(NamedTuple):
    """Says which statistics attention should return for each query. Pass it as `return_aux`.

    PyTorch's own `AuxRequest` works too.

    Examples:
        >>> q = njt.nested_tensor([torch.randn(2, n, 8) for n in (3, 5)], jagged_dim=2)
        >>> out, aux = njt.varlen_attention(q, q, q, return_aux=njt.AuxRequest(lse=True))
        >>> aux.lse.shape == q.shape[:3], aux.max_scores
        (True, None)
    """

    lse: bool = False
    max_scores: bool = False


class AuxOutput(NamedTuple):
    """The statistics that an `AuxRequest` asked for. The others are None.

    Each has the shape `(B, H, j)` and at least float32 precision, and is taken before dropout. A
    query that sees no key gets -inf.

    Attributes:
        lse: The natural log of the sum of the exponentials of the scores. It has a gradient.
        max_scores: The highest score, after every modification. It has no gradient.

    Examples:
        >>> q = njt.nested_tensor([torch.ones(1, n, 4) for n in (1, 2)], jagged_dim=2)
        >>> out, aux = njt.varlen_attention(q, q, q, return_aux=njt.AuxRequest(max_scores=True))
        >>> aux.max_scores.tolist()
        [[[2.0]], [[2.0, 2.0]]]
    """

    lse: Tensor | None = None
    max_scores: Tensor | None = None


def requested(request: AuxRequest | None) -> tuple[bool, bool]:
    if request is None:
        return False, False
    if not hasattr(request, "lse"):
        raise TypeError(f"return_aux must be an AuxRequest or None, got {request!r}")
    return bool(request.lse), bool(getattr(request, "max_scores", False))


def with_aux(
    results: Sequence[Tensor], request: AuxRequest | None
) -> Tensor | tuple[Tensor, AuxOutput]:
    """What a public function returns, given its output and then the requested statistics."""
    if request is None:
        return results[0]
    lse, max_scores = requested(request)
    return results[0], AuxOutput(results[1] if lse else None, results[-1] if max_scores else None)
