"""New tensors: `zeros`, `zeros_like`, `new_zeros` and their kin."""

from typing import Any

from torch import Tensor

from njt.core.autograd.link import wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.layout import Layout
from njt.core.structure.nested_int import is_ragged_size
from njt.core.structure.sizes import as_sizes
from njt.core.tensor import JaggedTensor
from njt.ops.common.layouts import layout_for
from njt.ops.common.tensor_options import as_template, drop_jagged_layout


@rule("empty_like zeros_like ones_like full_like rand_like randn_like randint_like")
def _like(op: Op, x: JaggedTensor, *args: Any, requires_grad: bool = False, **options: Any) -> Any:
    drop_jagged_layout(options)
    template, layout = x._data.detach(), x._layout
    if layout.gaps is not None:
        template = layout.pack(template)
    result = op(template, *args, **options)
    return _new(result, layout, requires_grad)


def _new(data: Tensor, layout: Layout, requires_grad: bool) -> Tensor:
    x = wrap(data, layout.to(data.device))
    return x.requires_grad_() if requires_grad else x


# Where the shape stands among the arguments; None if it may be given size by size.
_SHAPE_AT = dict.fromkeys("zeros ones empty rand randn new_zeros new_ones new_empty".split())
_SHAPE_AT |= {"full": 0, "new_full": 0, "randint": -1}


@rule(*_SHAPE_AT, takes_ragged_size=True)
def _of_a_shape(op: Op, *args: Any, requires_grad: bool = False, **options: Any) -> Tensor:
    name = name_of(op)
    before: list[Any] = [as_template(args[0])] if name.startswith("new_") else []
    rest, at = list(args[len(before) :]), _SHAPE_AT[name]
    after: list[Any] = []
    if "size" in options:
        sizes, before = list(options.pop("size")), before + rest
    elif at is None:
        sizes = as_sizes(rest)
    else:
        sizes, before, after = list(rest[at]), before + rest[:at], rest[at:][1:]
    if not any(map(is_ragged_size, sizes)):
        result = op(*before, sizes, *after, **options)
        return result.requires_grad_() if requires_grad else result
    drop_jagged_layout(options)
    layout, shape = layout_for(sizes)
    return _new(op(*before, shape, *after, **options), layout, requires_grad)


@rule("new_tensor Tensor.new")
def _new_tensor(op: Op, x: JaggedTensor, *args: Any, **options: Any) -> Tensor:
    if any(isinstance(arg, JaggedTensor) for arg in (*args, *options.values())):
        raise RuntimeError("to copy a jagged tensor, use clone()")
    return op(as_template(x), *args, **options)
