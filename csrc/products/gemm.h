// One matrix product on one thread, with operands of any strides.
#pragma once

#include "runtime/scratch.h"
#include "simd/matmul_tile.h"
#include "simd/partial.h"

namespace njt::NJT_ISA {

template <class Stored>
struct View {
  Stored* data;
  int64_t row_stride, column_stride;

  NJT_INLINE Stored* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  NJT_INLINE View from(int64_t row, int64_t column) const {
    return {at(row, column), row_stride, column_stride};
  }
  NJT_INLINE View transposed() const { return {data, column_stride, row_stride}; }
};

struct Sizes {
  int64_t rows, columns, depth;
};

// A panel of the right operand fits the first-level cache, and a block of the left the second.
template <class T>
constexpr int64_t kPanelColumns = kTileVectors * kLanes<T>;
constexpr int64_t kMostDepth = 128, kMostRows = 384, kMostColumns = 512;

// Copies a matrix into rows that are `stride` apart and filled with zeros up to a whole vector.
template <class Stored, class T>
void pack(View<Stored> from, int64_t rows, int64_t columns, T* to, int64_t stride) {
  constexpr int kCount = kLanes<T>;
  if (from.column_stride == 1 || columns == 1) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; column += kCount) {
        store(to + row * stride + column,
              load_first(from.at(row, column), smaller(kCount, columns - column)));
      }
    }
  } else if (from.row_stride == 1) {
    for (int64_t column = 0; column < columns; column += kCount) {
      for (int64_t row = 0; row < rows; row += kCount) {
        const int64_t height = smaller(kCount, rows - row);
        Vec<T> square[kCount];
        NJT_UNROLL for (int i = 0; i < kCount; ++i) {
          square[i] =
              column + i < columns ? load_first(from.at(row, column + i), height) : Vec<T>{};
        }
        transpose<T>(square);
        NJT_UNROLL for (int i = 0; i < kCount; ++i) {
          if (i < height) store(to + (row + i) * stride + column, square[i]);
        }
      }
    }
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < round_up(columns, kCount); ++column) {
        to[row * stride + column] = column < columns ? load_one(from.at(row, column)) : 0;
      }
    }
  }
}

// Stores a @ b, which is at most a panel wide, in `out`, or adds it. Each block's sums begin at
// zero, which keeps long ones accurate.
template <class T>
NJT_NOINLINE NJT_FLATTEN void multiply_into(LeftOperand<T> a, RightOperand<T> b, Sizes sizes,
                                            T* out, int64_t stride, bool adds) {
  const int64_t last_lanes = (sizes.columns - 1) % kLanes<T> + 1;
  multiply(
      a, b, Output<T>{out, stride}, sizes.rows, sizes.columns, sizes.depth,
      [](const T*, int64_t) NJT_INLINE_LAMBDA { return Vec<T>{}; },
      [=](auto& tile) NJT_INLINE_LAMBDA {
        // Only the last vector of a row can be partial.
        if (adds) {
          tile.for_each([=](Vec<T>& sum, const T* from, int, bool is_last) NJT_INLINE_LAMBDA {
            sum += is_last ? load_first(from, last_lanes) : load(from);
          });
        }
        tile.for_each([=](Vec<T> sum, T* to, int, bool is_last) NJT_INLINE_LAMBDA {
          is_last ? store_first(to, sum, last_lanes) : store(to, sum);
        });
      });
}

// This thread's room for operands that must be converted or rearranged.
template <class T>
struct Workspace {
  T panel[kMostDepth * kPanelColumns<T>];
  T left[kMostRows * kMostDepth];
  T sums[kMostRows * kMostColumns];

  static Workspace& get() { return *static_cast<Workspace*>(thread_scratch(sizeof(Workspace))); }
};

