// Dividing the rows of a packed batch among threads. The plan depends only on the sizes, never on
// the number of threads, so neither do the results.
#pragma once

#include <cstddef>
#include <vector>

#include "runtime/sequences.h"

namespace njt {

// Either the whole sequences [first, last), or a piece of the one sequence `first`.
struct Task {
  int64_t first, last;
  int64_t begin, end;  // The packed rows.
  // The tasks [first_piece, last_piece) make up a split sequence. Equal for whole sequences.
  int64_t first_piece = 0, last_piece = 0;

  NJT_INLINE bool is_piece() const { return first_piece != last_piece; }
};

// Tasks of about equal cost. Only a sequence that would keep other threads waiting is split,
// because most kernels must then read it twice.
class Plan {
 public:
  Plan(const Sequences& sequences, int64_t width);
  Plan(const Plan&) = delete;
  ~Plan();

  const Sequences sequences;
  const int64_t width;
  const Task* tasks = nullptr;
  int64_t task_count = 0;
  bool has_pieces = false;
  // Where tasks are few and rows wide, each task is also divided by columns.
  int64_t block_width = 0, block_count = 1;

 private:
  std::vector<Task> storage_;
};

// Uninitialised memory that threads share during one call, aligned to a cache line.
class Buffer {
 public:
  Buffer(int64_t count, size_t item_bytes);  // Throws std::bad_alloc.
  Buffer(const Buffer&) = delete;
  ~Buffer();

  template <class T>
  NJT_INLINE T* as() const {
    return static_cast<T*>(memory_);
  }

 private:
  void* memory_ = nullptr;
};

// Refuses anything but a matrix of these sizes and this dtype whose rows are contiguous.
void check_matrix(const char* name, const Array& array, int64_t rows, int64_t width, DType dtype);

// Refuses an array with any gaps, for kernels that copy many rows at once.
void check_contiguous(const char* name, const Array& array);

}  // namespace njt
