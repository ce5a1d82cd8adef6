"""A backbone's calls in `generate()` on the packed route, with a cache that has no padding.

Each sequence has a run of each layer's buffer, with room to grow. The model itself gets no cache:
to it, a step is a packed call with one token for each sequence that has not finished.
"""

import torch
from torch import Tensor

from njt.attention.backends import Backend
from njt.attention.call import Call
from njt.core.autograd.link import packed_values, wrap
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.hf import attention, models, packed, routes
from njt.hf.attention import Window
from njt.hf.models import Arguments, Model, Output
from njt.hf.packed import Recipe
from njt.hf.packed_attention import PackedAttention
from njt.hf.packing import Rows
from njt.hf.prefixes import Tree, TreeAttention
from njt.kernels.common.streams import upload

_CPU = torch.device("cpu")
_OPTIONS = {"use_cache": False, "return_dict": True}


class _Runs:
    """Where the keys lie, in all layers that have one window. Its tensors are on the host.

    Attributes:
        offsets: Where each run starts, and the end of the last.
        lengths: How many keys each run holds.
        sources: For each slot, where it is read from while the buffers are laid out anew.
    """

    def __init__(self, left: int, room: int, device: torch.device) -> None:
        self.left, self.room, self.device = left, room, device
        self.sources: Tensor | None = None

    def lay_out(self, ends: Tensor, lengths: Tensor, grows: Tensor, nodes: Tensor | None) -> None:
        """The keys are the `lengths` rows before `ends`. Runs that are in `grows` get room."""
        # One key more than the window needs, since the loop may take back its last step.
        self.lengths = lengths if self.left < 0 else lengths.clamp(max=self.left + 1)
        slots = Ragged.from_lengths(self.lengths + grows * self.room)
        sources = torch.minimum(slots.rows_from(ends - self.lengths), ends[slots.ids] - 1)
        self.sources = upload(sources if nodes is None else nodes[sources], self.device)
        self.offsets, self.free = slots.offsets, self.room

    def advance(self, active: Tensor, keeps_the_finished: bool) -> None:
        """Makes a place for one more key of each active sequence."""
        self.sources = None
        if not self.free:
            self.room *= 2 if self.left < 0 else 1
            grows = torch.zeros_like(self.lengths).index_fill_(0, active, 1)
            kept = self.lengths if keeps_the_finished else self.lengths * grows
            self.lay_out(self.offsets[:-1] + self.lengths, kept, grows, None)
        self.free -= 1
        starts, lengths = self.offsets[active], self.lengths[active]
        self.new_rows = upload(starts + lengths, self.device)
        lengths += 1
        self.lengths = self.lengths.index_copy(0, active, lengths)
        self.keys = Ragged.from_lengths(lengths).to(self.device)
        self.key_starts = upload(torch.cat([starts, self.offsets[-1:]]), self.device)


