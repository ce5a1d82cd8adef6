"""Runs code that was written for dense batches on jagged ones, with the length as a number.

For one call, a `Scope` sees every PyTorch call. A tensor's type there says whose data it holds:

- A plain tensor is shared by all sequences.
- A `JaggedTensor` or a `PerSequence` has a value for each sequence. A call on one runs a rule, or
  runs once for each sequence, or raises.
- A `BatchTotal` depends on several sequences. It may go into a loss, but into no sequence's result.
"""

from njt.vectorize import rules  # noqa: F401
from njt.vectorize.api import call_vectorized, outside_the_scope, vectorize, waiting
from njt.vectorize.compile import call_in_a_graph, register
from njt.vectorize.containers import leaves_of, zipped
from njt.vectorize.rules.bands import band_of, read_band
from njt.vectorize.rules.distributed import on_each_token
from njt.vectorize.spec_augment import overriding as masking_each_clip
from njt.vectorize.state import CannotSplit
from njt.vectorize.subclass import Options, same_name_subclass
from njt.vectorize.tokenwise import Tokenwise, Unproven
from njt.vectorize.values.base import constant_in, note_constant
from njt.vectorize.values.length import Length, length_of
from njt.vectorize.values.per_sequence import as_tokens_of, for_the_caller, rows

__all__ = [
    "CannotSplit",
    "Length",
    "Options",
    "Tokenwise",
    "Unproven",
    "as_tokens_of",
    "band_of",
    "call_in_a_graph",
    "call_vectorized",
    "constant_in",
    "for_the_caller",
    "leaves_of",
    "length_of",
    "masking_each_clip",
    "note_constant",
    "on_each_token",
    "outside_the_scope",
    "read_band",
    "register",
    "rows",
    "same_name_subclass",
    "vectorize",
    "waiting",
    "zipped",
]
