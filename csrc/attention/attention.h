// Flash attention within each sequence of a packed batch. Where to read:
//
//   attention.cpp         checks Python's arguments
//   plan.cpp              cuts the batch into tasks for the threads
//   forward_kernels.cpp   runs one task, forward
//   backward_kernels.cpp  runs one task, backward
//   tile.h                a block of queries, and the keys that it sees
//   rows.h                copies between tensors and scratch memory
//   operand.h             the form of those copies that the products read
//   products.h            the matrix products of a tile
//   direct.h              the same for a sequence with very few queries
//   prefetch.h            fetches the next rows while a product runs
//   scores.h              masks, biases, dropout and softmax
//
// The queries of a sequence that share a key head form one list of "rows", ordered by position and
// then by head, so grouped-query attention needs no code of its own.
#pragma once

#include <cstdint>

#include "runtime/array.h"
#include "runtime/isa.h"
#include "runtime/sequences.h"

namespace njt {

// [begin, end)
struct Range {
  int64_t begin = 0, end = 0;

  NJT_INLINE int64_t size() const { return end - begin; }
  NJT_INLINE bool empty() const { return end <= begin; }
  NJT_INLINE bool operator==(Range other) const { return begin == other.begin && end == other.end; }
  NJT_INLINE int64_t clamp(int64_t x) const { return x < begin ? begin : x > end ? end : x; }
  NJT_INLINE Range within(Range outer) const { return {outer.clamp(begin), outer.clamp(end)}; }
  NJT_INLINE Range relative_to(int64_t origin) const { return {begin - origin, end - origin}; }
};

// One sequence. Positions count from its start.
struct AttentionSequence {
  int64_t index;
  int64_t first_query, queries;  // In the packed buffers.
  int64_t first_key, keys;
  int64_t rows;         // Queries times the heads that share a key head.
  int64_t diagonal;     // Query i is aligned with key i + diagonal,
  int64_t low, high;    // and sees keys i + low to i + high,
  const Range* ranges;  // or, if these are given, keys ranges[i]. Neither bound ever falls.

  NJT_INLINE Range keys_seen_by(Range positions) const {
    if (!ranges) return Range{positions.begin + low, positions.end + high}.within({0, keys});
    if (queries == 0) return {};
    const Range real{0, queries - 1};
    return {ranges[real.clamp(positions.begin)].begin, ranges[real.clamp(positions.end - 1)].end};
  }
  // With `ranges` it may hold a few more, so that a query that sees nothing is in some result.
  NJT_INLINE Range queries_that_see(Range positions) const {
    if (!ranges) return Range{positions.begin - high, positions.end - low}.within({0, queries});
    return {count_below(&Range::end, positions.begin), count_below(&Range::begin, positions.end)};
  }

 private:
  NJT_INLINE int64_t count_below(int64_t Range::* bound, int64_t key) const {
    Range open{0, queries};
    while (!open.empty()) {
      const int64_t middle = open.begin + open.size() / 2;
      open = ranges[middle].*bound < key ? Range{middle + 1, open.end} : Range{open.begin, middle};
    }
    return open.begin;
  }
};

// See `attention` in njt/kernels/attention/ops.py.
struct Attention {
  // A sequence with so few rows would leave most lanes of a tile empty. It takes the "direct"
  // route, which fills them with its other heads and reads each key once, where it lies.
  static constexpr int kMostDirectRows = 4;

  Array q, k, v;
  Sequences queries, keys;
  Array slopes;     // (B, H), if given.
  Array key_bias;   // (Tk, H), if given.
  Array pair_bias;  // (B, H, keys, queries), if given. -inf hides a key, whatever its score.
  // (H, cells), if given: each sequence's (queries, keys) block, row by row. It is simply added.
  Array cell_bias;
  const int64_t* first_cells = nullptr;  // Where each block starts.
  const Range* key_ranges = nullptr;     // One for each row of q, if given, in place of the window.
  const int64_t* pages = nullptr;  // If given, key n lies in page n / page_size of this table.
  int64_t page_size = 0;
  uint64_t seed = 0;
  double scale, softcap, dropout;
  int64_t left, right;
  bool bottom_right;
  int64_t heads, key_heads, group, key_size, value_size;  // heads = key_heads * group

