"""Tile shapes for each kernel. The choice reads shapes and the GPU's model, never the offsets."""

import functools
from typing import NamedTuple

import torch

from njt.kernels.attention.inputs import Inputs
from njt.kernels.attention.regimes import regime_of
from njt.kernels.common.triton_switch import TMA, Outcome, current_outcome


class Config(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    spanning: bool = False  # Tiles are fixed blocks of packed rows, not parts of one sequence.
    tma: bool = False  # Columns are loaded through tensor descriptors, where strides allow it.
    fold: bool = False  # The query heads that share a key head share a tile.
    registers: int | None = None  # A cap for each thread, so that more programs fit at once.
    programs: int = 0  # Forward only: keys are split into parts to make up to this many.


class PassConfigs(NamedTuple):
    forward: Config
    query_gradient: Config
    key_gradient: Config


_span = functools.partial(Config, spanning=True)
_tma = functools.partial(Config, tma=True)
_both = functools.partial(Config, spanning=True, tma=True)
_decode = functools.partial(Config, fold=True, programs=2048)

# By regime and by head size, rounded up.
_HOPPER = {
    ("short", 64): PassConfigs(
        _both(64, 64, 4, 2, registers=128),
        _both(64, 32, 4, 2, registers=128),
        _both(64, 32, 4, 2, registers=168),
    ),
    ("short", 128): PassConfigs(
        _both(64, 32, 4, 2, registers=168), _both(64, 32, 4, 2), _both(64, 32, 4, 2)
    ),
    ("short", 256): PassConfigs(_span(64, 32, 4, 2), _span(64, 32, 4, 2), _span(32, 32, 8, 2)),
    ("long", 64): PassConfigs(_tma(64, 64, 4, 3), _tma(64, 64, 4, 3), _tma(64, 64, 4, 3)),
    ("long", 128): PassConfigs(_tma(128, 128, 8, 3), _tma(128, 64, 8, 3), _tma(64, 64, 4, 2)),
    ("long", 256): PassConfigs(_tma(128, 64, 8, 2), _tma(128, 32, 8, 2), _tma(64, 32, 8, 2)),
}
# These fit in the 99 KiB of shared memory of sm86 and sm89.
_PORTABLE = {
    ("short", 64): PassConfigs(_span(64, 32, 4, 2), _span(64, 32, 4, 2), _span(64, 32, 4, 2)),
    ("short", 128): PassConfigs(_span(64, 32, 4, 2), _span(64, 32, 4, 2), _span(64, 16, 4, 2)),
    ("short", 256): PassConfigs(_span(64, 16, 4, 2), _span(32, 16, 4, 2), _span(32, 16, 8, 2)),
    ("long", 64): PassConfigs(Config(128, 64, 4, 3), Config(64, 64, 4, 3), Config(64, 32, 4, 3)),
    ("long", 128): PassConfigs(Config(128, 64, 8, 2), Config(64, 32, 4, 2), Config(64, 32, 4, 2)),
    ("long", 256): PassConfigs(Config(64, 32, 4, 2), Config(32, 32, 4, 2), Config(32, 32, 8, 2)),
}
_FLOAT32 = {
    ("short", 64): PassConfigs(_span(32, 32, 2, 2), _span(32, 16, 2, 2), _span(32, 16, 2, 2)),
    ("short", 128): PassConfigs(_span(32, 16, 4, 1), _span(16, 16, 4, 1), _span(16, 16, 4, 1)),
    ("short", 256): PassConfigs(_span(16, 16, 4, 1), _span(16, 16, 4, 1), _span(16, 16, 4, 1)),
    ("long", 64): PassConfigs(Config(32, 32, 2, 2), Config(32, 32, 2, 2), Config(32, 16, 2, 2)),
    ("long", 128): PassConfigs(Config(32, 32, 4, 1), Config(32, 16, 4, 1), Config(32, 16, 4, 1)),
    ("long", 256): PassConfigs(Config(16, 16, 4, 1), Config(16, 16, 4, 1), Config(16, 16, 4, 1)),
}
# The forward pass of decoding, by the bytes in a head.
_DECODE = {
    128: _decode(16, 64, 4, 3),
    256: _decode(16, 64, 4, 3),
    512: _decode(16, 32, 4, 2),
    1024: _decode(16, 16, 4, 1),
}


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """The interpreter, whose tensors are on the CPU, takes Hopper's routes."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)


def _with_half_steps(config: Config) -> Config:
    return config._replace(columns=max(16, config.columns // 2))


def _without_tma(config: Config) -> Config:
    return config._replace(tma=False)


# What the self-test may choose among. None needs more shared memory than the table's own.
VARIANTS = {
    "table": (),
    "table, no TMA": (_without_tma,),
    "half steps": (_with_half_steps,),
    "half steps, no TMA": (_with_half_steps, _without_tma),
}


def choose(inputs: Inputs) -> PassConfigs:
    q, k, v = inputs[:3]
    regime = regime_of(
        *(q.shape[0], inputs.key_count, inputs.q_offsets.shape[0] - 1),
        *(q.shape[1] // k.shape[1], inputs.k_lengths is not None),
    )
    widest = max(q.shape[2], v.shape[2])
    width = 64 if widest <= 64 else 128 if widest <= 128 else 256
    return _plan(regime, width, q.dtype, capability(q.device), current_outcome(q.device))


@functools.cache
def _plan(
    regime: str, width: int, dtype: torch.dtype, capability: tuple[int, int], outcome: Outcome
) -> PassConfigs:
    table = _FLOAT32 if dtype is torch.float32 else _HOPPER if capability[0] == 9 else _PORTABLE
    plan = table["long" if regime == "decode" else regime, width]
    if regime == "decode":
        plan = plan._replace(forward=_DECODE[width * dtype.itemsize])
    variant = dict(outcome.tiles).get(f"{regime} {width} {dtype.itemsize}", "table")
    for change in (*VARIANTS[variant], *[_without_tma] * (TMA not in outcome.passed)):
        plan = PassConfigs(*map(change, plan))
    return plan
