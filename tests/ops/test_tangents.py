"""Forward-mode AD through ops whose packed form has a kernel of njt's own."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import njt


@pytest.mark.filterwarnings("ignore::njt.PerformanceWarning")
@pytest.mark.parametrize("last", [nn.AdaptiveAvgPool2d(2), nn.Upsample(3, mode="area")], ids=str)
def test_images_run_once_each(last):
    layers = nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.ConvTranspose2d(4, 2, 2), nn.AvgPool2d(2)
    net = nn.Sequential(*layers, last)
    parts = tuple(torch.randn(3, *sides) for sides in ((8, 12), (21, 6)))
    tangents = tuple(map(torch.randn_like, parts))
    got = torch.func.jvp(lambda *own: net(njt.as_nested_tensor(own)), parts, tangents)
    wanted = torch.func.jvp(lambda *own: torch.cat([net(p[None]) for p in own]), parts, tangents)
    assert_close(got, wanted)
