// Copies of evenly spaced rows. njt/kernels/moves says what they compute.
#pragma once

#include "runtime/array.h"
#include "runtime/isa.h"

namespace njt {

// The rows source, source + step, ... go to the `count` rows from `target` on.
struct Move {
  int64_t source, step, target, count;
};

// The arrays are (planes, rows, features). Only `values` and `moved` may have gaps, between their
// planes and their rows. The moves are in the order of their targets, which do not overlap.
NJT_PER_ISA(void copy_moves(const Array& values, const Move* moves, int64_t count, const Array& out,
                            const void* fill, int64_t item_bytes));
NJT_PER_ISA(void undo_moves(const Array& moved, const Move* moves, int64_t count,
                            const Array& out));

}  // namespace njt
