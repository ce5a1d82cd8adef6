"""Runs a stock model on jagged clips or images: in a scope, or else on each size apart."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.hf import explanation, linear_layers, media, media_results, models, stock
from njt.hf.media import Kept, Media
from njt.hf.models import Arguments, Model, Output
from njt.vectorize import Options, call_vectorized, note_constant

# What njt raises for code that it cannot follow, and what such code then raises itself.
_REFUSALS = (RuntimeError, TypeError, ValueError, AttributeError, IndexError)
_LARGE_SAMPLE = 1 << 20  # elements


def run(
    model: Model, arguments: Arguments, found: Media, in_a_scope: Callable[..., Output]
) -> tuple[Output] | Kept:
    """`in_a_scope` is the model's forward for jagged arguments."""
    is_padded = found.sizes is not None
    given, is_tuple = dict(arguments), False
    if is_padded and models.has_stock_forward(model) and model.njt_options.takes_any:
        is_named = arguments.get("return_dict")  # results are known by their names
        is_tuple = not (model.config.return_dict if is_named is None else is_named)
        given["return_dict"] = True
    try:
        output = _run(model, media.without_padding(model, given, found), found, in_a_scope)
    except _REFUSALS as error:
        if not is_padded or isinstance(error, torch.OutOfMemoryError):
            raise
        reason = f"it does not run on its samples apart ({error})"
        # Groups cannot always share a loss, and a head with one masks its padding by itself.
        return Kept(reason, is_final=arguments.get("labels") is None)
    media.calls.settled += 1
    if found.sizes is None:
        return (output,)
    slots = arguments[found.mask_name].numel()  # type: ignore[index]
    explanation.note_slots(slots, int(found.sizes.prod(1).sum()))
    with _as_decided():
        output = _with_codes_transposed(media_results.padded(model, given, found, output))
    return (output.to_tuple() if is_tuple and hasattr(output, "to_tuple") else output,)


@torch.compiler.disable
def run_as_given(model: Model, arguments: Arguments) -> Output:
    with _as_decided():
        return model.njt_stock_forward(**arguments)


@contextlib.contextmanager
def _as_decided() -> Iterator[None]:
    """The models inside neither look for padded media nor say what they do."""
    outer, media.calls.is_decided = media.calls.is_decided, True
    try:
        with explanation.unheard():
            yield
    finally:
        media.calls.is_decided = outer


def _run(
    model: Model, arguments: Arguments, found: Media, in_a_scope: Callable[..., Output]
) -> Output:
    ran_dense, is_large = False, _is_faster_apart(model, arguments)

    def forward(**given: Output) -> Output:
        nonlocal ran_dense
        scope = thread.active
        if is_large and scope is not None and not scope.is_group:
            raise RuntimeError("njt.hf.unpad runs large samples apart")  # `split` then does
        for name in [name for name, x in given.items() if type(x) is media.Ones]:
            given[name] = given[name].for_those_in(given)
            if scope is not None:
                with scope.reopened():
                    note_constant(given[name], 1)
        ran_dense |= scope is None
        is_faster = scope is None and is_large and linear_layers.gain_on(model, _LARGE_SAMPLE)
        with _as_decided(), linear_layers.made_faster(is_faster):
            output = (
                model.njt_stock_forward(**given) if scope is None else in_a_scope(model, **given)
            )
        return _with_codes_transposed(output) if found.sizes is not None else output

    batched = tuple(name for name, value in arguments.items() if _has_rows(name, value))
    options = Options(True, ("num_items_in_batch",), batched)
    try:
        output = call_vectorized(forward, (), arguments, options)
    except _REFUSALS:
        if not is_large:
            raise
        ran_dense = is_large = False  # the results of the groups could not be joined
        output = call_vectorized(forward, (), arguments, options)
    if ran_dense:
        reason = "its samples are large" if is_large else "njt.vectorize cannot follow its code"
        explanation.note(model, "grouped", reason)
    else:
        explanation.note(model, "vectorized", "its input is not text")
    return output


def _is_faster_apart(model: Model, arguments: Arguments) -> bool:
    """Whether the first convolution gives each sample so much that a batch outgrows a CPU's caches.

    Only for stock inference: hooks would see each run, and training may mix the samples.
    """
    batch = arguments.get(media.name_in(arguments) or "")
    if type(batch) is not JaggedTensor or not batch.is_cpu or batch._layout.ragged.traced:
        return False
    first = next((x for x in model.modules() if isinstance(x, (nn.Conv1d, nn.Conv2d))), None)
    if first is None or arguments.get("labels") is not None:
        return False
    results = batch.numel() // first.in_channels // math.prod(first.stride) * first.out_channels
    if results < _LARGE_SAMPLE * max(len(batch), 1) or any(x.training for x in model.modules()):
        return False
    return not (stock.has_a_global_hook() or stock.foreign_part(model, may_need_sequences=True))


def _with_codes_transposed(output: Output) -> Output:
    """EnCodec has its chunks before the batch dim, where a jagged tensor cannot have them."""
    if isinstance(output, Mapping) and getattr(output.get("audio_codes"), "ndim", 0) == 4:
        output["audio_codes"] = output["audio_codes"].transpose(0, 1)  # type: ignore[index]
    return output


def _has_rows(name: str, value: object) -> bool:
    is_dense = isinstance(value, Tensor) and not isinstance(value, JaggedTensor) and value.ndim > 0
    return is_dense and (name in media.OF_EACH_SAMPLE or name.endswith(("label", "labels")))
