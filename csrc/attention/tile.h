// A tile holds the scores of a block of queries with a block of keys, as scores[key][query].
// Queries lie in the lanes of vectors, so a softmax over keys never has to cross lanes.
#pragma once

#include "attention/attention.h"
#include "simd/simd.h"

namespace njt::NJT_ISA {

constexpr int kBlockVectors = 4;
template <class T>
constexpr int kBlockRows = kBlockVectors * kLanes<T>;
constexpr int kBlockKeys = 128;

// Whether the products take pairs of bfloat16; see operand.h. A scale would round such queries, so
// it is applied to their products instead. Sequences for the direct route never come to that unit.
#if defined(NJT_BFLOAT16_PAIRS)
constexpr bool kInPairs = true;
#else
constexpr bool kInPairs = false;
#endif

// Scrambles 32 bits, or a vector of them. The same as _mix in njt/kernels/attention/inputs.py.
template <class Bits>
NJT_INLINE Bits mix(Bits bits) {
  bits = (bits ^ (bits >> 16)) * 0x21f0aaadu;
  return (bits ^ (bits >> 15)) * 0x735a2d97u;
}

// Some rows of a sequence, for one key head or (on the direct route) for several in turn.
template <class T>
struct alignas(kVectorBytes) QueryBlock {
  // For each lane. Those past `count` are computed too, but reach no result.
  IntLike<T> step[kBlockRows<T>];  // Its position, less first_position.
  IntLike<T> head[kBlockRows<T>];
  T slope[kBlockRows<T>];
  uint32_t dropout_key[kBlockRows<T>];
  IntLike<T> first_seen[kBlockRows<T>], end_of_seen[kBlockRows<T>];  // If the sequence has ranges.

  // For each vector: the keys that any of its lanes sees, and those that all of them see.
  Range seen[kBlockVectors], seen_by_all[kBlockVectors];

  int64_t count, vectors;
  int64_t first_position, first_query;  // In the sequence, and in the packed buffer.
  Range key_heads;

  void reset(const Attention& a, const AttentionSequence& sequence, Range heads, Range rows) {
    key_heads = heads;
    count = heads.size() * rows.size();
    vectors = divide_up(count, kLanes<T>);
    first_position = a.group == 1 ? rows.begin : rows.begin / a.group;
    first_query = sequence.first_query + first_position;
    assign_lanes(a.group, rows);
    // The direct products know no staircase, so there every vector takes the whole block's keys.
    const bool is_direct = a.is_direct(sequence);
    for (int64_t vector = 0; vector < vectors; ++vector) {
      const Range own = is_direct ? Range{0, count} : lanes({vector, vector + 1});

      const int64_t first = first_position + step[own.begin];
      const int64_t last = first_position + step[own.end - 1];
      seen[vector] = sequence.keys_seen_by({first, last + 1});
      if constexpr (kInPairs) {  // Whole pairs of keys. The masks hide those that this adds.
        const Range exact = seen[vector];
        seen[vector] =
            Range{exact.begin / 2 * 2, round_up(exact.end, 2)}.within({0, sequence.keys});
      }
      seen_by_all[vector] = sequence.keys_seen_by({last, first + 1});
    }
    if (sequence.ranges) {
      for (int64_t lane = 0; lane < vectors * kLanes<T>; ++lane) {
        const Range own = lane < count ? sequence.ranges[first_position + step[lane]] : Range{};
        first_seen[lane] = own.begin;
        end_of_seen[lane] = own.end;
      }
    }
    if (a.slopes.given) {
      for (int64_t lane = 0; lane < vectors * kLanes<T>; ++lane) {
        slope[lane] = *a.slopes.at<T>(sequence.index, head[lane]);
      }
    }
    if (a.dropout > 0) {
      for (int64_t lane = 0; lane < vectors * kLanes<T>; ++lane) {
        const uint64_t counter = ((first_query + step[lane]) * a.heads + head[lane]) ^ a.seed;
        dropout_key[lane] = mix<uint32_t>(mix<uint32_t>(counter) ^ (counter >> 32));
      }
    }
  }

  NJT_INLINE Range keys() const { return {seen[0].begin, seen[vectors - 1].end}; }

  // The lanes of some vectors that hold a query.
  NJT_INLINE Range lanes(Range some) const {
    return {some.begin * kLanes<T>, smaller(some.end * kLanes<T>, count)};
  }

