// Sums and extrema of each sequence. segments/strips.h explains the form of these ops.
#include "runtime/errors.h"
#include "segments/segments.h"
#include "segments/strips.h"

namespace njt::NJT_ISA {
namespace {

template <class Stored>
struct Sum {
  using T = Number<Stored>;
  using Summary = Vec<T>;
  static constexpr Kind kKind = Kind::kReduction;
  Matrix<Stored> values, out;
  bool mean;

  template <class Strip>
  NJT_OUTER auto summarize(const Strip& strip) const {
    return sum<T>(strip, [&](int, auto at) NJT_INLINE_LAMBDA { return at.stream(values); });
  }
  static Summary merge(Summary earlier, Summary later) { return earlier + later; }
  template <class Strip, class Summaries>
  NJT_OUTER void finish(const Strip& strip, Summaries sums) const {
    NJT_FOR_SLOTS(slot, Strip) {
      if constexpr (!std::is_integral_v<T>) {
        if (mean) sums[slot] /= static_cast<T>(strip.length);
      }
      strip.store_own(out, slot, sums[slot]);
    }
  }
};

template <class V>
NJT_INLINE Vec<IntLike<Lane<V>>> is_nan(V vector) {
  if constexpr (std::is_integral_v<Lane<V>>) {
    return V{};
  } else {
    return vector != vector;
  }
}

// Lets one kernel find either extremum: the smallest is the largest in the reversed order.
template <class T>
struct Order {
  using Bits = IntLike<T>;
  static constexpr Bits kSignBit = static_cast<Bits>(uint64_t{1} << (8 * sizeof(T) - 1));
  Bits mask;

  explicit Order(bool largest) : mask(largest ? 0 : std::is_integral_v<T> ? -1 : kSignBit) {}
  // Is its own inverse.
  NJT_INLINE Vec<T> operator()(Vec<T> vector) const {
    return bit_cast<Vec<T>>(bit_cast<Vec<Bits>>(vector) ^ mask);
  }
  template <class Strip, class Stored>
  NJT_OUTER auto best(const Strip& strip, Matrix<Stored> values) const {
    T lowest = kSignBit;
    if constexpr (!std::is_integral_v<T>) lowest = -kInfinity<T>;
    return fold(
        strip, lowest, [](Vec<T> a, Vec<T> b) NJT_INLINE_LAMBDA { return maximum(b, a); },
        [&](int, auto at) NJT_INLINE_LAMBDA { return (*this)(at.stream(values)); });
  }
};

template <class Stored>
struct Extremum {
  using T = Number<Stored>;
  using Summary = Vec<T>;
  static constexpr Kind kKind = Kind::kReduction;
  Matrix<Stored> values, out;
  Order<T> order;

  template <class Strip>
  NJT_OUTER auto summarize(const Strip& strip) const {
    return order.best(strip, values);
  }
  static Summary merge(Summary earlier, Summary later) { return maximum(earlier, later); }
  template <class Strip, class Summaries>
  NJT_OUTER void finish(const Strip& strip, const Summaries& best) const {
    NJT_FOR_SLOTS(slot, Strip) strip.store_own(out, slot, order(best[slot]));
  }
};

// Finds the extremum, then the first row that equals it or is NaN.
template <class Stored>
struct ArgExtremum {
  using T = Number<Stored>;
  using Position = IntLike<T>;
  struct Summary {
    Vec<T> best;
    Vec<Position> position;
  };
  static constexpr Kind kKind = Kind::kReduction;
  static constexpr Position kNowhere = ~Order<T>::kSignBit;
  Matrix<Stored> values;
  Matrix<int64_t> out;
  Order<T> order;

