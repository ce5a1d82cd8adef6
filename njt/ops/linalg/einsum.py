"""`einsum`."""

from typing import Any

from torch import Tensor

from njt.core.rules import Op, rule
from njt.core.structure.sizes import as_sizes
from njt.kernels.common.dtypes import autocast_operand
from njt.ops.common.contraction import Term, contract
from njt.ops.common.equations import parse_equation


@rule("einsum")
def _einsum(op: Op, equation: str, *args: Any, path: Any = None) -> Tensor:
    operands = as_sizes(args)
    labels, output = parse_equation(equation, [operand.ndim for operand in operands])
    # Autocast takes einsum as a whole on a GPU, and only its matrix products on the CPU.
    cast = [x if x.device.type == "cpu" else autocast_operand(x) for x in operands]
    return contract([*map(Term, cast, labels)], output)
