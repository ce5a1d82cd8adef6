import gc
import sys
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from torch.testing import assert_close

import njt

ROWS = [[1, 2, 3], [], [4], [5, 0], []]
NESTED = [[[[1, 2]], [[3, 4]]], [], [[[5, 6]]], [[[7, 8]], [[9, 0]]]]
NESTED_TYPE = pa.list_(pa.list_(pa.list_(pa.int32(), 2), 1))
DTYPES = ["bool", "int8", "uint8", "int16", "uint32", "int64", "float16", "float32", "float64"]

DOCS = [[[1, 2, 3], [4]], [], [[], [5, 6]]]
tensors = pa.FixedShapeTensorArray.from_numpy_ndarray


def address(array):
    return array.buffers()[-1].address


@pytest.mark.parametrize("list_type", [pa.list_, pa.large_list])
@pytest.mark.parametrize("name", DTYPES)
def test_every_type_converts_both_ways(list_type, name):
    rows = [np.array(row, dtype=name) for row in ROWS]
    element = pa.from_numpy_dtype(np.dtype(name))
    tensors = [torch.from_numpy(row) for row in rows]
    assert_close(list(njt.from_arrow(pa.array(rows, list_type(element))).unbind()), tensors)
    assert njt.nested_tensor(tensors).to_arrow().equals(pa.array(rows, pa.large_list(element)))


@pytest.mark.parametrize(
    "array",
    [
        pa.array(ROWS),
        pa.array(NESTED, NESTED_TYPE),
        pa.array([[True, False, True], [], [False], [True] * 9]),
        pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
        pa.ListArray.from_arrays([1, 2, 4], pa.array([None, None, 1, 2, 3, None])[1:]),
        pa.array(NESTED),
        pa.array(DOCS),
        pa.array([[[[1, 2], [3, 4]], [[5, 6]]], [], [[]]]),
        pa.array(DOCS, pa.large_list_view(pa.list_view(pa.int8()))),
        pa.ListViewArray.from_arrays([2, 0, 1], [2, 3, 1], [1, 2, 3, 4]),
        pa.ListArray.from_arrays([0, 1, 1, 4], pa.array([7, 9, 9, 7]).dictionary_encode()),
        pa.DictionaryArray.from_arrays([2, 0, 0, 1], pa.array(ROWS)),
        pa.ListArray.from_arrays([0, 3, 4], pc.run_end_encode(pa.array([7, 7, 9, 9]))),
        pa.ListArray.from_arrays([0, 2, 2, 3], tensors(np.arange(6.0).reshape(3, 2))),
    ],
    ids=lambda array: str(array.type),
)
def test_slices_and_chunks_give_their_own_rows(array):
    for start in range(len(array) + 1):
        assert njt.from_arrow(array[start:]).tolist() == array[start:].to_pylist()
        assert njt.from_arrow(array[:start]).tolist() == array[:start].to_pylist()
        chunked = pa.chunked_array([array[start:], array[:0], array[:start]])
        assert njt.from_arrow(chunked).tolist() == chunked.to_pylist()


def test_inner_sizes_decide_the_form_unless_it_is_named():
    points = pa.array([[[1, 2], [3, 4]], [], [[5, 6]]])
    x = njt.from_arrow(points, copy=False)
    assert isinstance(x, njt.JaggedTensor) and x.shape[2] == 2
    assert x.values().data_ptr() == address(points)
    for array, named in ((pa.array(DOCS), None), (points, (1, 2)), (points[1:2], (1, 2))):
        x = njt.from_arrow(array, jagged_dim=named)
        assert isinstance(x, njt.TwoLevelTensor) and x.dtype is torch.int64
        assert x.to_arrow().equals(array.cast(pa.large_list(pa.large_list(pa.int64()))))
    assert njt.nested_tensor(DOCS)[1:, :, 1:].to_arrow().to_pylist() == [[], [[], [6]]]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 2, 1)])
def test_fixed_shape_tensors_keep_their_shape(order):
    dense = np.arange(3 * 2 * 4 * 5).reshape(3, 2, 4, 5).transpose(order)
    assert njt.from_arrow(tensors(dense)[1:]).tolist() == dense[1:].tolist()
    column = pa.ListArray.from_arrays([0, 1, 4], tensors(dense).take([0, 1, None, 2]))[1:]
    expected = np.stack([dense[1], dense[0] * 0 - 1, dense[2]])
    assert njt.from_arrow(column, nulls=-1).tolist() == [expected.tolist()]


def test_structs_become_dicts():
    rows = [{"ids": [1, 2], "user": {"docs": DOCS[0]}}, None, {"ids": [3], "user": None}]
    found = njt.from_arrow(pa.array(rows * 2)[3:], nulls="empty")
    assert found["ids"].tolist() == [[1, 2], [], [3]]
    assert found["user"]["docs"].tolist() == [DOCS[0], [], []]
    assert njt.from_arrow(pa.table({"ids": ROWS}))["ids"].tolist() == ROWS
    pairs = pa.array([[(1, 0.5)], [], [(2, 1.5), (3, 2.5)]], pa.map_(pa.int8(), pa.float32()))
    found = {name: x.tolist() for name, x in njt.from_arrow(pairs[1:]).items()}
    assert found == {"key": [[], [2, 3]], "value": [[], [1.5, 2.5]]}