  template <class Strip>
  NJT_OUTER auto summarize(const Strip& strip) const {
    const auto best = order.best(strip, values);
    const auto first = fold(
        strip, kNowhere, [](auto a, auto b) NJT_INLINE_LAMBDA { return min_or_second(a, b); },
        [&](int slot, auto at) NJT_INLINE_LAMBDA {
          const Vec<T> value = order(at.load(values));
          const Vec<Position> here = strip.positions(at);
          return is_nan(value) ? here : value == best[slot] ? here : broadcast(kNowhere);
        });
    Slots<Summary, Strip::kSlots> summaries;
    NJT_FOR_SLOTS(slot, Strip) summaries[slot] = {best[slot], first[slot]};
    return summaries;
  }
  static Summary merge(Summary earlier, Summary later) {
    const auto stays = (earlier.best >= later.best) | is_nan(earlier.best);
    return {stays ? earlier.best : later.best, stays ? earlier.position : later.position};
  }
  template <class Strip, class Summaries>
  NJT_OUTER void finish(const Strip& strip, const Summaries& summaries) const {
    NJT_FOR_SLOTS(slot, Strip) {
      const Vec<Position> positions = strip.length ? summaries[slot].position : Vec<Position>{};
      int64_t* to = out.at(strip.sequence, strip.column + slot * kLanes<T>);
      const int64_t lanes = slot + 1 < Strip::kSlots ? kLanes<T> : strip.lanes;
      for (int64_t lane = 0; lane < lanes; ++lane) to[lane] = positions[lane];
    }
  }
};

// Shares each sequence's gradient among the rows that equal its result.
template <class Stored>
struct ExtremumBackward {
  using T = Number<Stored>;
  using Summary = Vec<T>;  // The number of such rows.
  static constexpr Kind kKind = Kind::kRowwise;
  Matrix<Stored> grad, values, result, out;

  template <class Strip>
  NJT_INLINE auto ties(const Strip& strip) const {
    Slots<Vec<T>, Strip::kSlots> best;
    NJT_FOR_SLOTS(slot, Strip) best[slot] = strip.load_own(result, slot);
    return [best, this](int slot, auto at) NJT_INLINE_LAMBDA {
      return at.stream(values) == best[slot] ? broadcast(T{1}) : Vec<T>{};
    };
  }
  template <class Strip>
  NJT_OUTER auto summarize(const Strip& strip) const {
    return sum<T>(strip, ties(strip));
  }
  static Summary merge(Summary earlier, Summary later) { return earlier + later; }
  template <class Strip, class Summaries>
  NJT_OUTER void finish(const Strip& strip, const Summaries& counts) const {
    Summaries shares;
    NJT_FOR_SLOTS(slot, Strip) shares[slot] = strip.load_own(grad, slot) / counts[slot];
    const auto is_tie = ties(strip);
    // Multiplying, as dense does, gives a NaN result a NaN gradient.
    walk(strip, [&](int slot, auto at)
                    NJT_INLINE_LAMBDA { at.store(out, shares[slot] * is_tie(slot, at)); });
  }
};

}  // namespace

void segment_sum(const Plan& plan, const Array& values, const Array& out, bool mean) {
  require(!mean || values.dtype != DType::kInt64, "the mean is not defined for integers");
  // Unsigned, so that overflow wraps.
  with_number_type<uint64_t>(values.dtype, [&](auto stored) {
    using M = Matrix<decltype(stored)>;
    run_strips(Sum<decltype(stored)>{M(values), M(out), mean}, plan, has_no_gaps(values));
  });
}

void segment_extremum(const Plan& plan, const Array& values, const Array& out, bool largest) {
  with_number_type<int64_t>(values.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using M = Matrix<Stored>;
    const Order<Number<Stored>> order(largest);
    run_strips(Extremum<Stored>{M(values), M(out), order}, plan, has_no_gaps(values));
  });
}

void segment_arg_extremum(const Plan& plan, const Array& values, const Array& out, bool largest) {
  require(plan.sequences.longest <= 1 << 30, "segment_argreduce: a sequence is too long");
  with_number_type<int64_t>(values.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    const Order<Number<Stored>> order(largest);
    run_strips(ArgExtremum<Stored>{Matrix<Stored>(values), Matrix<int64_t>(out), order}, plan,
               has_no_gaps(values));
  });
}

void segment_extremum_backward(const Plan& plan, const Array& grad, const Array& values,
                               const Array& result, const Array& out) {
  with_floating_type(values.dtype, [&](auto stored) {
    using M = Matrix<decltype(stored)>;
    run_strips(ExtremumBackward<decltype(stored)>{M(grad), M(values), M(result), M(out)}, plan,
               has_no_gaps(values) && has_no_gaps(out));
  });
}

}  // namespace njt::NJT_ISA
