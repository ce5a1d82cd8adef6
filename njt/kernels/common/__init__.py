"""What the families of kernels share. Nothing here defines an op."""
