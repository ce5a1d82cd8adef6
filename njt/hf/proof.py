"""Finds out, on a few tokens, whether a stock model may run on plain packed tensors."""

import contextlib
import itertools
import threading
from concurrent.futures import Future

import torch
from torch import Tensor, nn

from njt.core.autograd.link import packed_values, packed_values_as, wrap
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.hf import attention, cache, models, packed
from njt.hf.arguments import LABELS
from njt.hf.attention import Window
from njt.hf.head import Seen, read_head
from njt.hf.models import Arguments, Model, Output
from njt.hf.packed import Recipe
from njt.hf.packed_attention import PackedAttention
from njt.ops.common.fallback import strict
from njt.vectorize import (
    Tokenwise,
    Unproven,
    band_of,
    constant_in,
    leaves_of,
    note_constant,
    read_band,
)

_LENGTHS = (4, 2, 5)
_REACH = 1 << 20  # of the masks that are read, and so the most tokens in a call
_UNUSABLE = Window(-2, -2)  # a model may make a mask that none of its layers takes
# What stock code raises when it is given a mask that is no tensor, or a batch that it cannot take.
_CANNOT_RUN = (RuntimeError, TypeError, ValueError, AttributeError, IndexError, AssertionError)


def prove(model: Model, arguments: Arguments) -> Recipe | str:
    """How to run calls of this form, or why they stay in the scope.

    It has a thread of its own, so that the caller's checkpoints, modes and profilers see nothing.
    """
    device = models.tokens_in(arguments).device
    modes = [torch.inference_mode(torch.is_inference_mode_enabled())]
    has_grad, is_autocast = torch.is_grad_enabled(), models.autocast_dtype(device)
    with torch.no_grad():
        few = _few_tokens(model, arguments)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()

    def in_the_caller_s_modes() -> Recipe | str:
        with contextlib.ExitStack() as stack:
            stack.enter_context(modes[0])
            stack.enter_context(torch.set_grad_enabled(has_grad))
            stack.enter_context(strict())
            if is_autocast:
                stack.enter_context(torch.autocast(device.type, is_autocast))
            try:
                return _prove(model, few)
            except Unproven as objection:
                return str(objection)
            except torch.OutOfMemoryError:
                raise
            except _CANNOT_RUN as error:
                return f"it does not run so: {error}"

    outcome = Future[Recipe | str]()

    def work() -> None:
        try:
            outcome.set_result(in_the_caller_s_modes())
        except BaseException as error:  # the caller's thread raises it
            outcome.set_exception(error)

    threading.Thread(target=work).start()  # a pool would refuse once the main thread has ended
    return outcome.result()


def _few_tokens(model: Model, arguments: Arguments) -> Arguments:
    """The call's own first values, which are sure to be valid, as a small batch."""
    device = models.tokens_in(arguments).device
    layout = Layout(Ragged.from_lengths(torch.tensor(_LENGTHS, device="cpu")).to(device), 1)

    def few(name: str, x: JaggedTensor) -> JaggedTensor:
        values = packed_values(x)
        values = values.index_select(1, layout.ragged.row_numbers % values.shape[1])
        if name == "input_ids" and (padding := models.position_of_padding(model)) is not None:
            values[0, 1] = padding  # such a model may skip it when it counts
        return wrap(values.clamp(min=0) if name in LABELS else values, layout)  # a loss needs some

    return {name: few(name, x) if type(x) is JaggedTensor else x for name, x in arguments.items()}


