"""What the Triton kernels of segments, scans, padding and products share."""
