"""Flattened tokens are a dense tensor to their user, and remember their batch.

So `losses.view(B, -1)` is jagged again, or raises. It never cuts the tokens into equal rows.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from math import prod
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from njt._torch.autograd import is_registering_a_multi_grad_hook
from njt._torch.callers import einops_is_asking
from njt._torch.dispatch import without_torch_function
from njt._torch.symbolic import is_traced
from njt._torch.tensors import PARAMETER_FLAG
from njt.core import rules
from njt.core.autograd.link import as_view, wrap
from njt.core.errors import explain
from njt.core.scope import thread
from njt.core.structure.layout import Layout
from njt.core.structure.nested_int import TokenCount
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, as_sizes
from njt.core.views.dense_views import DenseView, operands_of

EQUAL_ROWS = (
    "these are the tokens of sequences of different lengths, so this shape would cut them into "
    "equal rows that mix the sequences. Give the ragged size, as in flat.view(B, x.shape[1], -1)"
)
RESHAPES = ("view", "reshape", "unflatten", "view_as", "reshape_as")
# Each row of the result comes from the same row of the first argument.
_KEEP_ROWS = frozenset(
    """
    linear layer_norm rms_norm embedding one_hot to type_as float double half bfloat16 long int bool
    cpu clone contiguous cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss kl_div
    binary_cross_entropy binary_cross_entropy_with_logits where data
    """.split()
)
_ALONG_A_DIM = frozenset(
    "softmax log_softmax logsumexp sum mean amax max argmax gather squeeze unsqueeze".split()
)
_TAKE_PIECES = frozenset("split split_with_sizes chunk tensor_split narrow __getitem__".split())
JOIN_PIECES = frozenset(
    """
    cat concat concatenate stack vstack hstack index_add index_copy index_put index_select scatter
    scatter_add slice_scatter __getitem__
    """.split()
)
_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__" for name in "setitem iadd isub imul idiv itruediv ipow iand ior ixor".split()
)
_OVERWRITE = frozenset("zero_ fill_ copy_".split())


class Tokens(NamedTuple):
    """Where a dense tensor has the tokens of a batch.

    Attributes:
        structure: The sequences have rows in proportion to its lengths. It may cost a read-back,
            so it is called late.
        rows: The size of `dim`, or for a piece that of the whole.
        is_in_order: Whether the rows are known to lie sequence by sequence, along dim 0.
        is_piece: Whether these are some of the tokens, which may be joined to the others again.
        repeats: How often `dim` runs through the batch, once dims before it have merged into it.
        outer: The structure and size of the batch whose heads or sentences the sequences are.
    """

    structure: Callable[[], Ragged]
    batch_size: int
    rows: int
    dim: int = 0
    is_in_order: bool = True
    is_piece: bool = False
    repeats: int = 1
    outer: tuple[Callable[[], Ragged], int] | None = None

    def cut_into(self, parts: int) -> Ragged | None:
        """If `parts` is the batch size, the structure whose sequences equal parts would mix."""
        for structure, count in filter(None, [(self.structure, self.batch_size), self.outer]):
            if parts == count > 1:
                ragged = structure()
                return None if ragged.min_length == ragged.max_length else ragged
        return None


_ASK_FOR_GRADIENTS: dict[object, Callable[[tuple, dict], object]] = {
    torch.autograd.grad: lambda args, kwargs: args[1],
    torch.autograd.backward: lambda args, kwargs: kwargs.get("inputs"),
    Tensor.retain_grad: lambda args, kwargs: args[0],
    Tensor.register_hook: lambda args, kwargs: args[0],
}


def _require_on_the_path(tensors: object) -> None:
    found = (x for x in operands_of((tensors,), {}) if isinstance(x, FlatTokens))
    if (
        any(vars(x).get("_is_a_side_branch") for x in found)
        and not is_registering_a_multi_grad_hook()
    ):
        raise RuntimeError(
            "the vectorized call used these flattened tokens before it returned them, so they "
            "would not get all of their gradient. Return them with the shape (B, T, ...)"
        )


class FlatTokens(DenseView):
    """Flattened tokens, which users see as a plain tensor.

    Results that are computed token by token have this class too.
    """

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
        name = rules.name_of(entry[1]) if entry else getattr(called, "__name__", "")
        if not args and "input" in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        first = args[0] if args else None
        if called in _ASK_FOR_GRADIENTS:
            _require_on_the_path(_ASK_FOR_GRADIENTS[called](args, kwargs))
        if name in RESHAPES and isinstance(first, FlatTokens) and not first._tokens.is_piece:
            try:
                batch = _as_a_batch(first, _sizes_asked(name, first, args, kwargs))
            except RuntimeError as error:
                explain(error, called, args, kwargs)
                raise
            if batch is not None:
                return batch
        result = super().__torch_function__(called, types, args, kwargs)
        if name in ("shape", "size") and isinstance(first, FlatTokens):
            return _with_a_token_count(result, first._tokens, args[1:] or tuple(kwargs.values()))
        is_many = isinstance(result, (tuple, list)) and result and isinstance(result[0], Tensor)
        if not (is_many or isinstance(result, Tensor) or name == "__setitem__"):
            return result
        given = operands_of(args, kwargs)
        sources = [each for each in given if isinstance(each, FlatTokens)]
        if not sources or called in torch.overrides.get_default_nowrap_functions():
            return result
        x = min(sources, key=lambda each: each._tokens.is_piece)
        if (target := _written(called, first, kwargs)) is not None:
            _note_write(target, [each for each in sources if each is not target], name)
            return result
        keeps_rows, known = _keeps_rows(entry, name, x, args, kwargs), set(map(id, given))

        def marked(part: object) -> object:
            if id(part) in known or type(part) not in (Tensor, DenseView):
                return part
            tokens = _tokens_after(_shape(part), x, name, keeps_rows)  # type: ignore[arg-type]
            return part if tokens is None else with_tokens(part, tokens)  # type: ignore[arg-type]

        return type(result)([marked(part) for part in result]) if is_many else marked(result)  # type: ignore[attr-defined, call-arg]

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        if id(self) not in memo:
            memo[id(self)] = with_tokens(super().__deepcopy__(memo), self._tokens)
        return memo[id(self)]  # type: ignore[return-value]


def _become_a_parameter(x: FlatTokens, flag: bool) -> None:
    """A parameter outlives the batch that its first values came from, so it forgets that."""
    if x._copy is None:
        _forget(x, torch.nn.Parameter)
    else:
        _forget(x, DenseView)
        setattr(x, PARAMETER_FLAG, flag)


def _forget(x: FlatTokens, kind: type[Tensor]) -> None:
    del x._tokens
    if kind is not DenseView:
        del x._copy
    x.__class__ = kind  # type: ignore[assignment]


setattr(FlatTokens, PARAMETER_FLAG, property(lambda _: False, _become_a_parameter))


def flat_tokens(dense: Tensor, structure: Callable[[], Ragged], count: Size) -> Tensor:
    """`dense`, whose dim 0 has the rows of one sequence after another."""
    if thread.scope is not None:  # which follows them itself
        return dense
    if is_traced(dense):  # for njt.core.compile.flat_tokens
        vars(dense)["_is_flat"] = True
        return dense
    return with_tokens(dense, Tokens(structure, int(count), dense.shape[0]))


def also_grouped(flat: Tensor, structure: Callable[[], Ragged], count: Size) -> Tensor:
    """A result of `flat_tokens`, whose sequences are the parts of `count` larger ones."""
    if isinstance(flat, FlatTokens):
        flat._tokens = flat._tokens._replace(outer=(structure, int(count)))
    return flat


def with_tokens(dense: Tensor, tokens: Tokens) -> Tensor:
    """Marks `dense` itself, not an alias, since autograd treats a view differently."""
    if type(dense) in (Tensor, DenseView, FlatTokens):
        dense.__class__ = FlatTokens
        vars(dense).update(_copy=getattr(dense, "_copy", None), _tokens=tokens)
    return dense


def _shape(x: Tensor) -> torch.Size:
    with without_torch_function():
        return x.shape


def _sizes_asked(name: str, x: Tensor, args: tuple, kwargs: dict) -> Sequence[Size]:
    rest, shape = [*args[1:], *kwargs.values()], _shape(x)
    if name == "unflatten":
        dim, parts = (*args[1:], *(kwargs[key] for key in ("dim", "sizes") if key in kwargs))
        sizes = [*shape[: dim % len(shape)], *parts, *shape[dim % len(shape) + 1 :]]
    else:
        sizes = list(rest[0].shape) if name.endswith("_as") else as_sizes(rest)
    return [operator.index(n) if isinstance(n, (Integral, Tensor)) else n for n in sizes]


def place_of_tokens(before: int, sizes: Sequence[int]) -> int | None:
    """The dim of a new shape that starts where the tokens do, after `before` blocks of them."""
    return next((at for at, n in enumerate(sizes) if n != 1 and prod(sizes[:at]) == before), None)


def _as_a_batch(x: FlatTokens, sizes: Sequence[Size]) -> Tensor | None:
    """The reshape as a batch, if it cuts the tokens by the batch size and the lengths differ."""
    tokens, shape = x._tokens, _shape(x)
    numbers = [n for n in sizes if type(n) is int]
    if len(numbers) < len(sizes) or 0 in numbers:
        return None
    resolved = [prod(shape) // -prod(numbers) if n == -1 else n for n in numbers]
    before = prod(shape[: tokens.dim])
    places = (place_of_tokens(n, resolved) for n in {before, before * tokens.repeats})
    cuts = (tokens.cut_into(numbers[at]) for at in places if at is not None)
    ragged = next((cut for cut in cuts if cut is not None), None)
    if ragged is None:
        return None
    is_clear = tokens.is_in_order and numbers[0] == ragged.count != tokens.rows and -1 in numbers
    if not (is_clear and _has_whole_rows(ragged, tokens.rows)):
        raise RuntimeError(EQUAL_ROWS)
    layout = Layout(ragged.scaled(tokens.rows, ragged.total), 1)
    return as_view(wrap(x.unsqueeze(0), layout)).reshape(*numbers)


def _has_whole_rows(ragged: Ragged, rows: int) -> bool:
    total = int(ragged.total)
    return rows % total == 0 or not (ragged.host_lengths * rows % total).any()


def _with_a_token_count(answer: object, tokens: Tokens, dim: tuple) -> object:
    """Einops divides the count by the ragged size. Anyone else may save it, so gets a plain int."""
    if not (tokens.is_in_order and einops_is_asking()):
        return answer

    def structure() -> Ragged:
        ragged = tokens.structure()
        is_scaled = ragged.total and _has_whole_rows(ragged, tokens.rows)
        return ragged.scaled(tokens.rows, ragged.total) if is_scaled else ragged

    if isinstance(answer, torch.Size):
        return torch.Size([TokenCount(answer[0], structure), *answer[1:]])
    return TokenCount(answer, structure) if dim == (0,) else answer  # type: ignore[arg-type]


def _written(called: Callable[..., object], first: object, kwargs: dict) -> Tensor | None:
    """The tensor that a call changes in place."""
    name = getattr(called, "__name__", "")
    is_in_place = name.endswith("_") and (name in _IN_PLACE_OPERATORS or not name.endswith("__"))
    target = first if is_in_place else kwargs.get("out")
    return target if isinstance(target, Tensor) else None


def _note_write(target: Tensor, sources: list[FlatTokens], name: str) -> None:
    """A buffer that tokens are written to holds tokens, until it is overwritten."""
    shape = _shape(target)
    if isinstance(target, FlatTokens):
        own = target._tokens
        if name in _OVERWRITE and not own.is_in_order:
            _forget(target, Tensor if target._copy is None else DenseView)
        elif not own.is_piece:
            if shape[own.dim :][:1] != (own.rows,) and own.rows in shape:  # as after `t_()`
                target._tokens = own._replace(dim=shape.index(own.rows), is_in_order=False)
            return
    if sources and shape[sources[0]._tokens.dim :][:1] == (sources[0]._tokens.rows,):
        with_tokens(target, sources[0]._tokens._replace(is_in_order=False, is_piece=False))


def _keeps_rows(entry: tuple | None, name: str, x: Tensor, args: tuple, kwargs: dict) -> bool:
    if entry is not None and entry[0] in rules.ELEMENTWISE_RULES:
        return True
    if name in _KEEP_ROWS or name in ("matmul", "__matmul__"):
        return x is args[0] or name == "where"
    if name in _ALONG_A_DIM and x is args[0]:
        dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
        return type(dim) is int and dim not in (0, -len(_shape(x)) - (name == "unsqueeze"))
    return False


def _tokens_after(shape: torch.Size, x: FlatTokens, name: str, keeps_rows: bool) -> Tokens | None:
    """Where a result of this shape has the tokens of the operand `x`.

    Whatever the op, a dim that fits them is taken to be theirs. That only makes a cut raise.
    """
    tokens, own = x._tokens, _shape(x)
    if name == "detach":  # `nn.Parameter` insists on the same class
        return tokens
    if not shape or name.startswith("new_"):
        return None
    same_dim = shape[tokens.dim] if tokens.dim < len(shape) else 0
    if tokens.is_piece:
        is_joined = name in JOIN_PIECES and same_dim == tokens.rows not in own
        return tokens._replace(is_piece=not is_joined)
    if name in (*RESHAPES, "flatten", "ravel"):
        return _tokens_after_reshape(shape, own, tokens)
    # With features as many as the tokens, only an op that is known says which of the two is left.
    is_lost = shape.count(tokens.rows) < own.count(tokens.rows) and not keeps_rows
    if tokens.rows in shape and not is_lost:
        dim = tokens.dim if same_dim == tokens.rows else shape.index(tokens.rows)
        is_in_order = (
            tokens.is_in_order
            and keeps_rows
            and dim == 0
            and len(shape) <= max(len(own), 2) + (name in _KEEP_ROWS or name == "unsqueeze")
        )
        return tokens._replace(dim=dim, is_in_order=is_in_order)
    is_repeated = same_dim > tokens.rows > 1 and same_dim % tokens.rows == 0
    if is_repeated and shape == (*own[: tokens.dim], same_dim, *own[tokens.dim + 1 :]):
        return tokens._replace(rows=same_dim, is_in_order=False)
    return tokens._replace(is_piece=True, is_in_order=False) if name in _TAKE_PIECES else None


def _tokens_after_reshape(shape: torch.Size, own: torch.Size, tokens: Tokens) -> Tokens | None:
    """A reshape keeps the order of the elements, and so the number of blocks before the tokens."""
    blocks, before = prod(own[: tokens.dim]) * tokens.repeats, 1
    for dim, size in enumerate(shape):
        if before * size > blocks > 0:
            repeats, rest = divmod(blocks, before)
            if rest or size % repeats or size == tokens.batch_size != tokens.rows:
                return None
            is_in_order = tokens.is_in_order and dim == 0
            return tokens._replace(rows=size, dim=dim, is_in_order=is_in_order, repeats=repeats)
        before *= size
    return None
