"""Ops that act on each element alone, with broadcasting."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ..batches import MISMATCH, NONEMPTY, STANDARD, WITH_PAIRS, Batch
from ..entry import EVERY_DTYPE, FLOATS, INTEGERS, WIDE_FLOATS, Generator, Op
from ..operands import B, J, Ragged
from ..references import real_elements
from ..sample import Sample, call

POSITIVE, UNIT, PROBABILITY, ABOVE_ONE = (0.2, 4), (-0.9, 0.9), (0.05, 0.95), (1.1, 4)
COMPLEX = (torch.complex128, torch.float64)


def with_specials(values: torch.Tensor) -> torch.Tensor:
    if values.is_floating_point():
        flat = values.view(-1)
        flat[0::5], flat[1::7], flat[2::11] = torch.nan, torch.inf, -torch.inf
    return values


def unary(*args: Any, **kwargs: Any) -> Generator:
    return lambda b: [call(b.jagged(), *args, **kwargs)]


def options(*choices: dict[str, Any]) -> Generator:
    """The defaults on every layout, and each choice of keyword arguments on some."""
    return lambda b: [call(b.jagged(), **kwargs) for kwargs in ({}, *choices * b.thorough)]


def non_finite(b: Batch) -> list[Sample]:
    return [call(b.jagged() if b.pairs else b.jagged(edit=with_specials))]


def operand_pairs(b: Batch) -> Iterator[tuple[Any, Any]]:
    yield b.jagged(), b.other()
    shapes = b.broadcast_shapes()
    for shape in shapes if b.thorough else shapes[:1]:
        yield b.jagged(), b.dense(shape)
    if b.thorough or b.pairs:
        yield b.dense(shapes[0]), b.jagged()
    if b.pairs:
        yield b.jagged(), b.jagged(b.resized(-1, 1))
    if b.thorough:
        narrow = b.resized(b.features[-1], 1)
        yield b.jagged(narrow), b.other()
        yield b.jagged(narrow), b.dense(shapes[1])
        same = b.jagged()
        yield same, same


def binary(*, scalars: str = "", choices: tuple[dict[str, Any], ...] = ()) -> Generator:
    """`scalars` says where a Python number may stand: "l" for left and "r" for right."""

    def generate(b: Batch) -> Iterator[Sample]:
        for left, right in operand_pairs(b):
            yield call(left, right)
        if b.thorough or b.pairs:
            number = b.values(()).item()
            if "r" in scalars:
                yield call(b.jagged(), number)
            if "l" in scalars:
                yield call(number, b.jagged())
            for kwargs in choices:
                yield call(b.jagged(), b.other(), **kwargs)
        if b.plain:
            yield call(b.jagged(), b.mismatched()).raises(MISMATCH)

    return generate


def arithmetic(*choices: dict[str, Any]) -> Generator:
    """A binary op, with type promotion and the shapes that must be refused."""

    def generate(b: Batch) -> Iterator[Sample]:
        yield from binary(scalars="lr", choices=choices)(b)
        if not b.plain:
            return
        for dtype in (torch.float32, torch.int32):
            yield call(b.jagged(), b.jagged(dtype=dtype, low=1, high=4, grad=False))
        low = b.jagged(dtype=torch.float32, low=1, high=4, grad=False)
        yield call(low, b.dense((), grad=False)).labelled("a 0-d tensor does not promote")
        yield call(low, b.dense((B, 1, 1), grad=False))
        yield call(b.jagged(dtype=torch.int64, low=1, high=4), 2.5)
        yield call(b.jagged((B, J, 1, 6)), b.dense((3, 1)))
        total = sum(b.lengths)
        yield call(b.jagged(), b.dense((total, 6))).raises()
        yield call(b.jagged(), b.dense((B, max(b.lengths), 6))).raises()
        yield call(b.jagged(), b.dense((b.size + 1, 1, 6))).raises()
        yield call(b.jagged(), b.jagged((B, J, 5))).raises()
        yield call(b.jagged(), b.jagged(lengths=b.lengths[:2])).raises()

    return generate


def ternary(**kwargs: Any) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        yield call(b.jagged(), b.other(), b.jagged(), **kwargs)
        per_sequence, features = b.broadcast_shapes()[:2]
        yield call(b.jagged(), b.dense(per_sequence), b.dense(features))
        if b.thorough:
            yield call(b.dense(features, grad=False), b.dense(per_sequence, grad=False), b.jagged())
        if b.plain:
            yield call(b.jagged(), b.jagged(), b.mismatched()).raises(MISMATCH)

    return generate


def lerp(b: Batch) -> Iterator[Sample]:
    yield from ternary()(b)
    yield call(b.jagged(), b.other(), 0.3)


def clamp(b: Batch) -> Iterator[Sample]:
    yield from ternary()(b)
    yield call(b.jagged(), -1, 1)
    if b.thorough:
        yield call(b.jagged(), min=0.5)
        yield call(b.jagged(), max=b.other())


def where(b: Batch) -> Iterator[Sample]:
    per_sequence, features = b.broadcast_shapes()[:2]
    yield call(b.mask(), b.jagged(), b.other())
    yield call(b.mask(), b.jagged(), 0)
    yield call(b.dense(per_sequence, torch.bool), b.dense(features), b.jagged())
    if b.thorough:
        yield call(b.mask(), 1.5, b.jagged())
        yield call(b.mask(), 1, 0.5)
        yield call(b.mask(b.resized(b.features[0], 1)), b.jagged(), b.dense(per_sequence))
    if b.plain:
        yield call(b.mask(), b.mismatched(), 0).raises(MISMATCH)


def masked_fill(b: Batch) -> Iterator[Sample]:
    per_sequence, features = b.broadcast_shapes()[:2]
    yield call(b.jagged(), b.mask(), 1)
    yield call(b.jagged(), b.dense(per_sequence, torch.bool), b.dense(()))
    if b.features:
        yield call(b.jagged(), b.mask(b.resized(b.features[0], 1)), 0)
    if b.thorough:
        yield call(b.jagged(), b.dense(features, torch.bool), 1)
        yield call(b.dense(per_sequence), b.mask(), 1)


def isin(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), torch.tensor([0, 2, 3]))
    yield call(b.jagged(), 2, invert=True)


def prelu(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.dense((1,)))
    if b.ragged != 1:
        yield call(b.jagged(), b.dense((b.shape[1],)))
    if b.plain:
        yield call(b.jagged(), b.dense((sum(b.lengths),))).raises()


def same_values(b: Batch) -> Iterator[Sample]:
    """`equal` and its kin: the storage does not count, and one differing element does."""
    x, other = b.jagged(), b.other()
    twin = Ragged(x.rows.clone(), x.lengths, x.dim, other.storage)
    yield call(x, twin).using(real_elements).labelled("equal")
    if any(b.lengths):
        changed = x.rows.clone()
        changed.view(-1)[-1] += 1
        yield call(x, Ragged(changed, x.lengths, x.dim)).using(real_elements).labelled("unequal")


def equal(b: Batch) -> Iterator[Sample]:
    yield from same_values(b)
    if b.plain:
        x = b.jagged()
        yield call(x, Ragged(x.rows, b.mismatched().lengths)).gives(lambda x, y: False)


def passes_assert_close(actual: Any, expected: Any) -> bool:
    try:
        torch.testing.assert_close(actual, expected)
    except AssertionError:
        return False
    return True


def strides_survive(x: Any) -> Any:
    """A view that is only legal if the op kept the memory order of its transposed input."""
    return torch.nan_to_num(x.transpose(1, 2)).transpose(1, 2).view(x.size(0), -1, 12)


def swapped(name: str) -> Any:
    """A method whose `self` is the function's second argument."""
    return lambda first, self, *args: getattr(self, name)(first, *args)