  // A function from a lane to where its row lies in a (Tq, H, ...) array.
  template <class Element>
  NJT_INLINE auto rows_in(const Array& array) const {
    return [this, first = array.at<Element>(first_query), row_stride = array.stride[0],
            head_stride = array.stride[1]](int64_t lane) NJT_INLINE_LAMBDA {
      return first + step[lane] * row_stride + head[lane] * head_stride;
    };
  }

 private:
  NJT_INLINE void assign_lanes(int64_t group, Range rows) {
    using Index = IntLike<T>;
    const bool is_one_head = group == 1 && key_heads.size() == 1;
    NJT_UNROLL for (Index lane = 0; lane < kBlockRows<T>; lane += kLanes<T>) {
      const Vec<Index> steps = lane_indices<Index>() + lane;
      const Vec<Index> heads = broadcast<Index>(key_heads.begin * group);
      __builtin_memcpy(step + lane, &steps, sizeof(steps));
      __builtin_memcpy(head + lane, &heads, sizeof(heads));
    }
    if (is_one_head) return;
    for (int64_t key_head = key_heads.begin, lane = 0; key_head < key_heads.end; ++key_head) {
      int64_t position = 0, member = rows.begin - first_position * group;
      for (int64_t row = rows.begin; row < rows.end; ++row, ++lane) {
        step[lane] = position;
        head[lane] = key_head * group + member;
        if (++member == group) member = 0, ++position;
      }
    }
  }
};

// The part of a tile that has to be computed. Under a causal mask or a window each vector of
// queries has its own range of keys, so it is a staircase. Keys count from `first_key`.
struct Tile {
  int64_t first_key, vectors;
  Range keys[kBlockVectors];

  template <class T>
  NJT_INLINE Tile(const QueryBlock<T>& block, Range key_block)
      : first_key(key_block.begin), vectors(block.vectors) {
    for (int64_t vector = 0; vector < vectors; ++vector) {
      keys[vector] = block.seen[vector].within(key_block).relative_to(first_key);
    }
  }

  NJT_INLINE bool empty() const { return keys[0].begin == keys[vectors - 1].end; }

  // Covers the staircase with calls of visit(keys, vectors), no two of which share a key.
  template <class Visit>
  NJT_OUTER void split_by_keys(Visit visit) const {
    Range active;
    for (int64_t key = keys[0].begin; key < keys[vectors - 1].end;) {
      while (keys[active.begin].end <= key) ++active.begin;
      while (active.end < vectors && keys[active.end].begin <= key) ++active.end;
      int64_t end = keys[active.begin].end;
      if (active.end < vectors) end = smaller(end, keys[active.end].begin);
      if (!active.empty()) visit(Range{key, end}, active);
      key = end;
    }
  }

  // The same, but no two calls share a vector.
  template <class Visit>
  NJT_OUTER void split_by_vectors(Visit visit) const {
    for (Range alike; alike.begin < vectors; alike.begin = alike.end) {
      while (alike.end < vectors && keys[alike.end] == keys[alike.begin]) ++alike.end;
      if (!keys[alike.begin].empty()) visit(keys[alike.begin], alike);
    }
  }
};

// One key head of one sequence.
struct Unit {
  AttentionSequence sequence;
  int64_t head;
};

// The unit that a task takes after this one. After its last, that is an empty sequence.
NJT_INLINE Unit unit_after(const Attention& a, const AttentionTask& task, const Unit& unit) {
  if (unit.head + 1 < task.key_heads.end) return {unit.sequence, unit.head + 1};
  if (unit.sequence.index + 1 == task.sequences.end) return {};
  return {a.sequence(unit.sequence.index + 1), task.key_heads.begin};
}

// Calls visit(part) for each part of `keys` between multiples of kBlockKeys.
template <class Visit>
NJT_INLINE void for_each_key_block(Range keys, Visit visit) {
  for (int64_t key = keys.begin; key < keys.end;) {
    const int64_t end = smaller(keys.end, (key / kBlockKeys + 1) * kBlockKeys);
    visit(Range{key, end});
    key = end;
  }
}

// Calls visit(heads) for as many key heads at a time as fit a block, on the direct route.
template <class T, class Visit>
NJT_INLINE void for_each_head_block(const AttentionSequence& sequence, Range heads, Visit visit) {
  static_assert(Attention::kMostDirectRows <= kBlockRows<T>);
  const int most = kBlockRows<T> / static_cast<int>(sequence.rows);
  for (int64_t head = heads.begin; head < heads.end; head += most) {
    visit(Range{head, smaller(head + most, heads.end)});
  }
}

}  // namespace njt::NJT_ISA
