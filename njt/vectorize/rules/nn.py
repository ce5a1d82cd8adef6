"""Attention, recurrent layers, losses, and layers whose first dim is a batch dim."""

import torch.nn.functional as F
from torch import Tensor

from njt.attention.masks import BandMask
from njt.core import rules as jagged_rules
from njt.core.structure.sizes import Size
from njt.core.tensor import JaggedTensor
from njt.vectorize.call import Argument, Call, Declined, Op, rule
from njt.vectorize.containers import mapped
from njt.vectorize.rules.pointwise import are_rows, on_rows
from njt.vectorize.rules.tables import LAYERS
from njt.vectorize.rules.whole_batch import as_totals, has_a_dense_form, on_the_whole_batch
from njt.vectorize.state import current
from njt.vectorize.values.length import Length, Number, are_surely_equal, is_literally
from njt.vectorize.values.per_sequence import (
    Axis,
    Operands,
    PerSequence,
    axis_of,
    count_among,
    differs,
    for_each,
    for_the_caller,
    from_sequence_first,
    from_stack,
    has_length,
    in_any_order,
    sizes_for_one,
    stack_of_rows,
)

_SDPA_ARGUMENTS = "query key value attn_mask dropout_p is_causal".split()
_LOSSES_OF_ROWS = (
    "cross_entropy nll_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss "
    "cosine_embedding_loss triplet_margin_loss"
)


def sdpa_arguments(call: Call) -> dict[str, Argument]:
    return dict(zip(_SDPA_ARGUMENTS, call.args), **call.kwargs)


def attend(call: Call, band: BandMask | None = None) -> Argument:
    """`scaled_dot_product_attention`, with `band` in the place of its mask if that is given."""
    arguments, count = sdpa_arguments(call), count_among(call.found)
    tensors, mask = (
        [arguments.pop(name) for name in _SDPA_ARGUMENTS[:3]],
        arguments.pop("attn_mask", None),
    )
    masks = [mask] if band is None and mask is not None else []
    operands = Operands(tensors + masks, count)
    if operands.would_mix or (operands.axis is not None and operands.axis.dim >= operands.ndim - 2):
        return on_the_whole_batch(call)
    stacks = [for_each(operands.stack(x), count) for x in tensors]
    given = operands.stack(mask) if masks else band
    function: Op = F.scaled_dot_product_attention
    if not any(isinstance(x, JaggedTensor) for x in stacks):
        return operands.finish(function(*stacks, given, **arguments))
    return operands.finish(jagged_rules.RULES[function][0](function, *stacks, given, **arguments))


@rule("scaled_dot_product_attention")
def _sdpa(call: Call) -> Argument:
    tensors, ndim = call.tensors, call.tensors[0].ndim
    if has_length(call.found):
        raise Declined
    if (
        ndim > 2
        and all(map(differs, tensors[:3]))
        and are_rows(tensors, count_among(tensors), ndim)
    ):
        return on_rows(call)
    return attend(call)


def _from_dense(result: Argument, dim: int, like: Tensor, count: Size) -> Argument:
    """A result that has in `dim` the rows which `like` has along its batch dim."""
    if not isinstance(result, Tensor) or isinstance(result, JaggedTensor):
        is_folded = type(result) is JaggedTensor and result._layout.ragged.count != count
        if not is_folded:
            return from_sequence_first(result)
    axis = axis_of(like)
    assert axis is not None
    size: Number = sizes_for_one(like)[axis.dim]
    return from_stack(stack_of_rows(result, count, size, Axis(dim)), axis.at(dim))


@rule("multi_head_attention_forward lstm gru rnn_tanh rnn_relu ctc_loss")
def time_first(call: Call) -> Argument:
    """njt's own rules take `(T, B, ...)` for these."""
    x, name, mask = call.args[0], call.name, call.kwargs.get("attn_mask")
    is_recurrent = name not in ("multi_head_attention_forward", "ctc_loss")
    dim = 0 if is_recurrent and call.args[-1] is True else 1
    first = next((t for t in call.tensors if axis_of(t) is not None), None)
    if first is None:
        raise Declined
    if x.ndim != 3 or (differs(x) and (axis := axis_of(x)) and axis != Axis(dim)):
        return on_the_whole_batch(call)

    def ordinary(value: Argument) -> Argument:
        if value is mask and isinstance(value, PerSequence) and has_length(value.sizes_for_one()):
            return value.unwrap()  # from (T, T) or (B * H, T, T)
        if type(value) is Length or has_a_dense_form(value):
            return for_the_caller(value)
        if not is_literally(value.sizes_for_one()[0], 1):
            raise Declined
        return for_the_caller(value)

    results, count = call.run_on(ordinary), count_among(call.found)
    if name == "ctc_loss":
        is_reduced = call.kwargs.get("reduction") != "none"
        return as_totals(call, results) if is_reduced else _from_dense(results, 0, first, count)
    output, *others = results
    others = [_from_dense(other, int(is_recurrent), first, count) for other in others]
    return _from_dense(output, dim, first, count), *others


