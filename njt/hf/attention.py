"""The function that transformers calls for attention. Without a packed batch it is stock SDPA."""

from typing import Any

import torch
from torch import Tensor, nn

from njt.attention.varlen import varlen_attention
from njt.core.autograd import wrap
from njt.core.construction import nested_tensor_from_jagged
from njt.core.structure.layout import Layout
from njt.hf.packing import PackedBatch

NAME = "njt"  # with "flash" in the name, transformers would prepare its inputs differently


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, sdpa_mask)  # or the stock path would lose its mask


def no_mask(device: torch.device) -> Tensor:
    """A 4-D mask, which transformers hands on rather than build one of total x total.

    It fits no scores, so attention that does not know of the sequences fails rather than mix them.
    """
    return torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    njt_batch: PackedBatch | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if njt_batch is None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    causal = options.get("is_causal")
    out: Any = varlen_attention(
        *(_as_jagged(heads, njt_batch) for heads in (query, key, value)),
        causal=bool(module.is_causal if causal is None else causal),
        scale=options.get("scaling"),
        dropout_p=options.get("dropout", 0.0),
    )
    return out.values().transpose(0, 1).unsqueeze(0), None


def _as_jagged(heads: Tensor, batch: PackedBatch) -> Tensor:
    """(1, H, total, D) as (B, H, j, D)."""
    if torch.compiler.is_dynamo_compiling():
        return nested_tensor_from_jagged(heads.squeeze(0), batch.offsets, jagged_dim=2)
    return wrap(heads.view_as(heads), Layout(batch.ragged, 2))
