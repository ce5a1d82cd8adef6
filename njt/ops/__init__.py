"""The rules, in files named after the ops that they hold. Importing one registers its rules."""

from njt.core import printing, saving  # noqa: F401
from njt.core.compile import flatten  # noqa: F401
from njt.ops import (  # noqa: F401
    autograd,
    calculus,
    collectives,
    conversions,
    factories,
    fft,
    foreach,
    indexing,
    linalg,
    map,
    nn,
    pointwise,
    properties,
    random,
    reductions,
    scans,
    shapes,
    sorting,
    stft,
    two_level,  # after pointwise: it reads which ops those are
    unique,
)
