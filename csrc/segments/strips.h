// The loop that all reductions, softmax and cumsum share.
//
// A strip is some columns of some rows of one sequence, few enough that one running result per
// vector (a "slot") stays in registers. An op says what to do with a strip:
//
//   Summary                                   what it must know about a column, such as its sum
//   summarize(strip) -> Slots<Summary>        reads the strip
//   merge(earlier, later) -> Summary          joins two pieces of a split sequence
//   finish(strip, summaries)                  writes the result
//
// and run_strips() cuts the batch into strips and deals them to threads.
#pragma once

#include "runtime/parallel.h"
#include "segments/plan.h"
#include "simd/partial.h"

namespace njt::NJT_ISA {

template <class Stored>
struct Matrix {
  Stored* data;
  int64_t stride;

  NJT_INLINE explicit Matrix(const Array& array)
      : data(static_cast<Stored*>(array.data)), stride(array.stride[0]) {}
  NJT_INLINE Stored* at(int64_t row, int64_t column) const { return data + row * stride + column; }
};

template <class Value, int Count>
struct Slots {
  Value values[Count];

  NJT_INLINE Value& operator[](int slot) { return values[slot]; }
  NJT_INLINE const Value& operator[](int slot) const { return values[slot]; }
};

#define NJT_FOR_SLOTS(slot, Strip) NJT_UNROLL for (int slot = 0; slot < Strip::kSlots; ++slot)

// Where one vector lies in every packed matrix. If `Partial`, it has only `lanes` real lanes.
template <bool Partial>
struct Place {
  int64_t row, column, lanes;
  int64_t ahead = 0;  // How many rows ahead to prefetch.

  template <class Stored>
  NJT_INLINE auto load(Matrix<Stored> from) const {
    if constexpr (Partial) {
      return load_first(from.at(row, column), lanes);
    } else {
      return NJT_ISA::load(from.at(row, column));
    }
  }
  // For a first reading. A strip jumps from row to row, which the processor does not foresee.
  template <class Stored>
  NJT_INLINE auto stream(Matrix<Stored> from) const {
    prefetch(from);
    return load(from);
  }
  template <class Stored>
  NJT_INLINE void prefetch(Matrix<Stored> matrix) const {
    if (ahead == 0) return;
    // As an integer, because the address may lie outside the buffer.
    const uintptr_t address = reinterpret_cast<uintptr_t>(matrix.at(row, column));
    __builtin_prefetch(reinterpret_cast<void*>(address + sizeof(Stored) * matrix.stride * ahead));
  }
  template <class Stored>
  NJT_INLINE void store(Matrix<Stored> to, Vec<Number<Stored>> vector) const {
    prefetch(to);
    if constexpr (Partial) {
      store_first(to.at(row, column), vector, lanes);
    } else {
      NJT_ISA::store(to.at(row, column), vector);
    }
  }
  // `vector`, with `fill` in the lanes that are not real.
  template <class V>
  NJT_INLINE V or_else(V vector, Lane<V> fill) const {
    return Partial ? (first_lanes<Lane<V>>(lanes) ? vector : broadcast(fill)) : vector;
  }
};

constexpr int64_t kAllSteps = -1;

// Rows [begin, end) of a sequence that has `length` rows from `start`.
struct Span {
  int64_t sequence, start, length, begin, end;

  NJT_INLINE bool is_whole() const { return end - begin == length; }
};

// Lanes are columns, and each step is one row. Lanes never meet.
template <class T, int Vectors, bool Partial>
struct ColumnStrip : Span {
  static constexpr int kSlots = Vectors;
  int64_t column, lanes;    // The real lanes of the last vector.
  bool is_fetched = false;  // By fetch_later_rows() on the sequences before.

