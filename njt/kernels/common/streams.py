"""What njt must know of a device's queue: copies that do not wait, streams and graph capture."""

from typing import Any

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced

# A captured copy reads its source again at each replay.
_sources_of_captured_copies: list[Tensor] = []


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded in a CUDA graph, and not run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def current_stream(device: torch.device) -> object:
    """Equal for two calls whose work on `device` runs in order."""
    has_streams = device.type in ("cuda", "xpu")
    return torch.accelerator.current_stream(device) if has_streams else None


def stream_cache(structure: object, device: torch.device) -> dict[Any, Any]:
    """Where `structure` may keep tensors that the current stream of `device` writes.

    Another stream could read them too early. What a captured graph writes is not there yet at all.
    """
    if is_capturing(device):
        return {}
    caches = vars(structure).setdefault("_stream_caches", {})
    return caches.setdefault((device, current_stream(device)), {})


def upload(indices: Tensor, device: torch.device) -> Tensor:
    """`indices.to(device)`, which from the host does not wait for the work that is queued."""
    if not indices.is_cpu or device.type in ("cpu", "meta", "mps") or is_traced(indices):
        return indices.to(device)  # MPS would read a source that may be freed by then
    if indices.is_pinned():  # the copy would read this very memory, which its owner may refill
        indices = indices.clone()
    if device.type in ("cuda", "xpu"):
        indices = indices.contiguous().pin_memory()
        if is_capturing(device):
            _sources_of_captured_copies.append(indices)
    return indices.to(device, non_blocking=True)
