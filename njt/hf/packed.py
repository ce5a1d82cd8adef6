"""Runs a stock model on plain `(1, total, ...)` tensors. Only its attention knows the lengths."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from njt.attention.call import Call
from njt.attention.repeated import Attend, first_of_many, rows_first
from njt.core.autograd.link import packed_values_as, wrap
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.core.views.flat_tokens import flat_tokens
from njt.hf import attention, models
from njt.hf.attention import Window
from njt.hf.models import Arguments, Model, Output
from njt.kernels.attention.options import Options
from njt.kernels.common.dtypes import autocast_operand
from njt.vectorize import zipped

_CHECKPOINT = "_gradient_checkpointing_func"
_IGNORED = -100
_CAUSAL, _FULL = Window(-1, 0), Window(-1, -1)


class Recipe(NamedTuple):
    """What a proof has found out.

    Attributes:
        masks: What the model's requests for a mask give, in their order.
        flat: The outputs that have a row for each token. The others are `(1, total, ...)`.
        least, most: It holds for sequences and totals of these lengths.
        checkpointed: The layers that run again in the backward pass.
    """

    masks: Sequence[Window | None]
    flat: frozenset[str]
    least: float
    most: float
    checkpointed: Sequence[nn.Module]


class PackedAttention:
    """Takes the model's requests for masks and attention during one call."""

    def __init__(self, ragged: Ragged, masks: Sequence[Window | None], own: str) -> None:
        self.ragged, self.masks, self.own = ragged, iter(masks), own
        self._known: dict[tuple, Attend] = {}

    def mask(self, options: Arguments) -> Window | None:
        return next(self.masks)

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: object, options: Arguments
    ) -> Tensor:
        if torch.is_autocast_enabled(self.ragged.device.type):
            q, k, v = map(autocast_operand, (q, k, v))
        get, sinks = options.get, attention.sinks_in(options)
        if not isinstance(mask, Window):
            # A tensor has been proven to hide nothing.
            mask = (
                _CAUSAL
                if mask is None and attention.is_causal(module, options, self.own)
                else _FULL
            )
        scores = get("scaling"), get("softcap") or 0.0, get("dropout", 0.0)
        operands = [(x.shape, x.dtype, x.requires_grad, x.is_cpu, type(x)) for x in (q, k, v)]
        key = mask.left, mask.right, *scores, *operands, torch.is_grad_enabled()
        if sinks is None and (attend := self._known.get(key)) is not None:
            return attend(q, k, v)
        rows = rows_first(q), rows_first(k), rows_first(v)
        call = Call(*rows, self.ragged, self.ragged, self._options(mask, *scores), sinks=sinks)
        result, attend = first_of_many(call)
        self._known |= {key: attend} if sinks is None else {}
        return result

    def _options(self, mask: Window, scale: float | None, softcap: float, p: float) -> Options:
        longest = self.ragged.max_length  # more kernels can do without a window
        left, right = (-1 if n and n >= longest - 1 else n for n in (mask.left, mask.right))
        options = Options(scale, left, right, False, softcap, p)
        options.check()
        return options


def completed(model: Model, arguments: Arguments) -> Arguments:
    """With what the model would otherwise work out along its one long row."""
    tokens = models.tokens_in(arguments)
    ragged = tokens._layout.ragged
    if "labels" in arguments and "shift_labels" not in arguments and models.shifts_labels(model):
        labels = packed_values_as(arguments["labels"], Layout(ragged, 1))
        shifted = labels.roll(-1, 1).index_fill_(1, ragged.offsets[1:] - 1, _IGNORED)
        arguments = arguments | {"shift_labels": wrap(shifted, Layout(ragged, 1))}
    return _with_positions(model, arguments, tokens)


def _with_positions(model: Model, arguments: Arguments, tokens: JaggedTensor) -> Arguments:
    if "position_ids" in arguments:
        return arguments
    ragged, padding = tokens._layout.ragged, models.position_of_padding(model)
    positions = ragged.positions.clone()
    if padding is not None and "input_ids" in arguments:
        is_word = packed_values_as(tokens, Layout(ragged, 1))[0] != padding
        words = is_word.cumsum(0)
        before = (words - is_word.long()).index_select(0, ragged.row_numbers - positions)
        positions = (words - before) * is_word + padding
    elif padding is not None:
        positions += padding + 1
    return arguments | {"position_ids": wrap(positions.unsqueeze(0), Layout(ragged, 1))}


def run(model: Model, arguments: Arguments, recipe: Recipe) -> Output:
    """Jagged arguments and results, as in a scope. Pooled results are plain."""
    tokens = models.tokens_in(arguments)
    ragged = tokens._layout.ragged
    layout = Layout(ragged, 1)
    plain = {
        name: packed_values_as(x, layout) if type(x) is JaggedTensor else x
        for name, x in completed(model, arguments).items()
    }
    # With a mask, transformers does not look for documents, which would wait for the device.
    plain["attention_mask"] = torch.ones(1, ragged.total, dtype=torch.bool, device=tokens.device)
    server = PackedAttention(ragged, recipe.masks, attention.own_setting(model.config))
    with attention.served_by(server, model.config), _also_when_run_again(recipe.checkpointed):
        output = model.njt_stock_forward(**plain)

    # The results hold the model's own tensors, so that gradients with respect to them are whole.
    wrappers = {id(plain[name]): x for name, x in arguments.items() if type(x) is JaggedTensor}

    def jagged(x: Tensor | None) -> Tensor | None:
        if x is not None and id(x) not in wrappers:
            wrappers[id(x)] = wrap(x, layout)
        return wrappers.get(id(x))

    def flat(x: Tensor | None) -> Tensor | None:
        return None if x is None else flat_tokens(x, lambda: ragged, ragged.count)

    if "pooler_output" in output:
        first = output["last_hidden_state"].squeeze(0).index_select(0, ragged.starts)
        output["pooler_output"] = models.pooled(model, first)
    for name in output.keys() - {"pooler_output", "loss"}:
        convert, value = flat if name in recipe.flat else jagged, output[name]
        output[name] = convert(value) if isinstance(value, Tensor) else zipped(convert, [value])
    return output


def checkpointed_layers(model: Model) -> list[nn.Module]:
    return [part for part in model.modules() if _CHECKPOINT in vars(part) and part is not model]


@contextlib.contextmanager
def _also_when_run_again(layers: Sequence[nn.Module]) -> Iterator[None]:
    """A checkpoint runs its layer again in the backward pass, when this call has long returned."""
    before = [vars(layer)[_CHECKPOINT] for layer in layers]
    is_wrapped = bool(before) and getattr(before[0], "func", None) is _checkpoint_with_the_server
    before = [own.args[0] for own in before] if is_wrapped else before  # by another thread
    for layer, own in zip(layers, before):
        vars(layer)[_CHECKPOINT] = functools.partial(_checkpoint_with_the_server, own)
    try:
        yield
    finally:
        for layer, own in zip(layers, before):
            vars(layer)[_CHECKPOINT] = own


def _checkpoint_with_the_server(
    checkpoint: Callable, function: Callable, *args: object, **kwargs: object
) -> object:
    server, config = attention.serving.server, attention.serving.config
    if not isinstance(server, PackedAttention):  # another thread's call
        return checkpoint(function, *args, **kwargs)

    def served(*args: object, **kwargs: object) -> object:
        # Both runs must save the same tensors, so neither may build on what another has chosen.
        with attention.served_by(PackedAttention(server.ragged, (), server.own), config):
            return function(*args, **kwargs)

    return checkpoint(served, *args, **kwargs)
