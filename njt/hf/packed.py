"""Runs a stock model on plain `(1, total, ...)` tensors. Only its attention knows the lengths."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from njt.core.autograd.link import packed_values_as, wrap
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.core.views.flat_tokens import flat_tokens
from njt.hf import attention, explanation, linear_layers, models, pending
from njt.hf.attention import Window
from njt.hf.head import Head
from njt.hf.language_model import LanguageModel
from njt.hf.models import Arguments, Model, Output
from njt.hf.packed_attention import PackedAttention
from njt.hf.packing import Rows
from njt.hf.prefixes import Tree, TreeAttention, find_tree
from njt.vectorize import zipped

_CHECKPOINT = "_gradient_checkpointing_func"
_IGNORED = -100
KEEPS_PREFIXES_APART = "njt_keeps_prefixes_apart"


class Recipe(NamedTuple):
    """What a proof has found out.

    Attributes:
        masks: What the model's requests for a mask give, in their order.
        flat: The outputs that have a row for each token. The others are `(1, total, ...)`.
        least, most: It holds for sequences and totals of these lengths.
        checkpointed: The layers that run again in the backward pass.
        may_share: Whether equal prefixes give equal states: it is causal, and draws no numbers.
        head: If it is a language model, what follows its backbone.
        cache_layers: For each attention, the layer of a stock cache that holds its keys, or None
            if an earlier one has the same. None in all if the cache would hold something else.
        is_recurrent: Whether it has scans, which need each sequence's tokens whole and in order.
    """

    masks: Sequence[Window | None]
    flat: frozenset[str]
    least: float
    most: float
    checkpointed: Sequence[nn.Module]
    is_causal: bool = False
    may_share: bool = False
    head: Head | None = None
    cache_layers: Sequence[int | None] | None = None
    is_recurrent: bool = False


def completed(model: Model, arguments: Arguments) -> Arguments:
    """Adds the arguments that the model would otherwise work out wrongly for its one long row."""
    tokens = models.tokens_in(arguments)
    ragged = tokens._layout.ragged
    if "labels" in arguments and "shift_labels" not in arguments and models.shifts_labels(model):
        labels = packed_values_as(arguments["labels"], Layout(ragged, 1))
        shifted = labels.roll(-1, 1).index_fill_(1, ragged.offsets[1:] - 1, _IGNORED)
        arguments = arguments | {"shift_labels": wrap(shifted, Layout(ragged, 1))}
    return _with_positions(model, arguments, tokens)


def _with_positions(model: Model, arguments: Arguments, tokens: JaggedTensor) -> Arguments:
    if "position_ids" in arguments or "position_ids" not in model.njt_options.positional:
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


def tree_for(
    model: Model, plain: Arguments, ragged: Ragged, recipe: Recipe, has_own_positions: bool
) -> Tree | None:
    if not recipe.may_share or hasattr(model, KEEPS_PREFIXES_APART) or "input_ids" not in plain:
        return None
    skipped = ("labels", "shift_labels", "num_items_in_batch")
    skipped += () if has_own_positions else ("position_ids",)  # type: ignore[assignment]
    inputs = [x for name, x in plain.items() if isinstance(x, Tensor) and name not in skipped]
    if any(x.ndim != 2 or x.is_floating_point() for x in inputs):
        return None
    if (tree := find_tree(inputs, ragged)) is not None:
        explanation.note_slots(0, len(tree.sources) - ragged.total)
    return tree


def run_plain(model: Model, plain: Arguments, recipe: Recipe, server: PackedAttention) -> Output:
    # With a mask, transformers does not look for documents, which would wait for the device.
    ones = torch.ones(1, server.ragged.total, dtype=torch.bool, device=server.ragged.device)
    with (
        attention.served_by(server, model.config),
        _also_when_run_again(recipe.checkpointed),
        linear_layers.made_faster(linear_layers.gain_on(model, server.ragged.total)),
    ):
        return models.call_stock(model, plain | {"attention_mask": ones})


def run_backbone(
    model: Model, plain: Arguments, recipe: Recipe, server: PackedAttention, tree: Tree | None
) -> Output:
    """With a tree, the results have a row for each node."""
    if (head := recipe.head) is not None:
        model = model.get_submodule(head.backbone)
        plain = head.options | {name: plain[name] for name in head.passed}
    if tree is not None:
        sources = tree.sources
        plain = {
            k: x.index_select(1, sources) if torch.is_tensor(x) else x for k, x in plain.items()
        }
    return run_plain(model, plain, recipe, server)


def run(model: Model, arguments: Arguments, recipe: Recipe, rows: Rows | None = None) -> Output:
    """Jagged arguments and results, as in a scope. Pooled results are plain.

    With `rows`, large logits may come in the form that the caller's tokens had.
    """
    ragged = models.tokens_in(arguments)._layout.ragged
    layout, own = Layout(ragged, 1), attention.own_setting(model.config)
    plain = {
        name: packed_values_as(x, layout) if type(x) is JaggedTensor else x
        for name, x in completed(model, arguments).items()
    }
    head, tree = recipe.head, None
    weights = head and head.weights_of(model)
    if weights is None and head is not None:
        head, recipe = None, recipe._replace(head=None, may_share=False)
    if recipe.may_share:
        tree = tree_for(model, plain, ragged, recipe, "position_ids" in arguments)
    if tree is None:
        server = PackedAttention(ragged, recipe.masks, own)
    else:
        server = TreeAttention(tree, recipe.masks, own)
    if head is None:
        output = run_backbone(model, plain, recipe, server, tree)
        finished: Arguments = {}
    else:
        assert weights is not None
        call = LanguageModel(head, weights, ragged, tree, rows)
        labels = call.labels_in(plain)
        inner = run_backbone(model, plain, recipe, server, tree)
        finished = call.output(inner["last_hidden_state"], labels, plain.get("num_items_in_batch"))
        is_pending = type(finished["logits"]) is pending.PendingLogits
        kind = pending.output_class(head.output_type) if is_pending else head.output_type
        output = kind(**finished, **{name: inner[name] for name in head.fields})
    names = output.keys() - {"pooler_output", "loss", *finished}
    if tree is not None:
        for name in names:
            spread = functools.partial(_for_each_token, tree, 0 if name in recipe.flat else 1)
            output[name] = zipped(spread, [output[name]])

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
    for name in names:
        convert, value = flat if name in recipe.flat else jagged, output[name]
        output[name] = convert(value) if isinstance(value, Tensor) else zipped(convert, [value])
    return output


def _for_each_token(tree: Tree, dim: int, x: Tensor | None) -> Tensor | None:
    return None if x is None else x.index_select(dim, tree.nodes)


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

    is_faster = linear_layers.are_faster()

    def served(*args: object, **kwargs: object) -> object:
        with attention.served_by(server.afresh(), config), linear_layers.made_faster(is_faster):
            return function(*args, **kwargs)

    return checkpoint(served, *args, **kwargs)
