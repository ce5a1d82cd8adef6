"""`torch.ops.njt`: ops on plain tensors, each registered by `define_op`.

A package holds one family of ops: `ops` defines them, `reference` is plain PyTorch, `cpu` calls the
C++ kernels, and `export` has the decompositions of those whose reference cannot be traced.
"""

# Importing these defines every op, which a saved program needs before it is loaded.
from njt.kernels import attention, images, moves, norms, padding, products, runs, scans, segments  # noqa: F401