  NJT_INLINE AttentionSequence sequence(int64_t index) const {
    const int64_t height = queries.length(index), width = keys.length(index);
    const int64_t diagonal = bottom_right ? width - height : 0, unbounded = height + width;
    return {index,
            queries.start(index),
            height,
            keys.start(index),
            width,
            height * group,
            diagonal,
            diagonal - (left < 0 || left > unbounded ? unbounded : left),
            diagonal + (right < 0 || right > unbounded ? unbounded : right),
            key_ranges ? key_ranges + queries.start(index) : nullptr};
  }

  // Calls visit(done, row, count) for each run of these keys that lies in one piece in k and v.
  template <class Visit>
  NJT_INLINE void for_each_run(const AttentionSequence& sequence, Range some, Visit visit) const {
    for (int64_t done = 0, count; done < some.size(); done += count) {
      int64_t row = sequence.first_key + some.begin + done;
      count = some.size() - done;
      if (pages) {
        const int64_t place = row % page_size;
        if (count > page_size - place) count = page_size - place;
        row = pages[row / page_size] * page_size + place;
      }
      visit(done, row, count);
    }
  }

  NJT_INLINE bool is_direct(const AttentionSequence& sequence) const {
    return 0 < sequence.rows && sequence.rows <= kMostDirectRows && k.stride[2] == 1 &&
           v.stride[2] == 1;
  }

  // The most keys that a backward task keeps in scratch memory, so that they stay in the
  // second-level cache. It fixes the order of sums, so it ignores the thread count.
  NJT_INLINE int64_t most_part_keys() const {
    const int64_t width = key_size + value_size;
    return width <= 128 ? 512 : width <= 256 ? 256 : 128;
  }
  // The same for the rows of a forward task, which have no gradients beside them.
  NJT_INLINE int64_t most_part_rows() const { return 2 * most_part_keys(); }
};

struct AttentionResults {
  Array out, lse, max_scores;  // The last two are optional in forward.
  // Optional: each query's sum of e^(score - max_score). Backward then takes the max_scores as its
  // `lse`. A mask such as -1e9 on all of a query's keys would round their count out of a true one.
  Array totals = {};
};

struct AttentionGradients {
  Array out, lse;  // Incoming; that of lse is optional.
  Array q, k, v;
  Array key_bias;   // (Tk, H), optional.
  Array pair_bias;  // Optional. Only pairs that are computed are written, so it starts as zeros.
  Array cell_bias;  // The same.
  Array partial_q;  // Sums over parts of the keys, unrounded. It is `q` if that is wide enough.
};

// Lets the task for one part of the keys add to the gradient of q only after the task for the part
// before it, so that sums have one order. Both go through the rows from last to first.
class Progress;
void wait_until_passed(const Progress& progress, int64_t row);
void report_passed(Progress& progress, int64_t row);

// Several whole sequences, or some of one.
struct AttentionTask {
  Range sequences, key_heads;
  Range part;  // Rows in forward and keys in backward. It may reach beyond them.
  const Progress* previous = nullptr;
  Progress* progress = nullptr;
};

void run_attention_forward(const Attention& attention, const AttentionResults& results,
                           int64_t threads);
void run_attention_backward(const Attention& attention, const AttentionResults& results,
                            AttentionGradients gradients, int64_t threads);

NJT_PER_ISA(void attention_forward(const Attention&, const AttentionResults&,
                                   const AttentionTask&));
NJT_PER_ISA(void attention_backward(const Attention&, const AttentionResults&,
                                    const AttentionGradients&, const AttentionTask&));

// Only for bfloat16, and for no sequence that takes the direct route.
namespace avx512_bf16 {
decltype(baseline::attention_forward) attention_forward;
decltype(baseline::attention_backward) attention_backward;
}  // namespace avx512_bf16

}  // namespace njt
