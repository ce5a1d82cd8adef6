#include "runtime/sequences.h"

#include <algorithm>

#include "runtime/errors.h"

namespace njt {
namespace {

bool is_index_list(const Array& array) {
  return array.dtype == DType::kInt64 && array.dims == 1 &&
         (array.size[0] <= 1 || array.stride[0] == 1);
}

}  // namespace

Sequences checked_sequences(const char* name, const Array& offsets, const Array& lengths,
                            int64_t rows) {
  require(is_index_list(offsets) && offsets.size[0] > 0, name,
          ": offsets must be 1-D, contiguous, int64 and not empty");
  Sequences sequences;
  sequences.count = offsets.size[0] - 1;
  sequences.offsets = offsets.at<int64_t>();
  if (lengths.given) {
    require(is_index_list(lengths) && lengths.size[0] == sequences.count, name,
            ": lengths must be 1-D, contiguous and int64, one for each of ", sequences.count,
            " sequences");
    sequences.lengths = lengths.at<int64_t>();
  }
  require(0 <= sequences.start(0) && sequences.start(0) <= rows, name, ": sequence 0 starts at ",
          sequences.start(0), ", outside the buffer's ", rows, " rows");
  for (int64_t sequence = 0; sequence < sequences.count; ++sequence) {
    const int64_t start = sequences.start(sequence), end = sequences.start(sequence + 1);
    if (end < start) {
      refuse(name, ": offsets decrease from ", start, " to ", end, " at sequence ", sequence);
    }
    if (end > rows) {
      refuse(name, ": sequence ", sequence, " ends at ", end, ", past the buffer's ", rows,
             " rows");
    }
    const int64_t length = sequences.length(sequence);
    if (length < 0 || length > end - start) {
      refuse(name, ": sequence ", sequence, " has length ", length,
             ", but its offsets leave room for 0 to ", end - start);
    }
    sequences.longest = std::max(sequences.longest, length);
    sequences.total += length;
  }
  return sequences;
}

Sequences checked_packed_sequences(const char* name, const Array& offsets, int64_t rows) {
  const Sequences sequences = checked_sequences(name, offsets, Array{}, rows);
  require(sequences.total == rows, name, ": offsets must run from 0 to the buffer's ", rows,
          " rows, but run from ", sequences.start(0), " to ", sequences.start(sequences.count));
  return sequences;
}

}  // namespace njt
