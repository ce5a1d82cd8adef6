"""The one mechanism behind every product: a sum over labelled dims, taken two operands at a time.

Each pair is regrouped into matrices. Which ragged labels it shares and sums decides the kernel.
"""

import itertools
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.structure.grid import Grid
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false, require
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import autocast_operand
from njt.kernels.products import pair_apply, pair_product, segment_contract, segment_matmul
from njt.ops.common.equations import Label, write_equation
from njt.ops.common.fallback import run_per_sequence

# The dim along which a plain tensor holds packed rows or cells.
_ROWS = "rows"


class Term(NamedTuple):
    """An operand, with a label for each dim."""

    tensor: Tensor
    labels: list[Label]

    def ragged(self) -> dict[Label, Ragged]:
        """The lengths of each ragged label, the major one first."""
        if not isinstance(self.tensor, JaggedTensor):
            return {}
        layout = self.tensor._layout
        return {self.labels[dim]: layout.ragged_at(dim) for dim in layout.dims}

    def without(self, dims: list[int], tensor: Tensor) -> "Term":
        return Term(tensor, [label for dim, label in enumerate(self.labels) if dim not in dims])

    def in_order(self, labels: Sequence[Label]) -> Tensor:
        order = [self.labels.index(label) for label in labels]
        return self.tensor if order == sorted(order) else self.tensor.permute(order)


def contract(terms: Sequence[Term], output: Sequence[Label]) -> Tensor:
    """The product of `terms`, summed over each label that `output` lacks. Size 1 broadcasts."""
    batches = {term.labels[0] for term in terms if isinstance(term.tensor, JaggedTensor)}
    if len(batches) > 1:
        raise RuntimeError("the batch dims of the jagged operands must line up")
    (batch,) = batches
    terms = _without_broadcasting([_without_repeats(term) for term in terms], batch)
    ragged = {label for term in terms for label in term.ragged()}
    if ragged.intersection(output) and output[0] != batch:
        raise RuntimeError("a result with a ragged dim must have the batch dim first")

    def needed(pair: tuple[int, int]) -> set[Label]:
        others = (term.labels for at, term in enumerate(terms) if at not in pair)
        return set(output).union(*others)

    def cost(pair: tuple[int, int]) -> tuple[bool, int, int]:
        first, second = (set(terms[at].labels) for at in pair)
        kept = (first | second) & needed(pair)
        return not (first & second) - kept, len(kept & ragged), len(kept)

    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
        product = _product(terms[pair[0]], terms[pair[1]], needed(pair), batch)
        terms = [product, *(term for at, term in enumerate(terms) if at not in pair)]
    return _summed(terms[0], set(output)).in_order(output)


# Preparing the operands


def _without_repeats(term: Term) -> Term:
    for second, label in enumerate(term.labels):
        first = term.labels.index(label)
        if first < second:
            tensor = term.tensor
            if isinstance(tensor, JaggedTensor) and {first, second} & {0, *tensor._layout.dims}:
                if sorted(tensor._layout.dims) != [first, second]:
                    raise RuntimeError("a batch or ragged dim shares its label with another dim")
                tensor._layout.ragged_at(first).require_same(tensor._layout.ragged_at(second))
            else:
                _require_equal(tensor.size(first), tensor.size(second))
            tensor, labels = term.without([first, second], tensor.diagonal(0, first, second))
            return _without_repeats(Term(tensor, [*labels, label]))
    return term


def _require_equal(size: Size, other: Size) -> None:
    require(size == other, lambda: f"the sizes {size} and {other} must be equal, or one must be 1")


