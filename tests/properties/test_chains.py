"""Random chains of ops give what they give on a list of dense tensors, gradients included.

Seeded and quick. With NJT_PROPERTY_MINUTES set, they try new examples for that long in all.
"""

import os
import time

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.properties.programs import as_function, draw_step
from tests.support import LAYOUTS, assert_sequences, sequences, weighted_sum

MINUTES = float(os.environ.get("NJT_PROPERTY_MINUTES", 0))


def shape_of(x):
    return [size if isinstance(size, int) else None for size in x.shape]


def gradients(pools, inputs):
    """None if a step changed a tensor that backward needs, which PyTorch refuses."""
    try:
        loss = sum(weighted_sum(parts) for parts in pools)
        return torch.autograd.grad(loss, inputs, materialize_grads=True)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return None


def check_chain(data, most_steps, compile_program):
    draw = data.draw
    lengths = draw(st.lists(st.integers(0, 6), min_size=1, max_size=5), label="lengths")
    parts = [part.requires_grad_() for part in sequences(lengths, draw(st.integers(1, 4)))]
    per_sequence = torch.linspace(0.5, 2, len(lengths), dtype=torch.float64, requires_grad=True)
    build = draw(st.sampled_from(LAYOUTS), label="layout")
    # Whole sequences are picked first, since no step on one dense sequence can do that.
    picked = draw(st.sampled_from([slice(None), slice(None, None, 2), slice(-2, None)]))

    program, trial = [], [build(parts).detach()[picked].clone()]
    for _ in range(draw(st.integers(1, most_steps))):
        program.append(
            draw_step(draw, [shape_of(x) for x in trial], compile_program is compile_in_parts)
        )
        note(repr(program[-1]))
        trial.append(program[-1].fn(trial[program[-1].target], per_sequence.detach()[picked]))

    run = as_function(program)
    dense = zip(parts[picked], per_sequence[picked].split(1))
    expected = [[t[0] for t in pool] for pool in zip(*(run(p[None], s) for p, s in dense))]
    results = compile_program(run)(build(parts)[picked], per_sequence[picked])
    for result, wanted in zip(results, expected, strict=True):
        assert_sequences(result, wanted)
    inputs = [*parts, per_sequence]
    wanted = gradients(expected, inputs)
    if wanted is not None:
        assert_close(gradients([result.unbind() for result in results], inputs), wanted)


def compile_afresh(fn):
    torch.compiler.reset()
    return torch.compile(fn, backend="aot_eager", fullgraph=True)


def compile_in_parts(fn):
    """As by default, where a size that depends on data breaks the graph too."""
    torch.compiler.reset()
    compiled = torch.compile(fn, backend="aot_eager")
    return torch._dynamo.config.patch(capture_scalar_outputs=False)(compiled)


@pytest.mark.parametrize(
    ("examples", "most_steps", "compile_program"),
    [
        pytest.param(300, 10, lambda fn: fn, id="eager"),
        pytest.param(12, 5, compile_afresh, id="compiled"),
        pytest.param(12, 5, compile_in_parts, id="with graph breaks"),
    ],
)
def test_random_chains(examples, most_steps, compile_program):
    tried = 0

    @settings(
        max_examples=examples,
        deadline=None,
        derandomize=not MINUTES,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink][: 2 if examples > 100 else 1],
    )
    @given(st.data())
    def one_round(data):
        nonlocal tried
        tried += 1
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            check_chain(data, most_steps, compile_program)

    end = time.monotonic() + MINUTES * 20
    one_round()
    while time.monotonic() < end:
        one_round()
    print(f"{tried} chains")
