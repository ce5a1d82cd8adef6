"""Running dense code on one sequence at a time: `njt.map`, and the ops that fall back to it."""

import builtins
import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from njt.core.bridge import unpack, wrap
from njt.core.construction import public
from njt.core.grid import Grid
from njt.core.layout import Layout
from njt.core.ragged import Ragged
from njt.core.rules import Op, name_of, rule
from njt.core.tensor import JaggedTensor
from njt.ops.conversions import sequences

_is_strict = contextvars.ContextVar("njt_strict", default=False)
_warned_about: set[str] = set()


class PerformanceWarning(UserWarning):
    """An op has no packed form, so it runs once per sequence."""


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Within this block, an op that would run once per sequence raises instead."""
    token = _is_strict.set(True)
    try:
        yield
    finally:
        _is_strict.reset(token)


@public
def map(fn: Callable[..., Any], *batches: Any, jagged_dim: int | None = None) -> Any:
    """Call `fn` on each sequence, without the batch dim, and batch the results.

    `batches` are jagged or dense tensors of one batch size. `fn` returns a tensor or a tuple of
    tensors, and gradients flow through. A result is ragged in the dims, at most two, whose size
    varies or always equals an input's length; if there are none, it is dense. That is a guess
    when all the lengths are equal: `jagged_dim` settles it, and 0 asks for a dense result.
    """
    if not batches or not all(isinstance(batch, Tensor) for batch in batches):
        raise TypeError("expected one or more batches")
    counts = {len(batch) for batch in batches}
    if len(counts) > 1:
        raise RuntimeError(f"the batches hold different numbers of sequences: {sorted(counts)}")
    if counts == {0}:
        raise RuntimeError("an empty batch gives fn nothing to show the result's shape on")
    results = []
    for at, parts in enumerate(zip(*batches)):
        with _naming_sequence(at):
            results.append(fn(*parts))
    return _batch(results, batches, jagged_dim)


@contextlib.contextmanager
def _naming_sequence(at: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError, ValueError) as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"on sequence {at}: {error.args[0]}",)
            vars(error).pop("_njt_reason", None)
        raise


def _batch(results: list[Any], inputs: Sequence[Any], jagged_dim: int | None = None) -> Any:
    first = results[0]
    if isinstance(first, (tuple, list)):
        parts = [_batch(list(group), inputs, jagged_dim) for group in zip(*results, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    results = [torch.as_tensor(result) for result in results]
    if len({(result.ndim, result.dtype) for result in results}) > 1:
        raise RuntimeError("the results differ in dtype or in their number of dims")
    sizes = dict(enumerate(builtins.map(list, zip(*(result.shape for result in results))), 1))
    dims = [dim for dim, lengths in sizes.items() if len(set(lengths)) > 1]
    if jagged_dim is None:
        dims = dims or _dims_as_long_as_an_input(sizes, inputs)
    elif jagged_dim:
        dims = sorted({*dims, range(len(sizes) + 1)[jagged_dim]})
    if not dims or jagged_dim == 0:
        return torch.stack(results)
    if len(dims) > 2:
        raise RuntimeError(f"the results differ in more than two dims: {dims}")
    raggeds = [
        Ragged.from_lengths(torch.tensor(sizes[dim], device="cpu")).to(results[0].device)
        for dim in dims
    ]
    if len(dims) == 1:
        return wrap(torch.cat(results, dims[0] - 1).unsqueeze(0), Layout(raggeds[0], dims[0]))
    major, minor = dims
    blocks = [result.movedim(minor - 1, major).flatten(major - 1, major) for result in results]
    data = torch.cat(blocks, major - 1).unsqueeze(0).unsqueeze(minor)
    return wrap(data, Layout.of_grid(Grid(raggeds[0], raggeds[1]), major, minor))


def _dims_as_long_as_an_input(sizes: dict[int, list[int]], inputs: Sequence[Any]) -> list[int]:
    for x in inputs:
        if isinstance(x, JaggedTensor):
            lengths = {dim: x._layout.ragged_at(dim).length_list() for dim in x._layout.dims}
            in_place = [dim for dim in sorted(lengths) if sizes.get(dim) == lengths[dim]]
            elsewhere = [dim for dim in sizes if sizes[dim] in lengths.values()]
            if in_place or elsewhere:
                return in_place or elsewhere[:1]
    return []


def run_per_sequence(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run an op that treats the sequences independently on each, as a batch of one.

    Dense arguments go whole to every call, so none of them may have a batch dim.
    """
    name = name_of(op)
    if _is_strict.get():
        raise RuntimeError("this op runs once per sequence, which njt.strict() forbids")
    batches = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, JaggedTensor)]
    if batches[0]._layout.ragged.traced:  # Dynamo breaks the graph at this error
        raise NotImplementedError("this op runs once per sequence, which a graph cannot do")
    if name not in _warned_about:
        _warned_about.add(name)
        message = f"njt has no packed form of {name} for this call, so it runs once per sequence"
        warnings.warn(message, PerformanceWarning, stacklevel=5)
    if len({len(batch) for batch in batches}) > 1 or len(batches[0]) == 0:
        raise RuntimeError("this op needs batches of one size, with at least one sequence")
    parts = {id(batch): sequences(batch) for batch in batches}

    def at(index: int, arg: Any) -> Any:
        return parts[id(arg)][index].unsqueeze(0) if isinstance(arg, JaggedTensor) else arg

    results = []
    for index in range(len(batches[0])):
        with _naming_sequence(index):
            keywords = {key: at(index, arg) for key, arg in kwargs.items()}
            results.append(_without_batch_dim(op(*(at(index, arg) for arg in args), **keywords)))
    return _batch(results, batches)


def _without_batch_dim(result: Any) -> Any:
    if isinstance(result, (tuple, list)):
        return type(result)([_without_batch_dim(part) for part in result])
    if result.ndim == 0 or result.shape[0] != 1:
        raise RuntimeError("this call does not keep the batch dim")
    return result.squeeze(0)


@rule(
    "linalg_svd linalg_svdvals linalg_qr linalg_pinv linalg_matrix_rank linalg_inv linalg_det",
    "linalg_slogdet linalg_cholesky linalg_eigh linalg_eigvalsh linalg_matrix_exp",
    "linalg_matrix_power inverse det logdet slogdet pinverse matrix_exp matrix_power",
)
def _of_each_matrix(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    """Ops on the last two dims."""
    if x.ndim < 3 or any(isinstance(arg, Tensor) for arg in (*args, *kwargs.values())):
        raise RuntimeError("expected a batch of matrices, and no other tensor")
    if max(x._layout.dims) >= x.ndim - 2:
        return run_per_sequence(op, (x, *args), kwargs)
    data, layout = unpack(x)
    results = op(data, *args, **kwargs)
    if isinstance(results, Tensor):
        return wrap(results, layout)
    return type(results)([wrap(result, layout) for result in results])