def _without_broadcasting(terms: list[Term], batch: Label) -> list[Term]:
    """Check the sizes of each label, and drop the dims of size 1 that broadcast."""
    lengths: dict[Label, Ragged] = {}
    sizes: dict[Label, Size] = {}
    for term in terms:
        for label, ragged in term.ragged().items():
            lengths.setdefault(label, ragged).require_same(ragged)
            count = sizes.setdefault(batch, ragged.count)
            require(
                count == ragged.count,
                lambda a=count, b=ragged.count: f"the batches hold {a} and {b} sequences",  # type: ignore[misc]
            )
    units: list[list[int]] = []
    for term in terms:
        units.append([])
        x = term.tensor
        fixed, shape = (
            ((0, *x._layout.dims), x._data.shape) if isinstance(x, JaggedTensor) else ((), x.shape)
        )
        for dim, (label, size) in enumerate(zip(term.labels, shape)):
            if dim in fixed:
                continue
            if guard_or_false(size == 1):
                units[-1].append(dim)
            elif label in lengths:
                raise RuntimeError(f"a ragged dim cannot be paired with one of size {size}")
            else:
                _require_equal(sizes.setdefault(label, size), size)
    results = []
    for term, dims in zip(terms, units):
        dims = [dim for dim in dims if term.labels[dim] in sizes or term.labels[dim] in lengths]
        results.append(term.without(dims, term.tensor.squeeze(dims)) if dims else term)
    return results


def _summed(term: Term, kept: set[Label]) -> Term:
    dims = [dim for dim, label in enumerate(term.labels) if label not in kept]
    return term.without(dims, term.tensor.sum(dims)) if dims else term


# Between jagged and plain terms


def _plain(term: Term, major: Label | None = None) -> tuple[Term, Layout]:
    """A jagged term's data, in which `_ROWS` stands for the batch dim and the ragged ones."""
    assert isinstance(term.tensor, JaggedTensor)
    data, layout = to_packed(term.tensor)
    if major is not None:
        data, layout = layout.with_major(term.labels.index(major), data)
    labels = [_ROWS if dim == layout.dim else label for dim, label in enumerate(term.labels)]
    dropped = [0, *layout.dims[1:]]
    return Term(data, labels).without(dropped, data.squeeze(dropped)), layout


def _jagged(term: Term, batch: Label, ragged: list[Label], lengths: Ragged | Grid) -> Term:
    """The inverse of `_plain`."""
    at = term.labels.index(_ROWS)
    labels = [batch, *term.labels[:at], *ragged, *term.labels[at + 1 :]]
    data = term.tensor.unsqueeze(0)
    if isinstance(lengths, Grid):
        return Term(wrap(data.unsqueeze(at + 2), Layout.of_grid(lengths, at + 1, at + 2)), labels)
    return Term(wrap(data, Layout(lengths, at + 1)), labels)


class _Pair:
    """Two plain terms, with their labels sorted by the part they play in a matrix product."""

    def __init__(self, a: Term, b: Term, kept: set[Label], apart: Sequence[Label] = ()) -> None:
        self.a, self.b = (Term(autocast_operand(term.tensor), term.labels) for term in (a, b))
        if self.a.tensor.dtype is not self.b.tensor.dtype:
            raise RuntimeError(f"expected one dtype, got {a.tensor.dtype} and {b.tensor.dtype}")
        self.sizes = dict(zip((*b.labels, *a.labels), (*b.tensor.shape, *a.tensor.shape)))
        first, second = ([label for label in t.labels if label not in apart] for t in (a, b))
        self.groups = [label for label in first if label in second and label in kept]
        self.inner = [label for label in first if label in second and label not in kept]
        self.left = [label for label in first if label not in second]
        self.right = [label for label in second if label not in first]

    def merged(self, term: Term, *groups: list[Label]) -> Tensor:
        """`term` with one dim for each group of labels, and repeated along those that it lacks."""
        sizes = {**self.sizes, **dict(zip(term.labels, term.tensor.shape))}
        labels = [label for group in groups for label in group]
        tensor = term.in_order([label for label in labels if label in term.labels])
        if tensor.ndim < len(labels):
            tensor = tensor[tuple(slice(None) if at in term.labels else None for at in labels)]
            tensor = tensor.expand([sizes[label] for label in labels])
        return tensor.reshape([prod(sizes[label] for label in group) for group in groups])

    def split(self, product: Tensor, labels: list[Label], rows: Size = None) -> Term:
        """The inverse of `merged`. `rows` is the product's number of rows, if that is new."""
        sizes = self.sizes if rows is None else {**self.sizes, _ROWS: rows}
        return Term(product.reshape([sizes[label] for label in labels]), labels)


