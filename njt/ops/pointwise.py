"""Ops that treat each element alone, after broadcasting."""

from typing import Any

import torch
from torch import Tensor

from njt.core.bridge import mutate, mutate_stored, stored, unpack, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.tensor import JaggedTensor
from njt.ops.along import with_spare_rows
from njt.ops.operands import align, broadcast, stretched_to

# These also have a form that works in place, named with a trailing underscore.
_WITH_IN_PLACE_FORM = """
    abs absolute acos acosh add addcdiv addcmul arccos arccosh arcsin arcsinh arctan arctan2 arctanh
    asin asinh atan atan2 atanh bernoulli bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min clip conj_physical copysign
    cos cosh deg2rad digamma div divide dropout alpha_dropout elu eq erf erfc erfinv exp exp2 expm1
    fill fix float_power floor floor_divide fmod frac gcd ge gelu greater greater_equal gt
    hardsigmoid hardswish hardtanh heaviside hypot i0 igamma igammac lcm ldexp le leaky_relu lerp
    less less_equal lgamma log log10 log1p log2 logical_and logical_not logical_or logical_xor logit
    lt masked_fill mish mul multiply mvlgamma nan_to_num ne neg negative nextafter not_equal
    polygamma pow rad2deg reciprocal relu relu6 remainder round rrelu rsqrt selu sigmoid sign
    silu sin sinc sinh sqrt square sub subtract tan tanh threshold true_divide trunc xlogy
""".split()
_WITHOUT_IN_PLACE_FORM = """
    angle binomial complex fmax fmin hardshrink isclose isfinite isinf isnan isneginf isposinf
    isreal logaddexp logaddexp2 maximum minimum normal poisson polar positive
    resolve_conj resolve_neg rsub signbit softplus softshrink softsign tanhshrink _standard_gamma
    _conj_physical _dirichlet_grad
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
_DERIVATIVES = """
    elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logit mish sigmoid silu softplus
    softshrink tanh threshold native_dropout
""".split()
_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
_OTHER_OPERATORS = "neg pos abs invert eq ne lt le gt ge div rdiv".split()
_FILLS = "zero_ normal_ uniform_ random_ exponential_ geometric_ log_normal_ cauchy_"


@rule(
    *_WITH_IN_PLACE_FORM,
    *_WITHOUT_IN_PLACE_FORM,
    *(f"special_{name}" for name in _SPECIAL),
    *(f"aten.{name}_backward" for name in _DERIVATIVES),
    *(f"__{name}__ __r{name}__" for name in _OPERATORS),
    *(f"__{name}__" for name in _OTHER_OPERATORS),
    "aten.copy",
)
def pointwise(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    if not kwargs:
        # The commonest calls need no broadcasting, which costs as much as a small op.
        if len(args) <= 2 and type(x := args[0]) is JaggedTensor and (layout := x._layout).is_plain:
            data, last = stored(x), args[-1]
            if len(args) == 1:
                result = op(data)
                return x if result is data else wrap(result, layout)
            if (
                type(last) is JaggedTensor
                and last._layout is layout
                and last._data.ndim == data.ndim
            ):
                return wrap(op(data, stored(last)), layout)
        dense, layout = broadcast(args)
        result = op(*dense)
    elif kwargs.get("inplace"):
        return in_place(op, *args, **kwargs)
    else:
        dense, layout = broadcast((*args, *kwargs.values()))
        result = op(*dense[: len(args)], **dict(zip(kwargs, dense[len(args) :])))
    if result is NotImplemented:  # an operator, given something that is no number
        return result
    # Some return their input, as dropout does in evaluation.
    return args[0] if result is dense[0] else wrap(result, layout)


@rule(
    *(f"{name}_" for name in _WITH_IN_PLACE_FORM),
    *(f"__i{name}__" for name in [*_OPERATORS, "div"]),
    _FILLS,
)
def in_place(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(x, JaggedTensor):
        raise RuntimeError("a dense tensor cannot hold a jagged result")
    layout, ndim = x._layout.packed, x.ndim
    dense = [align(stretched_to(arg, layout), layout, ndim) for arg in args]
    keywords = {key: align(stretched_to(arg, layout), layout, ndim) for key, arg in kwargs.items()}

    def change(data: Tensor) -> None:
        if op(data, *dense, **keywords) is NotImplemented:
            raise TypeError("the operand must be a tensor or a number")

    return mutate(x, change)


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
    return mutate_stored(x, lambda data: layout.put(data, source))


@rule("torch.nn.init.uniform_ torch.nn.init.normal_ torch.nn.init.constant_")
def _initialise(op: Op, x: JaggedTensor, **options: Any) -> Tensor:
    with torch.no_grad():
        return in_place(op, x, **options)


@rule("frexp native_dropout")
def _with_two_results(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    data, layout = unpack(x)
    results = op(data, *args, **kwargs)
    return type(results)([wrap(result, layout) for result in results])


@rule("logsigmoid log_sigmoid")
def _log_sigmoid(op: Op, x: JaggedTensor) -> Tensor:
    data, layout = unpack(x)
    return wrap(with_spare_rows(op, layout)(data), layout)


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
    data, layout = unpack(x)
    return wrap(op(data, *others, **kwargs), layout)


@rule("prelu")
def _prelu(op: Op, x: JaggedTensor, weight: Tensor) -> Tensor:
    if isinstance(weight, JaggedTensor):
        raise RuntimeError("the weight must be dense")
    data, layout = unpack(x)
    if weight.numel() != 1 and 1 in layout.dims:
        raise RuntimeError("there is a weight for each index of dim 1, so it cannot be ragged")
    return wrap(op(data, weight), layout)


@rule("allclose")
def _allclose(op: Op, x: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> bool:
    return op(*broadcast((x, other))[0], *args, **kwargs)


@rule("equal")
def _equal(op: Op, x: Tensor, other: Tensor) -> bool:
    if not (isinstance(x, JaggedTensor) and isinstance(other, JaggedTensor)):
        raise RuntimeError("both tensors must be jagged; see njt.as_nested_tensor")
    return x.shape == other.shape and op(*broadcast((x, other))[0])


@rule("JaggedTensor.store")
def _store(_: None, result: Any, out: Any) -> Any:
    """What `out=` does, for every rule."""
    if isinstance(out, (tuple, list)):
        results = result if isinstance(result, (tuple, list)) else (result,)
        written = [_store(None, *pair) for pair in zip(results, out, strict=True)]
        return type(result)(written) if results is result else written[0]
    if torch.is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError("out= does not support autograd, but an argument requires grad")
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"a result of {result.dtype} cannot be stored in {out.dtype}")
    if not isinstance(result, JaggedTensor) and not isinstance(out, JaggedTensor):
        return out.resize_(result.shape).copy_(result)
    if not (isinstance(result, JaggedTensor) and isinstance(out, JaggedTensor)):
        raise RuntimeError("out must be jagged if the result is, and dense if not")
    result._layout.require_same(out._layout)
    if any(
        result.size(dim) != out.size(dim) for dim in range(out.ndim) if dim not in out._layout.dims
    ):
        raise RuntimeError(f"out must have the result's shape, {list(result.shape)}")
    return out.copy_(result)
