"""Work and memory follow the real elements, whatever the lengths."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import (
    LONG,
    Cost,
    every_storage,
    from_values,
    largest_tensor,
    make_batch,
    random_batch,
)


@every_storage
def test_one_sequence_costs_the_same_in_any_batch(storage):
    x = make_batch(storage, LONG * 25)[0]
    x[0]
    with Cost() as seen:
        x[57]
    assert seen.largest <= 2


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[:, 1::2] * 2,
        lambda x: x[torch.arange(len(x)).flip(0)],
        lambda x: x.gather(1, x.positions()),
        lambda x: torch.cat([x, x], 1),
        lambda x: torch.nn.functional.pad(x, (1, 1), mode="reflect"),
        lambda x: x.flip(1).roll(1, 1).diff(),
    ],
)
def test_work_follows_the_real_elements(call):
    calls = []
    for count in (10, 200):
        x = from_values(torch.ones(500 + 2 * count), [500, *[2] * count])
        with Cost() as seen:
            call(x)
        assert seen.largest <= 3 * x.numel()
        calls.append(seen.calls)
    assert calls[0] == calls[1]


@pytest.mark.usefixtures("strict_and_seeded")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.conv1d(x, torch.ones(2, 2, 3), padding=1),
        lambda x: F.conv_transpose1d(x, torch.ones(2, 2, 3), stride=2),
        lambda x: F.avg_pool1d(x, 3, 1, 1),
        lambda x: F.max_pool1d(x, 3, 1, 1),
        lambda x: F.adaptive_avg_pool1d(x, 2),
        lambda x: F.interpolate(x, scale_factor=2, mode="linear"),
    ],
)
def test_memory_follows_the_elements_and_a_nan_stays_in_its_sequence(call):
    x = random_batch((2, None), (3, 5000, *[3] * 500), torch.float32, grad=False)
    x[1].fill_(torch.nan)
    assert largest_tensor(lambda: call(x)) < 4 * 2 * 6503
    assert call(x).isnan().any((1, 2)).nonzero().tolist() == [[1]]
