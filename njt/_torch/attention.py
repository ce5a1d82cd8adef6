"""PyTorch's varlen attention kernels, and its order of backends."""

import torch

sdpa_priority_order = torch._C._get_sdp_priority_order
flash_attention_forward = torch.ops.aten._flash_attention_forward.default
flash_attention_backward = torch.ops.aten._flash_attention_backward.default
efficient_attention_forward = torch.ops.aten._efficient_attention_forward.default
efficient_attention_backward = torch.ops.aten._efficient_attention_backward.default
cudnn_attention_forward = torch.ops.aten._cudnn_attention_forward.default
cudnn_attention_backward = torch.ops.aten._cudnn_attention_backward.default
