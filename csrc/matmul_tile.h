// Matrix products on tiles that stay in registers.
#pragma once

#include "simd.h"

namespace njt::NJT_ISA {

// Calls function(c) with min(count, Max) as the compile-time constant decltype(c)::value.
template <int Max, class Function>
NJT_INLINE void with_constant(int64_t count, Function function) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, function);
  }
  function(std::integral_constant<int, Max>{});
}

// The left side of a product. Its elements are read one at a time, so any strides will do.
template <class T>
struct LeftOperand {
  const T* data;
  int64_t row_stride, depth_stride;
};

// The right side of a product. Its rows are read in whole vectors.
template <class T>
struct RightOperand {
  const T* data;
  int64_t depth_stride;
};

// The most rows of a tile `Vectors` wide that leave registers for the operands.
template <int Vectors>
constexpr int kTileRows = smaller(8, (kVectorRegisters - Vectors - 1) / Vectors);

// The width, in vectors, at which a product runs fastest.
constexpr int kTileVectors = kVectorRegisters == 32 ? 4 : 2;

// One tile of Rows x Vectors vectors of a @ b. Each sum begins as start(row, column) and goes to
// finish(row, column, sum), where `column` is that of the vector's first lane. Terms are added in
// order of depth, so a result does not depend on the shape of its tile.
template <int Rows, int Vectors, class T, class Start, class Finish>
NJT_INLINE void multiply_tile(LeftOperand<T> a, RightOperand<T> b, int64_t depth, int64_t row,
                              int64_t column, Start start, Finish finish) {
  Vec<T> sums[Rows][Vectors];
  NJT_UNROLL for (int r = 0; r < Rows; ++r) {
    NJT_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] =
        start(row + r, column + v * kLanes<T>);
  }
  const T* left = a.data + row * a.row_stride;
  const T* right = b.data + column;
#pragma GCC unroll 2
  for (int64_t step = 0; step < depth; ++step, left += a.depth_stride, right += b.depth_stride) {
    Vec<T> rights[Vectors];
    NJT_UNROLL for (int v = 0; v < Vectors; ++v) rights[v] = load(right + v * kLanes<T>);
    NJT_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec<T> factor = broadcast(left[r * a.row_stride]);
      NJT_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * rights[v];
    }
  }
  NJT_UNROLL for (int r = 0; r < Rows; ++r) {
    NJT_UNROLL for (int v = 0; v < Vectors; ++v)
        finish(row + r, column + v * kLanes<T>, sums[r][v]);
  }
}

struct DoNothing {
  NJT_INLINE void operator()() const {}
};

// All `rows` of a panel of a @ b that is `Vectors` wide and begins at `column`.
template <int Vectors, class T, class Start, class Finish, class BeforeTile = DoNothing>
NJT_INLINE void multiply_panel(LeftOperand<T> a, RightOperand<T> b, int64_t rows, int64_t depth,
                               int64_t column, Start start, Finish finish,
                               BeforeTile before_tile = {}) {
  constexpr int kRows = kTileRows<Vectors>;
  for (int64_t row = 0; row < rows;) {
    before_tile();
    // The last two tiles share their rows evenly: a low one has too few sums to hide the latency.
    const int64_t left = rows - row;
    const int64_t count = left > kRows && left < 2 * kRows ? (left + 1) / 2 : left;
    with_constant<kRows>(count, [&](auto height) NJT_INLINE_LAMBDA {
      multiply_tile<decltype(height)::value, Vectors>(a, b, depth, row, column, start, finish);
      row += decltype(height)::value;
    });
  }
}

// (rows x depth) @ (depth x columns). The rows of `b` must be readable up to a whole vector.
// This expands to every shape of tile, so call it from a function that is not itself inlined.
template <int MaxVectors = kTileVectors, class T, class Start, class Finish,
          class BeforeTile = DoNothing>
NJT_INLINE void multiply(LeftOperand<T> a, RightOperand<T> b, int64_t rows, int64_t columns,
                         int64_t depth, Start start, Finish finish, BeforeTile before_tile = {}) {
  for (int64_t column = 0; column < columns; column += MaxVectors * kLanes<T>) {
    const int64_t vectors = divide_up(columns - column, kLanes<T>);
    with_constant<MaxVectors>(vectors, [&](auto width) NJT_INLINE_LAMBDA {
      multiply_panel<decltype(width)::value>(a, b, rows, depth, column, start, finish, before_tile);
    });
  }
}

}  // namespace njt::NJT_ISA
