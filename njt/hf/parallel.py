"""The layers that transformers' `tp_plan` has sharded, which take the packed tokens as they are."""

import functools
import inspect
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

from njt.core.autograd.link import to_packed, wrap
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.hf.models import Arguments, Model, Output
from njt.ops.common.collectives import require_same_in_group
from njt.vectorize import on_each_token, outside_the_scope

_HOME = "transformers.distributed.tensor_parallel"
# Given a plain tensor, these return one, and by default they shard only its features.
_STYLES = ("ColwiseParallel", "RowwiseParallel", "EmbeddingParallel", "PackedColwiseParallel")


def _closure(forward: Callable[..., object] | None) -> dict[str, Output]:
    """The style and the mesh of transformers' wrapper. Empty for any other function."""
    if getattr(forward, "__globals__", {}).get("__name__") != _HOME:
        return {}
    assert inspect.isfunction(forward)
    cells = (cell.cell_contents for cell in forward.__closure__ or ())
    return dict(zip(forward.__code__.co_freevars, cells))


def _closure_of(module: nn.Module) -> dict[str, Output]:
    return _closure(vars(module).get("njt_stock_forward") or vars(module).get("forward"))


def is_sharded(module: nn.Module) -> bool:
    """Whether it is a stock linear layer or embedding, sharded along its features."""
    if not isinstance(module, (nn.Linear, nn.Embedding)):
        return False
    closure = _closure_of(module)
    if not closure.keys() >= {"self", "mesh", "original_forward"}:
        return False
    style, home = closure["self"], getattr(closure["original_forward"], "__module__", "")
    styles = tuple(getattr(sys.modules[_HOME], name, ()) for name in _STYLES)
    layouts = [getattr(style, name, None) for name in ("input_layouts", "output_layouts")]
    return (
        isinstance(style, styles)
        and style.use_local_output
        and all(getattr(layout, "dim", -1) == -1 for layout in layouts)
        and home.startswith(("torch.", "transformers."))
    )


def forward(module: Model, args: tuple, kwargs: Arguments) -> Output:
    if torch.compiler.is_dynamo_compiling() or thread.active is None or len(args) != 1 or kwargs:
        return module.njt_stock_forward(*args, **kwargs)
    result = on_each_token(functools.partial(_on_packed_tokens, module), args[0])
    return module.njt_stock_forward(*args) if result is None else result


@outside_the_scope()
def _on_packed_tokens(module: Model, x: Tensor) -> Tensor:
    if type(x) is not JaggedTensor:
        return module.njt_stock_forward(x)
    if isinstance(module, nn.Linear) and x.ndim - 1 in x._layout.dims:
        raise RuntimeError("the last dim holds the features, so it cannot be ragged")
    mesh = _closure_of(module)["mesh"]
    require_same_in_group(x._layout, mesh.get_group(None if mesh.ndim == 1 else "tp"))
    data, layout = to_packed(x)
    return wrap(module.njt_stock_forward(data), layout)
