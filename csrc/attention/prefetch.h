// One head's rows lie far apart, in a pattern that the processor does not foresee. So a task names
// the rows that it will need next, and asks for a few between the steps of each matrix product.
#pragma once

#include "attention/tile.h"
#include "runtime/scratch.h"

namespace njt::NJT_ISA {

NJT_INLINE void prefetch(const void* start, int64_t bytes) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(start);
  for (uintptr_t line = begin & -kCacheLine; line < begin + bytes; line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
  }
}

// For a loop that reads rows in order: the same place, some rows on. That may lie outside the
// buffer, which does a prefetch no harm.
template <class Stored>
NJT_INLINE void prefetch_ahead(const Stored* place, int64_t row_stride) {
  constexpr int64_t kRowsAhead = 12;
  const uintptr_t distance = kRowsAhead * row_stride * int64_t{sizeof(Stored)};
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(place) + distance),
                     0, 2);
}

// Rows to fetch, first in and first out. It is only advice, so what does not fit is dropped.
class PrefetchQueue {
 public:
  NJT_INLINE void clear() { next_ = end_ = 0; }
  NJT_INLINE bool empty() const { return next_ == end_; }

  NJT_INLINE void add_keys(const Array& array, const Unit& unit, Range keys) {
    add(array, unit.sequence.first_key + keys.begin, keys.size(), unit.head, 1);
  }

  NJT_INLINE void add_queries(const Array& array, const Unit& unit, Range rows, int64_t group) {
    if (group > 1) rows = {rows.begin / group, divide_up(rows.end, group)};
    const int64_t adjacent_heads = array.stride[1] == array.size[2] ? group : 1;
    add(array, unit.sequence.first_query + rows.begin, rows.size(), unit.head * group,
        adjacent_heads);
  }

  NJT_INLINE void fetch(int64_t bytes) {
    while (bytes > 0 && !empty()) {
      Request request = requests_[next_];
      for (; bytes > 0 && request.rows > 0; --request.rows, bytes -= request.bytes) {
        prefetch(request.row, request.bytes);
        request.row += request.stride;
      }
      requests_[next_].row = request.row;
      requests_[next_].rows = request.rows;
      next_ += request.rows == 0;
    }
  }

 private:
  struct Request {
    const char* row;
    int64_t rows, stride, bytes;
  };
  static constexpr int kCapacity = 8;

  NJT_INLINE void add(const Array& array, int64_t row, int64_t rows, int64_t head, int64_t heads) {
    if (rows <= 0 || array.stride[2] != 1 || end_ == kCapacity) return;
    const int64_t bytes = floating_bytes(array.dtype);
    const int64_t first = row * array.stride[0] + head * array.stride[1];
    requests_[end_++] = {static_cast<const char*>(array.data) + first * bytes, rows,
                         array.stride[0] * bytes, heads * array.size[2] * bytes};
  }

  Request requests_[kCapacity];
  int next_ = 0, end_ = 0;
};

struct Prefetcher {
  // About what memory delivers during one step. More would stall the product.
  static constexpr int64_t kBytesPerStep = 24 * kCacheLine;

  PrefetchQueue soon, later;  // For the next block, and for the end of this unit and the next one.

  NJT_INLINE void advance() { (soon.empty() ? later : soon).fetch(kBytesPerStep); }
};

}  // namespace njt::NJT_ISA
