"""Ops that treat each element alone, after broadcasting."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from opinfo.batches import MISMATCH, NONEMPTY, STANDARD, WITH_PAIRS, Batch
from opinfo.common.calls import given
from opinfo.common.pointwise import binary, derivative, options, pointwise_op, pointwise_ops
from opinfo.entry import COMPLEX, EVERY_DTYPE, FLOATS, INTEGERS, WIDE_FLOATS, Generator, Op, Skip
from opinfo.operands import B, J, Ragged
from opinfo.references import real_elements
from opinfo.sample import Sample, call

POSITIVE, UNIT, PROBABILITY, ABOVE_ONE = (0.2, 4), (-0.9, 0.9), (0.05, 0.95), (1.1, 4)
ROUNDING = ({"rounding_mode": "floor"}, {"rounding_mode": "trunc"})
SMALL_INTEGERS_FIRST = (torch.int64, *(d for d in EVERY_DTYPE if d != torch.int64))


def with_specials(values: torch.Tensor) -> torch.Tensor:
    if values.is_floating_point():
        flat = values.view(-1)
        flat[0::5], flat[1::7], flat[2::11] = torch.nan, torch.inf, -torch.inf
    return values


def non_finite(b: Batch) -> list[Sample]:
    return [call(b.jagged() if b.pairs else b.jagged(edit=with_specials))]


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


def fill(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), 1)
    yield call(b.jagged(), b.dense(()))


def copy(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.other())
    yield call(b.jagged(), b.other(dtype=torch.int32))
    for shape in b.broadcast_shapes()[:2]:
        yield call(b.jagged(), b.dense(shape))
    if b.plain:
        yield call(b.jagged(), b.mismatched()).raises(MISMATCH)


PYTHON_CALLBACK = Skip("it calls Python on each element", modes=("compile", "inductor"))

OPS = [
    # Unary
    *pointwise_ops(
        """abs absolute __abs__, neg negative __neg__, positive __pos__, sign, sgn, angle, square,
        ceil, floor, trunc fix, frac, exp, exp2 special_exp2, expm1 special_expm1, sin, cos,
        tan, sinh, cosh, tanh, atan arctan, asinh arcsinh, sinc special_sinc, deg2rad, rad2deg,
        sigmoid special_expit, erf special_erf, erfc special_erfc, i0 special_i0,
        conj_physical _conj_physical,
        special_erfcx, special_i0e, special_i1, special_i1e, special_ndtr, special_log_ndtr"""
    ),
    *pointwise_ops(
        """sqrt, rsqrt, reciprocal, log, log2, log10, log1p special_log1p, special_entr,
        lgamma special_gammaln, digamma special_digamma special_psi""",
        domain=POSITIVE,
    ),
    *pointwise_ops("asin arcsin, acos arccos, atanh arctanh, erfinv special_erfinv", domain=UNIT),
    *pointwise_ops(
        """special_airy_ai, special_bessel_j0, special_bessel_j1, special_bessel_y0,
        special_bessel_y1, special_modified_bessel_i0, special_modified_bessel_i1,
        special_modified_bessel_k0, special_modified_bessel_k1, special_scaled_modified_bessel_k0,
        special_scaled_modified_bessel_k1, special_spherical_bessel_j0""",
        domain=POSITIVE,
        differentiable=False,
    ),
    *pointwise_ops(
        "isnan, isinf, isfinite, isposinf, isneginf, isreal, signbit, logical_not",
        non_finite,
        differentiable=False,
    ),
    pointwise_op("acosh arccosh", domain=ABOVE_ONE),
    pointwise_op("special_ndtri", domain=PROBABILITY),
    pointwise_op("logit special_logit", options({"eps": 0.2}), domain=PROBABILITY),
    pointwise_op("round special_round", options({"decimals": 1})),
    pointwise_op("mvlgamma special_multigammaln", given(2), domain=ABOVE_ONE),
    pointwise_op(
        "polygamma special_polygamma",
        lambda b: [call(1, b.jagged())],
        domain=POSITIVE,
        extra={name: swapped(name) for name in ("polygamma", "polygamma_")},
    ),
    pointwise_op("bitwise_not __invert__", dtypes=INTEGERS, differentiable=False),
    pointwise_op("frexp", dtypes=FLOATS),
    pointwise_op("nan_to_num", lambda b: [*non_finite(b), call(b.jagged(), 1.0, 2.0, -2.0)]),
    pointwise_op(
        "",
        lambda b: [call(b.jagged((B, J, 2, 6)))],
        title="nan_to_num keeps strides",
        call=strides_survive,
        layouts=NONEMPTY[:1],
    ),
    *pointwise_ops("resolve_conj, resolve_neg", dtypes=COMPLEX, layouts=STANDARD),
    # Binary
    pointwise_op("add __add__", arithmetic({"alpha": 2})),
    pointwise_op("sub subtract __sub__", arithmetic({"alpha": 2})),
    pointwise_op("mul multiply __mul__", arithmetic()),
    pointwise_op(
        "div divide true_divide __truediv__ __div__", arithmetic(*ROUNDING), domain=POSITIVE
    ),
    pointwise_op("pow __pow__", arithmetic(), domain=POSITIVE),
    pointwise_op("rsub", binary(scalars="r", choices=({"alpha": 2},))),
    pointwise_op(
        "floor_divide __floordiv__", binary(scalars="lr"), domain=POSITIVE, differentiable=False
    ),
    pointwise_op("remainder __mod__", binary(scalars="lr"), domain=POSITIVE),
    pointwise_op("fmod", binary(scalars="r"), domain=POSITIVE),
    *pointwise_ops(
        "float_power, xlogy special_xlogy, special_xlog1py", binary(scalars="lr"), domain=POSITIVE
    ),
    pointwise_op("copysign", binary(scalars="r")),
    *pointwise_ops(
        "maximum, minimum, fmax, fmin, atan2 arctan2, hypot, logaddexp, logaddexp2", binary()
    ),
    pointwise_op("ldexp", binary(), dtypes=FLOATS),
    *pointwise_ops("clamp_min, clamp_max", binary(scalars="r")),
    *pointwise_ops("complex, polar", binary(), dtypes=WIDE_FLOATS, layouts=STANDARD),
    *pointwise_ops("heaviside, nextafter", binary(), differentiable=False),
    *pointwise_ops(
        "igamma special_gammainc, igammac special_gammaincc",
        binary(),
        domain=POSITIVE,
        differentiable=False,
    ),
    pointwise_op("special_zeta", binary(scalars="lr"), domain=ABOVE_ONE, differentiable=False),
    *(
        pointwise_op(f"special_{kind}", binary(scalars="lr"), domain=(0, 4), differentiable=False)
        for kind in (
            *(f"{s}chebyshev_polynomial_{letter}" for s in ("", "shifted_") for letter in "tuvw"),
            *("hermite_polynomial_h", "hermite_polynomial_he"),
            *("laguerre_polynomial_l", "legendre_polynomial_p"),
        )
    ),
    *pointwise_ops("gcd, lcm", binary(), dtypes=INTEGERS, differentiable=False),
    *pointwise_ops(
        """bitwise_and __and__, bitwise_or __or__, bitwise_xor __xor__,
        bitwise_left_shift __lshift__, bitwise_right_shift __rshift__""",
        binary(scalars="lr"),
        dtypes=INTEGERS,
        domain=(0, 6),
        differentiable=False,
    ),
    # Comparisons
    *pointwise_ops(
        """eq __eq__, ne not_equal __ne__, lt less __lt__, le less_equal __le__,
        gt greater __gt__, ge greater_equal __ge__""",
        binary(scalars="r"),
        dtypes=SMALL_INTEGERS_FIRST,
        differentiable=False,
    ),
    *pointwise_ops(
        "logical_and, logical_or, logical_xor",
        binary(),
        dtypes=(torch.bool, torch.int64, torch.float32),
        differentiable=False,
    ),
    pointwise_op("isclose", binary(choices=({"atol": 1.0},)), differentiable=False),
    pointwise_op("isin", isin, dtypes=(torch.int64, torch.int32), differentiable=False),
    pointwise_op(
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
    # Selection and blending
    pointwise_op("where", where, extra={"where": swapped("where")}),
    pointwise_op("masked_fill", masked_fill),
    pointwise_op("clamp clip", clamp),
    pointwise_op("lerp", lerp),
    pointwise_op("addcmul", ternary(value=2), dtypes=(*WIDE_FLOATS, torch.int64)),
    pointwise_op("addcdiv", ternary(value=2), dtypes=WIDE_FLOATS, domain=POSITIVE),
    # Backward ops
    *(derivative(name, lambda b: (b.jagged(), b.other())) for name in ("logit", "sigmoid", "tanh")),
    # Fills and copies
    Op("fill", fill, layouts=WITH_PAIRS),
    Op("apply_", given(abs), layouts=WITH_PAIRS, differentiable=False, marks=[PYTHON_CALLBACK]),
    Op("zero_", given(), layouts=WITH_PAIRS),
    Op("copy_ copy", copy, layouts=WITH_PAIRS),
]
