"""`python -m njt.selftest`: proves njt's Triton kernels on this GPU, and turns them on."""