# The products


def _product(a: Term, b: Term, kept: set[Label], batch: Label) -> Term:
    a, b = _summed(a, {batch, *kept, *b.labels}), _summed(b, {batch, *kept, *a.labels})
    if len(a.ragged()) < len(b.ragged()):
        a, b = b, a
    ours, theirs = list(a.ragged()), list(b.ragged())
    if ours and (kept.intersection(ours + theirs) or set(ours) != set(theirs)):
        kept = {batch, *kept}
    if len(kept.intersection(ours + theirs)) > 2:
        raise RuntimeError("the result would have more than two ragged dims")
    if kept.issuperset(set(a.labels) & set(b.labels)):
        return _elementwise(a, b)
    if not ours:
        return _dense_product(a, b, kept)
    if not theirs or set(theirs) == set(ours):
        return _product_of_rows(a, b, kept, batch)
    if len(ours) == 1:
        return _all_pairs(a, b, kept, batch)
    if len(theirs) == 2:
        return _product_of_grids(a, b, kept, batch)
    return _grid_by_rows(a, b, kept, batch)


def _elementwise(a: Term, b: Term) -> Term:
    labels = list(dict.fromkeys([*a.labels, *b.labels]))

    def spread(term: Term) -> Tensor:
        tensor = term.in_order([label for label in labels if label in term.labels])
        for dim, label in enumerate(labels):
            tensor = tensor if label in term.labels else tensor.unsqueeze(dim)
        return tensor

    return Term(spread(a) * spread(b), labels)


def _dense_product(a: Term, b: Term, kept: set[Label]) -> Term:
    pair = _Pair(a, b, kept)
    first = pair.merged(pair.a, pair.groups, pair.left, pair.inner)
    second = pair.merged(pair.b, pair.groups, pair.inner, pair.right)
    return pair.split(torch.bmm(first, second), pair.groups + pair.left + pair.right)


def _product_of_rows(a: Term, b: Term, kept: set[Label], batch: Label) -> Term:
    """`b` is dense, or has the ragged dims of `a`."""
    ragged = sorted(a.ragged(), key=lambda label: label not in kept)
    rows, layout = _plain(a, ragged[0])
    if not b.ragged():
        if batch in b.labels:
            product = _by_a_matrix_each(rows, b, batch, layout.blocks, kept)
        else:
            product = _dense_product(rows, b, {_ROWS, *kept})
        return _jagged(product, batch, ragged, layout.grid or layout.ragged)
    other, _ = _plain(b, ragged[0])
    if ragged[-1] in kept:
        product = _dense_product(rows, other, {_ROWS, *kept})
        return _jagged(product, batch, ragged, layout.grid or layout.ragged)
    if layout.grid is not None and ragged[0] in kept:
        product = _summed_in_segments(rows, other, _ROWS, layout.grid.lines, kept)
        return _jagged(product, batch, ragged[:1], layout.ragged)
    if batch in kept:
        return _summed_in_segments(rows, other, batch, layout.blocks, kept)
    return _dense_product(rows, other, kept)


def _by_a_matrix_each(
    rows: Term, matrices: Term, each: Label, segments: Ragged, kept: set[Label]
) -> Term:
    """`matrices` has one for each of `segments`, along the label `each`."""
    pair = _Pair(rows, matrices, kept, apart=(_ROWS, each))
    x = pair.merged(pair.a, [_ROWS, *pair.left], pair.groups, pair.inner)
    w = pair.merged(pair.b, [each], pair.groups, pair.inner, pair.right)
    if pair.left:
        segments = segments.scaled(prod(pair.sizes[label] for label in pair.left))
    product = segment_matmul(x, w, segments.offsets)
    return pair.split(product, [_ROWS, *pair.left, *pair.groups, *pair.right])