@pytest.mark.parametrize(
    ("array", "nulls", "expected"),
    [
        (pa.array([[1], None, [2]]), "empty", [[1], [], [2]]),
        (pa.array([[1, None], None], pa.list_(pa.uint32())), 7, [[1, 7], []]),
        (pa.array([[True, None]]), 0, [[True, False]]),
        (pa.array([[None], []]), 0.5, [[0.5], []]),
        (pa.array([[[1], None], None]), "empty", [[[1], []], []]),
        (pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2)), 0, [[1, 2], [], [3, 4]]),
        (pa.array([[None, [[1, None]]]], NESTED_TYPE), -1, [[[[-1, -1]], [[1, -1]]]]),
        # A null row may cover values, and a dictionary may hold the null.
        (
            pa.ListArray.from_arrays([0, 1, 3], [1, 2, 3], mask=pa.array([True, False])),
            0,
            [[], [2, 3]],
        ),
        (pa.DictionaryArray.from_arrays([1, 0], pa.array([[4], None])), "empty", [[], [4]]),
    ],
)
def test_a_policy_for_nulls(array, nulls, expected):
    before = array.to_pylist()
    assert njt.from_arrow(array, nulls=nulls).tolist() == expected
    assert njt.from_arrow(pa.chunked_array([array] * 2), nulls=nulls).tolist() == expected * 2
    assert array.to_pylist() == before
    with pytest.raises(ValueError, match=r"row \d .*null"):
        njt.from_arrow(array)


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (pa.array([None, [None]]), {"nulls": "empty"}, "row 1 holds a null at position 0"),
        (pa.array([[1, None]]), {"nulls": 0.5}, "does not fit the column's torch.int64"),
        (pa.array([[1, None]]), {"nulls": float("nan")}, "does not fit"),
        (pa.array([[None]], pa.list_(pa.uint8())), {"nulls": -1}, "does not fit"),
        (pa.array([[None]], pa.list_(pa.float32())), {"nulls": 1e300}, "does not fit"),
        (pa.array(ROWS), {"nulls": "drop"}, "nulls must be"),
        (pa.array(ROWS), {"jagged_dim": 2}, r"must be 1 or \(1, 2\)"),
        (pa.array(ROWS), {"jagged_dim": (1, 2)}, "needs lists of lists"),
        (pa.array(DOCS), {"jagged_dim": 1}, "row 0 holds a list of 1 where row 0 holds one of 3"),
        (pa.array([[1, None]]), {"nulls": 0, "copy": False}, "cannot share"),
        (pa.array([[True]]), {"copy": False}, "cannot share"),
        (pa.ListViewArray.from_arrays([1, 0], [1, 1], [1, 2]), {"copy": False}, "cannot share"),
    ],
)
def test_options_that_cannot_be_met_are_refused(array, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        njt.from_arrow(array, **options)


def test_batches_without_elements_keep_their_shape_and_dtype():
    x = njt.from_arrow(pa.chunked_array([], NESTED_TYPE))
    assert (x.size(0), x.values().shape, x.dtype) == (0, (0, 1, 2), torch.int32)
    assert x.to_arrow().type.value_type == NESTED_TYPE.value_type
    assert njt.from_arrow(pa.array([[], []])).tolist() == [[], []]


def test_both_ways_copy_by_default():
    array = pa.array(NESTED, NESTED_TYPE)
    x = njt.from_arrow(array)
    back = x.to_arrow()
    x.zero_()
    assert array.to_pylist() == back.to_pylist() == NESTED
    documents = njt.nested_tensor([[[1, 2], [3]], [[4]]])
    back = documents.to_arrow()
    documents.zero_()
    assert back.to_pylist() == [[[1, 2], [3]], [[4]]]


def test_to_arrow_raises_if_it_is_to_share_and_cannot():
    x = njt.nested_tensor([torch.ones(3, 2), torch.ones(2, 2)])
    for other in x[:, 1:], x[..., 0], x > 0:
        with pytest.raises(ValueError, match="copy=False can share only"):
            other.to_arrow(copy=False)


@pytest.mark.parametrize("copy", [False, True])
def test_python_still_knows_which_warnings_it_has_shown(copy):
    numbers = pa.Array.from_buffers(pa.int8(), 2, [None, pa.py_buffer(b"ab")])  # read-only
    array = pa.ListArray.from_arrays([0, 2], numbers)
    njt.from_arrow(array)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(3):
            warnings.warn("once", stacklevel=1)
            assert njt.from_arrow(array, copy=copy).tolist() == [[97, 98]]
    assert len(shown) == 1


def test_values_are_shared_on_request_and_outlive_their_source():
    array = pa.array(NESTED, NESTED_TYPE)
    x = njt.from_arrow(pa.chunked_array([array[2:]]), copy=False)
    assert x.values().data_ptr() == address(array) + 4 * 4
    back = x.to_arrow(copy=False)
    assert address(back) == x.values().data_ptr()
    del array, x
    gc.collect()
    back.validate(full=True)
    assert back.to_pylist() == NESTED[2:]


def test_a_parquet_column_converts(tmp_path):
    table = pa.table({"ids": ROWS[:4], "boxes": pa.array(NESTED, NESTED_TYPE)})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=3)
    read = pq.read_table(tmp_path / "rows.parquet")
    assert njt.from_arrow(read["ids"]).tolist() == ROWS[:4]
    assert njt.from_arrow(read["boxes"]).tolist() == NESTED


