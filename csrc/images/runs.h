// Copies between runs of packed rows and lines of one width. njt/kernels/runs says what they
// compute.
#pragma once

#include "runtime/array.h"
#include "runtime/isa.h"

namespace njt {

// The packed rows [first, first + count), which stand in their line from the position `shift` on.
struct Run {
  int64_t first, count, shift;
};

// `values` is (rows, features) and `lines` is (runs, width, features). Both are contiguous.
NJT_PER_ISA(void gather_runs(const Array& values, const Run* runs, const Array& lines, bool clamp,
                             int64_t item_bytes));
NJT_PER_ISA(void scatter_runs(const Array& lines, const Run* runs, const Array& values,
                              bool clamp));

}  // namespace njt