class _WatchedAttention:
    """Attention in the proof's scope, which accepts only what `PackedAttention` can do."""

    def __init__(self, scope: Tokenwise, model: Model) -> None:
        self.model = model
        self.scope, self.masks, self.calls = scope, list[Window | None](), 0
        self.packed = PackedAttention(scope.ragged, (), attention.own_setting(model.config))
        self.is_causal, self.inner_calls = True, list[tuple[Model, Arguments, Output]]()

    def run_inner(self, backbone: Model, arguments: Arguments) -> Output:
        output = backbone.njt_stock_forward(**arguments)
        self.inner_calls.append((backbone, arguments, output))
        self.scope.calls.clear()
        return output

    def mask(self, options: Arguments) -> Window | None:
        if self.calls:  # a checkpoint would ask again, and in another order
            raise Unproven("it makes masks between its layers")
        has_a_window = options.get("local_size") is not None
        if has_a_window and attention.shows_a_missing_mask(self.model, self.packed.own, options):
            raise Unproven("it attends both ways only in texts that are shorter than its window")
        with self.scope.unwatched():
            mask = attention.mask_in_a_scope(self.scope, self.model, self.packed.own, options)
        self.masks.append(None if mask is None else self._window(mask, options))
        return self.masks[-1]

    def _window(self, mask: object, options: Arguments) -> Window:
        with self.scope.reopened():
            padding, length = options.get("attention_mask"), options["kv_length"]
            is_whole = padding is None or constant_in(padding) == 1
            if not is_whole or band_of(mask, length, length, [1, 1], seen=True) is None:
                return _UNUSABLE
            # That mask depends only on the distance, but was read only as far as these tokens go.
            zero, keys = torch.tensor(0, device="cpu"), torch.arange(2 * _REACH + 1, device="cpu")
            line = options["mask_function"](zero, zero, zero + _REACH, keys).expand_as(keys)
            if (band := read_band(line, _REACH)) is None:
                return _UNUSABLE
        return Window(band.left, band.right)

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: object, options: Arguments
    ) -> Tensor:
        self.calls += 1
        if mask is _UNUSABLE:
            raise Unproven("its mask is not causal, a window or full")
        with self.scope.reopened():
            is_blank = isinstance(mask, Tensor) and mask.is_floating_point()
            is_blank = is_blank and constant_in(mask) == 0  # type: ignore[arg-type]
            is_known = mask is None or type(mask) is Window or is_blank
            if not is_known or options.get("position_bias") is not None:
                raise Unproven("its attention has a mask or a bias of its own")
            if any(type(x) is not JaggedTensor or self.scope.token_dim(x) != 2 for x in (q, k, v)):
                raise Unproven("its attention is not among the tokens of a sequence")
            used = [options.get(name) for name in ("scaling", "dropout", "softcap")]
            is_shared = type(attention.sinks_in(options)) in (Tensor, nn.Parameter, type(None))
            if not is_shared or any(type(x) not in (int, float, type(None)) for x in used):
                raise Unproven("its attention has options that differ between sequences")
            self.is_causal &= self.packed.window_of(module, mask, options).right == 0
            ragged = self.scope.ragged
            q, k, v = (packed_values_as(x, Layout(ragged, 2)) for x in (q, k, v))  # type: ignore[arg-type]
            return wrap(self.packed.attend(module, q, k, v, mask, options), Layout(ragged, 1))


def _same_random_numbers(device: torch.device) -> contextlib.AbstractContextManager:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def _random_state(device: torch.device) -> Tensor:
    others = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return torch.cat([torch.get_rng_state(), *others])


def _watch(model: Model, arguments: Arguments, insists: bool) -> tuple[Output, Tokenwise, Recipe]:
    tokens = models.tokens_in(arguments)
    state = itertools.chain(model.parameters(), model.buffers())
    scope = Tokenwise(tokens._layout.ragged, state, insists=insists)
    server = _WatchedAttention(scope, model)
    ones = torch.ones_like(tokens if tokens.ndim == 2 else tokens[..., 0], dtype=torch.bool)
    random_state = _random_state(tokens.device)
    with _same_random_numbers(tokens.device), scope, attention.served_by(server, model.config):
        with scope.reopened():
            note_constant(ones, 1)
        output = models.call_stock(model, arguments | {"attention_mask": ones})
        if scope.objection or not (server.calls or scope.has_scanned):
            raise Unproven(scope.objection or "it does not call the attention function")
        with scope.reopened():
            flat = frozenset(name for name, x in output.items() if _is_flat(scope, name, x))
            results = {name: list(map(scope.ordinary, leaves_of(x))) for name, x in output.items()}
            is_repeatable = torch.equal(random_state, _random_state(tokens.device))
            head = None
            if insists and server.is_causal and len(server.inner_calls) == 1:
                calls = [Seen(c.name, c.op, c.args, c.kwargs, result) for c, result in scope.calls]
                head = read_head(model, arguments, output, server.inner_calls[0], calls)
    # The states of a prefix are copied to its sequences, and the copies lead to no later layer.
    is_used_whole = output.keys() <= {"loss", "logits", "last_hidden_state"}
    counts_tokens = any(getattr(part, "scale_grad_by_freq", False) for part in model.modules())
    is_used_whole = not torch.is_grad_enabled() or (is_used_whole and not counts_tokens)
    may_share = server.is_causal and is_repeatable and is_used_whole and not scope.has_scanned
    may_share = may_share and (head is not None or not server.inner_calls)
    limits = scope.least, min(scope.most, _REACH)
    layers = packed.checkpointed_layers(model)
    recipe = Recipe(server.masks, flat, *limits, layers, server.is_causal, may_share, head)
    return results, scope, recipe._replace(is_recurrent=scope.has_scanned)


