"""The jagged tensor itself: its structure, its link to autograd, and the table of rules."""

from njt.core import autograd_rules, hooks, properties  # noqa: F401  (they register rules)
