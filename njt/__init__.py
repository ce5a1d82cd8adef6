"""A jagged tensor for PyTorch: variable-length batches with no padding and no masks."""
