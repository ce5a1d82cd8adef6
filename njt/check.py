"""`njt.check`: a function on a batch, against that function on each sequence alone."""

import contextlib
import enum
import functools
import inspect
import itertools
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from njt.core.held_state import attributes_of, held_by, restoring
from njt.core.tensor import JaggedTensor, SequenceFirst
from njt.vectorize import leaves_of, zipped

_MOST_READINGS = 32
_IGNORED_LABEL = -100
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float32, complex: torch.complex64}

_Reading = dict[tuple[str | int, int], int | None]  # an argument and a tensor's id -> its batch dim
_Gradients = dict[int, tuple[Tensor, Tensor]]  # a leaf's id -> the leaf and its gradient


def check(
    fn: Callable[..., object],
    *args: object,
    shared: Collection[str] | str = (),
    batched: Collection[str] | str = (),
    **kwargs: object,
) -> None:
    """Compare `fn` on a jagged batch with `fn` on each sequence alone, as a dense batch of one.

    It compares everything that `fn` returns, in any container or object, and warns about a result
    that it cannot compare. It also compares the gradients of the parameters and of the
    floating-point arguments. Turn dropout off first. The arguments, buffers, `.grad` and random
    state are left as they were.

    A result of the whole batch, such as a loss, must be the sum, maximum or minimum of the
    sequences' own results. It may also be their mean over sequences, over tokens, over a mask or
    over the labels other than -100. Leave any other such result out.

    The tolerance is the square root of the dtype's epsilon, times the tensor's largest magnitude.
    A large constant, such as a mask's -1e9, widens it only for its own elements.

    Args:
        fn: Any function or module.
        shared: The names of dense arguments that every sequence gets whole.
        batched: The names of dense arguments that have a row for each sequence. Both lists add to
            those given to `njt.vectorize`. If an unnamed tensor has a size that equals the batch
            size, it is tried both ways, and one way must pass.

    Raises:
        AssertionError: It names the first result and sequence that differ, and says by how much.

    Examples:
        >>> x = njt.nested_tensor([[1.0, 2.0], [3.0]])
        >>> njt.check(lambda x: x - x.mean(1, keepdim=True), x)
        >>> njt.check(lambda x: x - x.mean(), x)  # this mean is over the whole batch
        Traceback (most recent call last):
        AssertionError: ...sequence 0...
    """
    call = _Call(fn, args, kwargs, _as_names(shared), _as_names(batched))
    readings = call.readings()
    if len(readings) == 1:
        return _check(call, readings[0], [call.alone(at, readings[0]) for at in call.sequences])
    errors: list[Exception] = []
    differences: list[AssertionError] = []
    for reading in readings:
        try:
            alone = [call.alone(at, reading) for at in call.sequences]
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:  # sizes disagree
            errors.append(error)
            continue
        try:
            return _check(call, reading, alone)
        except AssertionError as difference:
            differences.append(difference)
    advice = (
        f"A dense argument has a size of {len(call.sequences)}, which is the batch size. The check "
        "fails whether or not its rows belong to the sequences. Name it in shared= or batched="
    )
    if differences:
        raise AssertionError(f"{differences[0]}\n{advice}") from None
    raise ValueError(f"njt.check: the function fails on a sequence alone. {advice}") from errors[0]


def _as_names(names: Collection[str] | str) -> set[str]:
    return {names} if isinstance(names, str) else set(names)


# Running


