"""Runs code that was written for dense batches on jagged ones, with the length as a number.

For one call, a `Scope` sees every PyTorch call. Most go to njt's own rules unchanged. The rest
involve a value that a dense batch would share and a jagged one cannot:

- `numbers`: the length `T`, a number for each sequence, and the counts `B` and `B * T`.
- `per_sequence`: a tensor such as `arange(T)`, or a batch whose batch dim is not first.
- `diagonals`: one of those that is constant along its diagonals, such as a causal mask.
- `notes`: what is known of plain tensors, such as that their rows are the sequences.

Each rule in `rules` gives what the call gives on each sequence alone, as a batch of one.
"""

from njt.vectorize import rules  # noqa: F401
from njt.vectorize.api import vectorize

__all__ = ["vectorize"]
