"""Python's operators, given operands that are not numbers."""

import operator

import pytest

import njt


def test_operators_treat_other_objects_as_dense_tensors_do():
    x = njt.nested_tensor([[1, 2], [3]])
    assert (x == None, x != "text", x in [None, x]) == (False, True, True)  # noqa: E711
    for refused in (lambda: x**None, lambda: None - x, lambda: operator.iand(x, object())):
        with pytest.raises(TypeError):
            refused()
