// Matrix products on tiles that stay in registers.
#pragma once

#include <utility>

#include "simd/simd.h"

namespace njt::NJT_ISA {

template <int... Below, class Function>
NJT_OUTER void with_constant(int64_t count, Function function,
                             std::integer_sequence<int, Below...>) {
  constexpr int kMax = sizeof...(Below);
  (void)(((count >= kMax - Below || Below + 1 == kMax) &&
          (function(std::integral_constant<int, kMax - Below>{}), true)) ||
         ...);
}

// Calls function(c) with min(count, Max) as the compile-time constant decltype(c)::value.
template <int Max, class Function>
NJT_OUTER void with_constant(int64_t count, Function function) {
  with_constant(count, function, std::make_integer_sequence<int, Max>{});
}

// The left side of a product. Its elements are read one at a time, so any strides will do.
template <class T>
struct LeftOperand {
  const T* data;
  int64_t row_stride, depth_stride;

  // A subclass may give the elements another meaning.
  NJT_INLINE static Vec<T> spread(const T* element) { return broadcast(*element); }
  NJT_INLINE static Vec<T> multiply_add(Vec<T> sum, Vec<T> a, Vec<T> b) { return sum + a * b; }
};

// The right side of a product. Its rows are read in whole vectors.
template <class T>
struct RightOperand {
  const T* data;
  int64_t depth_stride;
};

// Where a product goes.
template <class T>
struct Output {
  T* data;
  int64_t stride;
};

// The most rows of a tile `Vectors` wide that leave registers for the operands.
template <int Vectors>
constexpr int kTileRows = smaller(8, (kVectorRegisters - Vectors - 1) / Vectors);

// The width, in vectors, at which a product runs fastest.
constexpr int kTileVectors = kVectorRegisters == 32 ? 4 : 2;

// The sums of one tile, and where they go.
template <int Rows, int Vectors, class T>
struct TileSums {
  Output<T> corner;
  Vec<T> sums[Rows][Vectors];

  // Calls visit(sum, place, row, is_last), where `row` counts from the corner, and `is_last` says
  // that the vector ends its row of the tile.
  template <class Visit>
  NJT_INLINE void for_each(Visit visit) {
    T* place = corner.data;
    NJT_UNROLL for (int r = 0; r < Rows; ++r) {
      if (r > 0) place += corner.stride;
      NJT_UNROLL for (int v = 0; v < Vectors; ++v) {
        visit(sums[r][v], place + v * kLanes<T>, r, v + 1 == Vectors);
      }
    }
  }
};

// Finishes a tile by storing whole vectors.
struct StoreSums {
  template <int Rows, int Vectors, class T>
  NJT_INLINE void operator()(TileSums<Rows, Vectors, T>& tile) const {
    tile.for_each([](Vec<T> sum, T* place, int, bool) NJT_INLINE_LAMBDA { store(place, sum); });
  }
};

// One tile of Rows x Vectors vectors of a @ b. Each sum begins as start(place, row), given its
// place in `out`, and all go to finish(TileSums&). Terms are added in order of depth, so a result
// does not depend on the shape of its tile.
template <int Rows, int Vectors, class A, class T, class Start, class Finish>
NJT_OUTER void multiply_tile(A a, RightOperand<T> b, Output<T> out, int64_t depth, int64_t row,
                             int64_t column, Start start, Finish finish) {
  TileSums<Rows, Vectors, T> tile;
  tile.corner = {out.data + row * out.stride + column, out.stride};
  tile.for_each([&](Vec<T>& sum, T* place, int r, bool)
                    NJT_INLINE_LAMBDA { sum = start(place, row + r); });
  const T* left = a.data + row * a.row_stride;
  const T* right = b.data + column;
#pragma GCC unroll 2
  for (int64_t step = 0; step < depth; ++step, left += a.depth_stride, right += b.depth_stride) {
    Vec<T> rights[Vectors];
    NJT_UNROLL for (int v = 0; v < Vectors; ++v) rights[v] = load(right + v * kLanes<T>);
    NJT_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec<T> factor = A::spread(left + r * a.row_stride);
      NJT_UNROLL for (int v = 0; v < Vectors; ++v) {
        tile.sums[r][v] = A::multiply_add(tile.sums[r][v], factor, rights[v]);
      }
    }
  }
  finish(tile);
}

struct DoNothing {
  NJT_INLINE void operator()() const {}
};

// All `rows` of a panel of a @ b that is `Vectors` wide and begins at `column`.
template <int Vectors, class A, class T, class Start, class Finish, class BeforeTile = DoNothing>
NJT_OUTER void multiply_panel(A a, RightOperand<T> b, Output<T> out, int64_t rows, int64_t depth,
                              int64_t column, Start start, Finish finish,
                              BeforeTile before_tile = {}) {
  constexpr int kRows = kTileRows<Vectors>;
  for (int64_t row = 0; row < rows;) {
    before_tile();
    // The last two tiles share their rows evenly: a low one has too few sums to hide the latency.
    const int64_t left = rows - row;
    const int64_t count = left > kRows && left < 2 * kRows ? (left + 1) / 2 : left;
    with_constant<kRows>(count, [&](auto height) NJT_OUTER_LAMBDA {
      multiply_tile<decltype(height)::value, Vectors>(a, b, out, depth, row, column, start, finish);
      row += decltype(height)::value;
    });
  }
}

// (rows x depth) @ (depth x columns). The rows of `b` must be readable up to a whole vector.
// This expands to every shape of tile, so call it from an NJT_FLATTEN function that is not inlined.
template <int MaxVectors = kTileVectors, class A, class T, class Start, class Finish,
          class BeforeTile = DoNothing>
NJT_OUTER void multiply(A a, RightOperand<T> b, Output<T> out, int64_t rows, int64_t columns,
                        int64_t depth, Start start, Finish finish, BeforeTile before_tile = {}) {
  for (int64_t column = 0; column < columns; column += MaxVectors * kLanes<T>) {
    const int64_t vectors = divide_up(columns - column, kLanes<T>);
    with_constant<MaxVectors>(vectors, [&](auto width) NJT_OUTER_LAMBDA {
      multiply_panel<decltype(width)::value>(a, b, out, rows, depth, column, start, finish,
                                             before_tile);
    });
  }
}

}  // namespace njt::NJT_ISA
