"""An unpadded module has a subclass of its stock class, with another `forward` and `generate`.

So it holds no reference to itself, and a copy or a replica runs its own weights.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from njt.hf import (
    attention,
    continuous,
    forward,
    generation,
    image_positions,
    mixers,
    models,
    parallel,
    prompts,
    quantized,
    rope,
    routes,
    trainer,
)
from njt.vectorize import Options, masking_each_clip, register, same_name_subclass, waiting

_METHODS = ("forward", "generate")
_MASKED = "njt_masked"  # the configs that `install` has given an attention function
_WRAPPED = "njt_wrapped"  # the methods that another library wrapped while they were unpadded


def is_unpadded(module: nn.Module) -> bool:
    return hasattr(type(module), "njt_stock_forward") and "njt_is_restored" not in vars(module)


def _server_by_class(module: nn.Module) -> Callable[..., Any] | None:
    if models.is_a_model(module):
        return forward.forward
    if parallel.is_sharded(module):
        return parallel.forward
    if mixers.is_a_mixer(module):
        return mixers.forward
    return quantized.forward if quantized.is_quantized(module) else None


def install(module: Any) -> None:
    """Does nothing to a module that needs no help."""
    state = vars(module)
    if not hasattr(type(module), "njt_stock_forward"):
        serve = rope.forward if models.follows_the_length(module) else _server_by_class(module)
        if serve is None:
            return
        module.__class__ = _unpadded_class(module.__class__, serve)
        for name in _METHODS:  # such as accelerate's wrappers, which would hide the class's
            if name in state and name not in state.get(_WRAPPED, ()):
                state[f"njt_stock_{name}"] = state.pop(name)
    state.pop("njt_is_restored", None)
    # Fun-ASR's adaptor would attend to the padding. Eager attention is what it computes anyway.
    for config in models.unmasked_configs(module) if models.is_a_model(module) else ():
        config._attn_implementation = "eager"
        state.setdefault(_MASKED, []).append(config)
    register(module)


def remove(module: Any) -> None:
    routes.forget(module)
    state, kind = vars(module), type(module)
    for config in state.pop(_MASKED, ()):
        config._attn_implementation = None
    if "njt_stock_forward" not in vars(kind):  # FSDP2 has made a subclass in its turn
        state["njt_is_restored"] = True
        return
    module.__class__ = module.njt_options.parent
    for name in _METHODS:
        if name in state and getattr(state[name], "__func__", None) is vars(kind).get(name, name):
            del state[name]  # accelerate leaves the method there when it takes its wrapper off
        if name in state:  # it may call the unpadded method, which then goes on to the stock one
            state[_WRAPPED] = {*state.get(_WRAPPED, ()), name}
        elif f"njt_stock_{name}" in state:
            state[name] = state.pop(f"njt_stock_{name}")


def _stock_method(module: nn.Module, stock: type, name: str) -> Callable[..., Any]:
    return vars(module).get(f"njt_stock_{name}") or functools.partial(getattr(stock, name), module)


@functools.cache
def _unpadded_class(stock: Any, serve: Callable[..., Any]) -> type:
    @functools.wraps(stock.forward)  # generate() and Trainer choose what to pass by the signature
    def unpadded_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self, "njt_is_restored") or not hasattr(self, "njt_stock_forward"):
            return _stock_method(self, stock, "forward")(*args, **kwargs)
        if serve is forward.forward and continuous.is_a_step(kwargs):
            return continuous.forward(self, args, kwargs)
        return serve(self, args, kwargs)

    def train(self: Any, mode: bool = True) -> Any:
        trainer.prepare_for_evaluation()
        return stock.train(self, mode)

    options = Options(split=True, parent=stock, may_run_dense=False)
    members: dict[str, object] = {
        "forward": unpadded_forward,
        "train": train,
        "__reduce_ex__": lambda self, _: (
            _new_module,
            (stock, serve is rope.forward),
            self.__getstate__(),
        ),
        # Looked up at each call, since libraries patch the stock class.
        "njt_stock_forward": lambda self, *args, **kwargs: stock.forward(self, *args, **kwargs),
        "njt_run": lambda self, args, kwargs, traced: forward.run_in_a_scope(
            self, kwargs, not traced
        ),
    }
    members |= masking_each_clip(stock) | image_positions.overriding(stock)
    if hasattr(stock, "generate"):

        @functools.wraps(stock.generate)
        def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_unpadded(self):
                return _stock_method(self, stock, "generate")(*args, **kwargs)
            with waiting(None):
                return prompts.generate(self, args, kwargs)

        def stock_generate(self: Any, *args: Any, **kwargs: Any) -> Any:
            return stock.generate(self, *args, **kwargs)

        def stopping_criteria(self: Any, *args: Any, **kwargs: Any) -> Any:
            """No public hook sees which rows the loop takes for finished."""
            criteria = stock._get_stopping_criteria(self, *args, **kwargs)
            return generation.watched_criteria(self, criteria)

        members |= {"generate": generate, "njt_stock_generate": stock_generate}
        members["_get_stopping_criteria"] = stopping_criteria
    return same_name_subclass(options.for_signature_of(stock.forward, True), members)


def _new_module(stock: type, is_rotary: bool) -> Any:
    """Saved models name this function."""
    attention.register()  # this may be another process
    module: Any = object.__new__(stock)
    module.__class__ = _unpadded_class(
        stock, rope.forward if is_rotary else _server_by_class(module)
    )
    register(module)
    return module
