"""Documents of sentences: an outer structure over an ordinary batch. Its rules are in `njt.ops`."""
