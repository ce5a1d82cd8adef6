"""The jagged tensor itself: its structure, its link to autograd, and the table of rules."""