def op(names: str, generate: Generator | None = None, **fields: Any) -> Op:
    defaults = {"dtypes": EVERY_DTYPE, "layouts": WITH_PAIRS, "requires_out": True}
    return Op(names, generate or unary(), **{**defaults, **fields})


def table(text: str, generate: Generator | None = None, **fields: Any) -> list[Op]:
    """One entry for each comma-separated group of names."""
    return [op(names.strip(), generate, **fields) for names in text.split(",")]


UNARY = [
    *table(
        """abs absolute __abs__, neg negative __neg__, positive __pos__, sign, sgn, angle, square,
        ceil, floor, trunc fix, frac, exp, exp2 special_exp2, expm1 special_expm1, sin, cos,
        tan, sinh, cosh, tanh, atan arctan, asinh arcsinh, sinc special_sinc, deg2rad, rad2deg,
        sigmoid special_expit, erf special_erf, erfc special_erfc, i0 special_i0,
        conj_physical _conj_physical,
        special_erfcx, special_i0e, special_i1, special_i1e, special_ndtr, special_log_ndtr"""
    ),
    *table(
        """sqrt, rsqrt, reciprocal, log, log2, log10, log1p special_log1p, special_entr,
        lgamma special_gammaln, digamma special_digamma special_psi""",
        domain=POSITIVE,
    ),
    *table("asin arcsin, acos arccos, atanh arctanh, erfinv special_erfinv", domain=UNIT),
    *table(
        """special_airy_ai, special_bessel_j0, special_bessel_j1, special_bessel_y0,
        special_bessel_y1, special_modified_bessel_i0, special_modified_bessel_i1,
        special_modified_bessel_k0, special_modified_bessel_k1, special_scaled_modified_bessel_k0,
        special_scaled_modified_bessel_k1, special_spherical_bessel_j0""",
        domain=POSITIVE,
        differentiable=False,
    ),
    *table(
        "isnan, isinf, isfinite, isposinf, isneginf, isreal, signbit, logical_not",
        non_finite,
        differentiable=False,
    ),
    op("acosh arccosh", domain=ABOVE_ONE),
    op("special_ndtri", domain=PROBABILITY),
    op("logit special_logit", options({"eps": 0.2}), domain=PROBABILITY),
    op("round special_round", options({"decimals": 1})),
    op("mvlgamma special_multigammaln", unary(2), domain=ABOVE_ONE),
    op(
        "polygamma special_polygamma",
        lambda b: [call(1, b.jagged())],
        domain=POSITIVE,
        extra={name: swapped(name) for name in ("polygamma", "polygamma_")},
    ),
    op("bitwise_not __invert__", dtypes=INTEGERS, differentiable=False),
    op("frexp", dtypes=FLOATS),
    op("nan_to_num", lambda b: [*non_finite(b), call(b.jagged(), 1.0, 2.0, -2.0)]),
    op(
        "",
        lambda b: [call(b.jagged((B, J, 2, 6)))],
        title="nan_to_num keeps strides",
        call=strides_survive,
        layouts=NONEMPTY[:1],
    ),
    *table("real, conj, resolve_conj, resolve_neg", dtypes=COMPLEX, layouts=STANDARD),
    op("imag", dtypes=COMPLEX, layouts=STANDARD),
]

