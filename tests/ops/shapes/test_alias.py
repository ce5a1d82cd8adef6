"""Lazy conjugation and negation."""

import pytest
import torch

import njt
from tests.support import sequences


@pytest.mark.parametrize("lazily", [torch.conj, lambda z: z.conj().imag])
def test_lazy_conjugates_hold_in_calls_that_come_from_cpp(lazily):
    parts = [torch.view_as_complex(part) for part in sequences((2, 3), 2)]
    x, wanted = lazily(njt.nested_tensor(parts)), lazily(torch.cat(parts))
    with torch._C.DisableTorchFunctionSubclass():
        results = [x + 0, x.clone(), x.exp().log()]
    for result in [*results, torch.asarray(x, copy=True)]:
        torch.testing.assert_close(result.values(), wanted)
