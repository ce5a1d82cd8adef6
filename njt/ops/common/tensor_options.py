"""The arguments that say where and how a new tensor is made."""

from typing import Any

import torch

from njt.core.tensor import JaggedTensor


def as_template(other: Any) -> Any:
    """An argument that only lends its dtype and device."""
    return other._data.detach() if isinstance(other, JaggedTensor) else other


def drop_jagged_layout(options: dict[str, Any]) -> None:
    if options.get("layout") is torch.jagged:
        del options["layout"]
    elif options.get("layout") not in (None, torch.strided):
        raise RuntimeError(f"a jagged tensor cannot have the layout {options['layout']}")
