// What happens to a tile between its matrix products. Each step goes down one column of vectors.
#pragma once

#include "attention_tile.h"
#include "simd_math.h"

namespace njt::NJT_ISA {

// e^x for x <= 0, as exp_nonpositive. For float it takes fewer steps, and so gives up a few bits
// of results that are tiny beside the largest weight, e^0.
template <class V>
NJT_INLINE V softmax_weight(V x) {
  if constexpr (std::is_same_v<Lane<V>, double>) {
    return exp_nonpositive(x);
  } else {
    using Parts = ExpParts<V>;
    const V power = max_or_second(broadcast(-127.f), x * (1 / Parts::kLn2));
    const V biased = power + Parts::kRounder;
    const V r = power - (biased - Parts::kRounder);
    const V series =
        (((1.32647274e-3f * r + 9.67151288e-3f) * r + 5.55073375e-2f) * r + 2.40222421e-1f) * r +
        6.93146978e-1f;
    return (series * r + 1) * Parts::power_of_two(biased);
  }
}

// The scores of one vector of queries in a tile.
template <class T>
class Column {
 public:
  NJT_INLINE Column(const Attention& a, const AttentionSequence& sequence,
                    const QueryBlock<T>& block, const Tile& tile, int64_t vector)
      : keys(tile.keys[vector]),
        lane(vector * kLanes<T>),
        a_(a),
        sequence_(sequence),
        block_(block),
        first_key_(tile.first_key),
        unmasked_(block.seen_by_all[vector].relative_to(tile.first_key).within(keys)) {}

  const Range keys;
  const int64_t lane;

  // This column's vector for `key`, in a buffer with the shape of a tile.
  template <class Element>
  NJT_INLINE Element* at(Element* tile, int64_t key) const {
    return tile + key * kBlockRows<T> + lane;
  }

  // Turns scaled products into scores. Keeps the softcap's derivative in `cap_slopes`, if given.
  NJT_INLINE void modify(T* scores, T* cap_slopes) const {
    if (a_.softcap > 0) cap(scores, cap_slopes);
    if (a_.slopes.given) subtract_distances(scores);
    if (a_.key_bias.given) add_key_bias(scores);
    hide_outside_window(scores);
  }

  // Calls visit(key, factors), where each factor is 0 or 1 / (1 - p).
  template <class Visit>
  NJT_INLINE void for_each_dropout(Visit visit) const {
    using Bits = typename VectorOf<uint32_t, kLanes<T>>::type;
    Bits row_keys;
    __builtin_memcpy(&row_keys, block_.dropout_key + lane, sizeof(row_keys));
    const uint32_t seed = a_.seed >> 32;
    const uint32_t threshold = a_.dropout < 1 ? a_.dropout * 0x1p32 : 0;
    const Vec<T> factor = broadcast<T>(a_.dropout < 1 ? 1 / (1 - a_.dropout) : 0);
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const Bits bits = mix(row_keys ^ mix<uint32_t>((first_key_ + key) ^ seed));
      const auto kept = __builtin_convertvector(bits >= threshold, Vec<IntLike<T>>);
      visit(key, kept ? factor : Vec<T>{});
    }
  }

 private:
  // Each lane's position, less that of the block's first.
  NJT_INLINE Vec<T> steps() const {
    Vec<IntLike<T>> whole;
    __builtin_memcpy(&whole, block_.step + lane, sizeof(whole));
    return __builtin_convertvector(whole, Vec<T>);
  }

  // The step of the query that lies `distance` before a key.
  NJT_INLINE T step_before(int64_t key, int64_t distance) const {
    return first_key_ + key - distance - block_.first_position;
  }

