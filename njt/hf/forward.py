"""The forward of an unpadded model: the stock code, on packed tokens or under `njt.vectorize`."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from njt._torch import dynamo
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.hf import (
    attention,
    cache,
    explanation,
    linear_layers,
    media,
    media_call,
    models,
    multimodal,
    packed,
    positions,
    routes,
    stock,
)
from njt.hf.arguments import LABELS, OF_EACH_SEQUENCE, PackedCall, UnknownResult
from njt.hf.hidden_states import on_the_path
from njt.hf.models import Arguments, Model, Output, cache_in, tokens_in
from njt.hf.packing import Rows
from njt.hf.planning import Stock, has_masks_for_prompts, heads, plan_for
from njt.vectorize import (
    CannotSplit,
    Options,
    as_tokens_of,
    call_in_a_graph,
    call_vectorized,
    constant_in,
    leaves_of,
    note_constant,
    outside_the_scope,
    register,
    rows,
    waiting,
    zipped,
)

generating = threading.local()  # its `step` takes each forward while generate() runs
# What njt raises for code that it cannot follow, and what that code raises on njt's cache.
_REFUSALS = (NotImplementedError, RuntimeError, TypeError, AttributeError)
_TEXT_BESIDE_MEDIA = "its text is padded, and only its images or clips are taken apart"


def forward(model: Model, args: tuple, kwargs: Arguments) -> Output:
    names = model.njt_options.positional
    if len(args) > len(names) or any(name in kwargs for name in names[: len(args)]):
        return model.njt_stock_forward(*args, **kwargs)  # which words the TypeError
    arguments = {**dict(zip(names, args)), **kwargs}
    if dynamo.is_exporting():
        if arguments.get("attention_mask") is not None or _needs_no_plan(arguments):
            raise models.refusal(
                model, "torch.export with a mask, because the mask would decide its shapes"
            )
        return model.njt_stock_forward(**arguments)
    is_compiling = torch.compiler.is_dynamo_compiling()
    if not is_compiling and attention.serving.server is not None:  # its head runs packed
        return attention.serving.server.run_inner(model, arguments)
    if not is_compiling and thread.active is not None:
        return _from_a_scope(model, arguments)
    if is_compiling and _needs_no_plan(arguments):
        return call_in_a_graph(model, (), arguments)
    if is_compiling and getattr(arguments.get(models.cache_name(model)), "is_compileable", False):
        return model.njt_stock_forward(**arguments)  # a static cache has its padding built in

    loop = None if is_compiling else getattr(generating, "step", None)
    if loop is not None and model is loop.model is not loop.backbone:  # which does the work
        return model.njt_stock_forward(**arguments)

    plan = _plan(model, arguments, is_compiling)
    if isinstance(plan, media.Kept):
        return _run_on_kept_media(model, arguments, plan)
    if isinstance(plan, Stock):
        return _run_stock(model, arguments, plan.reason)
    if not isinstance(plan, PackedCall):
        return plan[0]
    is_simple = not (plan.keeps_hidden_states or plan.prefill) and models.has_stock_forward(model)
    if is_compiling and is_simple:
        return _finish(plan, call_in_a_graph(model, (), plan.arguments))
    return _run(model, plan, arguments)


def _needs_no_plan(arguments: Arguments) -> bool:
    given = [name for name, value in arguments.items() if value is not None]
    is_jagged = isinstance(tokens_in(arguments), JaggedTensor)
    return is_jagged and not any("mask" in name or "position_ids" in name for name in given)


@torch.compiler.disable
def _plan(
    model: Model, arguments: Arguments, is_compiling: bool
) -> PackedCall | Stock | media.Kept | tuple[Output]:
    """A plain tuple holds the result itself."""
    register(model)
    step = getattr(generating, "step", None)
    with waiting(None):
        if (plan := _plan_for_media(model, arguments, is_compiling)) is not None:
            return plan
        planner = step if step is not None and step.takes(model) else plan_for
        for_text = planner(model, arguments)
    if not isinstance(for_text, Stock):
        explanation.settle()
    return for_text


def _plan_for_media(
    model: Model, arguments: Arguments, is_compiling: bool
) -> Stock | media.Kept | tuple[Output] | None:
    if not multimodal.has_media(arguments):
        return None
    given = {name: x for name, x in arguments.items() if x is not None}
    if multimodal.can_pad_its_prompts(model, given):
        explanation.note(model, "padded", multimodal.MERGES_THE_MEDIA)
        return (multimodal.on_padded_prompts(model, given),)
    if isinstance(tokens_in(given), JaggedTensor):
        return None
    found = media.find(model, given)
    has_jagged_media = type(found) is media.Media and found.sizes is None
    if isinstance(labels := given.get("labels"), JaggedTensor) and not has_jagged_media:
        arguments["labels"] = labels.to_padded_tensor(-100)  # as `collate` leaves them
    if isinstance(found, media.Media):
        if is_compiling and has_jagged_media:  # as one node of the graph
            return None
        before = explanation.settled()
        result = media_call.run(model, arguments, found, run_jagged)
        if not isinstance(result, media.Kept):
            explanation.tell_unless_settled(model, given, _TEXT_BESIDE_MEDIA, before)
        return result
    if found is not None or tokens_in(given) is not None:
        return found
    # Beside images, an attention mask is of something that njt does not know.
    name = media.name_in(given)
    is_whole = name is not None and (name != "pixel_values" or "attention_mask" not in given)
    is_dense = not any(isinstance(x, JaggedTensor) for x in arguments.values())
    return Stock() if is_whole and is_dense else None


def _run_on_kept_media(model: Model, arguments: Arguments, kept: media.Kept) -> Output:
    """A model inside may still unpad them."""
    settled = _enter_with_kept_media(model, kept)
    if kept.is_final:
        return media_call.run_as_given(model, arguments)
    if settled is None:
        return model.njt_stock_forward(**arguments)
    output = _run_stock(model, arguments, kept.reason)
    _tell_unless_settled(model, kept, settled)
    return output


@torch.compiler.disable
def _enter_with_kept_media(model: Model, kept: media.Kept) -> int | None:
    """None if there is no model inside to leave them to."""
    if not kept.is_final and models.backbone_of(model) is not None:
        return media.calls.settled
    explanation.note(model, "padded", kept.reason)
    _tell_unless_settled(model, kept, media.calls.settled)
    return None


@torch.compiler.disable
def _tell_unless_settled(model: Model, kept: media.Kept, settled: int) -> None:
    if media.calls.settled == settled:
        media.calls.settled += 1
        if not kept.is_meant:
            explanation.warn_of_padding(model, kept.reason)


def _run_stock(model: Model, arguments: Arguments, reason: str | None) -> Output:
    cached, head = _enter_the_stock_path(model, arguments, reason)
    if cached is None and head is None:
        tokens = tokens_in(arguments)
        count = tokens.shape[:2].numel() if type(tokens) is Tensor else 0
        with linear_layers.made_faster(linear_layers.gain_on(model, count)):
            return model.njt_stock_forward(**arguments)
    if head is not None and heads.prompt_mask is not None:
        arguments = multimodal.with_padding_unlabelled(arguments)
    try:
        output = model.njt_stock_forward(**(arguments if cached is None else cached.arguments))
    finally:
        if head is not None:
            head.leave()
    if cached is not None:
        _note_the_cache(cached, output)
    if head is not None:
        head.tell_unless_settled(torch.compiler.is_dynamo_compiling())
    return output


class _PaddedHead:
    """A call of a head that runs its stock code, and leaves the padding to the models inside."""

    def __init__(self, model: Model, arguments: Arguments, reason: str, settled: int) -> None:
        self.model, self.arguments, self.reason, self.settled = model, arguments, reason, settled
        self.outer, self.exits = (heads.see_padding, heads.prompt_mask), contextlib.ExitStack()
        heads.see_padding, mask = True, arguments.get("attention_mask")
        is_plain = type(mask) is Tensor and mask.ndim == 2
        if is_plain and (inner := multimodal.language_model_of(model)) is not None:
            heads.prompt_mask = mask
            self.exits.enter_context(attention.noting_optional_masks(inner))

    @torch.compiler.disable
    def leave(self) -> None:
        heads.see_padding, heads.prompt_mask = self.outer
        self.exits.close()

    @torch.compiler.disable
    def tell_unless_settled(self, is_compiling: bool) -> None:
        # The user's head may make a jagged batch itself, and a graph does not count that call.
        if not is_compiling or models.has_stock_forward(self.model):
            explanation.tell_unless_settled(self.model, self.arguments, self.reason, self.settled)


@torch.compiler.disable
def _enter_the_stock_path(
    model: Model, arguments: Arguments, reason: str | None
) -> tuple[positions.CachedCall | None, _PaddedHead | None]:
    settled, told = explanation.settled(), arguments
    if reason is not None and has_masks_for_prompts(arguments):
        told = arguments | {"attention_mask": heads.prompt_mask}
    explanation.note_the_stock_path(model, told, reason)
    if reason is None or models.backbone_of(model) is None:
        return positions.cached_call(model, arguments), None
    return None, _PaddedHead(model, told, reason, settled)


@torch.compiler.disable
def _note_the_cache(cached: positions.CachedCall, output: Output) -> None:
    found = (x for x in leaves_of([cached.held, output]) if x is not None and cache.grows(x))
    if (stock_cache := next(found, None)) is not None:
        cached.finish(stock_cache)


@torch.compiler.disable
def _run(model: Model, plan: PackedCall, arguments: Arguments) -> Output:
    try:
        with waiting(None):
            output = plan.finish(_run_unpadded(model, plan))
    except (UnknownResult, *_REFUSALS) as error:
        if (reason := _why_the_stock_path_takes_over(model, plan, error)) is None:
            raise
        arguments = plan.with_padding_unlabelled(arguments)
        return _run_stock(model, arguments, reason)
    if plan.prefill is not None:
        without_it = {name: x for name, x in arguments.items() if name != cache_in(arguments)}
        positions.CachedCall(without_it).finish(plan.prefill.stock_cache)
    if (rows := plan.rows) is not None and explanation.is_wanted():
        total = rows.ragged.total
        explanation.note_slots(total if rows.width is None else rows.is_real.numel(), total)
    return output


def _why_the_stock_path_takes_over(model: Model, plan: PackedCall, error: Exception) -> str | None:
    if isinstance(error, UnknownResult):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError) or plan.rows is None or plan.rows.width is None:
        return None
    if stock.has_a_global_hook() or stock.foreign_part(model):  # the user's code would run twice
        return None
    if plan.prefill is not None:
        return "njt cannot fill its cache"
    is_a_head = models.backbone_of(model) is not None and plan.rows.sequences is plan.rows.ragged
    return "its head needs the whole batch" if is_a_head and type(error) is CannotSplit else None


def _run_unpadded(model: Model, plan: PackedCall) -> Output:
    with on_the_path(model, plan) if plan.keeps_hidden_states else contextlib.nullcontext():
        if isinstance(outcome := routes.recipe_for(model, plan.arguments), packed.Recipe):
            explanation.note(model, "packed")
            rows = plan.rows or Rows(tokens_in(plan.arguments), None)
            output = packed.run(
                model, routes.packed_arguments(model, plan.arguments), outcome, rows
            )
            return _as_asked(model, plan.arguments, output)
        explanation.note(model, "vectorized", outcome)
        return run_in_a_scope(model, plan.arguments, may_split=plan.prefill is None)


def _as_asked(model: Model, arguments: Arguments, output: Output) -> Output:
    is_named = arguments.get("return_dict")
    is_named = model.config.return_dict if is_named is None else is_named
    return output if is_named else output.to_tuple()


def run_in_a_scope(model: nn.Module, arguments: Arguments, may_split: bool) -> Output:
    dense = [name for name, value in arguments.items() if _is_dense(value)]
    batched = tuple(name for name in dense if name in OF_EACH_SEQUENCE or name.endswith(_LABELS))
    shared = ("num_items_in_batch",)  # under DataParallel it has a row
    options = Options(may_split, shared, batched, may_run_dense=False)
    return call_vectorized(functools.partial(run_jagged, model), (), arguments, options)


_LABELS = ("label", "labels")


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, JaggedTensor) and value.ndim > 0


def _from_a_scope(model: Model, arguments: Arguments) -> Output:
    """Runs a call that comes from a head, or from the user's own vectorized code."""
    scope = thread.active
    if type(tokens_in(arguments)) is JaggedTensor:
        explanation.settle()
    with scope.reopened():
        outcome = _recipe_in_a_scope(model, arguments)
    if isinstance(outcome, str):
        explanation.note(model, "vectorized", outcome)
        return run_jagged(model, **arguments)
    explanation.note(model, "packed")
    given = routes.packed_arguments(model, arguments)
    with outside_the_scope():
        output = packed.run(model, given, outcome)
    with scope.reopened():
        for name in outcome.flat:
            output[name] = zipped(functools.partial(as_tokens_of, tokens_in(given)), [output[name]])
        if "pooler_output" in output:
            output["pooler_output"] = rows(output["pooler_output"])
    return _as_asked(model, arguments, output)


