// Windows that slide over packed float32 images. njt/kernels/images says what they compute.
// Each array is a contiguous matrix with a row for each cell and a column for each channel.
#pragma once

#include "runtime/array.h"
#include "runtime/isa.h"

namespace njt {

struct Image {
  int64_t first, height, width;  // `first` is the row of its first cell.
};

// The work of one task: the lines [begin, end) of `to`, which is made from `from`.
struct Band {
  Image from, to;
  int64_t begin, end;
};

// Along one axis, window `i` has its taps at i * stride - before + k * dilation, for k < size.
struct Window {
  int64_t size, stride, before, dilation;
};

// Consecutive rows of the weights, which meet consecutive elements from the cell (y, x) on.
struct Tap {
  int64_t y, x, row, length;
};

// The outputs at (y, x) in each period, which share their taps.
struct Phase {
  int64_t y, x;
  const Tap *begin, *end;
};

// A convolution has a period of 1, and a transposed one a step of 1. A band counts in periods.
struct Convolution {
  struct Axis {
    int64_t period, step;  // The outputs in a period, and the inputs that it moves on by.
    int64_t low, high;     // The lowest and highest tap.
  } y, x;
  const Band* bands;
  int64_t band_count;
  const Phase* phases;
};

// The rows of `weights` and `bias` are padded to this many columns: whole vectors everywhere.
constexpr int64_t kWeightColumns = 16;

NJT_PER_ISA(void image_conv(const Convolution& plan, const Array& values, const Array& weights,
                            const Array& bias, const Array& out));
// Adds to `sums`, which is (parts, rows of the weights, padded columns). Each part takes some
// bands.
NJT_PER_ISA(void image_conv_weight(const Convolution& plan, const Array& values, const Array& grad,
                                   const Array& sums));
NJT_PER_ISA(void image_max_pool(const Band* bands, int64_t count, Window y, Window x,
                                const Array& values, const Array& keys, const Array& out,
                                bool transposed));

}  // namespace njt