// At most kMostRows x kMostColumns of a result, over a depth of at least 1.
template <class Stored, class T>
void multiply_block(View<Stored> left, View<Stored> right, Sizes sizes, T* out, int64_t stride,
                    Workspace<T>& room) {
  for (int64_t step = 0; step < sizes.depth; step += kMostDepth) {
    const int64_t depth = smaller(kMostDepth, sizes.depth - step);
    LeftOperand<T> a;
    if constexpr (std::is_same_v<Stored, T>) {
      a = {left.at(0, step), left.row_stride, left.column_stride};
    } else if (left.row_stride == 1 && left.column_stride != 1) {
      a = {room.left, 1, round_up(sizes.rows, kLanes<T>)};
      pack(left.from(0, step).transposed(), depth, sizes.rows, room.left, a.depth_stride);
    } else {
      a = {room.left, round_up(depth, kLanes<T>), 1};
      pack(left.from(0, step), sizes.rows, depth, room.left, a.row_stride);
    }
    for (int64_t column = 0; column < sizes.columns; column += kPanelColumns<T>) {
      const int64_t columns = smaller(kPanelColumns<T>, sizes.columns - column);
      RightOperand<T> b{room.panel, round_up(columns, kLanes<T>)};
      if constexpr (std::is_same_v<Stored, T>) {
        // Copying pays only when far-apart rows would be read many times.
        const bool is_cheap = right.row_stride <= kPanelColumns<T> || sizes.rows <= 32;
        if (right.column_stride == 1 && columns % kLanes<T> == 0 && is_cheap) {
          b = {right.at(step, column), right.row_stride};
        }
      }
      if (b.data == room.panel) {
        pack(right.from(step, column), depth, columns, room.panel, b.depth_stride);
      }
      multiply_into(a, b, {sizes.rows, columns, depth}, out + column, stride, step > 0);
    }
  }
}

// The dot product of each row of `matrix` with `vector`. All are contiguous along the depth.
template <class Stored, class Result, class T = Accumulator<Stored>>
void dot_rows(View<Stored> matrix, const Stored* vector, View<Result> out, int64_t rows,
              int64_t depth) {
  constexpr int64_t kBlock = kMostDepth * kLanes<T>;
  for (int64_t row = 0; row < rows; ++row) {
    const Stored* from = matrix.at(row, 0);
    Vec<T> total{};
    for (int64_t step = 0; step < depth;) {
      const int64_t stop = smaller(step + kBlock, depth);
      Vec<T> sums{};
      for (; step + kLanes<T> < stop; step += kLanes<T>) {
        sums += load(from + step) * load(vector + step);
      }
      total += sums + load_first(from + step, stop - step) * load_first(vector + step, stop - step);
      step = stop;
    }
    store_one(out.at(row, 0), sum_lanes(total));
  }
}

// out = left @ right. The rows of `out` are contiguous.
template <class Stored, class Result, class T>
void gemm(View<Stored> left, View<Stored> right, View<Result> out, Sizes sizes,
          Workspace<T>& room) {
  if (sizes.depth == 0) {
    for (int64_t row = 0; row < sizes.rows && sizes.columns > 0; ++row) {
      __builtin_memset(static_cast<void*>(out.at(row, 0)), 0, sizes.columns * sizeof(Result));
    }
    return;
  }
  // Vectors run along the result's rows, so a single column would leave their lanes empty.
  if (left.column_stride == 1 && right.row_stride == 1 && sizes.depth >= kLanes<T>) {
    if (sizes.columns == 1) return dot_rows(left, right.data, out, sizes.rows, sizes.depth);
    if (sizes.rows == 1) {
      return dot_rows(right.transposed(), left.data, out.transposed(), sizes.columns, sizes.depth);
    }
  }
  if (sizes.columns == 1 && sizes.rows > 1 && left.row_stride == 1 && out.row_stride == 1) {
    return gemm(right.transposed(), left.transposed(), out.transposed(),
                {1, sizes.rows, sizes.depth}, room);
  }
  for (int64_t row = 0; row < sizes.rows; row += kMostRows) {
    for (int64_t column = 0; column < sizes.columns; column += kMostColumns) {
      const Sizes block{smaller(kMostRows, sizes.rows - row),
                        smaller(kMostColumns, sizes.columns - column), sizes.depth};
      const View<Stored> a = left.from(row, 0), b = right.from(0, column);
      if constexpr (std::is_same_v<Result, T>) {
        multiply_block(a, b, block, out.at(row, column), out.row_stride, room);
      } else {
        const int64_t stride = round_up(block.columns, kLanes<T>);
        multiply_block(a, b, block, room.sums, stride, room);
        for (int64_t i = 0; i < block.rows; ++i) {
          for (int64_t j = 0; j < block.columns; j += kLanes<T>) {
            const int64_t count = smaller(kLanes<T>, block.columns - j);
            store_first(out.at(row + i, column + j), load_first(room.sums + i * stride + j, count),
                        count);
          }
        }
      }
    }
  }
}

}  // namespace njt::NJT_ISA
