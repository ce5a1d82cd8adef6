"""Positions along several axes, worked out for each prompt alone.

The stock method walks through the whole batch. HunYuan-VL counts the images on its way, and takes
that count as a position.
"""

import functools
import inspect
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from njt.core.construction import from_padded
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.hf.models import Arguments, Model
from njt.vectorize import outside_the_scope, rows

# The positions are `(axes, B, T)`, and the shifts of later tokens `(B, 1)`.
Result: TypeAlias = tuple[Tensor, Tensor]

_METHOD = "get_rope_index"
_TYPES, _GRIDS = "mm_token_type_ids", "image_grid_thw"
_OF_EACH_TOKEN = frozenset(["input_ids", _TYPES, "attention_mask"])


def overriding(stock: type) -> dict[str, object]:
    """The members for a subclass of `stock`. There are none unless it has such a method."""
    if not hasattr(stock, _METHOD):
        return {}
    names = list(inspect.signature(getattr(stock, _METHOD)).parameters)[1:]
    if not {*names} >= {*_OF_EACH_TOKEN, _GRIDS}:
        return {}

    @functools.wraps(getattr(stock, _METHOD))
    def get_rope_index(self: Model, *args: object, **kwargs: object) -> Result:
        method, result = functools.partial(getattr(stock, _METHOD), self), None
        if "njt_is_restored" not in vars(self):
            given = {k: x for k, x in (dict(zip(names, args)) | kwargs).items() if x is not None}
            result = _for_each_prompt(method, given)
        return method(*args, **kwargs) if result is None else result

    return {_METHOD: get_rope_index}


@torch.compiler.disable
def _for_each_prompt(method: Callable[..., Result], given: Arguments) -> Result | None:
    """None unless the prompts have images, and no other media that would have to be dealt out."""
    tensors = {name for name, x in given.items() if isinstance(x, Tensor)}
    if tensors | {"attention_mask"} != _OF_EACH_TOKEN | {_GRIDS}:
        return None
    if (scope := thread.active) is None:
        return _for_each_row(method, given)
    with scope.reopened():
        batches = {name: scope.ordinary(given[name]) for name in tensors - {_GRIDS}}
    if type(given[_GRIDS]) is not Tensor or {*map(type, batches.values())} != {JaggedTensor}:
        return None
    with outside_the_scope():
        ids = batches["input_ids"]
        padded = {name: x.to_padded_tensor(0) for name, x in batches.items()}
        padded.setdefault("attention_mask", ids.padding_mask().long())
        if (result := _for_each_row(method, given | padded)) is None:
            return None
        positions = from_padded(result[0].permute(1, 2, 0), ids._layout.ragged.host_lengths)
    with scope.reopened():
        shifts = rows(result[1])
    return positions.permute(2, 0, 1), shifts


def _for_each_row(method: Callable[..., Result], given: Arguments) -> Result | None:
    if len(given["input_ids"]) < 2:
        return None
    is_image = given[_TYPES].cpu() == 1
    is_real = given["attention_mask"].cpu() != 0 if "attention_mask" in given else None
    marks = is_image if is_real is None else [x[own] for x, own in zip(is_image, is_real)]
    # Each run of placeholders takes the next grid.
    counts = [int(row.unique_consecutive().sum()) for row in marks]
    if sum(counts) != len(given[_GRIDS]):
        return None
    results = []
    for at, grids in enumerate(given[_GRIDS].split(counts)):
        own = {name: given[name][at : at + 1] for name in _OF_EACH_TOKEN & given.keys()}
        results.append(method(**given | own | {_GRIDS: grids}))
    positions, shifts = zip(*results)
    return torch.cat(positions, 1), torch.cat(shifts)
