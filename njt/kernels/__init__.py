"""torch.library ops on plain tensors, each with a reference, a fake and a derivative."""

# Importing these defines every op, which a saved program needs before it is loaded.
from njt.kernels import attention, flops, padding, products, scans, segments  # noqa: F401
