"""Keys and values without padding: each sequence has a run of one buffer, with room to grow."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import packed_values_as, wrap
from njt.core.scope import thread
from njt.core.structure.layout import Gaps, Layout
from njt.core.structure.ragged import Ragged
from njt.hf import attention, models
from njt.hf.models import Model, Output
from njt.hf.packing import Rows
from njt.kernels.common.streams import upload
from njt.vectorize import length_of

_CPU = torch.device("cpu")


class Places:
    """Where the sequences lie in the buffers of all layers, after some tokens were `added`."""

    ragged: Ragged
    room: int

    def __init__(self, before: "Places | None", added: Ragged, room: int) -> None:
        past = 0 * added.host_lengths if before is None else before.ragged.host_lengths
        lengths = past + added.host_lengths
        self.added, self.ragged = added, Ragged.from_lengths(lengths).to(added.device)
        self.room = room if before is None else before.room
        if before is not None and (lengths <= before.offsets.diff()).all():
            self.offsets: Tensor = before.offsets
        else:
            self.room *= 1 if before is None else 2
            self.offsets = Ragged.from_lengths(lengths + self.room).offsets
        self.new_rows = added.to(_CPU).rows_from(self.offsets[:-1] + past)
        self._on: dict[torch.device, tuple[Tensor, Layout]] = {}

    def on(self, device: torch.device) -> tuple[Tensor, Layout]:
        if device not in self._on:
            ragged = self.ragged.to(device)
            layout = Layout(ragged, 2, Gaps(ragged, offsets=self.offsets))
            self._on[device] = upload(self.new_rows, device), layout
        return self._on[device]


class _Layer:
    """What transformers calls, inside a scope. `coming` is set before each forward."""

    coming: Places
    held: Places | None = None
    keys: Any
    values: Any

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        before, places = self.held, self.coming
        if before is places:
            raise NotImplementedError("a layer of the cache is written twice in one step")
        with thread.active.reopened():
            self.keys, self.values = (
                self._stored(self.keys, keys),
                self._stored(self.values, values),
            )
            self.held, self.is_initialized = places, True
            if before is None:
                return keys, values
            layout = places.on(keys.device)[1]
            return wrap(self.keys, layout), wrap(self.values, layout)

    def _stored(self, buffer: Any, states: Any) -> Tensor:
        before, places = self.held, self.coming
        data = packed_values_as(states, Layout(places.added.to(states.device), 2))
        if before is None or before.offsets is not places.offsets:
            old, buffer = (
                buffer,
                data.new_zeros(1, data.shape[1], int(places.offsets[-1]), data.shape[3]),
            )
            if before is not None:
                rows = [before.ragged.to(_CPU).rows_from(each.offsets) for each in (before, places)]
                buffer[:, :, upload(rows[1], data.device)] = old[:, :, upload(rows[0], data.device)]
        return buffer.index_copy_(2, places.on(data.device)[0], data)

    def get_seq_length(self) -> Any:
        return 0 if self.held is None else length_of(self.held.ragged)

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, int]:
        return query_length if self.held is None else length_of(self.coming.ragged), 0

    def padded(self, lengths: Tensor, width: int) -> list[Tensor]:
        """The first `lengths` keys and values, as a stock cache has them: padded on the left."""
        assert self.held is not None
        columns = torch.arange(width, device="cpu") - (width - lengths)[:, None]
        rows = upload(self.held.offsets[:-1, None] + columns.clamp(min=0), self.keys.device)
        return [buffer[0, :, rows].transpose(0, 1) for buffer in (self.keys, self.values)]


@functools.cache
def layer_class() -> type:
    from transformers.cache_utils import DynamicLayer

    return type("PackedLayer", (_Layer, DynamicLayer), {})


def grows(stock_cache: object) -> bool:
    """Whether it is the default kind, or None."""
    from transformers.cache_utils import DynamicCache

    return stock_cache is None or isinstance(stock_cache, DynamicCache)


def can_fill(stock_cache: Output) -> bool:
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    if type(stock_cache) is not DynamicCache or stock_cache.offloading:
        return False
    kinds = set(map(type, stock_cache.layers))
    return kinds <= {DynamicLayer, DynamicSlidingWindowLayer} and not stock_cache.get_seq_length()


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


def with_packed_layers(stock_cache: Output, count: int) -> Output:
    packed = copy.copy(stock_cache)
    packed.layers = [layer_class()() for _ in range(count)]
    return packed


class Prefill:
    """One padded call that returns a cache. The model writes to `cache`, which has no padding."""

    def __init__(self, stock_cache: Output, rows: Rows, layer_count: int) -> None:
        self.stock_cache, self.rows = stock_cache, rows
        self.cache = with_packed_layers(stock_cache, len(stock_cache.layers) or layer_count)
        places = Places(None, rows.ragged, 0)
        for layer in self.cache.layers:
            layer.coming = places

    def filled(self) -> Output:
        """The stock cache, with zeros at the padding."""
        layout = Layout(self.rows.ragged, 1)
        for at, layer in enumerate(self.cache.layers):
            if layer.held is not None:
                states = (wrap(x.transpose(1, 2), layout) for x in (layer.keys, layer.values))
                self.stock_cache.update(*(self.rows.unpack(x).transpose(1, 2) for x in states), at)
        return self.stock_cache
