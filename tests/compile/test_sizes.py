"""Compiled code takes the branch that eager code takes."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import graph_break
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import njt
from tests.support import assert_like_dense, offsets_of, packed, random_lengths, sequences

WEIGHT = torch.arange(8 * 8 * 3, dtype=torch.float64).cos().view(8, 8, 3)
UNEVEN, ALL_THREE, AVERAGING_THREE = (2, 5, 4, 6), (3, 3, 3, 3), (2, 4, 1, 5)


def compiled(fn, backend="aot_eager", **options):
    return torch.compile(fn, backend=backend, **options)


def across_a_break(x):
    shape, y = x.shape, x.sin()
    graph_break()
    return y + x if y.shape == shape else y


def across_a_break_reversed(x):
    length, y = x.size(1), x.sin()
    graph_break()
    return y if length != y.size(1) else y + x


def across_a_slice(x):
    shape, rest = x.shape, x[:, 1:].sum(1, keepdim=True)
    return x + rest if (x * 2).shape == shape else x


def made_before_a_break(x):
    length = F.pad(x, (0, 0, 1, 0)).size(1)
    graph_break()
    y = F.pad(x, (0, 0, 0, 1))
    return y * 2 if y.size(1) == length else y


def a_multiple_across_a_break(x):
    twice = 2 * x.size(1)
    graph_break()
    y = x.repeat(1, 2, 1)
    return y * 2 if y.size(1) == twice else y


def in_a_container(x):
    lengths = [x.size(1)]
    graph_break()
    return x * 2 if x.sin().size(1) in lengths else x


def residual(x):
    y = F.conv1d(F.pad(x.mT, (2, 0)), WEIGHT).mT
    return y + x if y.shape == x.shape else y


def no_residual(x):
    y = F.pad(x, (0, 0, 2, 0))
    return y + 1 if y.shape == x.shape else y


def a_multiple(x):
    y = x.repeat(1, 2, 1)
    return y * 2 if y.size(1) == 2 * x.size(1) else y


def two_slices(x):
    return x * 2 if x[:, 1:].shape == x[:, :-1].shape else x


WHOLE = [residual, no_residual, a_multiple, two_slices]
BROKEN = [across_a_break, across_a_break_reversed, across_a_slice, made_before_a_break]
BROKEN += [a_multiple_across_a_break, in_a_container]


@pytest.mark.parametrize("fn", WHOLE + BROKEN)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_sizes_compare_as_in_eager_mode(fn, backend):
    graph = compiled(fn, backend)
    for lengths in random_lengths(3):
        assert_like_dense(fn, lengths=lengths)
        assert_like_dense(graph, fn, lengths=lengths)


@pytest.mark.parametrize("fn", [made_before_a_break, residual])
def test_on_inductor(fn):
    graph = compiled(fn, "inductor")
    for lengths in random_lengths(2):
        assert_like_dense(graph, fn, lengths=lengths)


@pytest.mark.parametrize("fn", WHOLE)
def test_in_one_graph(fn):
    counter = CompileCounterWithBackend("aot_eager")
    graph = compiled(fn, counter, fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for lengths in UNEVEN, (4, 7, 3):
            assert_like_dense(graph, fn, lengths=lengths)
    assert counter.frame_count == 1


def test_a_size_that_a_graph_returns_is_the_batch_s_own():
    graph = compiled(lambda x: (F.pad(x, (0, 0, 1, 0)).shape, 2 * x.size(1)), fullgraph=True)
    for lengths in random_lengths(3):
        shape, twice = graph(packed(sequences(lengths)))
        assert torch.ones(shape).lengths().tolist() == [n + 1 for n in lengths]
        assert torch.ones(len(lengths), twice).lengths().tolist() == [2 * n for n in lengths]


def doubled_if_three(x):
    return x * 2 if x.size(1) == 3 else x * 1


@pytest.mark.parametrize("order", [1, -1])
def test_a_size_equals_an_int_if_every_length_does(order):
    graph = compiled(doubled_if_three)
    for lengths in (UNEVEN, ALL_THREE, AVERAGING_THREE, (3,), (4,))[::order]:
        factor = 2 if set(lengths) == {3} else 1
        assert_like_dense(graph, lambda x, factor=factor: x * factor, lengths=lengths)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_whole_graph_checks_its_guess(backend):
    graph = compiled(doubled_if_three, backend, fullgraph=True)
    assert_like_dense(graph, doubled_if_three, lengths=UNEVEN)
    assert_like_dense(graph, doubled_if_three, lengths=ALL_THREE)
    with pytest.raises(RuntimeError, match="one outcome of a comparison"):
        assert_like_dense(graph, lambda x: x * 1, lengths=AVERAGING_THREE)


def test_a_graph_does_not_take_every_length_for_at_least_two():
    def fn(x):
        return x * 2 if x.size(1) > 1 else x * 1

    graph = compiled(fn)
    assert_like_dense(graph, fn, lengths=UNEVEN)
    with pytest.raises(RuntimeError, match="one outcome of a comparison"):
        assert_like_dense(graph, fn, lengths=AVERAGING_THREE)


def test_lengths_of_one_compile_no_graph_of_their_own():
    counter = CompileCounterWithBackend("aot_eager")
    graph = compiled(lambda x: x.sin().softmax(1), counter)
    for lengths in (2, 5), (1, 1, 1), (1, 1):
        assert_like_dense(graph, lambda x: x.sin().softmax(1), lengths=lengths)
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_checks_its_guess(strict):
    class Model(torch.nn.Module):
        def forward(self, values, offsets):
            x = njt.nested_tensor_from_jagged(values, offsets)
            return doubled_if_three(residual(x)).values()

    def inputs(lengths):
        return torch.cat(sequences(lengths)), offsets_of(lengths)

    dynamic = [{0: torch.export.Dim.DYNAMIC}] * 2
    program = torch.export.export(Model(), inputs(UNEVEN), dynamic_shapes=dynamic, strict=strict)
    expected = torch.cat([residual(part[None])[0] for part in sequences(AVERAGING_THREE)])
    assert_close(program.module()(*inputs(AVERAGING_THREE)), expected)
    with pytest.raises(RuntimeError, match="one outcome of a comparison"):
        program.module()(*inputs(ALL_THREE))


@pytest.mark.parametrize("name", ["lengths", "offsets", "packed", "positions", "nothing"])
def test_hasattr(name):
    def fn(x):
        return x * (1 + hasattr(x, name) + 2 * hasattr(x * 2, name))

    counter = CompileCounterWithBackend("aot_eager")
    graph, factor = compiled(fn, counter, fullgraph=True), 1 if name == "nothing" else 4
    for lengths in random_lengths(2):
        assert_like_dense(graph, lambda x: x * factor, lengths=lengths)
    assert counter.frame_count == 1


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.mT, lambda x: x.mT.contiguous()])
def test_strides(form):
    graph = compiled(lambda x: (x.stride(), (x * 2).stride(1), x.sum(1)), fullgraph=True)
    for lengths in random_lengths(3):
        x = form(packed(sequences(lengths)))
        assert graph(x)[:2] == ((0, *x.values().stride()), x.values().stride(0))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[:, : x.shape[1]] * 2,
        lambda x: x[:, -1 * x.shape[1] :] * 2,
        lambda x: torch.cat([x, x * 2], 1)[:, x.shape[1] :],
        lambda x: x * 2 if x.shape[1] in {1, 3} else x * 3,
    ],
)
def test_a_size_as_a_bound_or_a_key(fn):
    for lengths in (2, 5, 4), (3, 3, 3):
        assert_like_dense(compiled(fn), fn, lengths=lengths)


@pytest.mark.parametrize("is_read_first", [False, True])
@pytest.mark.parametrize("dynamic", [None, True])
def test_eager_code_and_the_compiler_read_one_batch_s_shape(is_read_first, dynamic):
    def fn(x):
        return x.view(x.shape) * 2 if x.shape == x.sin().shape else x

    graph = compiled(fn, fullgraph=True, dynamic=dynamic)
    for length in 3, 5:
        parts = sequences([length] * 2)
        x, shape = packed(parts), torch.stack(parts).shape
        if is_read_first:
            assert x.shape == shape
        assert torch.equal(graph(x).values(), torch.cat(parts) * 2)
        assert x.shape == shape and x.sin().shape[1] in {length}
