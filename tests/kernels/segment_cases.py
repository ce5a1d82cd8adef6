"""The ragged kernels beside their definitions: dense PyTorch on each sequence."""

import dataclasses
import itertools
from collections.abc import Callable

import torch

from njt.kernels.common import native
from njt.kernels.padding import from_padded, to_padded
from njt.kernels.products import pair_apply, pair_product, segment_contract, segment_matmul
from njt.kernels.scans import segment_argscan, segment_argsort, segment_scan
from njt.kernels.segments import (
    segment_argreduce,
    segment_broadcast,
    segment_reduce,
    segment_softmax,
)

BACKENDS = ("reference", *native.instruction_sets()[:3])  # only attention has a fourth
FLOATS = native.FLOATING_DTYPES
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
COMPLEX = (torch.complex64, torch.complex128)
PADDED_LENGTH = 4


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)])


def random(shape, dtype):
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        return torch.randint(limits.min, limits.max, shape, dtype=dtype)
    return torch.randn(shape, dtype=dtype)


def pieces(values, offsets):
    return [values[start:end] for start, end in itertools.pairwise(offsets.tolist())]


@dataclasses.dataclass
class Case:
    """`kernel` and `dense` both take the tensors that `inputs` makes."""

    name: str
    kernel: Callable
    dense: Callable
    dtypes: tuple
    inputs: Callable = lambda lengths, features, dtype: (
        random((sum(lengths), *features), dtype),
        offsets_of(lengths),
    )
    differentiable: bool = True

    def __str__(self):
        return self.name


def _reduction(name, kernel, dense, dtypes, **fields):
    def stacked(values, offsets):
        return torch.stack([dense(piece) for piece in pieces(values, offsets)])

    return Case(name, kernel, stacked, dtypes, **fields)


def _along(name, kernel, dense, dtypes, **fields):
    def joined(values, offsets):
        return torch.cat([dense(piece) for piece in pieces(values, offsets)])

    return Case(name, kernel, joined, dtypes, **fields)


def _with(function, *args):
    return lambda values, offsets: function(values, offsets, *args)


def _extremum(how):
    def dense(piece):
        if len(piece):
            return getattr(piece, how)(0)
        if piece.dtype == torch.bool:
            return piece.new_full(piece.shape[1:], how == "amin")
        if piece.is_floating_point():
            return piece.new_full(piece.shape[1:], torch.inf if how == "amin" else -torch.inf)
        limits = torch.iinfo(piece.dtype)
        return piece.new_full(piece.shape[1:], limits.max if how == "amin" else limits.min)

    return _reduction(how, _with(segment_reduce, how), dense, FLOATS + INTEGERS)


def _argreduce(how, function):
    def dense(piece):
        return function(piece, 0).indices if len(piece) else torch.zeros(piece.shape[1:]).long()

    kernel = _with(segment_argreduce, how)
    return _reduction(f"arg_{how}", kernel, dense, FLOATS + INTEGERS, differentiable=False)


def _scan(how, function, dtypes, reverse):
    def dense(piece):
        result = function(piece.flip(0), 0).flip(0) if reverse else function(piece, 0)
        return result.to(piece.dtype)

    name = f"scan_{how}" + "_reversed" * reverse
    return _along(name, _with(segment_scan, how, reverse), dense, dtypes)


def _positions(name, kernel, dense):
    return _along(name, kernel, dense, FLOATS + INTEGERS, differentiable=False)


def _resized(piece, length, fill):
    filler = piece.new_full((max(0, length - len(piece)), *piece.shape[1:]), fill)
    return torch.cat([piece[:length], filler])


def _dense_from_padded(padded, offsets, like):
    return torch.cat([_resized(*pair, 0) for pair in zip(padded, offsets.diff().tolist())])


def _dense_broadcast(rows, offsets, like):
    return torch.cat([row.expand(n, *row.shape) for row, n in zip(rows, offsets.diff().tolist())])


def _sized(size):
    """A tensor that carries a size, so that a compiler sees it as a symbol."""
    return torch.zeros(size, dtype=torch.bool)


def _per_sequence(*leading):
    return lambda lengths, features, dtype: (
        random((len(lengths), *leading, *features), dtype),
        offsets_of(lengths),
        _sized(sum(lengths)),
    )


EVERY = FLOATS + INTEGERS + COMPLEX
SEGMENT_CASES = [
    _reduction("sum", _with(segment_reduce, "sum"), lambda x: x.sum(0).to(x.dtype), EVERY),
    _reduction("mean", _with(segment_reduce, "mean"), lambda x: x.mean(0), FLOATS + COMPLEX),
    _reduction("prod", _with(segment_reduce, "prod"), lambda x: x.prod(0).to(x.dtype), EVERY),
    _extremum("amax"),
    _extremum("amin"),
    _argreduce("amax", torch.max),
    _argreduce("amin", torch.min),
    _along("softmax", segment_softmax, lambda x: x.softmax(0), FLOATS),
    _along("log_softmax", _with(segment_softmax, True), lambda x: x.log_softmax(0), FLOATS),
    *(_scan("sum", torch.cumsum, EVERY, reverse) for reverse in (False, True)),
    *(_scan("prod", torch.cumprod, EVERY, reverse) for reverse in (False, True)),
    *(_scan("logsumexp", torch.logcumsumexp, FLOATS + COMPLEX, back) for back in (False, True)),
    _positions("cummax", _with(segment_argscan, "amax"), lambda x: x.cummax(0).indices),
    _positions("cummin", _with(segment_argscan, "amin"), lambda x: x.cummin(0).indices),
    _positions("argsort", segment_argsort, lambda x: x.argsort(dim=0, stable=True)),
    _positions(
        "argsort_descending",
        _with(segment_argsort, True),
        lambda x: x.argsort(dim=0, stable=True, descending=True),
    ),
    _reduction(
        "to_padded",
        _with(to_padded, PADDED_LENGTH, 1),
        lambda x: _resized(x, PADDED_LENGTH, 1),
        EVERY,
    ),
    Case(
        "from_padded",
        lambda padded, offsets, like: from_padded(padded, offsets, like.shape[0]),
        _dense_from_padded,
        EVERY,
        _per_sequence(PADDED_LENGTH),
    ),
    Case(
        "broadcast",
        lambda rows, offsets, like: segment_broadcast(rows, offsets, like.shape[0]),
        _dense_broadcast,
        EVERY,
        _per_sequence(),
    ),
]


