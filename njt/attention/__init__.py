"""Attention on jagged batches: the public functions, the choice of backend, and the backends."""

from njt.attention import fast_paths, multi_head, sdpa  # noqa: F401  (they register rules)
from njt.attention.flex import flex_attention
from njt.attention.statistics import AuxOutput, AuxRequest
from njt.attention.varlen import explain_attention, varlen_attention, varlen_attention_qkvpacked

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "explain_attention",
    "flex_attention",
    "varlen_attention",
    "varlen_attention_qkvpacked",
]
