"""The forward of an unpadded model: the stock code under `njt.vectorize`, on jagged arguments."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from njt._torch import dynamo
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.hf import attention, models
from njt.hf.arguments import Plan, cache_in, plan_for, tokens_in
from njt.hf.hidden_states import on_the_path
from njt.vectorize import compile as compiled
from njt.vectorize.api import call_vectorized

generating = threading.local()  # its `step` takes each forward while generate() runs


def forward(model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    names = model.njt_positional
    if len(args) > len(names) or any(name in kwargs for name in names[: len(args)]):
        return model.njt_stock_forward(*args, **kwargs)  # which words the TypeError
    arguments = {**dict(zip(names, args)), **kwargs}
    if dynamo.is_exporting():
        if arguments.get("attention_mask") is not None or _needs_no_plan(arguments):
            raise models.refusal(model, "torch.export with a mask, on which its shapes depend")
        return model.njt_stock_forward(**arguments)
    is_compiling = torch.compiler.is_dynamo_compiling()
    if not is_compiling and thread.active is not None:
        return run_jagged(model, **arguments)
    if is_compiling and _needs_no_plan(arguments):
        return compiled.call_in_a_graph(model, (), arguments)

    plan = _plan(model, arguments)
    if not isinstance(plan, Plan):
        return model.njt_stock_forward(**arguments) if plan is None else plan[0]
    if is_compiling and not plan.keeps_hidden_states:
        return _finish(plan, compiled.call_in_a_graph(model, (), plan.arguments))
    return _run(model, plan)


def _needs_no_plan(arguments: dict[str, Any]) -> bool:
    given = [name for name, value in arguments.items() if value is not None]
    is_jagged = isinstance(tokens_in(arguments), JaggedTensor)
    return is_jagged and not any("mask" in name or "position_ids" in name for name in given)


@torch.compiler.disable
def _plan(model: Any, arguments: dict[str, Any]) -> Plan | tuple[Any] | None:
    """None for the stock path. A tuple holds the result itself."""
    compiled.register(model)
    step = getattr(generating, "step", None)
    if step is not None and not model.config.is_encoder_decoder:
        return step(model, arguments)
    return plan_for(model, arguments)


@torch.compiler.disable
def _run(model: Any, plan: Plan) -> Any:
    with on_the_path(model, plan) if plan.keeps_hidden_states else contextlib.nullcontext():
        output = call_vectorized(functools.partial(run_jagged, model), (), plan.arguments, True)
    return plan.finish(output)


@torch.compiler.disable
def _finish(plan: Plan, output: Any) -> Any:
    return plan.finish(output)


def run_jagged(model: Any, **arguments: Any) -> Any:
    """Inside a scope."""
    scope, config = thread.active, model.config
    if arguments.get("output_attentions", getattr(config, "output_attentions", False)):
        raise models.refusal(model, "output_attentions")
    is_standard = models.has_standard_attention(model)
    # An old encoder-decoder may mask differently without a cache, so its cache is dropped later.
    has_a_say = hasattr(config, "use_cache") and (is_standard or not config.is_encoder_decoder)
    has_a_say = has_a_say and (model.njt_takes_any or "use_cache" in model.njt_positional)
    if has_a_say and arguments.get("use_cache") is None and cache_in(arguments) is None:
        arguments["use_cache"] = False
    for prefix in "", "decoder_":
        # With a mask, transformers does not look for documents, which a graph could not skip.
        tokens, name = tokens_in(arguments, prefix), f"{prefix}attention_mask"
        needs_one = is_standard and name in model.njt_positional and arguments.get(name) is None
        needs_one = needs_one and cache_in(arguments) is None and type(tokens) is JaggedTensor
        if arguments.get(name) is True or (needs_one and arguments.get("position_ids") is None):
            ones = arguments[name] = torch.ones(
                tokens.shape[:2], dtype=torch.int64, device=tokens.device
            )
            with scope.reopened():
                scope.note_constant(ones, 1)

    context = functools.partial(_set_up, model, is_standard)
    scope.contexts.append(context)
    try:
        with context():
            return model.njt_stock_forward(**arguments)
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
    with attention.in_use(model.config) if is_standard else contextlib.nullcontext():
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
