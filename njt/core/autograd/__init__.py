"""How a jagged tensor takes part in autograd. The rules for its interface are in `njt.ops`."""
