"""`from_arrow` on columns as pandas, polars, datasets and Awkward make them."""

import io

import awkward as ak
import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.testing import assert_close

import njt

COLUMNS = {
    "ids": [[], [1, 2, 3], [4]],
    "flags": [[True], [], [False, True]],
    "points": [[[1.5, 2.0], [3.0, 4.0]], [], [[5.0, 6.0]]],
    "documents": [[[1, 2, 3], [4]], [], [[], [5, 6]]],
    "documents of points": [[[[1, 2]], [[3, 4], [5, 6]]], [], [[]]],
    "nothing": [[], []],
}


def through_parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.table({"x": rows}), file, row_group_size=2)
    return file


MAKERS = {
    "pandas": pd.Series,
    "pandas with an index": lambda rows: pd.Series(rows[::-1]).iloc[::-1],
    "pandas from Parquet": lambda rows: pd.read_parquet(through_parquet(rows))["x"],
    "pandas on Arrow": lambda rows: pd.Series(rows, dtype=pd.ArrowDtype(pa.array(rows).type)),
    "polars": pl.Series,
    "polars from Parquet": lambda rows: pl.read_parquet(through_parquet(rows).getvalue())["x"],
    "datasets": lambda rows: datasets.Dataset.from_dict({"x": rows, "y": rows[::-1]})["x"],
    "Awkward": ak.Array,
    "Awkward as Arrow": lambda rows: ak.to_arrow(ak.Array(rows[::-1])[::-1]),
}


@pytest.mark.parametrize("library", MAKERS)
def test_a_column_gives_its_rows(library):
    for name, rows in COLUMNS.items():
        x = njt.from_arrow(MAKERS[library](rows))
        assert str(x.tolist()) == str(rows), name  # in which 1 is neither 1.0 nor True
        assert isinstance(x, njt.TwoLevelTensor) == name.startswith("documents")


@pytest.mark.parametrize("library", MAKERS)
def test_a_missing_row_and_a_nan_are_kept_apart(library):
    column = MAKERS[library]([[1.5, np.nan], None, [2.5]])
    assert str(njt.from_arrow(column, nulls=0).tolist()) == "[[1.5, nan], [], [2.5]]"
    with pytest.raises(ValueError, match=r"^njt.from_arrow.*row 1 is null.*$"):
        njt.from_arrow(column)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, ak.Array])
def test_a_table_gives_a_dict(make):
    table = {"ids": COLUMNS["ids"], "scores": [[np.nan], [], [0.5]]}
    assert str({name: x.tolist() for name, x in njt.from_arrow(make(table)).items()}) == str(table)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("tail", [(), (2,)])
def test_an_empty_row_decides_no_dtype(convert, tail):
    full = torch.ones(3, *tail, dtype=torch.int16)
    rows = np.empty(3, object)
    for at, row in enumerate([[], full, full[:0].float()]):
        rows[at] = convert(row)
    assert_close(list(njt.from_arrow(pd.Series(rows)).unbind()), [full[:0], full, full[:0]])


def test_pandas_has_three_more_ways_to_spell_a_null():
    column = pd.Series([[1, pd.NA], np.nan, np.ma.array([2, 3], mask=[True, False])])
    assert njt.from_arrow(column, nulls=-1).tolist() == [[1, -1], [], [-1, 3]]
    with pytest.raises((TypeError, ValueError), match=r"^njt.from_arrow.*cannot convert.*$"):
        njt.from_arrow(pd.Series([[1], ["a"]]))


def test_a_datasets_column_is_read_as_its_data_set_shows_it():
    features = {
        "x": datasets.Array2D((None, 2), "float32"),
        "user": {"ids": [datasets.Value("int8")]},
    }
    columns = {"x": COLUMNS["points"], "user": [{"ids": ids} for ids in COLUMNS["ids"]]}
    data = datasets.Dataset.from_dict(columns, datasets.Features(features)).select([2, 1])
    assert njt.from_arrow(data["x"]).tolist() == [[[5, 6]], []]
    assert njt.from_arrow(data.select([1])["x"]).values().shape == (0, 2)
    assert njt.from_arrow(data.with_format("torch")["user"]["ids"]).tolist() == [[4], [1, 2, 3]]
    cut = data.with_transform(lambda rows: {"x": [user["ids"][:2] for user in rows["user"]]})
    assert njt.from_arrow(cut["x"]).tolist() == [[4], [1, 2]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "rows",
    [
        [[], [1, 2, 3], [4]],
        [[0.5], [], [1.5, 2.0]],
        [[True], [], [False, True]],
        [[], []],
        [[[1, 2], [3, 4]], [], [[5, 6]]],
        [[[1, 2, 3], []], [], [[5]]],
        [[], [[[1, 2]], [[3, 4]]], [[[5, 6]]]],
    ],
    ids=str,
)
def test_nested_tensor_takes_the_rows_of_a_column(rows):
    file = io.BytesIO()
    pq.write_table(pa.table({"rows": rows}), file)
    column, want = pd.read_parquet(file)["rows"], njt.nested_tensor(rows)
    for source in column, column.to_numpy(), list(column), pl.Series(rows), list(pl.Series(rows)):
        x = njt.nested_tensor(source)
        assert (type(x), x.ndim, x.tolist()) == (type(want), want.ndim, rows)
    assert njt.nested_tensor(pl.Series(rows)).dtype == want.dtype


def test_nested_tensor_takes_rows_that_are_pandas_series():
    frame = pd.DataFrame({"user": [0, 1, 1, 0, 1], "item": [5, 6, 7, 8, 9]})
    rows = [items for _, items in frame.groupby("user")["item"]]
    assert njt.nested_tensor(rows).tolist() == [[5, 8], [6, 7, 9]]


def test_an_empty_row_of_objects_decides_no_dtype():
    x = njt.nested_tensor(pd.Series([np.array([], dtype=object), np.array([1, 2], np.int32)]))
    assert (x.dtype, x.tolist()) == (torch.int32, [[], [1, 2]])
