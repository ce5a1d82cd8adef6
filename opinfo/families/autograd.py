"""The ways out of the autograd graph. `tests/core/` has the rest of autograd's interface."""

from opinfo.batches import WITH_PAIRS
from opinfo.common.calls import alone
from opinfo.common.queries import query_op
from opinfo.entry import Op

OPS = [
    Op("detach", alone, layouts=WITH_PAIRS, differentiable=False),
    query_op("data", layouts=WITH_PAIRS),
]