ACTIVATIONS = [
    *table("logsigmoid log_sigmoid, softsign, tanhshrink", dtypes=FLOATS, requires_out=False),
    *table("relu, relu6, selu, silu, mish, hardswish, hardsigmoid", requires_out=False),
    op("gelu", options({"approximate": "tanh"}), dtypes=FLOATS),
    *table("elu, celu", options({"alpha": 0.5}), dtypes=FLOATS),
    op("leaky_relu", options({"negative_slope": 0.2}), dtypes=FLOATS),
    op("hardtanh", options({"min_val": -0.5, "max_val": 1.5}), dtypes=FLOATS),
    op("softplus", options({"beta": 2, "threshold": 1}), dtypes=FLOATS),
    *table("hardshrink, softshrink", options({"lambd": 1.0}), dtypes=FLOATS),
    op("threshold", unary(0.5, -3.0), dtypes=FLOATS),
    op("rrelu", options({"lower": 0.1, "upper": 0.5}), dtypes=WIDE_FLOATS),
    op("prelu", prelu, dtypes=FLOATS, layouts=STANDARD),
    op(
        "",
        lambda b: [call(f, b.jagged()) for f in (F.relu, F.silu, F.elu, F.leaky_relu, F.hardswish)],
        title="activations with inplace=True",
        call=lambda activation, x: activation(x, inplace=True),
        mutates=True,
        dtypes=WIDE_FLOATS,
    ),
]

