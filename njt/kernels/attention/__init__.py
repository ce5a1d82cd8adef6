"""Attention within each sequence of a packed batch."""

from njt.kernels.attention.cuda import cuda_attention
from njt.kernels.attention.differentiable import differentiable_attention
from njt.kernels.attention.ops import attention, attention_qkvpacked
from njt.kernels.attention.options import Options
from njt.kernels.attention.padded import padded_attention
from njt.kernels.attention.pairs import pair_attention

__all__ = [
    "Options",
    "attention",
    "attention_qkvpacked",
    "cuda_attention",
    "differentiable_attention",
    "padded_attention",
    "pair_attention",
]
