"""Ops that treat each element alone, after broadcasting."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import mutate, mutate_buffer
from njt.ops.common.broadcasting import align, broadcast
from njt.ops.common.pointwise import in_place, pointwise, with_several_results

# These also have a form that works in place, named with a trailing underscore.
_WITH_IN_PLACE_FORM = """
    abs absolute acos acosh add addcdiv addcmul arccos arccosh arcsin arcsinh arctan arctan2 arctanh
    asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min clip conj_physical copysign cos
    cosh deg2rad digamma div divide eq erf erfc erfinv exp exp2 expm1 fill fix float_power floor
    floor_divide fmod frac gcd ge greater greater_equal gt heaviside hypot i0 igamma igammac lcm
    ldexp le lerp less less_equal lgamma log log10 log1p log2 logical_and logical_not logical_or
    logical_xor logit lt masked_fill mul multiply mvlgamma nan_to_num ne neg negative nextafter
    not_equal polygamma pow rad2deg reciprocal remainder round rsqrt sigmoid sign sin sinc sinh sqrt
    square sub subtract tan tanh true_divide trunc xlogy
""".split()
_WITHOUT_IN_PLACE_FORM = """
    angle complex fmax fmin isclose isfinite isinf isnan isneginf isposinf isreal logaddexp
    logaddexp2 maximum minimum polar positive resolve_conj resolve_neg rsub signbit _conj_physical
""".split()
_SPECIAL = """
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t chebyshev_polynomial_u
    chebyshev_polynomial_v chebyshev_polynomial_w digamma entr erf erfc erfcx erfinv exp2 expit
    expm1 gammainc gammaincc gammaln hermite_polynomial_h hermite_polynomial_he i0 i0e i1 i1e
    laguerre_polynomial_l legendre_polynomial_p log1p log_ndtr logit modified_bessel_i0
    modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 multigammaln ndtr ndtri polygamma psi
    round scaled_modified_bessel_k0 scaled_modified_bessel_k1 shifted_chebyshev_polynomial_t
    shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w
    sinc spherical_bessel_j0 xlog1py xlogy zeta
""".split()
# What the derivatives of these ops call, when autograd runs on the jagged tensor itself.
_DERIVATIVES = "logit sigmoid tanh".split()
_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
_OTHER_OPERATORS = "neg pos abs invert eq ne lt le gt ge div rdiv".split()


rule(
    *_WITH_IN_PLACE_FORM,
    *_WITHOUT_IN_PLACE_FORM,
    *(f"special_{name}" for name in _SPECIAL),
    *(f"aten.{name}_backward" for name in _DERIVATIVES),
    *(f"__{name}__ __r{name}__" for name in _OPERATORS),
    *(f"__{name}__" for name in _OTHER_OPERATORS),
    "aten.copy",
)(pointwise)
rule(
    *(f"{name}_" for name in _WITH_IN_PLACE_FORM),
    "zero_",
    *(f"__i{name}__" for name in [*_OPERATORS, "div"]),
)(in_place)
rule("frexp")(with_several_results)


@rule("sgn sgn_")
def _sgn(op: Op, x: JaggedTensor) -> Tensor:
    # For real numbers it is sign, whose backward does not fix the token count of a graph.
    if name_of(op) == "sgn_":
        return in_place(op if x.is_complex() else Tensor.sign_, x)
    return pointwise(op if x.is_complex() else torch.sign, x)


@rule("copy_")
def _copy(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not (isinstance(x, JaggedTensor) and x._layout.gaps and args and torch.is_tensor(args[0])):
        return in_place(op, x, *args, **kwargs)
    layout, shape = x._layout, list(x._data.shape)
    shape[layout.dim] = layout.total
    source = align(args[0], layout.packed, x.ndim).to(x.device, x.dtype).expand(shape).clone()
    return mutate_buffer(x, lambda data: layout.put(data, source))


@rule("where")
def _where(op: Op, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not args and not kwargs:
        return first.nonzero(as_tuple=True)
    return pointwise(op, first, *args, **kwargs)


@rule("isin bucketize")
def _looked_up_in_a_table(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    x, *others = args or (kwargs.pop("elements"),)
    if any(isinstance(other, JaggedTensor) for other in (*others, *kwargs.values())):
        raise RuntimeError("the values to look among must be dense")
    data, layout = to_packed(x)
    return wrap(op(data, *others, **kwargs), layout)


@rule("allclose")
def _allclose(op: Op, x: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> bool:
    return op(*broadcast((x, other))[0], *args, **kwargs)


@rule("equal")
def _equal(op: Op, x: Tensor, other: Tensor) -> bool:
    if not (isinstance(x, JaggedTensor) and isinstance(other, JaggedTensor)):
        raise RuntimeError("both tensors must be jagged; see njt.as_nested_tensor")
    return x.shape == other.shape and op(*broadcast((x, other))[0])


@rule("apply_")
def _apply(op: Op, x: JaggedTensor, callable: Any) -> Tensor:
    return mutate(x, lambda data: data.apply_(callable))
