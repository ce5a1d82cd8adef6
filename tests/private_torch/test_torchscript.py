import pytest
import torch

from njt._torch import torchscript

pytestmark = [
    pytest.mark.filterwarnings("ignore:`torch.jit.script`"),
    pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no jit.script"),
]


def reads(x, y):
    if x.size(0) != y.shape[0]:
        return x.size(2)
    return x.size(1) + y.shape[-1] + x.numel() + len(x.shape)


def test_the_last_graph_shows_the_sizes_that_were_read():
    scripted, x = torch.jit.script(reads), torch.ones(2, 3)
    for _ in range(3):
        before = torchscript.forget_last_graph()
        assert torchscript.last_graph() is before
        scripted(x, x)
        assert torchscript.last_graph() is not before
        found = list(torchscript.size_reads(torchscript.last_graph()))
        assert {read.dim for read in found} == {1, -1, None}
        assert all("x.size(1)" in read.source for read in found)