class _Call:
    """The function and its arguments, each of which has a position or a keyword as its key."""

    def __init__(
        self,
        fn: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        shared: set[str],
        batched: set[str],
    ) -> None:
        self.fn, self.held = fn, held_by([fn, args, kwargs])
        given: dict[str | int, object] = dict([*enumerate(args), *kwargs.items()])
        as_leaf = _once(_as_a_leaf)
        self.arguments = {key: _mapped(as_leaf, value) for key, value in given.items()}
        options, own = getattr(fn, "njt_options", None), shared | batched
        if both := shared & batched:
            raise ValueError(f"njt.check: {min(both)!r} is both shared and batched")
        if options is not None:
            shared, batched = shared | {*options.shared} - own, batched | {*options.batched} - own
        names = _names_of(fn, given) if shared or batched else {}
        if unknown := own - set(names.values()):
            raise ValueError(f"njt.check: no argument is named {min(unknown)!r}")
        self.shared = {key for key, name in names.items() if name in shared}
        self.batched = {key for key, name in names.items() if name in batched}
        self.tensors = [
            (key, x)
            for key, value in self.arguments.items()
            for x in leaves_of(value, opens_objects=True)
            if isinstance(x, Tensor) and key not in self.shared
        ]
        counts = {len(_batch_first(x)) for _, x in self.tensors if isinstance(x, JaggedTensor)}
        if not any(counts):
            raise ValueError(
                "njt.check: one argument must be a jagged batch with at least one sequence"
            )
        counts |= {len(x) for key, x in self.tensors if key in self.batched and _has_rows(x)}
        if len(counts) > 1:
            raise ValueError(f"njt.check: the arguments have {sorted(counts)} sequences")
        self.sequences = range(counts.pop())

    def readings(self) -> list[_Reading]:
        """Each way to treat the tensors as shared or batched, the likeliest first."""
        count, choices = len(self.sequences), dict[tuple[str | int, int], list[int | None]]()
        for key, x in self.tensors:
            if isinstance(x, JaggedTensor) or (key in self.batched and x.ndim):
                choices[key, id(x)] = [1 if isinstance(x, SequenceFirst) else 0]
            elif count > 1 and not isinstance(x, nn.Parameter):
                dims = [dim for dim, size in enumerate(x.shape) if size == count]
                choices[key, id(x)] = [0, None, *dims[1:]] if 0 in dims else [None, *dims]
        ways = itertools.islice(itertools.product(*choices.values()), _MOST_READINGS)
        return [dict(zip(choices, way)) for way in ways]

    @contextlib.contextmanager
    def running(self, at: int, reading: _Reading) -> Iterator["_Result"]:
        """Runs on copies of what `reading` deals to a sequence. All else is passed whole."""
        part, arguments = _once(functools.partial(_part_of, at)), {}
        for key, value in self.arguments.items():
            arguments[key] = _mapped(lambda x, key=key: part(x, reading.get((key, id(x)))), value)
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
        with restoring(self.held):
            yield _Result(self.fn(*args, **kwargs))

    def alone(self, at: int, reading: _Reading) -> "_Result":
        with self.running(at, reading) as result:
            result.has_gradients = any(x.requires_grad for x in result.tensors)
            result.tensors = [x.detach().clone() for x in result.tensors]
            return result

    def token_counts(self, reading: _Reading) -> list[list[int]]:
        """What a mean may have divided by, for each sequence: its tokens, labels or mask."""
        found = []
        for key, x in self.tensors:
            if (dim := reading.get((key, id(x)))) is not None:
                rows = [torch.atleast_1d(row) for row in _rows_of(x.detach(), dim)]
                found += [[row.numel() for row in rows], [row.numel() ** 2 for row in rows]]
                for some in rows, [row[1:] for row in rows]:  # a language model skips one
                    found.append([int((row != 0).sum()) for row in some])
                    found.append([int((row.real.long() != _IGNORED_LABEL).sum()) for row in some])
        return found


def _names_of(fn: Callable[..., object], keys: Collection[str | int]) -> dict[str | int, str]:
    names: dict[str | int, str] = {key: key for key in keys if isinstance(key, str)}
    positions = (key for key in keys if isinstance(key, int))
    signature = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)
    for name, parameter in signature.parameters.items():
        count = None if parameter.kind is parameter.VAR_POSITIONAL else 1
        names |= dict.fromkeys(itertools.islice(positions, count), name)
    return names


def _mapped(change: Callable[..., Tensor], value: object) -> object:
    return zipped(lambda x: change(x) if isinstance(x, Tensor) else x, [value], opens_objects=True)


