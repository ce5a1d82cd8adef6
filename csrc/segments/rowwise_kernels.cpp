// Softmax and cumsum along each sequence. segments/strips.h explains the form of these ops.
#include "segments/segments.h"
#include "segments/strips.h"
#include "simd/math.h"

namespace njt::NJT_ISA {
namespace {

// The logarithm of a softmax's sum, which is at least 1, or NaN.
template <class V>
NJT_INLINE V log_of_sum(V x) {
  using T = Lane<V>;
  using Bits = Vec<std::make_unsigned_t<IntLike<T>>>;
  constexpr int kMantissaBits = ExpConstants<T>::kMantissaBits, kTerms = sizeof(T) == 4 ? 5 : 11;
  // x = 2^n * m, where m lies within a factor of sqrt(2) of 1.
  const Bits n = (bit_cast<Bits>(x) - bit_cast<Lane<Bits>>(T(0.7071067811865476))) >> kMantissaBits;
  const V m = bit_cast<V>(bit_cast<Bits>(x) - (n << kMantissaBits));
  // ln m = 2 (s + s^3 / 3 + s^5 / 5 + ...).
  const V s = (m - 1) / (m + 1);
  V series{};
  NJT_UNROLL for (int i = kTerms - 1; i >= 0; --i) series = series * (s * s) + T(2) / (2 * i + 1);
  const V whole = __builtin_convertvector(bit_cast<Vec<IntLike<T>>>(n), V);
  return x != x ? x : whole * ExpParts<V>::kLn2 + s * series;
}

template <class Stored>
struct Softmax {
  using T = Number<Stored>;
  struct Summary {
    Vec<T> largest, sum;  // The sum of e^(x - largest).
  };
  static constexpr Kind kKind = Kind::kRowwise;
  Matrix<Stored> values, out;
  bool log;

  // A piece that is all -inf must add nothing to its sequence's sum, rather than NaN.
  NJT_INLINE static Vec<T> shift(Vec<T> largest) {
    return largest == -kInfinity<T> ? Vec<T>{} : largest;
  }
  // Whether `out` can hold the exponentials meanwhile, exactly, which saves taking them twice.
  // Rows narrower than a vector would stall on reading what was just written.
  template <class Strip>
  NJT_INLINE bool keeps_weights(const Strip& strip) const {
    return std::is_same_v<Stored, T> && Strip::kSlots > 1 && !log && strip.is_whole();
  }
  template <class Strip>
  NJT_OUTER auto summarize(const Strip& given) const {
    const Strip strip = given.fetching(values);
    // This maximum may miss a NaN, but the sum does not.
    const auto largest = fold(
        strip, -kInfinity<T>, [](auto a, auto b) NJT_INLINE_LAMBDA { return max_or_second(b, a); },
        [&](int, auto at) NJT_INLINE_LAMBDA { return at.stream(values); });
    auto shifts = largest;
    NJT_FOR_SLOTS(slot, Strip) shifts[slot] = shift(largest[slot]);
    const auto sums = sum<T>(strip, [&](int slot, auto at) NJT_INLINE_LAMBDA {
      const Vec<T> weights = exp_nonpositive(at.or_else(at.load(values) - shifts[slot], 0));
      strip.fetch_later_rows(values, at);
      if (keeps_weights(strip)) at.store(out, weights);
      return weights;
    });
    Slots<Summary, Strip::kSlots> summaries;
    NJT_FOR_SLOTS(slot, Strip) summaries[slot] = {largest[slot], sums[slot]};
    return summaries;
  }
  static Summary merge(Summary earlier, Summary later) {
    const Vec<T> largest = max_or_second(earlier.largest, later.largest);
    return {largest, earlier.sum * exp_nonpositive(earlier.largest - shift(largest)) +
                         later.sum * exp_nonpositive(later.largest - shift(largest))};
  }
  template <class Strip, class Summaries>
  NJT_OUTER void finish(const Strip& given, const Summaries& summaries) const {
    const Strip strip = given.fetching(values);
    Slots<Vec<T>, Strip::kSlots> scales;
    const auto shifted = [&](int slot, auto at) NJT_INLINE_LAMBDA {
      return at.or_else(at.load(values) - summaries[slot].largest, 0);
    };
    if (log) {
      NJT_FOR_SLOTS(slot, Strip) scales[slot] = log_of_sum(summaries[slot].sum);
      walk(strip, [&](int slot, auto at)
                      NJT_INLINE_LAMBDA { at.store(out, shifted(slot, at) - scales[slot]); });
    } else {
      NJT_FOR_SLOTS(slot, Strip) scales[slot] = 1 / summaries[slot].sum;
      walk(strip, [&](int slot, auto at) NJT_INLINE_LAMBDA {
        const Vec<T> weights =
            keeps_weights(strip) ? at.load(out) : exp_nonpositive(shifted(slot, at));
        at.store(out, weights * scales[slot]);
      });
    }
  }
};

template <class Stored>
struct SoftmaxBackward {
  using T = Number<Stored>;
  using Summary = Vec<T>;
  static constexpr Kind kKind = Kind::kRowwise;
  Matrix<Stored> grad, result, out;
  bool log;

