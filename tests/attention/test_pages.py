"""Keys and values in pages, which sequences may share."""

import pytest
import torch

import njt
from tests.attention import dense
from tests.attention.test_varlen import OpLog, backend  # noqa: F401

TABLE = [[4, 1, 6, -1], [4, 1, 0, 2], [-1, -1, -1, -1], [5, 99, 99, 99]]


def check_pages(page_size, queries, dtype=torch.float64, device="cpu", call=njt.varlen_attention):
    lengths = [2 * page_size + 1, 4 * page_size, 0, 1]
    pools = torch.randn(2, 7, page_size, 2, 8).to(device, dtype)
    pools[:, 3] = pools[:, 6, 1:] = pools[:, 5, 1:] = torch.nan
    k, v = pools.requires_grad_()
    qs = dense.sequences(queries, 4, 8, dtype=dtype, device=device)
    options = {"causal": "bottom_right", "sinks": torch.randn(4, device=device)}
    table = torch.tensor(TABLE, dtype=torch.int32, device=device)
    got = call(*dense.heads_first(qs), k, v, page_table=table, key_lengths=lengths, **options)
    want = []
    for q, row, n in zip(qs, TABLE, lengths):
        own = pools[:, [page for page in row if 0 <= page < 7]].flatten(1, 2)[:, :n]
        want.append(dense.varlen(q.transpose(0, 1), *own.transpose(1, 2), 0, **options)[0])
    dense.assert_matches(got.unbind(), want, [*qs, pools] if torch.is_grad_enabled() else [], dtype)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("page_size", [1, 5, 48])
@pytest.mark.parametrize("queries", [[1, 1, 1, 1], [9, 70, 2, 0]], ids=str)
def test_each_sequence_attends_to_its_own_pages(backend, grad, page_size, queries):  # noqa: F811
    with torch.set_grad_enabled(grad):
        check_pages(page_size, queries)


def test_pages_compile():
    def call(*args, key_lengths, **kwargs):
        compiled = torch.compile(njt.varlen_attention, backend="aot_eager", fullgraph=True)
        return compiled(*args, key_lengths=torch.tensor(key_lengths), **kwargs)

    with torch.no_grad():
        check_pages(5, [2, 3, 1, 1], call=call)


def test_the_pools_are_read_in_place():
    k, v = torch.randn(2, 7, 4, 2, 8)
    with OpLog() as log:
        table = torch.tensor([[3, 1]])
        njt.varlen_attention(torch.randn(1, 2, 1, 8), k, v, page_table=table, key_lengths=[6])
    ((_, keys, values, *_),) = log.arguments_of(torch.ops.njt.attention)
    assert (keys.data_ptr(), values.data_ptr()) == (k.data_ptr(), v.data_ptr())


@pytest.mark.parametrize(
    ("table", "lengths", "message"),
    [
        ([[3, 7]], [6], "sequence 0 names page 7, and the pool has 7"),
        ([[3, 1]], [9], r"lengths\[0\] is 9 and there is room for 8"),
        ([[3, 1]], None, "must be given together"),
        ([[3], [1]], [2], "1 sequences need a page_table of 1 rows"),
        ([[0.5]], [2], "page_table must be integers"),
    ],
)
def test_a_bad_table_is_refused(table, lengths, message):
    q, k = torch.randn(1, 2, 1, 8), torch.randn(7, 4, 2, 8)
    with pytest.raises(Exception, match=message):
        njt.varlen_attention(q, k, k, page_table=torch.tensor(table), key_lengths=lengths)


def test_the_native_kernel_checks_the_table_itself():
    q, k, offsets = torch.randn(1, 2, 8), torch.randn(8, 2, 8), torch.tensor([0, 1])
    with pytest.raises(ValueError, match="names page 2"):
        pages = {"page_table": torch.tensor([2]), "page_size": 4}
        njt.kernels.attention.attention(q, k, k, offsets, offsets, **pages)
