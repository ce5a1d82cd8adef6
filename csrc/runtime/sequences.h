// Where each sequence of a batch lies in its buffer.
#pragma once

#include "runtime/array.h"

namespace njt {

struct Sequences {
  int64_t count = 0;
  const int64_t* offsets = nullptr;  // count + 1 of them.
  const int64_t* lengths = nullptr;  // Null when each sequence runs up to the next.
  int64_t longest = 0;
  int64_t total = 0;  // Rows that belong to a sequence.

  NJT_INLINE int64_t start(int64_t sequence) const { return offsets[sequence]; }
  NJT_INLINE int64_t length(int64_t sequence) const {
    return lengths ? lengths[sequence] : offsets[sequence + 1] - offsets[sequence];
  }
};

// Refuses sequences that overlap or leave a buffer of `rows` rows, and names the first that does.
// `lengths` is optional; `name` starts the error message.
Sequences checked_sequences(const char* name, const Array& offsets, const Array& lengths,
                            int64_t rows);

// The same for sequences that must cover the buffer exactly.
Sequences checked_packed_sequences(const char* name, const Array& offsets, int64_t rows);

}  // namespace njt
