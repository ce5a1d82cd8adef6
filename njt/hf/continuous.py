"""The steps of transformers' continuous batching: `generate_batch` and its manager.

Transformers schedules the requests and owns the pages. A step is one row of packed tokens, for
which the stock code copies all keys out of the pages and scores every query against all of them.
Here each request attends to its own keys, where they lie.
"""

import functools
import sys
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from njt._torch.versions import parse_version
from njt.attention.call import Call
from njt.attention.choice import attend
from njt.core.structure.ragged import Ragged
from njt.hf import attention
from njt.hf.models import Arguments, Model, Output
from njt.kernels.attention.options import Options
from njt.kernels.common.dtypes import autocast_operand

_OLDEST = (5, 27)  # the cache's interface changes between releases

# The caches in whose last step every layer handed its keys straight to the attention function.
# Some models work on them first, as latent attention does, and need the stock copy.
_read_only_by_attention: weakref.WeakSet[object] = weakref.WeakSet()


def is_a_step(arguments: Arguments) -> bool:
    return "write_index" in arguments and arguments.get("cache") is not None


def forward(model: Model, args: tuple[object, ...], arguments: Arguments) -> Output:
    """Runs a step. It has no padding to skip, so all but attention is the stock code."""
    if torch.compiler.is_compiling() or not _can_serve(model, arguments):
        return model.njt_stock_forward(*args, **arguments)
    cache, config = arguments["cache"], model.config.get_text_config()
    step = _Step(arguments, attention.own_setting(config))
    with attention.served_by(step, config):
        output = model.njt_stock_forward(*args, **arguments | {"cache": _Cache(cache, step)})
    if step.keys_went_straight and step.pending is None:
        _read_only_by_attention.add(cache)
    return output


def _can_serve(model: Model, arguments: Arguments) -> bool:
    if isinstance(arguments["cache"], _Cache):  # a model further out serves this step
        return False
    if not _knows_transformers() or arguments.get("attention_mask") is None:
        return False  # without a mask it runs FlashAttention, which keeps requests apart itself
    if arguments["write_index"][0].is_cuda and torch.cuda.is_current_stream_capturing():
        return False  # a replay would keep this step's lengths
    return attention.can_serve(model) and all(
        # Inputs are padded to the sizes of a graph.
        mask.shape[-2:] == (arguments["cu_seq_lens_q"][-1], arguments["cu_seq_lens_k"][kind][-1])
        for kind, mask in _masks(arguments).items()
    )


@functools.cache
def _knows_transformers() -> bool:
    return parse_version(sys.modules["transformers"].__version__) >= _OLDEST


def _masks(arguments: Arguments) -> dict[str, Tensor]:
    """The mask for each type of layer."""
    masks: Tensor | dict[str, Tensor] = arguments["attention_mask"]
    return masks if isinstance(masks, dict) else dict.fromkeys(arguments["cu_seq_lens_k"], masks)


def _ragged(offsets: Tensor) -> Ragged:
    return Ragged.from_lengths(offsets.cpu().long().diff()).to(offsets.device)


class _Layers:
    """What all layers of one type, full or sliding, have in common in a step."""

    def __init__(self, allocator: Output, mask: Tensor, queries: Ragged, step: Arguments) -> None:
        self.mask, self.page_size = mask, allocator.tokens_per_page
        self.rows: Tensor = step["read_index"][allocator.index]  # empty if no request has a past
        offsets = step["cu_seq_lens_k"][allocator.layer_type]
        self.keys = _ragged(offsets) if len(self.rows) else queries
        slides = allocator.layer_type == "sliding_attention"
        self.left = allocator.sliding_window - 1 if slides else -1

    @functools.cached_property
    def pages(self) -> tuple[Tensor, Tensor]:
        """The flat page table, and where each request's keys start along it."""
        keys, size, device = self.keys, self.page_size, self.rows.device
        firsts = torch.arange(0, keys.max_length, size, device=device)
        places = (keys.offsets[:-1, None] + firsts).clamp(max=keys.total - 1)
        starts = torch.arange(keys.count + 1, device=device) * (len(firsts) * size)
        return self.rows[places.flatten()] // size, starts