  NJT_INLINE int64_t steps() const { return end - begin; }
  NJT_INLINE Place<Partial> place(int64_t row, int slot) const {
    return {row, column + slot * kLanes<T>, slot + 1 < kSlots ? kLanes<T> : lanes,
            is_fetched   ? 2
            : kSlots > 4 ? 8
                         : 16};
  }
  // Calls visit(slot, place) for each vector of the steps [from, to).
  template <class Visit>
  NJT_OUTER void walk(int64_t from, int64_t to, Visit visit) const {
    for (int64_t row = begin + from; row < (to == kAllSteps ? end : begin + to); ++row) {
      NJT_FOR_SLOTS(slot, ColumnStrip) visit(slot, place(row, slot));
    }
  }
  // Memory is fastest when it is read in order. So the strips of a short sequence of wide rows,
  // between them, ask for as many bytes as they read, in order and some way ahead.
  static constexpr int64_t kFetchDistance = 128 << 10;
  template <class Stored>
  NJT_INLINE ColumnStrip fetching(Matrix<Stored> matrix) const {
    ColumnStrip strip = *this;
    strip.is_fetched = kSlots > 4 && matrix.stride > kSlots * kLanes<T> &&
                       steps() * matrix.stride * int64_t{sizeof(Stored)} <= 2 * kFetchDistance;
    return strip;
  }
  template <class Stored>
  NJT_INLINE void fetch_later_rows(Matrix<Stored> matrix, Place<Partial> at) const {
    if (!is_fetched) return;
    const int64_t done =
        column * steps() + (at.row - begin) * kSlots * kLanes<T> + (at.column - column);
    const uintptr_t first = reinterpret_cast<uintptr_t>(matrix.at(begin, 0));
    __builtin_prefetch(reinterpret_cast<void*>(first + done * sizeof(Stored) + kFetchDistance), 0,
                       2);
  }
  // Each lane's position in its sequence.
  NJT_INLINE Vec<IntLike<T>> positions(Place<Partial> at) const {
    return broadcast(static_cast<IntLike<T>>(at.row - start));
  }
  // Gives each lane the combination of all the lanes that hold its column.
  template <class V, class Combine>
  NJT_INLINE V across_rows(V vector, Combine) const {
    return vector;
  }
  // These access a matrix that has one row for each sequence.
  NJT_INLINE Place<Partial> own_place(int slot) const {
    return {sequence, column + slot * kLanes<T>, place(begin, slot).lanes};
  }
  template <class Stored>
  NJT_INLINE Vec<T> load_own(Matrix<Stored> from, int slot) const {
    return own_place(slot).load(from);
  }
  template <class Stored>
  NJT_INLINE void store_own(Matrix<Stored> to, int slot, Vec<T> vector) const {
    own_place(slot).store(to, vector);
  }
};

// The same for contiguous rows so narrow that a vector holds several. The width is a power of two,
// so a lane always holds the same column.
template <class T>
struct FlatStrip : Span {
  static constexpr int kSlots = 1;
  static constexpr int64_t column = 0;
  int64_t lanes;  // The width.

