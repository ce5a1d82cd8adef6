"""An unpadded module has a subclass of its stock class, with another `forward` and `generate`.

So it holds no reference to itself, and a copy or a replica runs its own weights.
"""

import functools
from typing import Any

from torch import nn

from njt.hf import attention, forward, generation, models, rope, trainer
from njt.vectorize import Options, register, same_name_subclass, waiting

_METHODS = ("forward", "generate")


def is_unpadded(module: nn.Module) -> bool:
    return hasattr(type(module), "njt_stock_forward") and "njt_is_restored" not in vars(module)


def install(module: Any) -> None:
    if not hasattr(type(module), "njt_stock_forward"):
        stock: Any = type(module)
        module.__class__ = _unpadded_class(stock, models.follows_the_length(module))
        for name in _METHODS:  # such as accelerate's wrappers, which would hide the class's
            if name in vars(module):
                vars(module)[f"njt_stock_{name}"] = vars(module).pop(name)
    vars(module).pop("njt_is_restored", None)
    register(module)


def remove(module: Any) -> None:
    if "njt_stock_forward" not in vars(type(module)):  # FSDP2 has made a subclass in its turn
        vars(module)["njt_is_restored"] = True
        return
    module.__class__ = module.njt_options.parent
    for name in _METHODS:
        if f"njt_stock_{name}" in vars(module):
            vars(module)[name] = vars(module).pop(f"njt_stock_{name}")


@functools.cache
def _unpadded_class(stock: Any, is_rotary: bool) -> type:
    serve = rope.forward if is_rotary else forward.forward

    @functools.wraps(stock.forward)  # generate() and Trainer choose what to pass by the signature
    def unpadded_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self, "njt_is_restored"):
            return self.njt_stock_forward(*args, **kwargs)
        return serve(self, args, kwargs)

    def train(self: Any, mode: bool = True) -> Any:
        trainer.prepare_for_evaluation()
        return stock.train(self, mode)

    options = Options(split=True, parent=stock, may_run_dense=False)
    members: dict[str, object] = {
        "forward": unpadded_forward,
        "train": train,
        "__reduce_ex__": lambda self, _: (_new_module, (stock, is_rotary), self.__getstate__()),
        # Looked up at each call, since libraries patch the stock class.
        "njt_stock_forward": lambda self, *args, **kwargs: stock.forward(self, *args, **kwargs),
        "njt_run": lambda self, args, kwargs, traced: forward.run_in_a_scope(
            self, kwargs, not traced
        ),
    }
    if hasattr(stock, "generate"):

        @functools.wraps(stock.generate)
        def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
            if hasattr(self, "njt_is_restored"):
                return self.njt_stock_generate(*args, **kwargs)
            with waiting(None):
                return generation.generate(self, args, kwargs)

        def stock_generate(self: Any, *args: Any, **kwargs: Any) -> Any:
            return stock.generate(self, *args, **kwargs)

        members |= {"generate": generate, "njt_stock_generate": stock_generate}
    return same_name_subclass(options.for_signature_of(stock.forward, True), members)


def _new_module(stock: type, is_rotary: bool) -> Any:
    """Saved models name this function."""
    attention.register()  # this may be another process
    module: Any = object.__new__(_unpadded_class(stock, is_rotary))
    register(module)
    return module