def _is_flat(scope: Tokenwise, name: str, value: object) -> bool:
    found = [x for x in leaves_of(value) if x is not None]
    dims = {scope.token_dim(x) for x in found}
    if dims == {1} and any(type(x) is not JaggedTensor for x in found):
        dims = {None}
    if name == "loss" and value.ndim == 0 and scope.is_a_total(value):  # type: ignore[attr-defined]
        return False
    is_pooled = name == "pooler_output" and not scope.has_reduced
    if not is_pooled and not (dims <= {0} or dims == {1}):
        raise Unproven(f"its output `{name}` has no value for each token")
    return dims == {0}


def _prove(model: Model, arguments: Arguments) -> Recipe:
    tokens = models.tokens_in(arguments)
    _, scope, recipe = _watch(model, packed.completed(model, arguments), True)
    expected, unaided, _ = _watch(model, arguments, False)
    if scope.indices != unaided.indices:
        raise Unproven("it counts positions, or shifts labels, in a way of its own")
    with _same_random_numbers(tokens.device):
        output = packed.run(model, arguments, recipe)
    # The scope has shown the rest. This confirms the pooler, and positions that no table looks up.
    for name, wanted in expected.items():
        if not all(map(_are_close, leaves_of(output[name]), wanted)):
            raise Unproven(f"its output `{name}` differs when packed")
    if torch.is_grad_enabled() or "position_ids" not in arguments or len(expected) > 1:
        return recipe
    if recipe.is_recurrent or not recipe.is_causal or "last_hidden_state" not in expected:
        return recipe
    with _same_random_numbers(tokens.device):
        return recipe._replace(cache_layers=_cache_layers(model, arguments, recipe))


class _KeysSeen(PackedAttention):
    seen: list[tuple[Tensor, Tensor]]

    def keys_for(self, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        self.seen.append((k, v))
        return k, v


def _cache_layers(model: Model, arguments: Arguments, recipe: Recipe) -> list[int | None] | None:
    """For `generate()`, which keeps the keys that attention gets, and may have to return them."""
    if (stock_cache := cache.empty_stock_cache(model, None)) is None:
        return None
    recorder, ragged = (
        cache.recorder_for(model, stock_cache),
        models.tokens_in(arguments)._layout.ragged,
    )
    plain = {k: packed_values(x) if type(x) is JaggedTensor else x for k, x in arguments.items()}
    server = _KeysSeen(ragged, recipe.masks, attention.own_setting(model.config))
    server.seen, plain = [], plain | {"use_cache": True, models.cache_name(model): recorder}
    try:
        packed.run_plain(model, plain, recipe, server)
    except _CANNOT_RUN:
        return None
    written = {at: layer.written for at, layer in enumerate(recorder.layers) if layer.written}
    found = [
        next((at for at, own in written.items() if own[0] is k and own[1] is v), None)
        for k, v in server.seen
    ]
    if set(found) != set(written):
        return None
    return [None if at in found[:place] else at for place, at in enumerate(found)]


def _are_close(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    a, b = (packed_values(x) if type(x) is JaggedTensor else x for x in (a, b))
    if a.shape != b.shape or not a.is_floating_point():
        return a.shape == b.shape and torch.equal(a, b)
    noise = torch.finfo(models.autocast_dtype(a.device) or a.dtype).eps ** 0.5 / 2
    return bool((a - b).float().norm() <= noise * b.float().norm())
