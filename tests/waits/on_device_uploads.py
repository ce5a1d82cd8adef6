"""Data that goes from the host to a device. `test_waits.py` runs this file."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import njt
from njt.kernels.common import dtypes
from opinfo.operands import find_nested
from opinfo.waits.device import DEVICE
from tests.waits.support import assert_holds, batch, waits

LENGTHS = (3, 7, 5)
SOURCES = {
    "tensors": lambda: [torch.randn(n, 4) for n in LENGTHS],
    "later dim": lambda: [torch.randn(4, n) for n in LENGTHS],
    "images": lambda: [torch.randn(2, n, n + 1) for n in LENGTHS],
    "arrays": lambda: [np.arange(n) for n in LENGTHS],
    "lists": lambda: [[], [1, 2], [3]],
    "tensors and lists": lambda: [[], torch.tensor([1, 2])],
    "nothing": list,
}


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_list_goes_to_the_device_without_a_wait(source, dtype):
    sequences = source()
    with waits(0):
        x = njt.nested_tensor(sequences, dtype=dtype, device=DEVICE)
    assert x.device.type == DEVICE
    assert_holds(x, njt.nested_tensor(sequences, dtype=dtype).unbind())


def test_gradients_come_back_to_a_list_on_the_host():
    parts = [torch.randn(n, 4, requires_grad=True) for n in LENGTHS]
    njt.as_nested_tensor(parts, device=DEVICE).sin().sum().backward()
    assert_close([part.grad for part in parts], [part.detach().cos() for part in parts])


def length(x):
    """On the CPU, with no dims."""
    return torch.tensor(x.shape[1])


def count(x):
    """On the device, with no dims."""
    return (x[0, :, 0] > 0).sum()


def written(x, key, value):
    x = x.clone()
    x[key] = value
    return x


IDIOMS = {
    "divided by a CPU scalar": lambda x: x / length(x).sqrt(),
    "a CPU scalar first": lambda x: length(x) * x,
    "in place": lambda x: x.clone().mul_(length(x)),
    "two scalars": lambda x: (count(x) / length(x))[None],
    "a shared CPU scalar": lambda x: (torch.tensor(2.0) * count(x))[None],
    "where": lambda x: torch.where(x > 0, length(x).float(), x),
    "a CPU condition": lambda x: torch.where(length(x) > 4, x, -x),
    "masked_fill": lambda x: x.masked_fill(x > 0, length(x)),
    "comparison": lambda x: x * 5 > length(x),
    "a CPU index": lambda x: x[:, torch.arange(x.shape[1]).flip(0)],
    "a CPU scalar index": lambda x: x[:, length(x) - 1],
    "a shared CPU index": lambda x: x[:, torch.tensor([0, 2]), length(x) % 4],
    "a table": lambda x: torch.arange(9.0, device=x.device)[torch.arange(x.shape[1])][None],
    "a written CPU scalar": lambda x: written(x, (slice(None), 0), length(x)),
    "a written CPU row": lambda x: written(x, (0, slice(None), 0), torch.arange(x.shape[1])),
    "a bound from the device": lambda x: x[:, : count(x)],
    "two bounds": lambda x: x[:, count(x) : x.shape[1] - 1],
    "a size from the device": lambda x: x.new_ones(1, count(x) + 1),
    "item": lambda x: x * (count(x).item() / x.shape[1]),
    "a float item": lambda x: x * x[0].sum(0)[0].item(),
    "a power of the length": lambda x: x * x.shape[1] ** -0.5,
    "full": lambda x: torch.full(x.shape, 1 / x.shape[1], device=x.device),
    "tensor": lambda x: torch.tensor([1 / x.shape[1]], device=x.device),
    "linspace": lambda x: torch.linspace(0, 1, x.shape[1], device=x.device)[None],
    "arange": lambda x: torch.arange(0, x.shape[1], 0.5, device=x.device)[None],
}


class WithoutFloat64(TorchDispatchMode):
    """As on MPS."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for tensor in find_nested(torch.Tensor, result):
            assert tensor.is_cpu or tensor.dtype is not torch.float64, op
        return result


@pytest.mark.parametrize("idiom", IDIOMS.values(), ids=IDIOMS)
def test_vectorize_mixes_host_and_device_as_dense_code_does(idiom, monkeypatch):
    monkeypatch.setattr(dtypes, "_LACK_FLOAT64", {DEVICE})
    torch.manual_seed(0)
    parts = [torch.randn(n, 4) for n in LENGTHS]
    expected = [idiom(part.to(DEVICE)[None])[0].cpu() for part in parts]
    with WithoutFloat64():
        got = njt.vectorize(idiom)(batch(parts))
    assert got.device.type == DEVICE
    assert_holds(got, expected)


def test_a_gradient_reaches_a_cpu_scalar():
    scale, parts = torch.tensor(2.0, requires_grad=True), [torch.randn(n, 4) for n in LENGTHS]

    def scaled(x):
        return x * (scale / length(x))

    expected = torch.autograd.grad(sum(scaled(part[None]).sum() for part in parts), scale)
    assert_close(torch.autograd.grad(njt.vectorize(scaled)(batch(parts)).sum(), scale), expected)
