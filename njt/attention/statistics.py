"""What attention can return beside its output."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class AuxRequest(NamedTuple):
    """Which statistics of each query's scores to return. PyTorch's own class serves too."""

    lse: bool = False
    max_scores: bool = False


class AuxOutput(NamedTuple):
    """Each is (B, H, j), or None if it was not requested. A query that sees no key has -inf.

    Attributes:
        lse: The natural log of the sum of the exponentials of the scores. It has a gradient.
        max_scores: The highest score, after every modification. It has none.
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
