"""The jagged tensor itself: its structure, its link to autograd, and the table of rules."""

from njt.core import autograd_calls, printing, properties, saving, sequence_first

__all__ = ["autograd_calls", "printing", "properties", "saving", "sequence_first"]
