"""Ops that move elements, along every dim of every storage, two ragged dims included."""

import pytest
import torch
import torch.nn.functional as F

import njt
from tests.ops.sequences import LENGTHS, LONG, STORAGES, assert_holds, batch_of, each, make

PAIR = torch.tensor([2, 0])


def widths(dim, before, after):
    return (0, 0) * (3 - dim) + (before, after)


def twice(x):
    return x[..., None].expand(-1, -1, -1, -1, 2)


def order(x, dim):
    return x.detach().argsort(dim)


ON_ANY_LENGTHS = {
    "flip": lambda x, dim: x.flip(dim, dim % 3 + 1),
    "roll": lambda x, dim: x.roll(-7, dim),
    "repeat": lambda x, dim: x.repeat([1 + (d == dim) for d in range(4)]),
    "repeat no times": lambda x, dim: x.repeat([int(d != dim) for d in range(4)]),
    "repeat_interleave": lambda x, dim: x.repeat_interleave(3, dim),
    "diff": lambda x, dim: x.diff(2, dim),
    "pad": lambda x, dim: F.pad(x, widths(dim, 1, 2), value=7),
    "cat": lambda x, dim: torch.cat([x, x.tensor_split(2, dim)[1] * 2], dim),
    "stack": lambda x, dim: torch.stack([x, -x], dim),
    "gather": lambda x, dim: x.gather(dim, order(x, dim)),
    "gather fewer": lambda x, dim: x.gather(dim, order(x, dim)[:, 1:, :2, 1:]),
    "gather expanded": lambda x, dim: twice(x).gather(dim, twice(order(x, dim))),
    "take_along_dim": lambda x, dim: x.take_along_dim(order(x, dim), dim),
    "scatter": lambda x, dim: x.scatter(dim, order(x, dim)[:, 1:], x.detach() * 2),
    "scatter_reduce": lambda x, dim: x.scatter_reduce(dim, order(x, dim) // 2, x.cos(), "amax"),
    "slice_scatter": lambda x, dim: x.slice_scatter(-torch.ops.aten.slice(x, dim, 1), dim, 1),
    "tril": lambda x, dim: x.movedim(dim, 3).tril(1),
    "triu": lambda x, dim: x.movedim(dim, 2).triu(-1),
}
ON_LONG_SEQUENCES = {
    "narrow": lambda x, dim: x.narrow(dim, -3, 2),
    "index_select": lambda x, dim: x.index_select(dim, PAIR),
    "index_fill": lambda x, dim: x.index_fill(dim, PAIR - 1, 5),
    "index_add": lambda x, dim: x.index_add(dim, PAIR // 3, x.narrow(dim, 0, 2), alpha=2),
    "index_copy": lambda x, dim: x.index_copy(dim, PAIR, x.narrow(dim, 0, 2)),
    "select_scatter": lambda x, dim: x.select_scatter(x.select(dim, 0), dim, -1),
    "cat a regular part": lambda x, dim: torch.cat([x.narrow(dim, 1, 2), x], dim),
    "unfold": lambda x, dim: x.unfold(dim, 2, 2),
    "unfold densely": lambda x, dim: x.unfold(dim, 3, 1),
    "glu": lambda x, dim: F.glu(x.repeat_interleave(2, dim), dim),
    "crop": lambda x, dim: F.pad(x, (*widths(dim, -1, 2), 0, 0)),
    **{
        f"{mode} {pair}": lambda x, dim, mode=mode, pair=pair: F.pad(
            x, widths(dim, *pair) + (0, 0) * (dim - 1), mode=mode
        )
        for mode in ("reflect", "replicate", "circular")
        for pair in ((2, 1), (-1, 2), (1, -1))
    },
}
CASES = {
    **{name: (fn, LENGTHS) for name, fn in ON_ANY_LENGTHS.items()},
    **{name: (fn, LONG) for name, fn in ON_LONG_SEQUENCES.items()},
}


@pytest.mark.parametrize("name", CASES)
def test_each_sequence_is_moved_as_it_is_alone(name):
    fn, lengths = CASES[name]
    for storage in STORAGES:
        x, parts, roots = make(storage, lengths, grad=True)
        for dim in (1, 2, 3):
            assert_holds(fn(x, dim), each(lambda part, dim=dim: fn(part, dim), parts), roots)


@pytest.mark.parametrize("storage", STORAGES)
def test_ops_along_the_batch_dim_move_whole_sequences(storage):
    x, parts, roots = make(storage, grad=True)
    assert_holds(reversed(x), parts[::-1], roots)
    assert_holds(x.roll(2, 0), parts[-2:] + parts[:-2], roots)
    assert_holds(x.repeat(2, 1, 1, 1), parts * 2, roots)
    assert_holds(torch.vstack([x, x[1:]]), parts + parts[1:], roots)
    assert_holds(x.split([2, 3])[1], parts[2:], roots)
    added = [part * (1 + (i in (0, 2))) for i, part in enumerate(parts)]
    assert_holds(x.index_add(0, PAIR, x[PAIR]), added, roots)
    assert_holds(
        x.index_fill(0, PAIR, 0), [2 * part - more for part, more in zip(parts, added)], roots
    )


@pytest.mark.parametrize("storage", ["packed", "gaps", "stepped", "pairs", "sliced pairs"])
@pytest.mark.parametrize("offset", [0, 2, -1])
@pytest.mark.parametrize("dims", [(1, 2), (2, 1)])
def test_diagonals_follow_each_sequences_own_shape(storage, offset, dims):
    def doubled(x):
        return x.diagonal_scatter(x.diagonal(offset, *dims) * 2, offset, *dims)

    def embedded(x):
        return x.diagonal(offset, *dims).diag_embed(offset, *dims)

    x, parts, roots = make(storage, grad=True)
    for fn in (doubled, embedded):
        assert_holds(fn(x), each(fn, parts), roots)


def test_jagged_counts_repeat_each_position():
    x, parts, roots = make("transposed", grad=True)
    counts = [torch.arange(n) % 3 for n in LENGTHS]
    expected = [part.repeat_interleave(n, 1) for part, n in zip(parts, counts)]
    assert_holds(x.repeat_interleave(batch_of(counts), 2), expected, roots)


def test_a_dense_source_is_used_up_across_the_batch():
    x, parts, _ = make("transposed")
    source = torch.arange(200.0, dtype=torch.float64)
    flat = torch.cat([part.flatten() for part in parts])
    pieces = flat.masked_scatter(flat > 0, source).split([part.numel() for part in parts])
    assert_holds(x.masked_scatter(x > 0, source), [a.view(b.shape) for a, b in zip(pieces, parts)])


def test_a_jagged_source_serves_its_own_sequence():
    x, parts, roots = make("transposed", grad=True)
    expected = [part.masked_scatter(part > 0, part.cos()) for part in parts]
    assert_holds(x.masked_scatter(x > 0, x.cos()), expected, roots)


def test_cat_takes_a_shared_token_and_an_empty_cache():
    x, parts, _ = make("gaps")
    token = torch.ones(1, 1, 4, 3)
    expected = [torch.cat([token[0], part]) for part in parts]
    assert_holds(torch.cat([torch.tensor([]), token, x], 1), expected)


def test_contains_looks_at_real_elements_only():
    x = njt.nested_tensor([[1, 2], [3, 4, 5]])[:, 1:]
    assert 4 in x
    assert 3 not in x
