// One matrix product for each sequence and group. njt/kernels/products describes the four kinds;
// here they differ only in where their operands lie and which of their sizes are ragged.
#pragma once

#include "runtime/array.h"
#include "runtime/isa.h"

namespace njt {

// A size that is the length of each sequence, if `offsets` is given, or else `fixed`.
struct Extent {
  const int64_t* offsets;
  int64_t fixed;

  NJT_INLINE int64_t of(int64_t sequence) const {
    return offsets ? offsets[sequence + 1] - offsets[sequence] : fixed;
  }
};

// One matrix for each sequence and group. Strides are in elements.
struct Matrices {
  void* data;
  const int64_t* starts;  // A sequence begins at starts[sequence] * start_stride; null counts up.
  int64_t start_stride, group_stride, row_stride, column_stride;
  // If set, that stride is also multiplied by the sequence's length: blocks of two ragged dims.
  Extent row_scale{nullptr, 1}, column_scale{nullptr, 1};

  NJT_INLINE Matrices transposed() const {
    return {data,          starts,     start_stride, group_stride,
            column_stride, row_stride, column_scale, row_scale};
  }
};

// out = left @ right, with sizes (rows, depth) @ (depth, columns). The rows of `out` are
// contiguous.
struct Products {
  DType dtype;
  int64_t sequences, groups;
  Extent rows, columns, depth;
  Matrices left, right, out;
};

NJT_PER_ISA(void multiply_sequences(const Products& products));

}  // namespace njt
