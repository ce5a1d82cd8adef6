"""The options of attention, in one form from the public call to the kernel."""

import math
from typing import NamedTuple


class Options(NamedTuple):
    """A score is `softcap(scale * q . k) - slope * |i - j| + key_bias`.

    Attributes:
        scale: By default 1 / sqrt(D).
        left, right: Query i sees keys i - left to i + right; -1 is no limit. Causal is `right=0`.
        bottom_right: Aligns the last query with the last key, for the window and the slopes.
        softcap: If not 0, scores become `softcap * tanh(score / softcap)`.
        dropout_p: The chance of dropping each weight.
        want_lse, want_max_scores: Which statistics of each query's scores to return.
    """

    scale: float | None = None
    left: int = -1
    right: int = -1
    bottom_right: bool = False
    softcap: float = 0.0
    dropout_p: float = 0.0
    want_lse: bool = False
    want_max_scores: bool = False

    def scale_for(self, head_size: int) -> float:
        if self.scale is not None:
            return self.scale
        return 1 / math.sqrt(head_size) if head_size else 1.0

    def check(self) -> None:
        if self.left < -1 or self.right < -1:
            raise ValueError(
                "attention: each side of the window must be at least 0, or -1 for no limit, got "
                f"{(self.left, self.right)}"
            )
        if not 0 <= self.softcap < math.inf:
            raise ValueError(f"attention: softcap must be positive, or 0, got {self.softcap}")
        if not 0 <= self.dropout_p <= 1:
            raise ValueError(f"attention: dropout_p must be from 0 to 1, got {self.dropout_p}")


# A schema has no records, so an op takes `*options`. A backward op takes the first part alone.
SCORES_SCHEMA = (
    "float? scale, SymInt left, SymInt right, bool bottom_right, float softcap, float dropout_p"
)
SCHEMA = f"{SCORES_SCHEMA}, bool want_lse, bool want_max_scores"
SCORE_OPTION_COUNT = Options._fields.index("want_lse")
