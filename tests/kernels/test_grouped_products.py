"""Products on `F.grouped_mm`: on a stand-in that holds its contract, and on a GPU that has it."""

import pytest
import torch
import torch.nn.functional as F

import njt
from njt.core.structure.ragged import HostCopy
from njt.kernels import define
from njt.kernels.common import host_lengths
from njt.kernels.products import grouped

has_kernel = torch.cuda.is_available() and grouped.has_fast_kernel(torch.device("cuda"))
no_gpu = pytest.mark.skipif(not has_kernel, reason="needs a GPU of sm9x or sm10x")


def checked_grouped_mm(a, b, *, offs):
    """What the CUDA kernel demands. It leaves NaN where it may write nothing."""
    assert a.dtype is b.dtype is torch.bfloat16 and offs.dtype is torch.int32 and len(offs) < 1024
    for x in a, b:
        assert x.data_ptr() % 16 == 0 and 1 in x.stride()[-2:]
        assert all(stride == 1 or (stride and stride % 8 == 0) for stride in x.stride())
    lengths = offs.diff(prepend=offs.new_zeros(1)).tolist()
    if b.ndim == 3:
        assert a.stride(1) == 1, "any length needs the sequences along the outer dim"
        return torch.cat([rows @ w for rows, w in zip(a.split(lengths), b, strict=True)])
    assert a.stride(0) == b.stride(1) == 1, "any length needs the sequences along the outer dim"
    products = [x @ y for x, y in zip(a.split(lengths, 1), b.split(lengths))]
    return torch.stack([x if n else x + torch.nan for x, n in zip(products, lengths)])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=no_gpu, id="gpu")])
def device(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("NJT_TRITON", "0")
    if request.param == "cpu":
        monkeypatch.setattr(grouped, "has_fast_kernel", lambda device: True)
        monkeypatch.setattr(F, "grouped_mm", checked_grouped_mm)
        monkeypatch.setattr(host_lengths, "attached_to", lambda offsets: HostCopy(offsets, None))
        for op in torch.ops.njt.segment_matmul, torch.ops.njt.segment_contract:
            kernels = define.DEFINITIONS[op.default].kernels
            monkeypatch.setitem(kernels, "cpu", kernels["cuda"])
    return request.param


@pytest.fixture
def calls(device, monkeypatch):
    seen, function = [], F.grouped_mm

    def counted(a, b, *, offs):
        seen.append(b.ndim)
        return function(a, b, offs=offs)

    monkeypatch.setattr(F, "grouped_mm", counted)
    return seen


LAYOUTS = {
    "row-major": lambda w: w,
    "column-major": lambda w: w.mT.contiguous().mT,
    "unaligned": lambda w: F.pad(w, (1, 0))[..., 1:],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("lengths", "size", "expected_calls"),
    [
        ([3, 1, 137, 8, 21], 24, [2, 3, 3]),
        ([1, 2], 24, [2, 3, 3]),
        ([0, 5, 0, 9, 0], 24, [3, 3]),
        ([3, 7], 20, []),
        ([1, 2] * 512, 8, []),
    ],
    ids=["any lengths", "short", "empty", "unaligned size", "too many"],
)
def test_a_matrix_for_each_sequence(device, calls, layout, lengths, size, expected_calls):
    kind = {"device": device, "dtype": torch.bfloat16, "requires_grad": True}
    rows, w = torch.randn(sum(lengths), size, **kind), torch.randn(len(lengths), size, 16, **kind)
    x = njt.nested_tensor_from_jagged(rows, lengths=torch.tensor(lengths))
    got, upstream = (x @ LAYOUTS[layout](w)).values(), torch.randn(len(rows), 16, **kind)
    want = torch.cat([a.double() @ b.double() for a, b in zip(rows.split(lengths), w)])
    results = ([out, *torch.autograd.grad(out, [rows, w], upstream.to(out))] for out in (got, want))
    for mine, theirs in zip(*results):
        torch.testing.assert_close(mine.double(), theirs.double(), rtol=2e-2, atol=2e-2)
    assert sorted(calls) == expected_calls


def test_a_nan_stays_in_its_sequence(device, calls):
    parts = [torch.randn(n, 16, device=device, dtype=torch.bfloat16) for n in (3, 5, 2)]
    parts[1][:] = torch.nan
    x = njt.nested_tensor(parts)
    result = x @ (x.mT @ x)
    assert calls == [2, 3]
    for at in 0, 2:
        want = parts[at] @ (parts[at].T @ parts[at])
        torch.testing.assert_close(result[at], want, rtol=2e-2, atol=0.1)
