"""Activation functions. Those that `torch` has too, such as `tanh`, are pointwise ops."""

from __future__ import annotations

from collections.abc import Iterator

import torch.nn.functional as F

from opinfo.batches import FEATURES_LAST, STANDARD, Batch
from opinfo.common.calls import given
from opinfo.common.pointwise import derivative, options, pointwise_op, pointwise_ops
from opinfo.entry import FLOATS, WIDE_FLOATS, Op
from opinfo.sample import Sample, call

# The arguments of each backward op, after the gradient and the input.
DERIVATIVES = {
    **dict.fromkeys(["gelu", "hardsigmoid", "hardswish", "mish", "silu"], ()),
    **dict.fromkeys(["hardshrink", "softshrink", "threshold"], (0.5,)),
    **{"hardtanh": (-1, 1), "leaky_relu": (0.1, False), "softplus": (1, 20)},
}


def prelu(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.dense((1,)))
    if b.ragged != 1:
        yield call(b.jagged(), b.dense((b.shape[1],)))
    if b.plain:
        yield call(b.jagged(), b.dense((sum(b.lengths),))).raises()


OPS = [
    *pointwise_ops(
        "logsigmoid log_sigmoid, softsign, tanhshrink", dtypes=FLOATS, requires_out=False
    ),
    *pointwise_ops("relu, relu6, selu, silu, mish, hardswish, hardsigmoid", requires_out=False),
    pointwise_op("gelu", options({"approximate": "tanh"}), dtypes=FLOATS),
    *pointwise_ops("elu, celu", options({"alpha": 0.5}), dtypes=FLOATS),
    pointwise_op("leaky_relu", options({"negative_slope": 0.2}), dtypes=FLOATS),
    pointwise_op("hardtanh", options({"min_val": -0.5, "max_val": 1.5}), dtypes=FLOATS),
    pointwise_op("softplus", options({"beta": 2, "threshold": 1}), dtypes=FLOATS),
    *pointwise_ops("hardshrink, softshrink", options({"lambd": 1.0}), dtypes=FLOATS),
    pointwise_op("threshold", given(0.5, -3.0), dtypes=FLOATS),
    pointwise_op("rrelu", options({"lower": 0.1, "upper": 0.5}), dtypes=WIDE_FLOATS),
    pointwise_op("prelu", prelu, dtypes=FLOATS, layouts=STANDARD),
    pointwise_op(
        "",
        lambda b: [call(f, b.jagged()) for f in (F.relu, F.silu, F.elu, F.leaky_relu, F.hardswish)],
        title="activations with inplace=True",
        call=lambda activation, x: activation(x, inplace=True),
        mutates=True,
        dtypes=WIDE_FLOATS,
    ),
    *(
        derivative(name, lambda b, args=args: (b.jagged(), b.other(), *args))
        for name, args in DERIVATIVES.items()
    ),
    derivative("elu", lambda b: (b.jagged(), 1, 1, 1, False, b.other())),
    Op("glu", lambda b: [call(b.jagged())], dtypes=FLOATS, layouts=FEATURES_LAST),
]
