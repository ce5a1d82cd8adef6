"""Calls that give a Python value, and autograd's interface."""

import math
import operator
from typing import Any

import torch

from njt._torch.autograd import any_requires_grad
from njt._torch.dispatch import without_any_torch_function
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.vectorize.calls import DECLINED, Call, intercept, leaves, rule
from njt.vectorize.notes import Kind, data_of, kind_of, note_of
from njt.vectorize.numbers import Length, agreed, counted, is_literally, whole
from njt.vectorize.per_sequence import PerSequence, shape_of


@intercept("shape size")
@rule("shape size")
def _size(call: Call) -> Any:
    return thread.scope.size_of(call.args[0], call.argument(1, "dim"))


@intercept("numel nelement")
@rule("numel nelement")
def _numel(call: Call) -> Any:
    x = call.args[0]
    if (
        type(x) is JaggedTensor
        or isinstance(x, PerSequence)
        or kind_of(x) in (Kind.ROWS, Kind.TOKENS)
    ):
        return math.prod(shape_of(x))
    return DECLINED


@rule("is_cuda is_cpu is_meta is_mps is_xpu is_sparse is_quantized layout itemsize element_size")
@rule("is_floating_point is_complex is_signed is_contiguous get_device is_inference")
def _of_the_data(call: Call) -> Any:
    return call.op(call.args[0].held, *call.args[1:], **call.kwargs)


@rule("is_nested")
def _is_nested(call: Call) -> bool:
    return False


@rule("dim ndimension")
def _ndim(call: Call) -> int:
    return call.args[0].ndim


@rule("__len__")
def _len(call: Call) -> int:
    return operator.index(whole(call.args[0].shape[0]))


@rule("requires_grad requires_grad_ grad grad_fn is_leaf _version")
def _of_the_wrapper(call: Call) -> Any:
    x = call.args[0]
    if call.name == "requires_grad" and len(call.args) == 1:
        return any_requires_grad(x) or data_of(x).requires_grad
    with without_any_torch_function():
        return call.op(*call.args, **call.kwargs)


@rule("backward")
def _backward(call: Call) -> Any:
    """A reentrant checkpoint calls this with a gradient for each result."""
    gradients = call.kwargs.get("grad_tensors", call.kwargs.get("gradient"))
    if gradients is None:
        raise RuntimeError("this has a value for each sequence: return it, and reduce it outside")
    roots, gradients = leaves(call.args[:1]), leaves([gradients])
    # For a result that was not used, autograd has made zeros in the wrapper's empty shape.
    pairs = [
        [x.stack() if isinstance(x, PerSequence) else x for x in pair]
        for pair in zip(roots, gradients)
        if not (isinstance(pair[0], PerSequence) and type(pair[1]) is torch.Tensor)
    ]
    options = {key: x for key, x in call.kwargs.items() if key not in ("grad_tensors", "gradient")}
    return torch.autograd.backward(*zip(*pairs), **options) if pairs else None


@rule("register_hook retain_grad")
def _hook(call: Call) -> Any:
    """The hook sees the gradients of all sequences, stacked."""
    return call.op(call.args[0].stack(), *call.args[1:], **call.kwargs)


@rule("item __bool__ __int__ __float__ __index__ is_nonzero tolist")
def _only_element(call: Call) -> Any:
    x = call.args[0]
    if call.name == "tolist" and x.ndim:
        raise RuntimeError("a list cannot hold another value for each sequence")
    if not all(is_literally(size, 1) or size == 1 for size in x.alone_sizes()):
        raise RuntimeError("only a tensor of one element is a number")
    if call.name == "__bool__" and x.truth is not None:
        return x.truth
    values = x.stack().detach().flatten()
    if call.name in ("__bool__", "is_nonzero"):
        return agreed(values.bool(), "this condition")
    if values.dtype is torch.bool:
        return call.op(torch.tensor(agreed(values, "this condition")))
    number = Length(values.double() if values.is_floating_point() else values.long())
    return number if call.name in ("item", "tolist") else getattr(number, call.name)()


@intercept("item __int__ __index__")
def _number_from_all_sequences(call: Call) -> Any:
    """A count, such as the longest length. Floats pass, since a loss is often logged."""
    x, note = call.args[0], note_of(call.args[0])
    if note is None or not note.is_pooled or x.is_floating_point() or x.dtype is torch.bool:
        return DECLINED
    if call.name == "item":
        return counted(x.item(), None)
    raise RuntimeError("this number comes from all sequences, so it is not that of each alone")
