#include "segments/plan.h"

#include <algorithm>
#include <cstdlib>
#include <new>

#include "runtime/errors.h"
#include "runtime/scratch.h"

namespace njt {
namespace {

constexpr int64_t kWantedTasks = 64;
constexpr int64_t kLeastElements = 1 << 15;  // Less is not worth waking a thread for.
constexpr int64_t kSequenceOverhead = 32;    // Starting a sequence, in elements.
constexpr int64_t kLeastPieceRows = 128;
constexpr int64_t kSharesBeforeSplit = 4;
constexpr int64_t kBlockMultiple = 64;  // Whole vectors on every instruction set.

// The last index in [low, high] that satisfies `fits`, or `low` if none does.
template <class Fits>
int64_t last_that(int64_t low, int64_t high, Fits fits) {
  while (low < high) {
    const int64_t middle = high - (high - low) / 2;
    if (fits(middle)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

}  // namespace

Plan::Plan(const Sequences& sequences, int64_t width) : sequences(sequences), width(width) {
  if (width == 0) return;
  // Costs are in rows.
  const auto cost = [&](int64_t first, int64_t last) {
    return sequences.start(last) - sequences.start(first) +
           (last - first) * (1 + kSequenceOverhead / width);
  };
  const int64_t share = std::max(kLeastElements / width, cost(0, sequences.count) / kWantedTasks);
  const int64_t piece_rows = std::max(share, kLeastPieceRows);

  for (int64_t first = 0, last; first < sequences.count; first = last) {
    last =
        last_that(first + 1, sequences.count, [&](int64_t i) { return cost(first, i) <= share; });
    const int64_t begin = sequences.start(first), end = sequences.start(last);
    const int64_t pieces = (end - begin) / piece_rows;
    if (pieces < kSharesBeforeSplit) {
      storage_.push_back({first, last, begin, end});
      continue;
    }
    has_pieces = true;
    const int64_t first_piece = storage_.size(), rows = (end - begin) / pieces;
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const int64_t from = begin + piece * rows, to = piece + 1 < pieces ? from + rows : end;
      storage_.push_back({first, last, from, to, first_piece, first_piece + pieces});
    }
  }
  tasks = storage_.data();
  task_count = storage_.size();

  const int64_t rows_per_task = 1 + sequences.total / std::max<int64_t>(task_count, 1);
  const int64_t wanted_blocks = std::max<int64_t>(kWantedTasks / (2 * task_count + 1), 1);
  block_width = std::max({width / wanted_blocks, kLeastElements / rows_per_task, int64_t{256}});
  block_width = (block_width + kBlockMultiple - 1) / kBlockMultiple * kBlockMultiple;
  block_count = (width + block_width - 1) / block_width;
}

Plan::~Plan() = default;

Buffer::Buffer(int64_t count, size_t item_bytes) {
  size_t bytes;
  if (__builtin_mul_overflow(count, item_bytes, &bytes)) throw std::bad_alloc();
  if (bytes > 0 && posix_memalign(&memory_, kCacheLine, bytes) != 0) throw std::bad_alloc();
}

Buffer::~Buffer() { std::free(memory_); }

void check_matrix(const char* name, const Array& array, int64_t rows, int64_t width, DType dtype) {
  require(array.dims == 2 && array.size[0] == rows && array.size[1] == width, name,
          ": expected a matrix of ", rows, " by ", width);
  require(array.dtype == dtype, name, ": the dtypes do not match");
  require(rows == 0 || width <= 1 || array.stride[1] == 1, name, ": rows must be contiguous");
}

void check_contiguous(const char* name, const Array& array) {
  int64_t stride = 1;
  bool contiguous = true;
  for (int dim = array.dims - 1; dim >= 0; stride *= array.size[dim--]) {
    contiguous &= array.size[dim] <= 1 || array.stride[dim] == stride;
  }
  require(contiguous || stride == 0, name, ": an array must be contiguous");
}

}  // namespace njt
