"""Picking documents costs what they hold, however many others there are."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import njt


class Sizes(TorchDispatchMode):
    """The most elements that an op other than a view reads or makes. A gather reads few."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            read = () if op is torch.ops.aten.index_select.default else args
            sizes = [each.numel() for each in (*read, result) if isinstance(each, torch.Tensor)]
            self.largest = max([self.largest, *sizes])
        return result


@pytest.mark.parametrize("within", [slice(None), slice(1, None), slice(None, None, 2)], ids=str)
@pytest.mark.parametrize("key", [700, -1, slice(700, 702), slice(700, 704, 2), (700, 1)], ids=str)
def test_picking_documents_ignores_the_others(key, within):
    dense = torch.randn(1000, 4, 3)
    sentences = njt.nested_tensor_from_jagged(dense.flatten(), lengths=[3] * 4000)
    docs = njt.nested_tensor_from_jagged(sentences, lengths=[4] * 1000)[:, :, within]
    docs[key]
    with Sizes() as seen:
        picked = docs[key]
    assert seen.largest < 100
    assert_close(torch.tensor(picked.tolist()), dense[:, :, within][key])
