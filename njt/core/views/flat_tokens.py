"""Flattened tokens are a dense tensor to their user, and remember their batch.

So `losses.view(B, -1)` is jagged again, or raises. It never cuts the tokens into equal rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from njt._torch.dispatch import without_torch_function
from njt._torch.functorch import functorch_is_active
from njt._torch.symbolic import is_traced
from njt._torch.tensors import tree_leaves
from njt.core import rules
from njt.core.autograd.link import as_view, wrap
from njt.core.errors import explain
from njt.core.scope import thread
from njt.core.structure.layout import Layout
from njt.core.structure.nested_int import TokenCount, is_ragged_size
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, as_sizes
from njt.core.views.dense_views import DenseView, as_plain
from njt.core.views.mutation import register_view

EQUAL_ROWS = (
    "these are the tokens of sequences of different lengths, so this shape would cut them into "
    "equal rows that mix the sequences. Give the ragged size, as in flat.view(B, x.shape[1], -1)"
)
RESHAPES = ("view", "reshape", "unflatten", "view_as", "reshape_as")
# Each row of the result comes from the same row of the first argument.
_KEEP_ROWS = frozenset(
    """
    linear layer_norm rms_norm embedding one_hot to type_as float double half bfloat16 long int bool
    cpu clone detach contiguous cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss kl_div
    binary_cross_entropy binary_cross_entropy_with_logits where
    """.split()
)
_ALONG_A_DIM = frozenset(
    "softmax log_softmax logsumexp sum mean amax max argmax gather squeeze unsqueeze".split()
)
_TAKE_PIECES = frozenset("split split_with_sizes chunk tensor_split narrow __getitem__".split())


class Tokens(NamedTuple):
    """Where a dense tensor has the tokens of a batch.

    Attributes:
        structure: Gives the rows of each sequence. It may cost a read-back, so it is called late.
        dim: None for a piece of the tokens, which may be joined to the others again.
        is_in_order: Whether the rows are known to lie sequence by sequence.
    """

    structure: Callable[[], Ragged]
    batch_size: int
    rows: int
    dim: int | None = 0
    is_in_order: bool = True


class FlatTokens(DenseView):
    """To its user a plain tensor. What is computed from it token by token is of this class too."""

    _tokens: Tokens

    @classmethod
    def __torch_function__(
        cls,
        called: Callable[..., object],
        types: tuple,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        if torch.compiler.is_dynamo_compiling():
            return super().__torch_function__(called, types, args, kwargs)
        kwargs, entry = kwargs or {}, rules.RULES.get(called)
        name = rules.name_of(entry[1]) if entry else ""
        x = args[0] if args else None
        if not isinstance(x, FlatTokens):
            x = next(t for t in tree_leaves((args, kwargs)) if isinstance(t, FlatTokens))
        elif name in RESHAPES and x._tokens.dim is not None:
            try:
                if (batch := _as_a_batch(x, _sizes_asked(name, x, args, kwargs))) is not None:
                    return batch
            except RuntimeError as error:
                explain(error, called, args, kwargs)
                raise
        result = super().__torch_function__(called, types, args, kwargs)
        if name in ("shape", "size") and x._tokens.dim == 0 and x._tokens.is_in_order:
            return _with_a_token_count(result, x._tokens, args[1:] or tuple(kwargs.values()))
        is_given = any(result is each for each in (*args, *kwargs.values()))
        if is_given or called in torch.overrides.get_default_nowrap_functions():
            return result
        keeps_rows = _keeps_rows(entry, name, x, args, kwargs)
        if isinstance(result, (tuple, list)) and result and isinstance(result[0], Tensor):
            given = set(map(id, tree_leaves((args, kwargs))))
            return type(result)(
                [
                    part if id(part) in given else _marked(part, x, name, keeps_rows)
                    for part in result
                ]
            )
        return _marked(result, x, name, keeps_rows)


def flat_tokens(dense: Tensor, structure: Callable[[], Ragged], count: Size) -> Tensor:
    """`dense`, whose dim 0 has the rows of one sequence after another."""
    if thread.scope is not None:  # which follows them itself
        return dense
    if is_traced(dense):  # for njt.core.compile.flat_tokens
        vars(dense)["_is_flat"] = True
        return dense
    return with_tokens(dense, Tokens(structure, int(count), dense.shape[0]))


def with_tokens(dense: Tensor, tokens: Tokens) -> Tensor:
    """Marks a new tensor."""
    if functorch_is_active() or type(dense) not in (Tensor, DenseView):
        return dense
    dense.__class__ = FlatTokens  # not an alias, since autograd treats a view differently
    vars(dense).update(_copy=getattr(dense, "_copy", None), _tokens=tokens)
    return dense


def _shape(x: Tensor) -> torch.Size:
    with without_torch_function():
        return x.shape


def _sizes_asked(name: str, x: Tensor, args: tuple, kwargs: dict) -> Sequence[Size]:
    rest, shape = [*args[1:], *kwargs.values()], _shape(x)
    if name == "unflatten":
        dim = rest[0] % len(shape)
        return [*shape[:dim], *rest[1], *shape[dim + 1 :]]
    return rest[0].shape if name.endswith("_as") else as_sizes(rest)


def cuts_by_the_batch_size(
    shape: Sequence[int], dim: int, sizes: Sequence[object], count: int
) -> bool:
    """Whether `sizes` splits `dim` of `shape` into `count` parts."""
    wanted = prod(shape[:dim])
    for at, size in enumerate(sizes):
        before = [n for n in sizes[:at] if isinstance(n, int)]
        is_the_place = prod(before) == wanted or (dim > 0 and -1 in before)
        if is_the_place and type(size) is int and size == count > 1:
            return True
    return False


def _as_a_batch(x: FlatTokens, sizes: Sequence[Size]) -> Tensor | None:
    tokens = x._tokens
    assert tokens.dim is not None
    if any(map(is_ragged_size, sizes)) or not cuts_by_the_batch_size(
        _shape(x), tokens.dim, sizes, tokens.batch_size
    ):
        return None
    ragged = tokens.structure()
    if ragged.min_length == ragged.max_length:
        return None
    is_clear = tokens.is_in_order and sizes[0] == tokens.batch_size != tokens.rows
    if not (is_clear and -1 in sizes):
        raise RuntimeError(EQUAL_ROWS)
    batch = as_view(wrap(as_plain(x).unsqueeze(0), Layout(ragged, 1)))
    if x._copy is not None:
        register_view(x._copy, batch)
    return batch.reshape(*sizes)


def _with_a_token_count(answer: object, tokens: Tokens, dim: tuple) -> object:
    """So that the count divides by the ragged size, as einops asks it to."""
    if isinstance(answer, torch.Size):
        return torch.Size([TokenCount(answer[0], tokens.structure), *answer[1:]])
    return TokenCount(answer, tokens.structure) if dim == (0,) else answer  # type: ignore[arg-type]


def _keeps_rows(entry: tuple | None, name: str, x: Tensor, args: tuple, kwargs: dict) -> bool:
    if entry is not None and entry[0] in rules.ELEMENTWISE_RULES:
        return True
    if name in _KEEP_ROWS or name in ("matmul", "__matmul__"):
        return x is args[0] or name == "where"
    if name in _ALONG_A_DIM and x is args[0]:
        dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
        return type(dim) is int and dim not in (0, -len(_shape(x)) - (name == "unsqueeze"))
    return False


def _marked(result: object, x: FlatTokens, name: str, keeps_rows: bool) -> object:
    """Any dim that is as large as that of the tokens may be it. That only makes a reshape raise."""
    if type(result) not in (Tensor, DenseView) or not (shape := _shape(result)):  # type: ignore[arg-type]
        return result
    tokens = x._tokens
    if name in (*RESHAPES, "flatten", "ravel") and tokens.dim == 0 and tokens.rows:
        times, rest = divmod(shape[0], tokens.rows)
        if rest or not times:
            return result
        structure = (
            tokens.structure if times == 1 else functools.partial(_scaled, tokens.structure, times)
        )
        tokens = tokens._replace(structure=structure, rows=shape[0])
    elif tokens.rows in shape:
        dim = (
            tokens.dim
            if tokens.dim is not None and shape[tokens.dim :][:1] == (tokens.rows,)
            else shape.index(tokens.rows)
        )
        is_in_order = (
            tokens.is_in_order
            and keeps_rows
            and dim == 0
            and len(shape) <= max(len(_shape(x)), 2) + (name in _KEEP_ROWS or name == "unsqueeze")
        )
        tokens = tokens._replace(dim=dim, is_in_order=is_in_order)
    elif tokens.dim is None or name in _TAKE_PIECES:
        tokens = tokens._replace(dim=None, is_in_order=False)
    else:
        return result
    return with_tokens(result, tokens)  # type: ignore[arg-type]


def _scaled(structure: Callable[[], Ragged], times: int) -> Ragged:
    return structure().scaled(times)
