"""Building, printing and saving a batch with two levels."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.utils import _pytree

import njt
from tests.two_level.documents import (
    STORAGES,
    WITH_EMPTY,
    assert_documents,
    batch_of,
    documents,
    leaves_of,
)

DOCS = [[[1, 2, 3], [4]], [], [[], [5, 6]]]


def ragged_dims(x):
    return [dim for dim, size in enumerate(x.shape) if not isinstance(size, int)]


@pytest.mark.parametrize(
    "convert",
    [
        lambda doc: doc,
        lambda doc: tuple(map(tuple, doc)),
        lambda doc: [np.array(part, dtype=np.int64) for part in doc],
        lambda doc: [torch.tensor(part, dtype=torch.int64) for part in doc],
        lambda doc: njt.nested_tensor(doc, dtype=torch.int64),
    ],
)
def test_documents_become_two_levels(convert):
    x = njt.nested_tensor([*map(convert, DOCS)])
    assert isinstance(x, njt.TwoLevelTensor) and ragged_dims(x) == [1, 2]
    assert (x.tolist(), x.dtype, len(x), x.ndim) == (DOCS, torch.int64, 3, 3)
    assert njt.as_nested_tensor(x, torch.float32).tolist() == DOCS


@pytest.mark.parametrize(
    ("lists", "dims"),
    [
        ([[[1, 2], [3, 4]], [[5, 6]]], [1]),
        ([[[1, 2]], [[3]]], [2]),
        ([[[1, 2]], [[3], [4]]], [1, 2]),
        ([[], []], [1]),
        ([[[]], []], [1]),
        ([[[], [1, 2]]], [1, 2]),
    ],
)
def test_only_lists_that_need_two_levels_get_them_unless_asked(lists, dims):
    x, named = njt.nested_tensor(lists), njt.nested_tensor(lists, jagged_dim=(1, 2))
    assert ragged_dims(x) == dims and isinstance(x, njt.TwoLevelTensor) == (len(dims) == 2)
    assert isinstance(named, njt.TwoLevelTensor) and x.tolist() == named.tolist() == lists


def test_the_inner_ragged_dim_can_stand_later():
    docs = documents()
    moved = [[part.T for part in doc] for doc in docs]
    for named in (None, (1, 3), (1, -1)):
        x = njt.as_nested_tensor(moved, jagged_dim=named)
        assert ragged_dims(x) == [1, 3]
        assert_documents(x, moved, leaves_of(docs))


def test_a_jagged_batch_as_values_is_shared():
    inner = njt.nested_tensor([[1], [2, 3], [], [4], [5]])
    assert njt.nested_tensor_from_jagged(inner, [0, 2, 5]).tolist() == [
        [[1], [2, 3]],
        [[], [4], [5]],
    ]
    njt.nested_tensor_from_jagged(inner, [1, 2, 4]).neg_()
    assert inner.tolist() == [[1], [-2, -3], [], [-4], [5]]
    assert njt.nested_tensor_from_jagged(inner, [0]).tolist() == []


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: njt.nested_tensor([DOCS, DOCS[:1]]), "two levels at most"),
        (lambda x: njt.nested_tensor_from_jagged(x, [0, 3]), "two levels at most"),
        (lambda x: njt.nested_tensor_from_jagged(x.values(), [0, 5]), r"offsets\[1\] is 5"),
        (lambda x: njt.nested_tensor_from_jagged(x.values(), [0, 4], None, 2), "must be 1"),
        (lambda x: njt.nested_tensor_from_jagged(x.values(), [0, 4], max_seqlen=3), "max_seqlen"),
        (lambda x: njt.nested_tensor(list(x), jagged_dim=2), "1 and an inner dim"),
        (lambda x: njt.nested_tensor([x[0], x[1].double(), x[2].int()]), "document 2 has"),
        # PyTorch drops what follows an empty list.
        (lambda x: njt.nested_tensor([[[], [1]]], jagged_dim=1), "lengths 0 and 1"),
        (lambda x: njt.nested_tensor([[[[], [1]]]]), "lengths 0 and 1"),
        (lambda x: njt.nested_tensor_from_jagged([[], [1]], [0, 2]), "lengths 0 and 1"),
        (lambda x: _pytree.tree_map(lambda part: part[:1], x), "one at a time"),
    ],
)
def test_bad_input_is_refused(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(njt.nested_tensor(DOCS))


def test_printing():
    x = njt.nested_tensor(DOCS, dtype=torch.int32)
    lines = "[", "  [", "    [1, 2, 3],", "    [4]", "  ],", "  [],", "  [", "    [],", "    [5, 6]"
    assert repr(x) == "TwoLevelTensor{}\n  ]\n], size={}, dtype=torch.int32)".format(
        "(" + "\n".join(lines), tuple(x.shape)
    )
    assert repr(njt.nested_tensor(DOCS * 100)).count("\n") < 20
    assert "device='meta'" in repr(x.to("meta"))


def through_a_file(x, **options):
    file = io.BytesIO()
    torch.save(x, file, **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=not options)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    "duplicate",
    [
        through_a_file,
        lambda x: through_a_file(x, _use_new_zipfile_serialization=False),
        lambda x: pickle.loads(pickle.dumps(x)),
        copy.deepcopy,
    ],
)
def test_saving(storage, duplicate):
    docs = documents(WITH_EMPTY)
    x = batch_of(docs, storage).detach().mT.requires_grad_()
    result = duplicate(x)
    assert result.shape == x.shape and result.requires_grad and result.is_leaf
    x.detach().zero_()
    assert_documents(result, [[part.T for part in doc] for doc in docs])


def test_only_two_levels_are_saved_in_format_3():
    x = njt.nested_tensor(DOCS)
    version, state = x.__reduce_ex__(2)[1]
    assert (version, x.values().__reduce_ex__(2)[1][0]) == (3, 2)
    for damage in ({"values": torch.ones(4)}, {"offsets": torch.tensor([0, 3])}, {"offsets": b"1"}):
        with pytest.raises(RuntimeError, match="damaged"):
            njt.rebuild(version, state | damage)
