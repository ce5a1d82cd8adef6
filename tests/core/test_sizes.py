import re
import threading

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline

import njt
from tests.support import LENGTHS, assert_like_dense, assert_sequences, gapped, packed, sequences


def numbered(text):
    """With ragged sizes numbered from 1, as they would be in a new process."""
    seen = {}
    return re.sub(r"\bj\d+", lambda match: f"j{seen.setdefault(match[0], len(seen) + 1)}", text)


def test_shape_shows_a_nested_int():
    x = packed(sequences())
    assert numbered(str(x.shape)) == "torch.Size([4, j1, 8])"
    assert isinstance(x.size(1), torch.SymInt) and x.size(1).node.is_nested_int()
    assert (x.size(0), x.size(-1), x.dim(), len(x), torch.numel(x)) == (4, 8, 3, 4, 80)


def test_sizes_are_equal_when_lengths_are():
    a, b, c = packed(sequences()), gapped(sequences()), packed(sequences((5, 2, 0, 3)))
    assert a.shape == b.shape != c.shape
    assert len({a.size(1), b.size(1), c.size(1)}) == 2
    assert a.size(1) != a.to_torch().size(1) and a.to_torch().size(1) != a.size(1)
    assert torch.broadcast_shapes((8,), a.shape, b.shape, (4, 1, 1)) == a.shape
    with pytest.raises((RuntimeError, ValueError)):
        torch.broadcast_shapes(a.shape, c.shape)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.view(x.size(0), x.size(1), 2, 4),
        lambda x: x.reshape(x.size(0), 2 * x.size(1), 4),
        lambda x: x.mT.reshape(x.shape),
        lambda x: x.view(x.size(0) * x.size(1), 8).sin().view(x.shape),
        lambda x: x.sum(-1, True).expand(*x.shape[:2], 5),
        lambda x: x.sum(1, True).expand(x.shape),
        lambda x: x.sum(1, True).expand_as(x),
        lambda x: x.sum(-1, True).expand(-1, -1, x.size(1)),
        lambda x: x + torch.zeros(x.shape) + torch.ones(*x.shape[:2], 1),
        lambda x: x * torch.full(x.shape, 2.0) * x.new_ones(x.size(0), x.size(1), 1),
    ],
)
def test_the_ragged_size_works_in_shapes(fn):
    assert_like_dense(fn)


@pytest.mark.parametrize(
    "use",
    [
        int,
        float,
        bool,
        range,
        torch.arange,
        torch.zeros(3).add,
        lambda j: j + 1,
        lambda j: j**0.5,
        lambda j: j * 0.5,
        lambda j: j > 1,
        lambda j: torch.ones(2) / j,
        lambda j: torch.ones(9)[:j],
        lambda j: torch.ones(1, 9)[:, :j],
        lambda j: torch.ones(1, 2)[:, :j],
        lambda j: torch.ones(1, 1)[:, :j],
        lambda j: packed(sequences()) / j,
        lambda j: packed(sequences()).mul(j),
    ],
)
def test_the_ragged_size_is_no_number(use):
    with pytest.raises((TypeError, RuntimeError), match=r"lengths\(\)"):
        use(packed(sequences()).size(1))


@pytest.mark.parametrize(
    ("lengths", "equal_to"),
    [((3, 3), 3), ((2, 4), None), ((0, 0), 0), ((1,), 1), ((1, 0, 2), None)],
)
def test_a_size_equals_an_int_if_every_length_does(lengths, equal_to):
    size = packed(sequences(lengths)).size(1)
    for n in range(5):
        if n in lengths and equal_to is None:
            for compare in (size.__eq__, size.__ne__):
                with pytest.raises(RuntimeError, match=f"sequence {lengths.index(n)} has length"):
                    compare(n)
            continue
        assert (size == n) is (n == size) is (2 * size == 2 * n) is (n == equal_to)
        assert (size != n) is (size not in {n}) is (n != equal_to)


def test_a_lookup_raises_if_only_some_lengths_are_found():
    x, table = packed(sequences((1, 4))), {4: "long"}
    for look_up in (lambda: x.size(1) in {1, 2}, lambda: x.size(1) not in table):
        with pytest.raises(RuntimeError, match="no single answer"):
            look_up()
    shapes = {x.shape}
    assert x.size(1) not in {2, 3} and x.shape in shapes


def test_multiples_compare_by_their_lengths():
    x = packed(sequences())
    size, doubled = x.size(1), x.repeat(1, 2, 1).size(1)
    assert doubled == 2 * size and 3 * doubled == 6 * size and len({doubled, 2 * size}) == 1
    assert doubled != size and 2 * size != packed(sequences((10, 4, 0, 6))).size(1)


@pytest.mark.parametrize("build", [packed, gapped])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[:, -1 * x.size(1) :],
        lambda x: x[:, -2 * x.size(1) :],
        lambda x: x[:, : -1 * x[:, 1:].size(1)],
        lambda x: x.repeat(1, 3, 1)[:, -1 * x.size(1) :],
        lambda x: x[:, : 0 * x.size(1)],
    ],
)
def test_a_negative_multiple_counts_from_the_end(fn, build):
    assert_like_dense(fn, build=build)


def test_a_negative_multiple_is_no_size():
    size = -1 * packed(sequences()).size(1)
    with pytest.raises(RuntimeError, match="cannot be negative"):
        torch.ones(4, size)
    with pytest.raises(TypeError, match="not a number"):
        assert size >= 0


