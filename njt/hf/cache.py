"""Keys and values without padding: each sequence has a run of one buffer, with room to grow."""

import functools
from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import packed_values_as, wrap
from njt.core.scope import thread
from njt.core.structure.layout import Gaps, Layout
from njt.core.structure.ragged import Ragged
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
