"""The stock cache, filled by a call without padding."""

import copy
import functools

from torch import Tensor

from njt.hf import attention, models
from njt.hf.models import Model, Output
from njt.hf.packing import Rows


class _Recorder:
    """A layer of an empty cache, which keeps the keys and values that it gets as they are."""

    written: tuple[Tensor, Tensor] | None = None

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple:
        if self.written is not None:
            raise NotImplementedError("a layer of the cache is written twice in one call")
        self.written = self.keys, self.values = keys, values
        return self.written

    def get_seq_length(self) -> int:
        return 0


@functools.cache
def _recorder_class() -> type:
    from transformers.cache_utils import DynamicLayer

    return type("Recorder", (_Recorder, DynamicLayer), {})


def grows(stock_cache: object) -> bool:
    """Whether the cache is None, or of the default kind that grows."""
    from transformers.cache_utils import DynamicCache

    return stock_cache is None or isinstance(stock_cache, DynamicCache)


def has_plain_layers(stock_cache: Output) -> bool:
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    if type(stock_cache) is not DynamicCache or stock_cache.offloading:
        return False
    return set(map(type, stock_cache.layers)) <= {DynamicLayer, DynamicSlidingWindowLayer}


def can_fill(stock_cache: Output) -> bool:
    return has_plain_layers(stock_cache) and not stock_cache.get_seq_length()


def empty_stock_cache(model: Model, given: Output) -> Output:
    """The caller's cache, or a new one. None if njt cannot fill it."""
    from transformers.cache_utils import DynamicCache

    config = model.config
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        return None
    if (
        not attention.can_serve(model)
        or models.cache_name(model) not in model.njt_options.positional
    ):
        return None
    backbone = models.innermost(model)
    if not hasattr(backbone, "njt_options") or not models.counts_columns(backbone):
        return None  # njt could not give later steps their positions
    stock_cache = DynamicCache(config=config) if given is None else given
    return stock_cache if can_fill(stock_cache) else None


def recorder_for(model: Model, stock_cache: Output) -> Output:
    count = len(stock_cache.layers) or getattr(model.config, "num_hidden_layers", 0)
    recorder = copy.copy(stock_cache)
    recorder.layers = [_recorder_class()() for _ in range(count)]
    return recorder


class Prefill:
    """One padded call that returns a cache. The model writes to `cache`, which has no padding."""

    def __init__(self, model: Model, stock_cache: Output, rows: Rows) -> None:
        self.stock_cache, self.rows, self.cache = (
            stock_cache,
            rows,
            recorder_for(model, stock_cache),
        )

    def filled(self) -> Output:
        """The stock cache, with zeros at the padding."""
        for at, layer in enumerate(self.cache.layers):
            if layer.written is not None:
                states = (self.rows.unpack(x.transpose(1, 2)) for x in layer.written)
                self.stock_cache.update(*(x.transpose(1, 2) for x in states), at)
        return self.stock_cache