ROUNDING = ({"rounding_mode": "floor"}, {"rounding_mode": "trunc"})
BINARY = [
    op("add __add__", arithmetic({"alpha": 2})),
    op("sub subtract __sub__", arithmetic({"alpha": 2})),
    op("mul multiply __mul__", arithmetic()),
    op("div divide true_divide __truediv__ __div__", arithmetic(*ROUNDING), domain=POSITIVE),
    op("pow __pow__", arithmetic(), domain=POSITIVE),
    op("rsub", binary(scalars="r", choices=({"alpha": 2},))),
    op("floor_divide __floordiv__", binary(scalars="lr"), domain=POSITIVE, differentiable=False),
    op("remainder __mod__", binary(scalars="lr"), domain=POSITIVE),
    op("fmod", binary(scalars="r"), domain=POSITIVE),
    *table(
        "float_power, xlogy special_xlogy, special_xlog1py", binary(scalars="lr"), domain=POSITIVE
    ),
    op("copysign", binary(scalars="r")),
    *table("maximum, minimum, fmax, fmin, atan2 arctan2, hypot, logaddexp, logaddexp2", binary()),
    op("ldexp", binary(), dtypes=FLOATS),
    *table("clamp_min, clamp_max", binary(scalars="r")),
    op("max", binary(), title="max of two", note="`torch.max(x, y)`"),
    op("min", binary(), title="min of two", note="`torch.min(x, y)`"),
    *table("complex, polar", binary(), dtypes=WIDE_FLOATS, layouts=STANDARD),
    *table("heaviside, nextafter", binary(), differentiable=False),
    *table(
        "igamma special_gammainc, igammac special_gammaincc",
        binary(),
        domain=POSITIVE,
        differentiable=False,
    ),
    op("special_zeta", binary(scalars="lr"), domain=ABOVE_ONE, differentiable=False),
    *(
        op(f"special_{kind}", binary(scalars="lr"), domain=(0, 4), differentiable=False)
        for kind in (
            *(f"{s}chebyshev_polynomial_{letter}" for s in ("", "shifted_") for letter in "tuvw"),
            *("hermite_polynomial_h", "hermite_polynomial_he"),
            *("laguerre_polynomial_l", "legendre_polynomial_p"),
        )
    ),
    *table("gcd, lcm", binary(), dtypes=INTEGERS, differentiable=False),
    *table(
        """bitwise_and __and__, bitwise_or __or__, bitwise_xor __xor__,
        bitwise_left_shift __lshift__, bitwise_right_shift __rshift__""",
        binary(scalars="lr"),
        dtypes=INTEGERS,
        domain=(0, 6),
        differentiable=False,
    ),
]

SMALL_INTEGERS_FIRST = (torch.int64, *(d for d in EVERY_DTYPE if d != torch.int64))
COMPARISONS = [
    *table(
        """eq __eq__, ne not_equal __ne__, lt less __lt__, le less_equal __le__,
        gt greater __gt__, ge greater_equal __ge__""",
        binary(scalars="r"),
        dtypes=SMALL_INTEGERS_FIRST,
        differentiable=False,
    ),
    *table(
        "logical_and, logical_or, logical_xor",
        binary(),
        dtypes=(torch.bool, torch.int64, torch.float32),
        differentiable=False,
    ),
    op("isclose", binary(choices=({"atol": 1.0},)), differentiable=False),
    op("isin", isin, dtypes=(torch.int64, torch.int32), differentiable=False),
    op(
        "bucketize",
        lambda b: [call(b.jagged(), torch.tensor([-1.0, 0.0, 1.5]), right=b.plain)],
        layouts=STANDARD,
        differentiable=False,
    ),
    Op("equal", equal, dtypes=(*WIDE_FLOATS, torch.int64), differentiable=False),
    Op("allclose", same_values, dtypes=WIDE_FLOATS, differentiable=False),
    Op(
        "",
        same_values,
        title="torch.testing.assert_close",
        call=passes_assert_close,
        dtypes=WIDE_FLOATS,
        differentiable=False,
    ),
]

SELECTION = [
    op("where", where, extra={"where": swapped("where")}),
    op("masked_fill", masked_fill),
    op("clamp clip", clamp),
    op("lerp", lerp),
    op("addcmul", ternary(value=2), dtypes=(*WIDE_FLOATS, torch.int64)),
    op("addcdiv", ternary(value=2), dtypes=WIDE_FLOATS, domain=POSITIVE),
]

# Autograd calls these when a jagged tensor itself has a history, as under a custom Function.
DERIVATIVES = {
    **dict.fromkeys(["gelu", "hardsigmoid", "hardswish", "logit", "mish", "sigmoid"], ()),
    **dict.fromkeys(["silu", "tanh"], ()),
    **dict.fromkeys(["hardshrink", "softshrink", "threshold"], (0.5,)),
    **{"hardtanh": (-1, 1), "leaky_relu": (0.1, False), "softplus": (1, 20)},
}


def derivative(name: str, operands: Any) -> Op:
    return op(
        f"{name}_backward",
        lambda b: [call(*operands(b))],
        layouts=NONEMPTY[2:5],
        differentiable=False,
    )


BACKWARD_OPS = [
    *(
        derivative(name, lambda b, args=args: (b.jagged(), b.other(), *args))
        for name, args in DERIVATIVES.items()
    ),
    derivative("elu", lambda b: (b.jagged(), 1, 1, 1, False, b.other())),
    derivative("native_dropout", lambda b: (b.jagged(), b.mask(), 2.0)),
]

OPS = [*UNARY, *ACTIVATIONS, *BINARY, *COMPARISONS, *SELECTION, *BACKWARD_OPS]
