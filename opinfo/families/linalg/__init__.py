"""The entries for the rules in `njt/ops/linalg/`."""
