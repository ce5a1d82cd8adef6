"""Lengths, layouts and sizes: all that describes a batch, apart from its data."""