def _summed_in_segments(a: Term, b: Term, each: Label, segments: Ragged, kept: set[Label]) -> Term:
    """One result for each of `segments`, along the label `each`."""
    pair = _Pair(a, b, kept, apart=[_ROWS])
    first = pair.merged(pair.a, [_ROWS, *pair.inner], pair.groups, pair.left)
    second = pair.merged(pair.b, [_ROWS, *pair.inner], pair.groups, pair.right)
    if pair.inner:
        segments = segments.scaled(prod(pair.sizes[label] for label in pair.inner))
    labels = [*pair.groups, *pair.left, *pair.right]
    product = segment_contract(first, second, segments.offsets)
    return Term(pair.split(product, [_ROWS, *labels], rows=segments.count).tensor, [each, *labels])


def _all_pairs(a: Term, b: Term, kept: set[Label], batch: Label) -> Term:
    """Each has a ragged dim of its own, as in `q @ k.mT`."""
    (first, down), (second, across) = _plain(a), _plain(b)
    grid = Grid.of(down.ragged, across.ragged)
    pair = _Pair(first, second, kept, apart=[_ROWS])
    groups = pair.groups + pair.left + pair.right
    q, k = (pair.merged(term, [_ROWS], groups, pair.inner) for term in (pair.a, pair.b))
    cells = pair_product(q, k, grid.major.offsets, grid.minor.offsets, grid.total)
    product = pair.split(cells, [*groups, _ROWS], rows=grid.total)
    return _jagged(product, batch, [*a.ragged(), *b.ragged()], grid)


def _grid_by_rows(a: Term, b: Term, kept: set[Label], batch: Label) -> Term:
    """`b` has one of the two ragged dims of `a`, as in `p @ v`."""
    (shared,) = b.ragged()
    (own,) = (label for label in a.ragged() if label != shared)
    cells, layout = _plain(a, shared if shared in kept else None)
    rows, grid = _plain(b)[0], layout.grid
    assert grid is not None
    if shared in kept:
        product = _by_a_matrix_each(cells, rows, _ROWS, grid.lines, kept)
        return _jagged(product, batch, [shared, own], grid)
    pair = _Pair(cells, rows, kept, apart=[_ROWS])
    groups, lengths = pair.groups + pair.left + pair.inner, a.ragged()[own]
    p, v = pair.merged(pair.a, groups, [_ROWS]), pair.merged(pair.b, [_ROWS], groups, pair.right)
    transposed = a.labels[layout.dim] == shared
    applied = pair_apply(p, v, grid.major.offsets, grid.minor.offsets, lengths.total, transposed)
    product = pair.split(applied, [_ROWS, *groups, *pair.right], rows=lengths.total)
    return _jagged(_summed(product, {_ROWS, *kept}), batch, [own], lengths)


def _product_of_grids(a: Term, b: Term, kept: set[Label], batch: Label) -> Term:
    """Both have two ragged dims, and they share one. No kernel does this."""
    labels = list(dict.fromkeys([*a.labels, *b.labels]))
    output = [label for label in labels if label in kept]
    equation = write_equation([a.labels, b.labels], output)
    return Term(run_per_sequence(torch.einsum, (equation, a.tensor, b.tensor), {}), output)


def require_contractible(a: Tensor, a_dim: int, b: Tensor, b_dim: int) -> None:
    """Unlike those of `einsum`, these dims do not broadcast."""
    a_is_ragged, b_is_ragged = (
        isinstance(x, JaggedTensor) and dim % x.ndim in x._layout.dims
        for x, dim in ((a, a_dim), (b, b_dim))
    )
    if a_is_ragged != b_is_ragged:
        raise RuntimeError("a ragged dim can only be contracted with another ragged dim")
    if not a_is_ragged:
        left, right = a.size(a_dim), b.size(b_dim)
        require(left == right, lambda: f"cannot contract dims of sizes {left} and {right}")
