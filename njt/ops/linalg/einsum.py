"""`einsum`."""

from typing import Any

from torch import Tensor

from njt.core.rules import Op, rule
from njt.core.structure.sizes import as_sizes
from njt.kernels.common.dtypes import autocast_operand, autocast_takes_whole, without_autocast
from njt.ops.common.contraction import Term, contract
from njt.ops.common.equations import parse_equation


@rule("einsum")
def _einsum(op: Op, equation: str, *args: Any, path: Any = None) -> Tensor:
    operands = as_sizes(args)
    labels, output = parse_equation(equation, [operand.ndim for operand in operands])
    if not autocast_takes_whole("einsum", operands[0]):
        return contract([*map(Term, operands, labels)], output)
    terms = [*map(Term, map(autocast_operand, operands), labels)]
    with without_autocast(operands[0].device.type):
        return contract(terms, output)
