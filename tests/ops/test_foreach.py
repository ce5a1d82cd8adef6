"""Ops on lists of tensors, alone and inside optimizers, gradient clipping and `GradScaler`."""

import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import njt
from njt.core.rules import rule_names
from tests.support import LAYOUTS, assert_sequences, gapped, sequences

NAMES = sorted(name for name in rule_names() if name.startswith("_foreach_"))
BINARY = "add sub mul div pow maximum minimum clamp_max clamp_min copy".split()
TERNARY = "addcmul addcdiv lerp".split()


@pytest.mark.parametrize("name", NAMES)
def test_each_op_on_a_list_of_jagged_and_dense_tensors(name):
    plain = name.removeprefix("_foreach_").removesuffix("_")
    count = 3 if plain in TERNARY else 2 if plain in BINARY else 1

    def run(build):
        operands = [[p.abs() / 9 + 0.1 for p in sequences(seed=seed)] for seed in range(count)]
        lists = [[build(at)(parts), parts[1].clone()] for at, parts in enumerate(operands)]
        results = getattr(torch, name)(*lists)
        return lists[0] if name.endswith("_") else results

    batch, dense = run(lambda at: LAYOUTS[(at + 1) % 3])
    found = batch.packed()[0] if isinstance(batch, njt.JaggedTensor) else batch
    assert_close([found, dense], list(run(lambda at: torch.cat)))


def test_scalars_and_gradients():
    parts = [part.requires_grad_() for part in sequences()]
    x = gapped(parts)
    (scaled,) = torch._foreach_mul([x], [3.0])
    (result,) = torch._foreach_addcmul([scaled], [x], [x], torch.tensor([2.0]))
    assert_sequences(result, [3 * part + 2 * part * part for part in parts], parts)


OPTIMIZERS = [
    pytest.param(kind, {how: True}, id=f"{kind.__name__} {how}")
    for name in "SGD Adam AdamW Adagrad Adadelta Adamax NAdam RAdam RMSprop Rprop ASGD".split()
    for kind in [getattr(torch.optim, name)]
    for how in ("foreach", "fused")
    if how in inspect.signature(kind).parameters
]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
@pytest.mark.parametrize("build", LAYOUTS)
def test_training_with_a_scaler_and_clipping(kind, options, build):
    def train(weight):
        parameters = [nn.Parameter(weight), nn.Parameter(torch.ones(8))]
        momentum = {"momentum": 0.9} if kind is torch.optim.SGD else {}
        optimizer = kind(parameters, lr=0.1, **options, **momentum)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        for factor in (1, 2, torch.inf, 3):
            optimizer.zero_grad()
            scaler.scale((parameters[0] * parameters[1]).sin().sum() * factor).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, 5.0, foreach=True)
            scaler.step(optimizer)
            scaler.update()
        return parameters

    parts = sequences(dtype=torch.float32)
    weight, bias = train(build(parts).detach())
    assert_close([weight.packed()[0], bias], train(torch.cat(parts)))


def test_lists_by_keyword():
    x = gapped(sequences())
    assert_sequences(torch._foreach_add([x], other=[x])[0], [2 * part for part in sequences()])
    scaled = torch._foreach_mul([x, x], scalars=[1, 3])
    assert_sequences(scaled[1], [3 * part for part in sequences()])