def test_a_read_only_file_is_copied_unless_asked(tmp_path):
    table, path = pa.table({"ids": ROWS}), str(tmp_path / "rows.arrow")
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write(table)
    column = pa.ipc.open_file(pa.memory_map(path)).read_all()["ids"]
    assert njt.from_arrow(column).add_(1).tolist() == [[n + 1 for n in row] for row in ROWS]
    shared = njt.from_arrow(column, copy=False)
    assert (shared.values().data_ptr(), shared.tolist()) == (address(column.chunk(0)), ROWS)
    with pytest.raises(ValueError, match="several chunks"):
        njt.from_arrow(pa.chunked_array(column.chunks * 2), copy=False)


def test_another_library_s_column_converts():
    class Column:
        def __arrow_c_stream__(self, requested_schema=None):
            return pa.chunked_array([ROWS, ROWS]).__arrow_c_stream__(requested_schema)

    assert njt.from_arrow(Column()).tolist() == ROWS + ROWS


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (pa.array([[1], None]), "row 1 is null"),
        (pa.array([None, [1], [], [2, None]])[1:], "row 2 holds a null at position 1"),
        (pa.chunked_array([[[1], [2]], [[], [None, 3]]]), "row 3 holds a null at position 0"),
        (pa.array([[[[1, 2]]], [[[3, 4]], None]], NESTED_TYPE), "row 1 holds a null at position 1"),
        (
            pa.array([[[[1, 2]]], [], [[[3, None]]]], NESTED_TYPE),
            "row 2 holds a null at position 0",
        ),
        (pa.array([["a"]]), "got string"),
        (pa.array([[[[1]]], [], [[[2, 3]]]]), "row 2 holds a list of 2 where row 0 holds one of 1"),
        (pa.array([[[1], [2, 3]], [[4], None]]), "row 1 holds a null at position 1"),
        (pa.array([1]), "a column of lists, got the type int64"),
        (pa.table({"ids": [[1]], "name": ["a"]}), "field 'name', .*got the type string"),
        (pa.table([[[1]], [[2]]], names=["a", "a"]), "two fields are named 'a'"),
        (pa.array([{"a": [1]}, None]), "field 'a', row 1 is null"),
        (pa.array([[1]], pa.list_(pa.timestamp("s"))), "got timestamp"),
        (tensors(np.zeros((2, 3, 4, 5)).transpose(0, 2, 3, 1)), "has two readings"),
        (ROWS, "expected an Arrow array or a column, got list"),
    ],
)
def test_what_a_tensor_cannot_hold_is_refused(array, message):
    with pytest.raises((ValueError, TypeError), match=f"^njt.from_arrow.*{message}.*$"):
        njt.from_arrow(array)


def test_to_arrow_leaves_out_gaps_and_history():
    values = torch.arange(12.0, requires_grad=True).view(2, 6).T
    x = njt.nested_tensor_from_jagged(values, [1, 3, 6], [1, 2])
    assert x.to_arrow().to_pylist() == [values[1:2].tolist(), values[3:5].tolist()]


def test_to_arrow_refuses_what_arrow_cannot_hold():
    x = njt.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)])
    with pytest.raises(RuntimeError, match="dim 1 must be the only ragged dim"):
        x.transpose(1, 2).to_arrow()
    with pytest.raises(TypeError, match=r"no type for torch\.bfloat16"):
        x.bfloat16().to_arrow()


def test_a_missing_pyarrow_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"njt\[arrow\]"):
        njt.nested_tensor([[1]]).to_arrow()


def test_constructors_take_arrays_and_lists():
    values = np.array([1, 2, 3, 4, 5, 0])
    assert njt.nested_tensor(ROWS).tolist() == ROWS
    assert njt.nested_tensor(np.split(values, [3, 3, 4, 6])).tolist() == ROWS
    assert njt.nested_tensor_from_jagged(values, np.array([0, 3, 3, 4, 6, 6])).tolist() == ROWS
    assert njt.nested_tensor_from_jagged(values.tolist(), lengths=[3, 0, 1, 2, 0]).tolist() == ROWS