  NJT_INLINE int64_t steps() const { return divide_up((end - begin) * lanes, kLanes<T>); }
  template <class Visit>
  NJT_OUTER void walk(int64_t from, int64_t to, Visit visit) const {
    const int64_t stop =
        to == kAllSteps ? end * lanes : smaller(end * lanes, begin * lanes + to * kLanes<T>);
    int64_t element = begin * lanes + from * kLanes<T>;
    for (; element + kLanes<T> < stop; element += kLanes<T>) visit(0, Place<false>{0, element, 0});
    visit(0, Place<true>{0, element, stop - element});
  }
  template <class Stored>
  NJT_INLINE FlatStrip fetching(Matrix<Stored>) const {
    return *this;
  }
  template <class Stored, bool Partial>
  NJT_INLINE void fetch_later_rows(Matrix<Stored>, Place<Partial>) const {}
  template <bool Partial>
  NJT_INLINE Vec<IntLike<T>> positions(Place<Partial> at) const {
    const int shift = __builtin_ctzll(lanes);
    return (lane_indices<IntLike<T>>() >> shift) +
           static_cast<IntLike<T>>((at.column >> shift) - start);
  }
  template <class V, class Combine>
  NJT_INLINE V across_rows(V vector, Combine combine) const {
    NJT_UNROLL for (int distance = kLanes<T> / 2; distance > 0; distance /= 2) {
      if (distance >= lanes) vector = combine(vector, exchange_lanes(vector, distance));
    }
    return vector;
  }
  template <class Stored>
  NJT_INLINE Vec<T> load_own(Matrix<Stored> from, int) const {
    using Bits = Vec<IntLike<T>>;
    const Bits once = bit_cast<Bits>(load_first(from.at(sequence, 0), lanes));
    return bit_cast<Vec<T>>(across_rows(once, [](Bits a, Bits b) { return a | b; }));
  }
  template <class Stored>
  NJT_INLINE void store_own(Matrix<Stored> to, int, Vec<T> vector) const {
    store_first(to.at(sequence, 0), vector, lanes);
  }
};

template <class Strip, class Visit>
NJT_OUTER void walk(const Strip& strip, Visit visit) {
  strip.walk(0, kAllSteps, visit);
}

// Each column's term(slot, place), combined in any order.
template <class T, class Strip, class Combine, class Term>
NJT_OUTER auto fold(const Strip& strip, T identity, Combine combine, Term term) {
  Slots<Vec<T>, Strip::kSlots> results;
  NJT_FOR_SLOTS(slot, Strip) results[slot] = broadcast(identity);
  walk(strip, [&](int slot, auto at) NJT_INLINE_LAMBDA {
    results[slot] = combine(results[slot], at.or_else(term(slot, at), identity));
  });
  NJT_FOR_SLOTS(slot, Strip) results[slot] = strip.across_rows(results[slot], combine);
  return results;
}

// Each column's sum of term(slot, place). Short runs are added plainly, and the rounding error of
// joining them is kept and added back, so the error does not grow with the length.
template <class T, class Strip, class Term>
NJT_OUTER auto sum(const Strip& strip, Term term) {
  constexpr int64_t kRun = 48;
  using Sums = Slots<Vec<T>, Strip::kSlots>;
  const auto add = [](Vec<T> a, Vec<T> b) NJT_INLINE_LAMBDA { return a + b; };
  if constexpr (std::is_integral_v<T>) {
    return fold(strip, T{0}, add, term);
  } else {
    const int64_t steps = strip.steps();
    // In a narrow strip, the bookkeeping below would cost as much as a short sum.
    if (Strip::kSlots == 1 && steps <= kRun) return fold(strip, T{0}, add, term);
    Sums sums{}, errors{};
    for (int64_t step = 0; step < steps; step += kRun) {
      Sums run{};
      strip.walk(step, smaller(step + kRun, steps), [&](int slot, auto at) NJT_INLINE_LAMBDA {
        run[slot] += at.or_else(term(slot, at), 0);
      });
      if (step == 0) {
        sums = run;
        continue;
      }
      NJT_FOR_SLOTS(slot, Strip) {
        const Vec<T> joined = sums[slot] + run[slot], taken = joined - sums[slot];
        errors[slot] += (sums[slot] - (joined - taken)) + (run[slot] - taken);
        sums[slot] = joined;
      }
    }
    NJT_FOR_SLOTS(slot, Strip) {
      // An infinite sum makes its error NaN.
      if (steps > kRun) sums[slot] += errors[slot] == errors[slot] ? errors[slot] : Vec<T>{};
      sums[slot] = strip.across_rows(sums[slot], add);
    }
    return sums;
  }
}

// What an op's finish() is told about its sequence, and where it writes.
enum class Kind {
  kReduction,  // Is told about all the rows, and writes one row.
  kRowwise,    // Is told about all the rows, and writes each.
  kScan,       // Is told about the rows that come before the strip, and writes each.
};

// Calls visit(strip) for the columns [from, to) of `span`.
template <class T, bool Flat, class Visit>
NJT_OUTER void for_each_strip(Span span, int64_t from, int64_t to, Visit visit) {
  if constexpr (Flat) {
    visit(FlatStrip<T>{span, to});
  } else {
    // Wider strips stream better, but each width is compiled for every op: keep this one rare.
    if constexpr (std::is_same_v<T, float> && kVectorBytes > 16) {
      for (; from + 8 * kLanes<T> <= to; from += 8 * kLanes<T>) {
        visit(ColumnStrip<T, 8, false>{span, from, kLanes<T>});
      }
    }
    for (; from + 4 * kLanes<T> <= to; from += 4 * kLanes<T>) {
      visit(ColumnStrip<T, 4, false>{span, from, kLanes<T>});
    }
    for (; from + kLanes<T> < to; from += 2 * kLanes<T>) {
      visit(ColumnStrip<T, 2, true>{span, from, smaller(kLanes<T>, to - from - kLanes<T>)});
    }
    if (from < to) visit(ColumnStrip<T, 1, true>{span, from, to - from});
  }
}

// The summaries of tasks [first, last), which lie `stride` apart. Halving keeps sums accurate.
template <class Op, class Summary>
NJT_NOINLINE Summary merge_pieces(const Summary* summaries, int64_t stride, int64_t first,
                                  int64_t last) {
  if (last - first <= 1) return first == last ? Summary{} : summaries[first * stride];
  const int64_t middle = (first + last) / 2;
  return Op::merge(merge_pieces<Op>(summaries, stride, first, middle),
                   merge_pieces<Op>(summaries, stride, middle, last));
}

// One task's columns [from, to). Whole sequences are done at once. A piece leaves its summaries
// in `table` on the first pass, and is finished on the second.
template <bool Flat, class Op>
NJT_FLATTEN void run_task(const Op op, const Plan& plan, int64_t index, int64_t from, int64_t to,
                          typename Op::Summary* table, bool second_pass) {
  using T = typename Op::T;
  const Task task = plan.tasks[index];
  const int64_t* offsets = plan.sequences.offsets;
  const int64_t stride = divide_up(plan.width, kLanes<T>);
  if (second_pass && Op::kKind == Kind::kReduction && index != task.first_piece) return;

  // Sequences of scalars are so cheap that they need a loop in which the width is a constant.
  if constexpr (Flat) {
    if (plan.width == 1 && !task.is_piece()) {
      for (int64_t sequence = task.first; sequence < task.last; ++sequence) {
        const int64_t start = offsets[sequence], stop = offsets[sequence + 1];
        const FlatStrip<T> strip{{sequence, start, stop - start, start, stop}, 1};
        op.finish(strip, op.summarize(strip));
      }
      return;
    }
  }

  for (int64_t sequence = task.first; sequence < task.last; ++sequence) {
    const int64_t start = offsets[sequence], stop = offsets[sequence + 1];
    const Span span{sequence, start, stop - start, larger(start, task.begin),
                    smaller(stop, task.end)};
    for_each_strip<T, Flat>(span, from, to, [&](auto strip) NJT_OUTER_LAMBDA {
      using Strip = decltype(strip);
      const int64_t vector = strip.column / kLanes<T>;
      Slots<typename Op::Summary, Strip::kSlots> summaries{};
      if (second_pass) {
        int64_t first = task.first_piece, last = task.last_piece;
        if constexpr (Op::kKind == Kind::kScan) op.reverse ? first = index + 1 : last = index;
        NJT_FOR_SLOTS(slot, Strip) {
          summaries[slot] = merge_pieces<Op>(table + vector + slot, stride, first, last);
        }
      } else if (task.is_piece() || Op::kKind != Kind::kScan) {
        summaries = op.summarize(strip);
      }
      if (task.is_piece() && !second_pass) {
        NJT_FOR_SLOTS(slot, Strip) table[index * stride + vector + slot] = summaries[slot];
      } else {
        op.finish(strip, summaries);
      }
    });
  }
}

// `contiguous` says that no packed matrix of the op has gaps between its rows.
template <class Op>
void run_strips(const Op& op, const Plan& plan, bool contiguous) {
  using Summary = typename Op::Summary;
  constexpr int64_t kCount = kLanes<typename Op::T>;
  auto run = run_task<false, Op>;
  if constexpr (Op::kKind != Kind::kScan) {
    if (contiguous && 0 < plan.width && plan.width < kCount && kCount % plan.width == 0) {
      run = run_task<true, Op>;
    }
  }
  const int64_t table_rows = plan.has_pieces ? plan.task_count : 0;
  const Buffer table(table_rows * divide_up(plan.width, kCount), sizeof(Summary));
  for (int pass = 0; pass < 1 + plan.has_pieces; ++pass) {
    parallel_for(plan.task_count * plan.block_count, [&](int64_t item) {
      const int64_t index = item / plan.block_count;
      const int64_t from = item % plan.block_count * plan.block_width;
      if (pass == 1 && !plan.tasks[index].is_piece()) return;
      run(op, plan, index, from, smaller(from + plan.block_width, plan.width), table.as<Summary>(),
          pass == 1);
    });
  }
}

NJT_INLINE bool has_no_gaps(const Array& matrix) { return matrix.stride[0] == matrix.size[1]; }

// As with_floating_type, and int64 too, which it presents as `Integer`.
template <class Integer, class Function>
void with_number_type(DType dtype, Function function) {
  if (dtype == DType::kInt64) return function(Integer{});
  with_floating_type(dtype, function);
}

}  // namespace njt::NJT_ISA