def _recipe_in_a_scope(model: Model, arguments: Arguments) -> packed.Recipe | str:
    scope, mask = thread.scope, arguments.get("attention_mask")
    if mask is not None and (not isinstance(mask, Tensor) or constant_in(mask) != 1):
        return "its mask is not known to be all ones"
    if scope.leak or scope.totals_in or scope.is_reordered:
        return "its inputs were not made token by token"
    if any(arguments.get(name) is not None for name in LABELS):
        return "the caller's scope must follow its loss"
    return routes.recipe_for(model, arguments)


@torch.compiler.disable
def _finish(plan: PackedCall, output: Any) -> Any:
    return plan.finish(output)


def run_jagged(model: Any, **arguments: Any) -> Any:
    """Runs the model on jagged arguments, inside a scope."""
    scope, config = thread.active, model.config
    if arguments.get("output_attentions", getattr(config, "output_attentions", False)):
        raise models.refusal(model, "output_attentions")
    is_standard = models.has_standard_attention(model)
    # An old encoder-decoder may mask differently without a cache, so its cache is dropped later.
    accepts_use_cache = hasattr(config, "use_cache") and (
        is_standard or not config.is_encoder_decoder
    )
    is_left_to_a_backbone = not models.has_stock_class_forward(model) and models.backbone_of(model)
    passes_it_on = model.njt_options.takes_any and not is_left_to_a_backbone
    accepts_use_cache &= passes_it_on or "use_cache" in model.njt_options.positional
    if accepts_use_cache and arguments.get("use_cache") is None and cache_in(arguments) is None:
        arguments["use_cache"] = False
    for prefix in "", "decoder_":
        # With a mask, transformers does not look for documents, which a graph could not skip.
        tokens, name = tokens_in(arguments, prefix), f"{prefix}attention_mask"
        needs_one = (
            is_standard and name in model.njt_options.positional and arguments.get(name) is None
        )
        needs_one = needs_one and cache_in(arguments) is None and type(tokens) is JaggedTensor
        if arguments.get(name) is True or (needs_one and arguments.get("position_ids") is None):
            ones = arguments[name] = torch.ones(
                tokens.shape[:2], dtype=torch.int64, device=tokens.device
            )
            with scope.reopened():
                note_constant(ones, 1)

    context = functools.partial(
        _set_up, model, is_standard and attention.has_stock_attention(model)
    )
    scope.contexts.append(context)
    try:
        with context():
            return models.call_stock(model, arguments)
    except IndexError:
        tokens = tokens_in(arguments)
        if type(tokens) is JaggedTensor:
            with scope.reopened():
                needs = f"{type(model).__name__} needs a token in each sequence"
                tokens._layout.ragged.require_at_least(1, needs)
        raise
    except (RuntimeError, TypeError) as error:
        if "_njt_reason" in vars(error) and not vars(error).setdefault("_njt_model", None):
            vars(error)["_njt_model"] = type(model).__name__
            error.args = (f"an unpadded {type(model).__name__} cannot run this: {error.args[0]}",)
        raise


@contextlib.contextmanager
def _set_up(model: Any, is_standard: bool) -> Iterator[None]:
    with attention.in_use_by(model) if is_standard else contextlib.nullcontext():
        # Chunks only save memory, and no length need be a multiple of their size.
        size = getattr(model.config, "chunk_size_feed_forward", 0)
        chunked = [vars(m) for m in model.modules() if _CHUNK in vars(m)] if size else []
        for layer in chunked:
            layer[_CHUNK] = 0
        try:
            yield
        finally:
            for layer in chunked:
                layer[_CHUNK] = size


_CHUNK = "chunk_size_feed_forward"
