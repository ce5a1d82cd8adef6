"""The jagged tensor itself: its structure, its link to autograd, and the table of rules."""

from njt.core import after_graph, autograd_calls, printing, properties, saving, sequence_first

__all__ = ["after_graph", "autograd_calls", "printing", "properties", "saving", "sequence_first"]
