"""The fallback for an op with no packed form: the dense op on one sequence at a time."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from njt._torch.functorch import outside_transforms
from njt.core.autograd.link import wrap
from njt.core.construction.trusted import join
from njt.core.errors import warn_once
from njt.core.rules import Op, name_of
from njt.core.tensor import JaggedTensor
from njt.ops.common.sequences import sequences

_FAR = 1 << 14  # more than any stride
_is_strict = contextvars.ContextVar("njt_strict", default=False)

_loops = contextvars.ContextVar[list[str] | None]("njt_loops", default=None)


class PerformanceWarning(UserWarning):
    """Warns that a call took a slow route, once for each cause. The result is still right.

    Either an op ran once for each sequence, or an unpadded model computed its padding.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("ignore", njt.PerformanceWarning)
        ...     torch.fft.rfft(njt.nested_tensor([torch.ones(4), torch.ones(8)])).lengths()
        tensor([3, 5])
    """


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Within this block, a call that would give a `PerformanceWarning` raises instead.

    Examples:
        >>> with njt.strict():
        ...     torch.fft.rfft(njt.nested_tensor([torch.ones(4), torch.ones(8)]))
        Traceback (most recent call last):
        RuntimeError: ...once per sequence...
    """
    token = _is_strict.set(True)
    try:
        yield
    finally:
        _is_strict.reset(token)


@contextlib.contextmanager
def noting_loops(names: list[str]) -> Iterator[None]:
    """Within this block, an op that runs once per sequence is added to `names`, with no warning."""
    token = _loops.set(names)
    try:
        yield
    finally:
        _loops.reset(token)


def is_strict() -> bool:
    return _is_strict.get()


@contextlib.contextmanager
def naming_sequence(at: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError, ValueError) as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"on sequence {at}: {error.args[0]}",)
            vars(error).pop("_njt_reason", None)
        raise


def batch_results(results: list[Any], inputs: Sequence[Any], jagged_dim: int | None = None) -> Any:
    """Batches the results that opaque code gave for each sequence of `inputs`."""
    first = results[0]
    if isinstance(first, (tuple, list)):
        parts = [
            batch_results(list(group), inputs, jagged_dim) for group in zip(*results, strict=True)
        ]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    results = [torch.as_tensor(result) for result in results]
    sizes = _sizes_by_dim(results)
    dims = _varying_dims(sizes)
    if jagged_dim is None:
        dims = sorted({*dims, *_dims_as_long_as_an_input(sizes, dims, inputs)})
    elif jagged_dim:
        dims = sorted({*dims, range(len(sizes) + 1)[jagged_dim]})
    return _joined(results, [] if jagged_dim == 0 else dims)


def _sizes_by_dim(results: list[Tensor]) -> dict[int, list[int]]:
    if len({(result.ndim, result.dtype) for result in results}) > 1:
        raise RuntimeError("the results differ in dtype or in their number of dims")
    return dict(enumerate(map(list, zip(*(result.shape for result in results))), 1))


def _varying_dims(sizes: dict[int, list[int]]) -> list[int]:
    return [dim for dim, lengths in sizes.items() if len(set(lengths)) > 1]


def _joined(results: list[Tensor], dims: list[int]) -> Tensor:
    if not dims:
        return torch.stack(results)
    if len(dims) > 2:
        raise RuntimeError(f"the results differ in more than two dims: {dims}")
    values, layout = join(results, dims)
    return wrap(values.unsqueeze(0), layout)


def _dims_as_long_as_an_input(
    sizes: dict[int, list[int]], varying: list[int], inputs: Sequence[Any]
) -> list[int]:
    """The dims that stay ragged though their sizes are equal. None whose size has another source.

    The one exception is a result that has the whole shape of an input, and so takes its form.
    """
    batches = [x for x in inputs if isinstance(x, JaggedTensor)]
    shapes = [_sizes_of(x) for x in batches]
    fixed = [
        shape[dim]
        for x, shape in zip(batches, shapes)
        for dim in shape
        if dim not in x._layout.dims
    ]
    for x, shape in zip(batches, shapes):
        own = sorted(x._layout.dims)
        if sizes == shape and set(varying) <= set(own):
            return own
        lengths = [shape[dim] for dim in own if shape[dim] not in fixed]
        found = [dim for dim in sizes if sizes[dim] in lengths]
        if found and len({*found, *varying}) <= max(len(own), 1 if varying else 2):
            return found
    return []


