"""What a language model does after its backbone, as a list of calls that can run on any rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from njt.core.tensor import JaggedTensor
from njt.hf.linear_layers import FASTER
from njt.hf.models import Arguments, Model, Output

Weights = Mapping[str, Tensor]
_ON_EACH_ROW = frozenset(
    "linear __getitem__ to float contiguous tanh mul __mul__ __rmul__ div __truediv__ gelu "
    "layer_norm".split()
)
_BEFORE_THE_LOSS = frozenset("float to contiguous view reshape".split())
_PLAIN = (bool, int, float, str, type(None), slice, tuple, torch.dtype, torch.device)
_PLAIN_LOSS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0.0}


class Seen(NamedTuple):
    """A call in a proof."""

    name: str
    op: Callable[..., Tensor]
    args: tuple
    kwargs: Arguments
    result: object


class _Weight(NamedTuple):
    name: str


class _Step(NamedTuple):
    """`op(rows, *args, **kwargs)`"""

    op: Callable[..., Tensor]
    args: tuple
    kwargs: Arguments


class Head(NamedTuple):
    """Attributes:
    backbone: Its name in the model.
    options: The plain arguments that it gets.
    passed: The jagged arguments that it gets.
    weights: The dtype of each weight that the steps use, by name.
    fields: The backbone's outputs that are returned too.
    ignored: The label that the loss skips, or None for a call without labels.
    """

    backbone: str
    options: Arguments
    passed: tuple[str, ...]
    steps: Sequence[_Step]
    weights: dict[str, torch.dtype]
    width: int
    output_type: type
    fields: tuple[str, ...]
    ignored: int | None

    def weights_of(self, model: Model) -> Weights | None:
        """The head's weights, or None if their dtypes have changed since the proof."""
        found = {}
        for name, dtype in self.weights.items():
            owner, _, own = name.rpartition(".")
            found[name] = getattr(model.get_submodule(owner), own)
            if getattr(found[name], "dtype", None) is not dtype:
                return None
        return found

    def logits(self, rows: Tensor, weights: Weights) -> Tensor:
        def filled(x: object) -> object:
            return weights[x.name] if type(x) is _Weight else x

        for op, args, kwargs in self.steps:
            op = FASTER.get(op, op)
            rows = op(rows, *map(filled, args), **{key: filled(x) for key, x in kwargs.items()})
        return rows


def read_head(
    model: Model, arguments: Arguments, output: Output, inner: tuple, calls: list[Seen]
) -> Head | None:
    """Reads the head off a proof, whose backbone call was `inner`.

    None for another kind of head.
    """
    backbone, given, results = inner
    given = {name: x for name, x in given.items() if x is not None and name != "attention_mask"}
    passed = tuple(name for name, x in given.items() if type(x) is JaggedTensor)
    options = {name: x for name, x in given.items() if name not in (*passed, "num_items_in_batch")}
    fields = tuple(output.keys() - {"loss", "logits"})
    if (
        not isinstance(results, Mapping)
        or "logits" not in output
        or "last_hidden_state" not in results
    ):
        return None
    if any(given[name] is not arguments.get(name) for name in passed):
        return None
    if any(output[name] is not results.get(name) for name in fields):
        return None
    chain = _chain(calls, results["last_hidden_state"], output["logits"], _ON_EACH_ROW)
    ignored = _ignored_label(arguments, output, calls) if "loss" in output else None
    if chain is None or ("loss" in output and ignored is None):
        return None

    names = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
    if (embedding := model.get_output_embeddings()) is not None:  # a tied weight has two names
        owner = next(name for name, part in model.named_modules() if part is embedding)
        names |= {id(x): name for name, x in embedding.named_parameters(owner)}
    weights, steps = {}, []

    def recorded(x: object) -> object:
        if id(x) in names:
            weights[names[id(x)]] = x.dtype  # type: ignore[attr-defined]
        return _Weight(names[id(x)]) if id(x) in names else x

    for name, op, args, kwargs, result in chain:
        if name == "__getitem__" and result.shape[-1] == args[0].shape[-1] and result.ndim == 3:  # type: ignore[attr-defined]
            continue  # the proof has shown that it keeps every token
        rest, keywords = tuple(map(recorded, args[1:])), {k: recorded(x) for k, x in kwargs.items()}
        is_plain = all(type(x) in (*_PLAIN, _Weight) for x in (*rest, *keywords.values()))
        if name == "__getitem__" or not is_plain:
            return None
        steps.append(_Step(op, rest, keywords))
    if not all(type(x) in _PLAIN for x in options.values()):
        return None
    name = next(name for name, part in model.named_modules() if part is backbone)
    passed = tuple(each for each in passed if each != "shift_labels")
    width = output["logits"].shape[-1]
    return Head(name, options, passed, steps, weights, width, type(output), fields, ignored)


def _chain(calls: list[Seen], start: object, end: object, known: frozenset) -> list[Seen] | None:
    """The calls that lead from one tensor to another, each by its first argument."""
    chain: list[Seen] = []
    for call in reversed(calls):
        if call.result is end and (end is not start or call.args[0] is start):
            if call.name not in known:
                return None
            chain.insert(0, call)
            end = call.args[0]
    return chain if end is start else None


def _ignored_label(arguments: Arguments, output: Output, calls: list[Seen]) -> int | None:
    """None unless the loss is the plain cross entropy of the logits and `shift_labels`."""
    losses = [at for at, call in enumerate(calls) if call.name == "cross_entropy"]
    if len(losses) != 1 or "shift_labels" not in arguments:
        return None
    loss, count, before = calls[losses[0]], arguments.get("num_items_in_batch"), calls[: losses[0]]
    after = [call for call in calls[losses[0] + 1 :] if any(x is loss.result for x in call.args)]
    if count is None:
        is_plain = not after and output["loss"] is loss.result
    else:
        is_plain = [call.name.strip("_") for call in after] in (["div"], ["truediv"])
        is_plain = is_plain and output["loss"] is after[0].result is calls[-1].result
    reduction = "mean" if count is None else "sum"
    options = _PLAIN_LOSS | {
        "reduction": reduction,
        "ignore_index": loss.kwargs.get("ignore_index"),
    }
    if (
        not is_plain
        or len(loss.args) != 2
        or any(loss.kwargs.get(k) is not x and loss.kwargs.get(k) != x for k, x in options.items())
    ):
        return None
    logits_made = max(
        at
        for at, call in enumerate(before)
        if call.result is output["logits"] and call.args[0] is not call.result
    )
    for start, end in zip((output["logits"], arguments["shift_labels"]), loss.args):
        if _chain(before[logits_made + 1 :], start, end, _BEFORE_THE_LOSS) is None:
            return None
    return loss.kwargs.get("ignore_index")
