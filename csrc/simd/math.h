// Elementary functions on vectors of float and double, good to about two units in the last place.
#pragma once

#include "simd/simd.h"

namespace njt::NJT_ISA {

template <class T>
struct ExpConstants;

// ln 2 is split so that a whole number times its high part is exact. The series holds the
// coefficients of (e^r - 1 - r) / r^2 on |r| <= ln(2) / 2, highest power first.
template <>
struct ExpConstants<float> {
  static constexpr int kMantissaBits = 23, kExponentBias = 127;
  static constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  static constexpr float kSeries[] = {1.38146130e-3f, 8.36871006e-3f, 4.16683890e-2f,
                                      1.66665211e-1f, 4.99999940e-1f};
};
template <>
struct ExpConstants<double> {
  static constexpr int kMantissaBits = 52, kExponentBias = 1023;
  static constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
  static constexpr double kSeries[] = {1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800,
                                       1. / 362880,     1. / 40320,     1. / 5040,     1. / 720,
                                       1. / 120,        1. / 24,        1. / 6,        1. / 2};
};

// e^x as 2^n * (1 + r * slope), where x = n ln 2 + r.
template <class V>
struct ExpParts {
  using T = Lane<V>;
  using Constants = ExpConstants<T>;
  static constexpr T kLn2 = 0.6931471805599453;
  // Adding this rounds to a whole number, and leaves it, biased, in the lowest bits.
  static constexpr T kRounder =
      T(1.5) * (int64_t{1} << Constants::kMantissaBits) + Constants::kExponentBias;

  V n, r, slope, biased_n;

  NJT_INLINE explicit ExpParts(V x) {
    biased_n = x * (1 / kLn2) + kRounder;
    n = biased_n - kRounder;
    r = x - n * Constants::kLn2High - n * Constants::kLn2Low;
    constexpr int kTerms = sizeof(Constants::kSeries) / sizeof(T);
    slope = broadcast(Constants::kSeries[0]);
    NJT_UNROLL for (int i = 1; i < kTerms; ++i) slope = slope * r + Constants::kSeries[i];
    slope = slope * r + 1;
  }

  // 2^n, given n + kRounder. The lowest exponent gives exactly 0.
  NJT_INLINE static V power_of_two(V biased) {
    return bit_cast<V>(bit_cast<Vec<std::make_unsigned_t<IntLike<T>>>>(biased)
                       << Constants::kMantissaBits);
  }
};

// e^x for a softmax, whose arguments stay far below overflow. NaN stays NaN; -inf, and all
// that would be subnormal by a margin, gives exactly 0.
template <class V>
NJT_INLINE V exp_nonpositive(V x) {
  using Parts = ExpParts<V>;
  const Parts parts(max_or_second(broadcast(-Parts::Constants::kExponentBias * Parts::kLn2), x));
  return (parts.slope * parts.r + 1) * Parts::power_of_two(parts.biased_n);
}

// e^x for every x. NaN stays NaN, and -inf gives exactly 0.
template <class V>
NJT_INLINE V exp(V x) {
  using Parts = ExpParts<V>;
  using T = Lane<V>;
  const V limit = broadcast(T(1.5) * Parts::Constants::kExponentBias * Parts::kLn2);
  const Parts parts(min_or_second(limit, max_or_second(-limit, x)));
  // 2^n may be out of range where the result is not, so it is applied in two halves.
  const V half = parts.n * T(0.5) + Parts::kRounder;
  const V rest = parts.biased_n - (half - Parts::kRounder);
  return (parts.slope * parts.r + 1) * Parts::power_of_two(half) * Parts::power_of_two(rest);
}

template <class V>
NJT_INLINE V tanh(V x) {
  using Parts = ExpParts<V>;
  const V magnitude = x < 0 ? -x : x;
  const Parts parts(max_or_second(broadcast(Lane<V>(-80)), -2 * magnitude));
  // e^y - 1, in a form that keeps its precision near 0.
  const V power = Parts::power_of_two(parts.biased_n);
  const V expm1 = power * (parts.slope * parts.r) + (power - 1);
  const V result = expm1 / (expm1 + 2);
  return x < 0 ? result : -result;
}

// The logarithm of a softmax's total. Zero gives a finite number, and NaN stays NaN.
template <class V>
NJT_INLINE V log_at_least_one(V x) {
  using T = Lane<V>;
  using Bits = Vec<IntLike<T>>;
  // x = 2^n * m with m within a factor of sqrt(2) of 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
  constexpr int kShift = ExpConstants<T>::kMantissaBits;
  const V safe = max_or_second(x, broadcast(T(1)));
  const Bits n = (bit_cast<Bits>(safe) - bit_cast<IntLike<T>>(T(0.7071067811865476))) >> kShift;
  const V m = bit_cast<V>(bit_cast<Bits>(safe) - (n << kShift));
  const V s = (m - 1) / (m + 1);
  V series{};
  NJT_UNROLL for (int odd = sizeof(T) == 8 ? 21 : 9; odd > 0; odd -= 2) {
    series = series * (s * s) + T(2) / odd;
  }
  return x == x ? __builtin_convertvector(n, V) * ExpParts<V>::kLn2 + series * s : x;
}

NJT_INLINE float log(float x) { return __builtin_logf(x); }
NJT_INLINE double log(double x) { return __builtin_log(x); }

}  // namespace njt::NJT_ISA
