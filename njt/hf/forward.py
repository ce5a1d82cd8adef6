"""The forward of an unpadded model: the stock code under `njt.vectorize`, on jagged arguments."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from njt._torch import dynamo
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.hf import attention, models
from njt.hf.arguments import PackedCall, cache_in, plan_for, tokens_in
from njt.hf.hidden_states import on_the_path
from njt.vectorize import (
    Options,
    call_in_a_graph,
    call_vectorized,
    note_constant,
    register,
    waiting,
)

generating = threading.local()  # its `step` takes each forward while generate() runs
# Dense arguments with a row for each sequence.
_OF_EACH_SEQUENCE = re.compile("labels?$|^(start|end)_positions$|^mc_token_ids$")


def forward(model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    names = model.njt_options.positional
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
        return call_in_a_graph(model, (), arguments)

    plan = _plan(model, arguments)
    if not isinstance(plan, PackedCall):
        return model.njt_stock_forward(**arguments) if plan is None else plan[0]
    if is_compiling and not plan.keeps_hidden_states:
        return _finish(plan, call_in_a_graph(model, (), plan.arguments))
    return _run(model, plan)


def _needs_no_plan(arguments: dict[str, Any]) -> bool:
    given = [name for name, value in arguments.items() if value is not None]
    is_jagged = isinstance(tokens_in(arguments), JaggedTensor)
    return is_jagged and not any("mask" in name or "position_ids" in name for name in given)


@torch.compiler.disable
def _plan(model: Any, arguments: dict[str, Any]) -> PackedCall | tuple[Any] | None:
    """None for the stock path. A tuple holds the result itself."""
    register(model)
    step = getattr(generating, "step", None)
    with waiting(None):
        if step is not None and not model.config.is_encoder_decoder:
            return step(model, arguments)
        return plan_for(model, arguments)


@torch.compiler.disable
def _run(model: Any, plan: PackedCall) -> Any:
    with waiting(None):
        with on_the_path(model, plan) if plan.keeps_hidden_states else contextlib.nullcontext():
            output = run_in_a_scope(model, plan.arguments, may_split=True)
        return plan.finish(output)


def run_in_a_scope(model: nn.Module, arguments: dict[str, Any], may_split: bool) -> Any:
    dense = [name for name, value in arguments.items() if _is_dense(value)]
    batched = tuple(name for name in dense if _OF_EACH_SEQUENCE.search(name))
    options = Options(split=may_split, batched=batched, may_run_dense=False)
    return call_vectorized(functools.partial(run_jagged, model), (), arguments, options)


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, JaggedTensor) and value.ndim > 0


@torch.compiler.disable
def _finish(plan: PackedCall, output: Any) -> Any:
    return plan.finish(output)


def run_jagged(model: Any, **arguments: Any) -> Any:
    """Inside a scope."""
    scope, config = thread.active, model.config
    if arguments.get("output_attentions", getattr(config, "output_attentions", False)):
        raise models.refusal(model, "output_attentions")
    is_standard = models.has_standard_attention(model)
    # An old encoder-decoder may mask differently without a cache, so its cache is dropped later.
    accepts_use_cache = hasattr(config, "use_cache") and (
        is_standard or not config.is_encoder_decoder
    )
    accepts_use_cache = accepts_use_cache and (
        model.njt_options.takes_any or "use_cache" in model.njt_options.positional
    )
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
