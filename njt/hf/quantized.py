"""The linear layers of bitsandbytes, whose kernels take the packed tokens as they are."""

import sys

import torch
from torch import nn

from njt.core.autograd.link import to_packed, wrap
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.hf.models import Arguments, Model, Output
from njt.vectorize import outside_the_scope


def is_quantized(module: nn.Module) -> bool:
    layers = sys.modules.get("bitsandbytes.nn")
    return layers is not None and isinstance(module, (layers.Linear4bit, layers.Linear8bitLt))


def forward(module: Model, args: tuple, kwargs: Arguments) -> Output:
    x = args[0] if len(args) == 1 and not kwargs else None
    if torch.compiler.is_dynamo_compiling() or thread.active is None or type(x) is not JaggedTensor:
        return module.njt_stock_forward(*args, **kwargs)
    if x.ndim - 1 in x._layout.dims:
        return module.njt_stock_forward(x)
    with outside_the_scope():
        data, layout = to_packed(x)
        return wrap(module.njt_stock_forward(data), layout)