class _Update(NamedTuple):
    """What the cache gave a layer. With `pools`, `k` and `v` hold no data."""

    k: Tensor
    v: Tensor
    pools: tuple[Tensor, Tensor] | None = None


class _Step:
    """Serves the cache updates and the attention of one forward."""

    def __init__(self, arguments: Arguments, own_setting: str) -> None:
        self.cache, self.own_setting = arguments["cache"], own_setting
        self.queries = _ragged(arguments["cu_seq_lens_q"])
        self.layers = {
            kind: _Layers(self.cache.cache_allocators[kind], mask, self.queries, arguments)
            for kind, mask in _masks(arguments).items()
        }
        self.reads_in_place = self.cache in _read_only_by_attention
        self.keys_went_straight = True
        self.pending: _Update | None = None  # until attention takes it

    def update(self, k: Tensor, v: Tensor, layer: int, kwargs: Arguments) -> tuple[Tensor, Tensor]:
        if self.pending is not None:
            self._note_a_detour()
        allocator = self.cache.layer_to_allocator[layer]
        rows = self.layers[allocator.layer_type].rows
        # A window's pages are a ring, in which new keys overwrite some that this step still reads.
        if self.reads_in_place and allocator.supports_block_table and len(rows):
            no_reads = [rows[:0]] * len(kwargs["read_index"])
            self.cache.update(k, v, layer, kwargs | {"read_index": no_reads})
            k, v = (
                x.new_empty(1, x.shape[1], len(rows), x.shape[3], device="meta") for x in (k, v)
            )
            self.pending = _Update(k, v, allocator.get_cache_for_block_table(layer))
        else:
            self.pending = _Update(*self.cache.update(k, v, layer, kwargs))
        return self.pending.k, self.pending.v

    def mask(self, options: Arguments) -> None:
        raise NotImplementedError("in continuous batching, a model cannot make a mask of its own")

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: object, options: Arguments
    ) -> Tensor:
        update, self.pending = self.pending, None
        layers = next((each for each in self.layers.values() if each.mask is mask), None)
        is_one_row = q.ndim == k.ndim == 4 and len(q) == len(k) == 1
        if layers is None or not is_one_row or options.get("position_bias") is not None:
            self._note_a_detour()
            stock = attention.stock_attention(module, self.own_setting)
            return stock(module, q, k, v, mask, **options)[0]
        pools = None
        if update is not None and update.k is k and update.v is v:
            pools = update.pools
        else:
            self._note_a_detour()

        softcap, dropout = options.get("softcap") or 0.0, options.get("dropout", 0.0)
        settings = Options(options.get("scaling"), layers.left, 0, True, softcap, dropout)
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        call = Call(q, k, v, self.queries, layers.keys, settings, sinks=attention.sinks_in(options))
        if pools is not None:
            (table, starts), (k, v) = layers.pages, (pool.flatten(0, 1) for pool in pools)
            call = call._replace(
                k=k, v=v, key_starts=starts, page_table=table, page_size=layers.page_size
            )
        return attend(_autocast(call))[0].unsqueeze(0)

    def run_inner(self, backbone: Model, arguments: Arguments) -> Output:
        return backbone.njt_stock_forward(**arguments)

    def _note_a_detour(self) -> None:
        """Keys went somewhere else than from an update straight into njt's attention."""
        self.keys_went_straight = False
        if self.reads_in_place:
            _read_only_by_attention.discard(self.cache)
            raise RuntimeError(
                "an unpadded model changed how it uses its keys between two steps of continuous "
                "batching. njt.hf.restore(model) gives back the stock model"
            )


def _autocast(call: Call) -> Call:
    q = autocast_operand(call.q)
    if call.key_starts is not None and call.k.dtype is not q.dtype:
        call = call.without_gaps()
    return call._replace(q=q, k=autocast_operand(call.k), v=autocast_operand(call.v))


class _Cache:
    """Stands for transformers' paged cache during a step."""

    def __init__(self, cache: object, step: _Step) -> None:
        self._cache, self._step = cache, step

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Arguments
    ) -> tuple[Tensor, Tensor]:
        return self._step.update(key_states, value_states, layer_idx, kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._cache, name)