class _Prefill(PackedAttention):
    """Attends as `inner` does, and keeps the keys."""

    def __init__(self, inner: PackedAttention, decoder: "Decoder", tree: Tree | None) -> None:
        super().__init__(inner.ragged, list(inner.masks), inner.own)
        self.inner, self.decoder, self.nodes = inner, decoder, tree and tree.host_nodes

    def keys_for(self, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        decoder = self.decoder
        at = decoder.cache_layers[len(decoder.layers)]
        left = window.left if at is None or at in decoder.sliding else -1  # as the stock one keeps
        if left not in decoder.runs:
            runs = decoder.runs[left] = _Runs(left, decoder.room, k.device)
            counts = decoder.counts
            runs.lay_out(counts.cumsum(0), counts, torch.ones_like(counts), self.nodes)
        runs = decoder.runs[left]
        assert runs.sources is not None
        decoder.layers.append((runs, [x.index_select(2, runs.sources) for x in (k, v)]))
        return self.inner.keys_for(k, v, window)

    def placed(self, call: Call) -> Call:
        return self.inner.placed(call)


class _Step(PackedAttention):
    def __init__(self, decoder: "Decoder", recipe: Recipe, own: str) -> None:
        super().__init__(decoder.one_each, recipe.masks, own)
        self.layers, self.backends = iter(decoder.layers), decoder.backends

    def keys_for(self, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        self.runs, buffers = next(self.layers)
        if self.runs.sources is not None:
            buffers[:] = (x.index_select(2, self.runs.sources) for x in buffers)
        rows = self.runs.new_rows
        return buffers[0].index_copy_(2, rows, k), buffers[1].index_copy_(2, rows, v)

    def placed(self, call: Call) -> Call:
        options = call.options._replace(bottom_right=True)
        return call._replace(keys=self.runs.keys, key_starts=self.runs.key_starts, options=options)


class Decoder:
    """Attributes:
    counts: How many tokens of each sequence have been read, on the host.
    active: The rows that have not finished, on the host.
    """

    def __init__(self, model: Model, room: int, keeps_the_finished: bool, stock: list) -> None:
        """`stock` are the layers of the cache that this one stands in for."""
        self.sliding = {at for at, layer in enumerate(stock) if layer.is_sliding}
        self.model, self.room, self.keeps_the_finished = model, room, keeps_the_finished
        self.runs: dict[int, _Runs] = {}
        self.layers: list[tuple[_Runs, list[Tensor]]] = []

    def _recipe_for(self, arguments: Arguments) -> Recipe | None:
        recipe = routes.recipe_for(self.model, arguments | self.axes | {"attention_mask": True})
        return None if isinstance(recipe, str) or recipe.cache_layers is None else recipe

    def prefill(self, inputs: dict[str, Tensor], rows: Rows) -> Output:
        """Reads prompts that are padded on the left. Returns None if they cannot run packed."""
        arguments = {name: rows.pack(name, x) for name, x in inputs.items()}
        self.axes = {models.AXES_ARE_LAST: True} if inputs["position_ids"].ndim == 3 else {}
        if (recipe := self._recipe_for(arguments)) is None:
            return None
        ragged, own = rows.ragged, attention.own_setting(self.model.config)
        self.counts, self.cache_layers = ragged.host_lengths, recipe.cache_layers or ()
        self.first_columns = rows.is_real.shape[1] - self.counts
        self.keep(torch.arange(ragged.count, device=_CPU), ragged.device)
        plain = {name: packed_values(x) for name, x in arguments.items()}
        tree = packed.tree_for(self.model, plain, ragged, recipe, has_own_positions=True)
        inner = PackedAttention(ragged, recipe.masks, own)
        inner = inner if tree is None else TreeAttention(tree, recipe.masks, own)
        server = _Prefill(inner, self, tree)
        output = packed.run_backbone(self.model, plain | _OPTIONS | self.axes, recipe, server, tree)
        states = output["last_hidden_state"]
        states = states if tree is None else states.index_select(1, tree.nodes)
        output["last_hidden_state"] = rows.unpack(wrap(states, Layout(ragged, 1)))
        return output

    def keep(self, active: Tensor, device: torch.device) -> None:
        self.active, self.on_device = active, upload(active, device)
        self.one_each = Ragged.from_lengths(torch.ones_like(active)).to(device)
        self.backends: dict[tuple, Backend] = {}

    def step(self, inputs: dict[str, Tensor]) -> Output:
        """Runs one step on `(B, 1)` inputs. The states of finished rows are 0."""
        count, layout = len(self.counts), Layout(self.one_each, 1)
        if (inputs["position_ids"].ndim == 3) != bool(self.axes):
            return None
        if has_finished := len(self.active) < count:
            inputs = {name: x.index_select(0, self.on_device) for name, x in inputs.items()}
        plain = {name: x.transpose(0, 1) for name, x in inputs.items()}
        recipe = self._recipe_for({name: wrap(x, layout) for name, x in plain.items()})
        if recipe is None or recipe.cache_layers != self.cache_layers:
            return None
        for runs in self.runs.values():
            runs.advance(self.active, self.keeps_the_finished)
        self.counts = self.counts.index_add(0, self.active, self.one_each.host_lengths)
        server = _Step(self, recipe, attention.own_setting(self.model.config))
        output = packed.run_plain(self.model, plain | _OPTIONS | self.axes, recipe, server)
        states = output["last_hidden_state"].transpose(0, 1)
        if has_finished:
            states = states.new_zeros(count, *states.shape[1:]).index_copy_(
                0, self.on_device, states
            )
        output["last_hidden_state"] = states
        return output

    def hand_over(self, stock_cache: Output, width: int) -> None:
        """Fills an empty stock cache with the first `width` columns, and frees this one."""
        columns = torch.arange(width, device=_CPU) - (self.first_columns + self.counts)[:, None]
        sources = {}
        for left, runs in self.runs.items():
            ends = runs.offsets[:-1] + runs.lengths
            slots = (ends[:, None] + columns).clamp(0, int(runs.offsets[-1]) - 1)
            sources[left] = upload(slots, runs.device)
        for at in self.cache_layers:
            runs, buffers = self.layers.pop(0)
            if at is not None:
                stock_cache.update(
                    *(x[0, :, sources[runs.left]].transpose(0, 1) for x in buffers), at
                )
