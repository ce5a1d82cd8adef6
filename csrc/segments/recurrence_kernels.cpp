// Scans that take a sequence's rows strictly in order, because overflow and NaN depend on it.
//
// A step says how a column's state follows from the state before, and writes its result:
//
//   T                         the type of the state, which is 64 bits wide, as in the dense ops
//   first(at) -> state        for a sequence's first row
//   next(state, at) -> state  for each later one
//
// `at` is a Cursor, on one column or on a vector of them.
#include "segments/segments.h"
#include "segments/strips.h"

namespace njt::NJT_ISA {
namespace {

// Unsigned for integers, so that overflow wraps.
template <class Stored>
using Widest = std::conditional_t<std::is_integral_v<Stored>, Stored, double>;

template <class T, int Count>
struct Cursor {
  using Value = std::conditional_t<Count == 1, T, Vec<T>>;
  int64_t sequence, position, row, column;

  template <class Stored>
  NJT_INLINE Value read(Matrix<Stored> from) const {
    if constexpr (Count == 1) {
      return *from.at(row, column);
    } else {
      typename VectorOf<Stored, Count>::type stored;
      __builtin_memcpy(&stored, from.at(row, column), sizeof(stored));
      return __builtin_convertvector(stored, Value);
    }
  }
  template <class Stored, class V>
  NJT_INLINE V write(Matrix<Stored> to, int64_t to_row, V value) const {
    if constexpr (Count == 1) {
      *to.at(to_row, column) = value;
    } else {
      const auto stored = __builtin_convertvector(value, typename VectorOf<Stored, Count>::type);
      __builtin_memcpy(to.at(to_row, column), &stored, sizeof(stored));
    }
    return value;
  }
};

template <class Stored>
struct LinearStep {
  using T = Widest<Stored>;
  Matrix<Stored> factors, terms, out;

  template <class At>
  NJT_INLINE auto first(At at) const {
    return at.write(out, at.row, at.read(terms));
  }
  template <class V, class At>
  NJT_INLINE V next(V state, At at) const {
    return at.write(out, at.row, at.read(factors) * state + at.read(terms));
  }
};

// If it `reduces`, each step overwrites the sequence's one row.
template <class Stored>
struct ProductStep {
  using T = Widest<Stored>;
  Matrix<Stored> values, out;
  bool reduces;

  template <class At>
  NJT_INLINE auto first(At at) const {
    return at.write(out, reduces ? at.sequence : at.row, at.read(values));
  }
  template <class V, class At>
  NJT_INLINE V next(V state, At at) const {
    return at.write(out, reduces ? at.sequence : at.row, state * at.read(values));
  }
};

NJT_NOINLINE double log_add_exp(double a, double b) {
  if (a == b) return a + 0.6931471805599453;  // Equal infinities have no difference.
  return maximum(a, b) + __builtin_log1p(__builtin_exp(-__builtin_fabs(a - b)));
}

template <class Stored>
struct LogSumExpStep {
  using T = double;
  Matrix<Stored> values, out;

  template <class At>
  NJT_INLINE auto first(At at) const {
    return at.write(out, at.row, at.read(values));
  }
  template <class V, class At>
  NJT_INLINE V next(V state, At at) const {
    const V value = at.read(values);
    if constexpr (std::is_same_v<V, T>) {
      state = log_add_exp(state, value);
    } else {
      for (int lane = 0; lane < kLanes<T>; ++lane)
        state[lane] = log_add_exp(state[lane], value[lane]);
    }
    return at.write(out, at.row, state);
  }
};

// As in dense, the latest of equal elements wins, and so does the latest NaN.
template <class Stored>
struct RecordStep {
  using T = Widest<Stored>;
  template <class V>
  struct Record {
    V best;
    std::conditional_t<std::is_same_v<V, T>, int64_t, Vec<int64_t>> position;
  };
  Matrix<Stored> values;
  Matrix<int64_t> out;
  bool largest;