def test_lengths_of_one_stay_ragged():
    def fn(x):
        normal = torch.distributions.Normal(x, torch.ones(1, 1, 8, dtype=x.dtype))
        return normal.log_prob(x.sum(1, True).expand(x.shape) * 2) + torch.ones(x.shape)

    assert_like_dense(fn, lengths=(1, 1, 1))


def test_a_table_along_the_size_is_refused_with_the_cure():
    with pytest.raises(RuntimeError, match=r"must start with 4, not 1.*x\.positions\(\)"):
        torch.ones(1, packed(sequences()).size(1), 8)


def test_another_thread_s_compile_changes_nothing():
    inside, done = threading.Event(), threading.Event()

    def backend(graph, inputs):
        inside.set()
        assert done.wait(60)
        return graph

    thread = threading.Thread(
        target=torch.compile(torch.sin, backend=backend), args=[torch.ones(2)]
    )
    thread.start()
    try:
        assert inside.wait(120)
        assert_like_dense(lambda x: x.view(-1, 8).view(x.shape) * x.stride(1))
        with pytest.raises(TypeError, match="not a number"):
            assert packed(sequences()).size(1) > 1
    finally:
        done.set()
        thread.join()


def test_a_foreign_size_is_refused():
    with pytest.raises(RuntimeError, match="sequence 0 has length 2 in one batch and 5"):
        packed(sequences()).view(packed(sequences((5, 2, 0, 3))).shape)


def test_the_size_that_cpp_sees_is_no_shape():
    for call in (lambda x: x.view(4, 10, 8), lambda x: x + torch.zeros(4, 10, 8)):
        with pytest.raises(RuntimeError, match="ragged"):
            call(packed(sequences()))


def test_batches_of_equal_lengths_combine():
    total = packed(sequences()) + gapped(sequences(seed=1))
    assert_sequences(total, [a + b for a, b in zip(sequences(), sequences(seed=1))])


def error_of(call):
    with pytest.raises(Exception) as raised:
        call()
    return numbered(f"{raised.typename}: {raised.value}")


def test_errors_name_the_call_the_shapes_and_the_sequence():
    x = packed(sequences())
    assert_expected_inline(
        error_of(lambda: torch.add(x, packed(sequences((2, 4, 1, 3))), alpha=2)),
        """RuntimeError: torch.add(jagged[4, j1, 8], jagged[4, j2, 8], alpha=2): the lengths differ: sequence 1 has length 5 in one batch and 4 in the other""",  # noqa: E501
    )
    assert_expected_inline(
        error_of(lambda: torch.as_strided(x, (2,), (1,))),
        """NotImplementedError: torch.as_strided(jagged[4, j1, 8], (2), (1)): njt has no rule for this call. To run it on each sequence, use njt.map(fn, x)""",  # noqa: E501
    )


def test_repr():
    x = njt.nested_tensor([[[1.0, 2.0]], [], [[3.0, 4.5], [5.0, 6.0]]], requires_grad=True)
    assert_expected_inline(
        numbered(repr(x)),
        """\
JaggedTensor([
  [[1., 2.]],
  [],
  [[3.0000, 4.5000],
   [5.0000, 6.0000]]
], size=(3, j1, 2), lengths=[1, 0, 2], requires_grad=True)""",
    )
    many = njt.nested_tensor([[at] * (at % 3) for at in range(20)], dtype=torch.int32)
    assert_expected_inline(
        numbered(f"{many}"),
        """\
JaggedTensor([
  [],
  [1],
  [2, 2],
  ...,
  [17, 17],
  [],
  [19]
], size=(20, j1), lengths=[0, 1, 2, 0, 1, 2, ..., 2, 0, 1, 2, 0, 1], dtype=torch.int32)""",
    )
    assert numbered(repr(many[:2].to("meta"))) == (
        "JaggedTensor(size=(2, j1), lengths=[0, 1], dtype=torch.int32, device='meta')"
    )


def test_assert_close_compares_batches():
    x = packed(sequences())
    torch.testing.assert_close(x, gapped(sequences()))
    for other in (x + 1, packed(sequences((5, 2, 0, 3)))):
        with pytest.raises(AssertionError):
            torch.testing.assert_close(x, other)


def test_the_batch_dim_can_only_be_swapped_back():
    x = packed(sequences())
    swapped = x.transpose(0, 1)
    assert swapped.shape == (x.size(1), len(LENGTHS), 8)
    assert_like_dense(lambda x: x.transpose(0, 1).transpose(1, 0) * 2)
    for call in (lambda: swapped.sum(1), lambda: x + swapped, lambda: torch.cat([x, swapped])):
        with pytest.raises(RuntimeError, match="batch dim must come first"):
            call()


def test_a_custom_op_is_denied_unless_python_defines_it_by_other_ops():
    with torch.library._scoped_library("njt_test", "FRAGMENT") as library:
        for name, key in (("composite", "CompositeImplicitAutograd"), ("opaque", "CPU")):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, lambda x: x - x.mean(1, True), key)
        assert_like_dense(torch.ops.njt_test.composite, lengths=(2, 3))
        with pytest.raises(NotImplementedError, match=r"njt\.map"):
            torch.ops.njt_test.opaque(packed(sequences()))


def test_the_size_equals_any_kind_of_number():
    x = packed(sequences((3, 3)))
    for three in (np.int64(3), np.float32(3), torch.tensor(3)):
        assert x.shape[1] == three and x.shape[1] != three + 1
    with pytest.raises(TypeError, match="not a number"):
        assert x.shape[1] == x.lengths()