@rule(*LAYERS, "unfold")
def _with_a_batch_dim(call: Call) -> Argument:
    name = "im2col" if call.name == "unfold" else call.name
    if call.op is Tensor.unfold or has_length(call.found):
        raise Declined
    (least, width), x = LAYERS[name], call.args[0]
    own = [t for t in call.tensors if differs(t)]
    if name == "searchsorted" and not differs(x):
        least = 0
    if x.ndim < least or not all(any(t is u for u in call.tensors[:width]) for t in own):
        raise Declined
    if name == "embedding_bag" and x.ndim != 2:
        raise Declined
    if name == "grid_sample" and has_length([sizes_for_one(t)[1:] for t in own]):
        raise Declined  # rules/images.py serves it
    is_training = name == "batch_norm" and call.argument(5, "training", False)
    if is_training:
        current().require_the_whole_batch("batch norm takes its statistics from the batch")
    if len(own) == 1 and axis_of(own[0]) is None:  # such as a table of positions, (1, D, T)
        if is_training or len(call.tensors[:width]) > 1 or not is_literally(sizes_for_one(x)[0], 1):
            raise Declined
        results = call.run_on(for_the_caller)
        return mapped(lambda y: from_stack(y.unsqueeze(1), None), results)
    return _on_the_rows(call, own)


def _are_lined_up(tensors: list[Tensor]) -> bool:
    """Whether dim 0 of each has the same rows, in the same order."""
    axes = [axis_of(x) for x in tensors]
    if not all(axis is not None and axis.dim == 0 for axis in axes):
        return False
    sizes = [(axis.outer, sizes_for_one(x)[0], count_among([x])) for axis, x in zip(axes, tensors)]  # type: ignore[union-attr]
    return all(are_surely_equal(a, b) for each in sizes[1:] for a, b in zip(sizes[0], each))


def _has_a_grid(x: Tensor) -> bool:
    return sum(type(size) is Length for size in sizes_for_one(x)) > 1


def _on_the_rows(call: Call, own: list[Tensor]) -> Argument:
    if not _are_lined_up(own):
        raise Declined
    count, axis = count_among(own), axis_of(own[0])
    if are_rows(own, count):
        return on_rows(call)
    assert axis is not None
    width = LAYERS[call.name][1] if call.name in LAYERS else len(call.args)
    if not is_literally(axis.outer, 1) and len(own) < width:
        raise Declined  # a shared operand has its rows in the dense order
    if any(_has_a_grid(x) and not is_literally(sizes_for_one(x)[0], 1) for x in own):
        raise Declined  # no batch has several images for each sequence
    dense = call.with_leaves(lambda x: in_any_order(x) if isinstance(x, PerSequence) else x)
    size = sizes_for_one(own[0])[0]
    results = dense.op(*dense.args, **dense.kwargs)
    if results is dense.args[0]:
        return call.args[0]
    return mapped(lambda y: from_stack(stack_of_rows(y, count, size, Axis(0)), axis), results)


@rule(_LOSSES_OF_ROWS)
def _loss_of_rows(call: Call) -> Argument:
    own = [x for x in call.tensors if differs(x)]
    if has_length(call.found) or not all(map(has_a_dense_form, own)):
        raise Declined
    is_apart = (
        call.args[0].ndim > 1 and _are_lined_up(own) and not differs(call.kwargs.get("weight"))
    )
    if is_apart and call.kwargs.get("reduction") == "none":
        return _on_the_rows(call, own)
    return on_the_whole_batch(call, in_order=not (is_apart and len(own) >= len(call.args)))


@rule("mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy")
@rule("binary_cross_entropy_with_logits poisson_nll_loss soft_margin_loss gaussian_nll_loss")
@rule("hinge_embedding_loss margin_ranking_loss")
def _loss_of_elements(call: Call) -> Argument:
    tensors, count = call.tensors, count_among(call.found)
    operands, reduction = Operands(tensors, count), call.kwargs.get("reduction", "mean")
    if has_length(call.found) or (operands.axis is None and reduction != "none"):
        raise Declined
    is_ordinary = are_rows(tensors, count, operands.ndim)
    if reduction == "none" and is_ordinary:
        return on_rows(call)
    if is_ordinary or operands.would_mix or reduction == "batchmean":
        return on_the_whole_batch(call)
    stacks = {id(x): for_each(operands.stack(x), count) for x in tensors}
    result = call.run_on(lambda x: stacks.get(id(x), x))
    return operands.finish(result) if reduction == "none" else as_totals(call, result)
