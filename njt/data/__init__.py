"""Loading data: a collate function, and a sampler of batches under a token budget."""

from njt.data.collation import collate
from njt.data.sampler import TokenBatchSampler

__all__ = ["TokenBatchSampler", "collate"]

# Pickles name the home module, which must outlive any move of the files.
collate.__module__ = TokenBatchSampler.__module__ = __name__
