"""The `(j, B, ...)` form of a batch, which exists so that stock `nn.MultiheadAttention` runs.

That module swaps the first two dims on the way in and on the way out. Every rule counts on the
batch dim coming first, so the swapped tensor has a class of its own, which accepts little else.
"""

from typing import Any

import torch
from torch import Tensor

from njt.core import autograd_rules, hooks, properties, rules
from njt.core.autograd import buffer_of
from njt.core.errors import explain
from njt.core.mutation import view_of
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import wrap_dim
from njt.core.tensor import CLASSES, JaggedTensor

# Besides the properties and autograd's interface: what autograd and the compiler do to any tensor.
_ACCEPTED = frozenset(
    """
    transpose multi_head_attention_forward detach alias clone contiguous is_contiguous copy_
    zeros_like ones_like empty_like new_empty_strided stride storage_offset numel data_ptr
    is_floating_point is_complex element_size is_same_size add add_ ctc_loss lstm gru rnn_tanh
    rnn_relu
""".split()
)
_ACCEPTED_MODULES = (properties.__name__, autograd_rules.__name__, hooks.__name__)


class SequenceFirst(JaggedTensor):
    def size(self, dim: int | None = None) -> Any:
        count, length, *features = super().size()
        sizes = torch.Size([length, count, *features])
        return sizes if dim is None else sizes[wrap_dim(dim, len(sizes))]

    @classmethod
    def __torch_function__(
        cls, called: Any, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        entry = rules.RULES.get(called) or rules.find(called)
        if entry is None or not _accepts(*entry, args):
            error = RuntimeError(
                "the batch dim must come first: x.transpose(0, 1) can only be swapped back, or "
                "given to nn.MultiheadAttention. Build modules with batch_first=True"
            )
            explain(error, called, args, kwargs)
            raise error
        return super().__torch_function__(called, types, args, kwargs)


def _accepts(function: rules.Rule, op: rules.Op, args: tuple) -> bool:
    name = rules.name_of(op)
    if name in ("add", "add_", "copy_"):
        return all(isinstance(arg, SequenceFirst) for arg in args if isinstance(arg, Tensor))
    return name in _ACCEPTED or function.__module__ in _ACCEPTED_MODULES


def swap_first_dims(x: JaggedTensor) -> JaggedTensor:
    """`x.transpose(0, 1)`, in either direction."""
    layout = x._layout
    if layout.dims != (1,):
        raise RuntimeError("the batch dim must stay first")
    swapped = Layout(layout.ragged, 1, layout.gaps, sequence_first=not layout.sequence_first)
    data = buffer_of(x)
    return view_of(x, data.view_as(data), swapped)


CLASSES.append(SequenceFirst)
