import gc
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.testing import assert_close

import njt

ROWS = [[1, 2, 3], [], [4], [5, 0], []]
NESTED = [[[[1, 2]], [[3, 4]]], [], [[[5, 6]]], [[[7, 8]], [[9, 0]]]]
NESTED_TYPE = pa.list_(pa.list_(pa.list_(pa.int32(), 2), 1))
DTYPES = ["bool", "int8", "uint8", "int16", "uint32", "int64", "float16", "float32", "float64"]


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
    ],
    ids=["flat", "fixed-size inside", "bits", "fixed-size", "sliced values"],
)
def test_slices_and_chunks_give_their_own_rows(array):
    for start in range(len(array) + 1):
        assert njt.from_arrow(array[start:]).tolist() == array[start:].to_pylist()
        assert njt.from_arrow(array[:start]).tolist() == array[:start].to_pylist()
        chunked = pa.chunked_array([array[start:], array[:0], array[:start]])
        assert njt.from_arrow(chunked).tolist() == chunked.to_pylist()


def test_batches_without_elements_keep_their_shape_and_dtype():
    x = njt.from_arrow(pa.chunked_array([], NESTED_TYPE))
    assert (x.size(0), x.values().shape, x.dtype) == (0, (0, 1, 2), torch.int32)
    assert x.to_arrow().type.value_type == NESTED_TYPE.value_type
    assert njt.from_arrow(pa.array([[], []])).tolist() == [[], []]


def test_values_are_shared_and_outlive_their_source():
    array = pa.array(NESTED, NESTED_TYPE)
    x = njt.from_arrow(pa.chunked_array([array[2:]]))
    assert x.values().data_ptr() == address(array) + 4 * 4
    assert njt.from_arrow(array, copy=True).values().data_ptr() != address(array)
    back = x.to_arrow()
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
        (pa.array([[[1], [2, 3]]]), "fixed-size lists of them, got list"),
        (pa.array([1]), "one column of lists"),
        (pa.table({"ids": ROWS}), "one column of lists"),
        (ROWS, "expected an Arrow array"),
    ],
)
def test_what_a_tensor_cannot_hold_is_refused(array, message):
    with pytest.raises((ValueError, TypeError), match=f"(?s)njt.from_arrow.*{message}"):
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