  template <class At>
  NJT_INLINE auto first(At at) const {
    const Record<typename At::Value> record{at.read(values), {}};
    at.write(out, at.row, record.position);
    return record;
  }
  template <class V, class At>
  NJT_INLINE Record<V> next(Record<V> record, At at) const {
    const V value = at.read(values);
    const V high = largest ? value : record.best, low = largest ? record.best : value;
    const auto here = decltype(record.position){} + at.position;
    const auto position = value != value ? here : high >= low ? here : record.position;
    return {position == here ? value : record.best, at.write(out, at.row, position)};
  }
};

constexpr int64_t kScanColumns = 512;  // Their states stay in the first cache.

template <class Step>
NJT_OUTER void scan_columns(const Step& step, int64_t sequence, int64_t start, int64_t length,
                            bool reverse, int64_t from, int64_t to) {
  using T = typename Step::T;
  using One = Cursor<T, 1>;
  using Several = Cursor<T, kLanes<T>>;
  const int64_t direction = reverse ? -1 : 1, first = reverse ? start + length - 1 : start;
  const int64_t vectors = (to - from) / kLanes<T>;
  decltype(step.first(Several{})) states[kScanColumns / kLanes<T>];
  for (int64_t at = 0; at < vectors; ++at) {
    states[at] = step.first(Several{sequence, 0, first, from + at * kLanes<T>});
  }
  for (int64_t position = 1; position < length && vectors > 0; ++position) {
    const int64_t row = first + direction * position;
    for (int64_t at = 0; at < vectors; ++at) {
      states[at] = step.next(states[at], Several{sequence, position, row, from + at * kLanes<T>});
    }
  }
  // The columns that fill no vector go one at a time, with the state in a register.
  for (int64_t column = from + vectors * kLanes<T>; column < to; ++column) {
    auto state = step.first(One{sequence, 0, first, column});
    for (int64_t position = 1; position < length; ++position) {
      state = step.next(state, One{sequence, position, first + direction * position, column});
    }
  }
}

template <class Step>
void run_steps(const Step& shared, const Plan& plan, bool reverse) {
  parallel_for(plan.task_count * plan.block_count, [&](int64_t item) {
    const Step step = shared;
    const int64_t index = item / plan.block_count,
                  from = item % plan.block_count * plan.block_width;
    const int64_t to = smaller(from + plan.block_width, plan.width);
    const Task task = plan.tasks[index];
    // The pieces of a long sequence divide its columns among them, not its rows.
    const int64_t pieces = larger(task.last_piece - task.first_piece, 1);
    const int64_t share = round_up(divide_up(to - from, pieces), 64);
    const int64_t begin = from + (task.is_piece() ? index - task.first_piece : 0) * share;
    const int64_t end = smaller(begin + share, to);
    for (int64_t sequence = task.first; sequence < task.last; ++sequence) {
      const int64_t start = plan.sequences.start(sequence),
                    length = plan.sequences.length(sequence);
      for (int64_t column = begin; column < end && length > 0; column += kScanColumns) {
        scan_columns(step, sequence, start, length, reverse, column,
                     smaller(column + kScanColumns, end));
      }
    }
  });
}

// Python widens the 16-bit types, which keeps them out of the build. `Integer` stands for int64.
template <class Integer, class Function>
void with_scanned_type(DType dtype, Function function) {
  if (dtype == DType::kFloat32) return function(float{});
  if (dtype == DType::kFloat64) return function(double{});
  if constexpr (!std::is_void_v<Integer>) {
    if (dtype == DType::kInt64) return function(Integer{});
  }
  throw std::invalid_argument("this scan does not take this dtype");
}

void run_products(const Plan& plan, const Array& values, const Array& out, bool reduces,
                  bool reverse) {
  with_scanned_type<uint64_t>(values.dtype, [&](auto stored) {
    using M = Matrix<decltype(stored)>;
    run_steps(ProductStep<decltype(stored)>{M(values), M(out), reduces}, plan, reverse);
  });
}

}  // namespace

void segment_recurrence(const Plan& plan, const Array& factors, const Array& terms,
                        const Array& out, bool reverse) {
  with_scanned_type<void>(terms.dtype, [&](auto stored) {
    using M = Matrix<decltype(stored)>;
    run_steps(LinearStep<decltype(stored)>{M(factors), M(terms), M(out)}, plan, reverse);
  });
}

void segment_prod(const Plan& plan, const Array& values, const Array& out, bool reverse) {
  run_products(plan, values, out, true, reverse);
}

void segment_cumprod(const Plan& plan, const Array& values, const Array& out, bool reverse) {
  run_products(plan, values, out, false, reverse);
}

void segment_logcumsumexp(const Plan& plan, const Array& values, const Array& out, bool reverse) {
  with_scanned_type<void>(values.dtype, [&](auto stored) {
    using M = Matrix<decltype(stored)>;
    run_steps(LogSumExpStep<decltype(stored)>{M(values), M(out)}, plan, reverse);
  });
}

void segment_argscan(const Plan& plan, const Array& values, const Array& out, bool largest) {
  with_scanned_type<int64_t>(values.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    run_steps(RecordStep<Stored>{Matrix<Stored>(values), Matrix<int64_t>(out), largest}, plan,
              false);
  });
}

}  // namespace njt::NJT_ISA
