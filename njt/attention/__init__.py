"""Attention on jagged batches: the public functions, the choice of backend, and the backends."""
