"""Matrix products with one matrix, or one pair of operands, for each sequence."""

from njt.kernels.products.ops import pair_apply, pair_product, segment_contract, segment_matmul

__all__ = ["pair_apply", "pair_product", "segment_contract", "segment_matmul"]