def _once(change: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes a tensor that is given twice stay one object."""
    done: dict[tuple[object, ...], Tensor] = {}
    return lambda x, *rest: done.setdefault((id(x), *rest), change(x, *rest))


def _as_a_leaf(x: Tensor) -> Tensor:
    is_input = not isinstance(x, nn.Parameter) and (x.is_floating_point() or x.is_complex())
    return x.detach().requires_grad_() if is_input else x


def _has_rows(x: Tensor) -> bool:
    return x.ndim > 0 and not isinstance(x, JaggedTensor)


def _batch_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1) if isinstance(x, SequenceFirst) else x


def _rows_of(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return _batch_first(x).unbind() if isinstance(x, JaggedTensor) else x.unbind(dim)


def _part_of(at: int, x: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return x if isinstance(x, nn.Parameter) else x.clone()
    row = _batch_first(x)[at] if isinstance(x, JaggedTensor) else x.select(dim, at)
    return row.unsqueeze(dim).clone()


# Pairing the results


class _Place(NamedTuple):
    """Stands for a tensor or a number in the form of a result."""

    at: int


class _Parts(NamedTuple):
    """Stands for a container or an object."""

    is_a_list: bool
    parts: dict[object, object]


class _Result:
    """What one run returned: its tensors and numbers, and the form that holds them."""

    def __init__(self, value: object) -> None:
        self.tensors: list[Tensor] = []
        self.has_gradients = False
        self.form = self._form_of(value, ())

    def _form_of(self, value: object, within: tuple[int, ...]) -> object:
        if type(value) in _NUMBERS:
            value = torch.tensor(value, dtype=_NUMBERS[type(value)], device="cpu")
        elif type(value).__module__ == "numpy" and getattr(value, "dtype", None) is not None:
            array = sys.modules["numpy"].array(value)
            value = torch.from_numpy(array) if array.dtype.kind in "biufc" else array.tolist()
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return _Place(len(self.tensors) - 1)
        if id(value) in within:
            return None
        parts: Mapping[object, object]
        if isinstance(value, (tuple, list)):
            parts = dict(enumerate(value))
        elif isinstance(value, Mapping):
            parts = value
        elif (
            callable(value)
            or isinstance(value, (enum.Enum, ModuleType, torch.SymInt, int))
            or not (parts := dict(attributes_of(value).items()))
        ):
            return value
        forms = {key: self._form_of(x, (*within, id(value))) for key, x in parts.items()}
        return _Parts(isinstance(value, (tuple, list)), forms)


class _Match(NamedTuple):
    """A part of a result of the batch. It is the sum of `share * tensor` over its sources."""

    got: Tensor
    sources: list[tuple[int, int, Tensor | float]]  # a sequence, a place in its result, its share


class _Comparison:
    def __init__(self, call: _Call, reading: _Reading, got: _Result, alone: list[_Result]) -> None:
        self.call, self.reading, self.got, self.alone = call, reading, got, alone
        self.matches: list[_Match] = []

    def compare(self, got: object, wanted: dict[int, object], path: tuple[object, ...]) -> None:
        """`wanted` has the form that each sequence gives here."""
        name = f"result {'.'.join(map(str, path)) or 0}"
        places = {at: x.at for at, x in wanted.items() if isinstance(x, _Place)}
        parts = {at: x.parts for at, x in wanted.items() if isinstance(x, _Parts)}
        if isinstance(got, _Place) and len(places) == len(wanted):
            self._compare_tensors(self.got.tensors[got.at], places, name)
        elif isinstance(got, _Parts) and len(parts) == len(wanted):
            if all(each.keys() == got.parts.keys() for each in parts.values()):
                for key, part in got.parts.items():
                    self.compare(part, {at: each[key] for at, each in parts.items()}, (*path, key))
                return
            items = [(at, x) for at, each in parts.items() for x in each.values()]
            _require(
                got.is_a_list and len(items) == len(got.parts), f"{name} has other parts alone"
            )
            for (key, part), (at, item) in zip(got.parts.items(), items):
                self.compare(part, {at: item}, (*path, key))
        elif _is_comparable(got) or all(x is got for x in wanted.values()):
            for at, x in wanted.items():
                is_same = x is got or (type(x) is type(got) and x == got)
                _require(
                    is_same,
                    f"{name} of sequence {at} differs between the batch and the sequence alone",
                )
        else:
            warnings.warn(f"njt.check cannot compare {name}, a {type(got).__name__}", stacklevel=2)

    def _compare_tensors(self, got: Tensor, places: dict[int, int], name: str) -> None:
        wanted = [self.alone[at].tensors[place] for at, place in places.items()]
        pieces = _pieces_of(got, wanted)
        if pieces is None:
            is_alike = not isinstance(got, JaggedTensor) and {x.shape for x in wanted} == {
                got.shape
            }
            shapes = f"{list(got.shape)}, and {list(wanted[0].shape)} alone"
            _require(is_alike, f"{name} has no part for each sequence: its shape is {shapes}")
            return self._compare_total(got, wanted, places, name)
        for (at, place), piece, x in zip(places.items(), pieces, wanted):
            _compare(piece, x, f"{name} of sequence {at}", self.call.fn)
            self.matches.append(_Match(piece, [(at, place, 1.0)]))

    def _compare_total(
        self, got: Tensor, wanted: list[Tensor], places: dict[int, int], name: str
    ) -> None:
        """Compares a result of the whole batch with each usual reduction of those alone."""
        wide = torch.complex128 if got.is_complex() else torch.float64
        value, values = got.detach().cpu().to(wide), torch.stack(wanted).cpu().to(wide)
        epsilon, fits = _epsilon_of(got), []
        for shares in _shares_of(values, self.call.token_counts(self.reading) if epsilon else []):
            terms = torch.where(shares == 0, 0, shares * values)
            total, sizes = terms.sum(0), terms.abs().sum(0)
            is_exact = (total == value) | (total.isnan() & value.isnan())
            errors = (total - value).abs() / sizes.clamp(min=_scale_of(sizes))
            error = _largest(torch.where(is_exact, 0, errors).nan_to_num(torch.inf))
            fits += [(error, shares)] if error <= epsilon**0.5 else []
        _require(
            bool(fits) and all(x.dtype == got.dtype for x in wanted),
            f"{name} is not the sum, mean, maximum or minimum of what the sequences give alone. If "
            f"that is intended, leave it out of the result.\nBatch: {got.detach()}\nAlone: "
            f"{wanted}",
        )
        least, shares = min(fits, key=lambda fit: fit[0])
        rivals = [each for error, each in fits if error <= least + 8 * epsilon]
        # Reductions that give one value can have other gradients, so a tie settles only the value.
        is_clear = all(torch.allclose(each, shares) for each in rivals)
        sources = [(at, place, share) for (at, place), share in zip(places.items(), shares)]
        self.matches.append(_Match(got, list(sources)) if is_clear else _Match(got.detach(), []))


def _is_comparable(value: object) -> bool:
    """Whether `==` can compare this value. A ragged size has no single value to compare."""
    is_a_size = isinstance(value, (torch.SymInt, int)) and not isinstance(value, enum.Enum)
    is_constant = value is None or isinstance(value, (enum.Enum, torch.dtype, type))
    return is_constant or (not is_a_size and type(value).__eq__ is not object.__eq__)


def _pieces_of(got: Tensor, wanted: list[Tensor]) -> list[Tensor] | None:
    """Each sequence's part of a result: a row, its flattened tokens, or its final state."""
    if isinstance(got, JaggedTensor):
        dim = 1 if isinstance(got, SequenceFirst) else 0
        rows = [row.unsqueeze(dim) for row in _rows_of(got, dim)]
        return rows if len(rows) == len(wanted) else None
    if len(wanted) == 1:
        return [got]
    if all(x.ndim == got.ndim for x in wanted):
        for dim, size in enumerate(got.shape):
            sizes = [x.shape[dim] for x in wanted]
            if sum(sizes) == size and size > 0:
                return list(got.split(sizes, dim))
    elif got.ndim and len(got) == len(wanted):  # `squeeze` has dropped the batch of one
        return list(got.unbind())
    return None


def _shares_of(values: Tensor, token_counts: list[list[int]]) -> Iterator[Tensor]:
    """The weights, in the shape of `values`, of a sum, a maximum, a minimum and each mean."""
    ones = torch.ones_like(values.real)
    yield ones
    for extreme in () if values.is_complex() else (values.amax(0), values.amin(0)):
        is_extreme = (values == extreme).double()
        is_first = is_extreme * (is_extreme.cumsum(0) == 1)  # exact, as integers need
        yield is_extreme / is_extreme.sum(0) if token_counts else is_first
    for counts in [[1] * len(values), *token_counts] if token_counts else []:
        weights = torch.tensor(counts, dtype=torch.float64, device="cpu") / (sum(counts) or 1)
        yield from [ones * weights.view(-1, *[1] * (values.ndim - 1))] if any(counts) else []


# Comparing


def _check(call: _Call, reading: _Reading, alone: list[_Result]) -> None:
    generator = torch.Generator().manual_seed(0)
    weights: list[list[tuple[int, Tensor]]] = [[] for _ in alone]
    with call.running(0, {}) as got:
        comparison, seeds = _Comparison(call, reading, got, alone), []
        comparison.compare(got.form, {at: each.form for at, each in enumerate(alone)}, ())
        if not comparison.matches:
            raise ValueError("njt.check: the function returns no tensor or number to compare")
        for piece, sources in comparison.matches:
            weight = torch.randn(piece.shape, generator=generator, device="cpu").to(piece.device)
            seeds.append((piece, weight))
            for at, place, share in sources:
                weights[at].append((place, weight * torch.as_tensor(share).to(weight)))
        ours = _gradients_of(seeds)
    # Each run ends before the next starts, since one may change a buffer that another has saved.
    theirs: _Gradients = {}
    for at in (at for at in call.sequences if alone[at].has_gradients):
        with call.running(at, reading) as result:
            found = _gradients_of([(result.tensors[place], x) for place, x in weights[at]])
        for key, (leaf, gradient) in found.items():
            theirs[key] = leaf, theirs[key][1] + gradient if key in theirs else gradient
    _compare_gradients(ours, theirs, call.fn)


def _gradients_of(seeds: list[tuple[Tensor, Tensor]]) -> _Gradients:
    seeds = [(x, weight) for x, weight in seeds if x.requires_grad and weight.any()]
    results = [x.view_as(x) for x, _ in seeds]
    weights = [(weight * x.isfinite()).to(x.dtype) for x, weight in seeds]
    leaves = _leaves_behind(results)
    if not leaves:
        return {}
    # The graph is kept, since a tensor that the function holds may be part of it.
    found = torch.autograd.grad(results, leaves, weights, retain_graph=True, allow_unused=True)
    dense = [x.to_dense() if x is not None and x.is_sparse else x for x in found]
    return {id(leaf): (leaf, x) for leaf, x in zip(leaves, dense) if x is not None}


def _leaves_behind(results: list[Tensor]) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    nodes = [x.grad_fn for x in results if x.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        if (leaf := getattr(node, "variable", None)) is not None:
            found[id(leaf)] = leaf
        following = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= following
        nodes += following
    return list(found.values())


def _compare_gradients(ours: _Gradients, theirs: _Gradients, fn: object) -> None:
    names = {id(p): name for name, p in fn.named_parameters()} if isinstance(fn, nn.Module) else {}
    pairs: list[tuple[Tensor, Tensor, str]] = []
    for key, (leaf, either) in (ours | theirs).items():
        got, wanted = (x[key][1] if key in x else torch.zeros_like(either) for x in (ours, theirs))
        if isinstance(leaf, JaggedTensor):
            rows = enumerate(zip(_rows_of(got, 0), _rows_of(wanted, 0)))
            pairs += [(one, other, f"sequence {at}") for at, (one, other) in rows]
        else:
            pairs.append((got, wanted, names.get(key, f"a tensor of shape {list(leaf.shape)}")))
    # A gradient that should be 0, such as that of the keys' bias, is rounding error in both.
    largest = torch.tensor([_scale_of(wanted) for _, wanted, _ in pairs], device="cpu")
    floor = 1e-2 * _scale_of(largest)
    for got, wanted, name in pairs:
        _compare(got, wanted, f"the gradient of {name}", fn, floor)


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(f"njt.check: {message}")


def _epsilon_of(x: Tensor) -> float:
    return torch.finfo(x.dtype).eps if x.is_floating_point() or x.is_complex() else 0.0


def _largest(x: Tensor) -> float:
    return float(x.max()) if x.numel() else 0.0


def _scale_of(x: Tensor) -> float:
    """The largest magnitude, ignoring a few constants far above the rest, such as a mask's."""
    sizes = x.detach().abs().nan_to_num(0, 0, 0)
    scale = top = _largest(sizes)
    for _ in range(4):
        if top < 1e3:
            break
        below = _largest(sizes[sizes < 0.99 * top])
        scale, top = below if 30 * below < top else scale, below
    return scale


def _compare(got: Tensor, wanted: Tensor, what: str, fn: object, floor: float = 0.0) -> None:
    """Sums run in another order, so an element may be off by a part of the whole tensor's scale."""
    advice = ". The module is in training mode" if getattr(fn, "training", False) else ""
    start = f"{what} differs between the batch and the sequence alone{advice}"
    for mine, its in (got.shape, wanted.shape), (got.dtype, wanted.dtype):
        _require(mine == its, f"{start}: {mine} against {its}")
    got, is_close = got.detach(), got.detach() == wanted
    if epsilon := _epsilon_of(wanted):
        sizes = wanted.abs().nan_to_num(0, 0, 0).clamp(min=max(floor, _scale_of(wanted)))
        is_close |= ((got - wanted).abs() <= epsilon**0.5 * sizes) | (got.isnan() & wanted.isnan())
    if not is_close.all():
        index = tuple((~is_close).nonzero()[0].tolist())
        raise AssertionError(
            f"njt.check: {start}.\n{int((~is_close).sum())} of {got.numel()} elements differ. The "
            f"first, at {index}, is {got[index].item()} against {wanted[index].item()} alone"
        )
