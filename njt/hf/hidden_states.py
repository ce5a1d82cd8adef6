"""Padded hidden states get gradients only if the later layers are computed from them."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.hf.arguments import PackedCall, place_of


@contextlib.contextmanager
def on_the_path(model: nn.Module, plan: PackedCall) -> Iterator[None]:
    """What passes between layers is unpacked and packed again, and `plan` keeps the first."""
    caller = threading.get_ident()

    def detour(x: Any) -> Any:
        if threading.get_ident() != caller or type(x) is not JaggedTensor or thread.active is None:
            return x
        with thread.active.reopened():
            is_state = x.ndim == 3 and x._layout.dims == (1,) and x.requires_grad
            if not is_state or place_of(x) in plan.padded_states:
                return x
            for rows in plan.output_rows, plan.rows:
                if rows is not None and x._layout.ragged.number == rows.sequences.number:
                    # A checkpoint would count what these save, and runs again without the hooks.
                    with torch.autograd.graph.saved_tensors_hooks(_itself, _itself):
                        shown = rows.unpack(x)
                        again = rows.pack("hidden_states", shown)
                    plan.padded_states |= {place_of(x): (x, shown), place_of(again): (again, shown)}
                    return again
        return x

    def first_detoured(value: Any) -> Any:
        if type(value) is tuple and value:
            return detour(value[0]), *value[1:]
        return detour(value)

    with contextlib.ExitStack() as hooks:
        for module, is_layer in _around_the_layers(model):
            hooks.enter_context(module.register_forward_hook(lambda *call: first_detoured(call[2])))
            if is_layer:
                hook = module.register_forward_pre_hook(lambda _, args: first_detoured(args))
                hooks.enter_context(hook)
        yield


def _itself(x: Tensor) -> Tensor:
    return x


def _around_the_layers(module: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from ((layer, True) for layer in child)
        elif any(isinstance(part, nn.ModuleList) for part in child.modules()):
            yield from _around_the_layers(child)
        elif not isinstance(child, nn.Linear):  # such as the head, whose logits are large
            yield child, False
