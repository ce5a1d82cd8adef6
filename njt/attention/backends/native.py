"""njt's C++ kernel for CPUs. It shares its op, and so its options, with the tiled reference."""

from collections.abc import Iterator

from njt.attention.backends import tiled
from njt.attention.facts import CallFacts, Environment

reads_gaps = tiled.reads_gaps
run = tiled.run


def unsupported_reasons(facts: CallFacts, environment: Environment) -> Iterator[str]:
    if not environment.native:
        yield "njt's C++ kernels are not loaded"
    yield from tiled.unsupported_reasons(facts, environment)