  template <class Strip>
  NJT_OUTER auto summarize(const Strip& strip) const {
    return sum<T>(strip, [&](int, auto at) NJT_INLINE_LAMBDA {
      return log ? at.stream(grad) : at.stream(grad) * at.stream(result);
    });
  }
  static Summary merge(Summary earlier, Summary later) { return earlier + later; }
  template <class Strip, class Summaries>
  NJT_OUTER void finish(const Strip& strip, const Summaries& sums) const {
    walk(strip, [&](int slot, auto at) NJT_INLINE_LAMBDA {
      const Vec<T> g = at.load(grad), y = at.load(result);
      at.store(out, log ? g - exp_nonpositive(y) * sums[slot] : y * (g - sums[slot]));
    });
  }
};

// A running sum for each lane of a Vec<T>. Floats run in double, as they do in dense.
template <class T>
struct RunningSum {
  Vec<T> sum;

  NJT_INLINE void add(Vec<T> terms) { sum += terms; }
  NJT_INLINE void add(RunningSum other) { sum += other.sum; }
  NJT_INLINE Vec<T> value() const { return sum; }
  NJT_INLINE Vec<T>& low_lanes() { return sum; }
};

template <>
struct RunningSum<float> {
  using Doubles = VectorOf<double, kLanes<float>>::type;
  struct Halves {
    Vec<double> low, high;
  } sum;

  NJT_INLINE void add(Vec<float> terms) {
    add(RunningSum{bit_cast<Halves>(__builtin_convertvector(terms, Doubles))});
  }
  NJT_INLINE void add(RunningSum other) {
    sum.low += other.sum.low;
    sum.high += other.sum.high;
  }
  NJT_INLINE Vec<float> value() const {
    return __builtin_convertvector(bit_cast<Doubles>(sum), Vec<float>);
  }
  NJT_INLINE Vec<double>& low_lanes() { return sum.low; }
};

template <class Stored>
struct Cumsum {
  using T = Number<Stored>;
  using Summary = RunningSum<T>;
  static constexpr Kind kKind = Kind::kScan;
  Matrix<Stored> values, out;
  bool reverse;

  // Adds the strip's rows to `sums`, and stores each step if `Writes`.
  template <bool Writes, class Strip, class Summaries>
  NJT_OUTER Summaries accumulate(const Strip& given, Summaries sums) const {
    const Strip strip = given.fetching(values);
    const int64_t first = reverse ? strip.end - 1 : strip.begin, step = reverse ? -1 : 1;
    const int64_t stop = first + step * strip.steps();
    if constexpr (std::is_arithmetic_v<Stored> && Strip::kSlots == 1) {
      if (strip.lanes == 1) {
        auto total = sums[0].low_lanes()[0];
        for (int64_t row = first; row != stop; row += step) {
          total += *values.at(row, strip.column);
          if (Writes) *out.at(row, strip.column) = total;
        }
        sums[0].low_lanes()[0] = total;
        return sums;
      }
    }
    for (int64_t row = first; row != stop; row += step) {
      NJT_FOR_SLOTS(slot, Strip) {
        strip.fetch_later_rows(values, strip.place(row, slot));
        sums[slot].add(strip.place(row, slot).stream(values));
        if (Writes) strip.place(row, slot).store(out, sums[slot].value());
      }
    }
    return sums;
  }
  template <class Strip>
  NJT_OUTER auto summarize(const Strip& strip) const {
    return accumulate<false>(strip, Slots<Summary, Strip::kSlots>{});
  }
  static Summary merge(Summary earlier, Summary later) {
    earlier.add(later);
    return earlier;
  }
  template <class Strip, class Summaries>
  NJT_OUTER void finish(const Strip& strip, const Summaries& before) const {
    accumulate<true>(strip, before);
  }
};

}  // namespace

void segment_softmax(const Plan& plan, const Array& values, const Array& out, bool log) {
  with_floating_type(values.dtype, [&](auto stored) {
    using M = Matrix<decltype(stored)>;
    run_strips(Softmax<decltype(stored)>{M(values), M(out), log}, plan,
               has_no_gaps(values) && has_no_gaps(out));
  });
}

void segment_softmax_backward(const Plan& plan, const Array& grad, const Array& result,
                              const Array& out, bool log) {
  with_floating_type(grad.dtype, [&](auto stored) {
    using M = Matrix<decltype(stored)>;
    run_strips(SoftmaxBackward<decltype(stored)>{M(grad), M(result), M(out), log}, plan,
               has_no_gaps(grad) && has_no_gaps(result) && has_no_gaps(out));
  });
}

void segment_cumsum(const Plan& plan, const Array& values, const Array& out, bool reverse) {
  // Unsigned, so that overflow wraps.
  with_number_type<uint64_t>(values.dtype, [&](auto stored) {
    using M = Matrix<decltype(stored)>;
    run_strips(Cumsum<decltype(stored)>{M(values), M(out), reverse}, plan,
               has_no_gaps(values) && has_no_gaps(out));
  });
}

}  // namespace njt::NJT_ISA
