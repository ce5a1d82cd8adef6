import re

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