# The products take `features` as (G, K, N). The second ragged dim has the lengths rotated by one.


def _heads(values, offsets):
    return [piece.transpose(0, 1) for piece in pieces(values, offsets)]


def _packed(matrices):
    return torch.cat([matrix.transpose(0, 1) for matrix in matrices])


def _rotated(lengths):
    return [*lengths[1:], *lengths[:1]]


def _cells(lengths):
    return sum(rows * cols for rows, cols in zip(lengths, _rotated(lengths)))


def _matmul_inputs(lengths, features, dtype):
    x = random((sum(lengths), *features[:2]), dtype)
    return x, random((len(lengths), *features), dtype), offsets_of(lengths)


def _contract_inputs(lengths, features, dtype):
    a, b = (random((sum(lengths), features[0], width), dtype) for width in features[1:])
    return a, b, offsets_of(lengths)


def _pair_product_inputs(lengths, features, dtype):
    a, b = (random((sum(lengths), *features[:2]), dtype) for _ in range(2))
    return a, b, offsets_of(lengths), offsets_of(_rotated(lengths)), _sized(_cells(lengths))


def _pair_apply_inputs(lengths, features, dtype):
    p = random((features[0], _cells(lengths)), dtype)
    x = random((sum(lengths), features[0], features[2]), dtype)
    return p, x, offsets_of(lengths), offsets_of(_rotated(lengths))


def _dense_pair_product(a, b, rows, cols, like):
    return torch.cat([(q @ k.mT).flatten(1) for q, k in zip(_heads(a, rows), _heads(b, cols))], 1)


def _pair_apply(transpose):
    def dense(p, x, rows, cols):
        shapes = list(zip(rows.diff().tolist(), cols.diff().tolist()))
        flat = p.split([height * width for height, width in shapes], 1)
        blocks = [block.reshape(len(p), *shape) for block, shape in zip(flat, shapes)]
        if transpose:
            return _packed(block.mT @ v for block, v in zip(blocks, _heads(x, rows)))
        return _packed(block @ v for block, v in zip(blocks, _heads(x, cols)))

    def kernel(p, x, rows, cols):
        return pair_apply(p, x, rows, cols, x.shape[0], transpose)

    name = "pair_apply" + "_transposed" * transpose
    return Case(name, kernel, dense, MULTIPLIABLE, _pair_apply_inputs)


MULTIPLIABLE = (*FLOATS, *COMPLEX, torch.int64)
PRODUCT_CASES = [
    Case(
        "matmul",
        segment_matmul,
        lambda x, w, offsets: _packed(a @ b for a, b in zip(_heads(x, offsets), w)),
        MULTIPLIABLE,
        _matmul_inputs,
    ),
    Case(
        "contract",
        segment_contract,
        lambda a, b, o: torch.stack([p.mT @ q for p, q in zip(_heads(a, o), _heads(b, o))]),
        MULTIPLIABLE,
        _contract_inputs,
    ),
    Case(
        "pair_product",
        lambda a, b, rows, cols, like: pair_product(a, b, rows, cols, like.shape[0]),
        _dense_pair_product,
        MULTIPLIABLE,
        _pair_product_inputs,
    ),
    _pair_apply(False),
    _pair_apply(True),
]
CASES = SEGMENT_CASES + PRODUCT_CASES
DIFFERENTIABLE = [case for case in CASES if case.differentiable]
NAMED = {case.name: case for case in CASES}


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def in_double(tensor):
    wide = torch.promote_types(tensor.dtype, torch.float64)
    return tensor.to(wide) if is_inexact(tensor) else tensor


def small_inputs(case, dtype=torch.float64, lengths=(3, 0, 1, 5, 2)):
    return case.inputs(list(lengths), (2, 3, 2) if case in PRODUCT_CASES else (2,), dtype)


def assert_matches_dense(case, inputs, **tolerances):
    """Compare every backend with the dense op in double precision, rounded to the result's."""
    expected = case.dense(*map(in_double, inputs))
    if is_inexact(expected):
        expected = expected.to(inputs[0].dtype)
    for backend in BACKENDS:
        with native.use(backend):
            actual = case.kernel(*inputs)
        assert actual.is_contiguous()
        torch.testing.assert_close(
            actual,
            expected,
            equal_nan=True,
            msg=lambda text, on=backend: f"{on}, {inputs[0].dtype} {inputs[0].shape}: {text}",
            **tolerances,
        )