  NJT_INLINE void cap(T* scores, T* cap_slopes) const {
    const T limit = a_.softcap, inverse = 1 / a_.softcap;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const Vec<T> fraction = tanh(load(at(scores, key)) * inverse);
      store(at(scores, key), fraction * limit);
      if (cap_slopes) store(at(cap_slopes, key), 1 - fraction * fraction);
    }
  }

  NJT_INLINE void subtract_distances(T* scores) const {
    const Vec<T> slopes = load(block_.slope + lane), own = steps();
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const Vec<T> distance = own - step_before(key, sequence_.diagonal);
      store(at(scores, key), load(at(scores, key)) - slopes * max_or_second(distance, -distance));
    }
  }

  NJT_INLINE void add_key_bias(T* scores) const {
    const int64_t head_stride = a_.key_bias.stride[1];
    const bool is_uniform = head_stride == 0 || a_.group * block_.key_heads.size() == 1;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const T* biases = a_.key_bias.at<T>(sequence_.first_key + first_key_ + key);
      T* to = at(scores, key);
      if (is_uniform) {
        store(to, load(to) + biases[block_.head[0] * head_stride]);
      } else {
        for (int i = 0; i < kLanes<T>; ++i) to[i] += biases[block_.head[lane + i] * head_stride];
      }
    }
  }

  NJT_INLINE void hide_outside_window(T* scores) const {
    const Vec<T> own = steps(), hidden = broadcast(-kInfinity<T>);
    for (int64_t key = keys.begin; key < unmasked_.begin; ++key) {
      store(at(scores, key),
            own > step_before(key, sequence_.low) ? hidden : load(at(scores, key)));
    }
    for (int64_t key = unmasked_.end; key < keys.end; ++key) {
      store(at(scores, key),
            own < step_before(key, sequence_.high) ? hidden : load(at(scores, key)));
    }
  }

  const Attention& a_;
  const AttentionSequence& sequence_;
  const QueryBlock<T>& block_;
  const int64_t first_key_;
  const Range unmasked_;
};

// What to subtract from scores whose maximum, or log-sum-exp, is `highest`. Where no key is
// visible, that must not be -inf, which would turn weights of 0 into NaN.
template <class V>
NJT_INLINE V softmax_shift(V highest) {
  return highest == -kInfinity<Lane<V>> ? V{} : highest;
}

// A block's softmax over the keys so far.
template <class T>
struct alignas(kVectorBytes) RunningSoftmax {
  T highest[kBlockRows<T>];  // It ignores NaN, which shows in the total.
  T total[kBlockRows<T>];    // Of e^(score - highest).
  T rescale[kBlockRows<T>];  // What the last tile multiplied the earlier weights by.

  NJT_INLINE void reset() {
    NJT_UNROLL for (int lane = 0; lane < kBlockRows<T>; lane += kLanes<T>) {
      store(highest + lane, broadcast(-kInfinity<T>));
      store(total + lane, Vec<T>{});
    }
  }

  // Turns a tile of scaled products into weights, which are yet to be divided by the total.
  NJT_NOINLINE void absorb(T* scores, const Attention& a, const AttentionSequence& sequence,
                           const QueryBlock<T>& block, const Tile& tile) {
    for (int64_t vector = 0; vector < tile.vectors; ++vector) {
      const Column<T> column(a, sequence, block, tile, vector);
      if (column.keys.empty()) continue;
      column.modify(scores, nullptr);
      T *const begin = column.at(scores, column.keys.begin), *const end =
                                                                 column.at(scores, column.keys.end);

      const Vec<T> before = load(highest + column.lane);
      Vec<T> even = before, odd = before;
      for (const T *low = begin, *high = end - kBlockRows<T>; low <= high;
           low += kBlockRows<T>, high -= kBlockRows<T>) {
        even = max_or_second(load(low), even);
        odd = max_or_second(load(high), odd);
      }
      const Vec<T> after = max_or_second(even, odd), shift = softmax_shift(after);
      const Vec<T> factor = softmax_weight(before - shift);
      Vec<T> sum{};
#pragma GCC unroll 2
      for (T* score = begin; score < end; score += kBlockRows<T>) {
        const Vec<T> weight = softmax_weight(load(score) - shift);
        store(score, weight);
        sum += weight;
      }
      store(highest + column.lane, after);
      store(total + column.lane, load(total + column.lane) * factor + sum);
      store(rescale + column.lane, factor);

      if (a.dropout > 0) {
        column.for_each_dropout([&](int64_t key, Vec<T> factors) NJT_INLINE_LAMBDA {
          store(column.at(scores, key), load(column.at(scores, key)) * factors);
        });
      }
    }
  }
};

}  // namespace njt::NJT_ISA