def _sizes_of(x: JaggedTensor) -> dict[int, list[int]]:
    layout = x._layout
    return {
        dim: layout.ragged_at(dim).length_list() if dim in layout.dims else [size] * len(x)
        for dim, size in enumerate(x._data.shape[1:], 1)
    }


def allow_loop(name: str) -> None:
    """Raises under `strict`, and otherwise warns once for each op."""
    if (noted := _loops.get()) is not None:
        noted += [] if name in noted else [name]
        return
    if _is_strict.get():
        raise RuntimeError("this op runs once per sequence, which njt.strict() forbids")
    message = f"njt has no packed form of {name} for this call, so it runs once per sequence"
    warn_once(message, PerformanceWarning)


def run_per_sequence(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run an op that treats the sequences independently on each, as a batch of one.

    Dense arguments go whole to every call, so none of them may have a batch dim.
    """
    batches = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, JaggedTensor)]
    if batches[0]._layout.ragged.traced:  # Dynamo breaks the graph at this error
        raise NotImplementedError("this op runs once per sequence, which a graph cannot do")
    allow_loop(name_of(op))
    if len({len(batch) for batch in batches}) > 1 or len(batches[0]) == 0:
        raise RuntimeError("this op needs batches of one size, with at least one sequence")
    parts = {id(batch): sequences(batch) for batch in batches}

    def at(index: int, arg: Any) -> Any:
        return parts[id(arg)][index].unsqueeze(0) if isinstance(arg, JaggedTensor) else arg

    results = []
    for index in range(len(batches[0])):
        with naming_sequence(index):
            keywords = {key: at(index, arg) for key, arg in kwargs.items()}
            results.append(_without_batch_dim(op(*(at(index, arg) for arg in args), **keywords)))

    def lengthened(arg: Any) -> Any:
        """The first sequence on the meta device, with more of each ragged dim."""
        if not isinstance(arg, Tensor):
            return arg
        dims = arg._layout.dims if isinstance(arg, JaggedTensor) else ()
        shape = [size + _FAR * (dim in dims) for dim, size in enumerate(at(0, arg).shape)]
        is_half = arg.dtype in (torch.float16, torch.bfloat16)  # autocast leaves meta tensors alone
        return torch.empty(shape, dtype=torch.float32 if is_half else arg.dtype, device="meta")

    with outside_transforms():
        keywords = {key: lengthened(arg) for key, arg in kwargs.items()}
        try:
            longer = _without_batch_dim(op(*map(lengthened, args), **keywords))
        except NotImplementedError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                "this op fits only the lengths that these sequences happen to have. To run it on "
                "each sequence, use njt.map(fn, x)"
            ) from error
    return _batched_like(results, longer)


def _batched_like(results: list[Any], longer: Any) -> Any:
    """Ragged where the sizes vary, or where a `longer` sequence would get another size."""
    if isinstance(longer, (tuple, list)):
        groups = zip(zip(*results, strict=True), longer, strict=True)
        return type(results[0])([_batched_like(list(group), each) for group, each in groups])
    sizes = _sizes_by_dim(results)
    growing = [dim for dim, size in enumerate(longer.shape, 1) if size != sizes[dim][0]]
    return _joined(results, sorted({*growing, *_varying_dims(sizes)}))


def _without_batch_dim(result: Any) -> Any:
    if isinstance(result, (tuple, list)):
        return type(result)([_without_batch_dim(part) for part in result])
    if result.ndim == 0 or result.shape[0] != 1:
        raise RuntimeError("this call does not keep the batch dim")
    return result.squeeze(0)
