// What happens to a tile between its matrix products. Each step goes down one column of vectors.
#pragma once

#include "attention/rows.h"
#include "simd/math.h"

namespace njt::NJT_ISA {

// Replaces each x <= 0 by e^x, as exp_nonpositive does. For float it takes fewer steps, and so
// gives up a few bits of results that are tiny beside the largest weight, e^0. Each step waits for
// the one before, so several vectors take it together.
template <class V, int Count>
NJT_INLINE void exponentiate(V (&x)[Count]) {
  if constexpr (std::is_same_v<Lane<V>, double>) {
    NJT_UNROLL for (V& each : x) each = exp_nonpositive(each);
  } else {
    // e^x = 2^power = 2^n * 2^r, where n is whole. A series, highest term first, gives 2^r.
    using Parts = ExpParts<V>;
    V power[Count], r[Count];
    NJT_UNROLL for (int i = 0; i < Count; ++i) power[i] = x[i] * (1 / Parts::kLn2);
    const auto sum_series = [&](const float (&series)[6]) NJT_INLINE_LAMBDA {
      NJT_UNROLL for (V& each : x) each = broadcast(series[0]);
      NJT_UNROLL for (int term = 1; term < 6; ++term) {
        NJT_UNROLL for (int i = 0; i < Count; ++i) x[i] = x[i] * r[i] + series[term];
      }
    };
#if defined(__AVX512F__)
    // One instruction takes the fraction, 0 <= r < 1, and one multiplies by 2^n.
    constexpr int kFloor = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
    NJT_UNROLL for (int i = 0; i < Count; ++i) r[i] = _mm512_reduce_ps(power[i], kFloor);
    sum_series({1.86713103e-3f, 9.01702829e-3f, 5.57999146e-2f, 2.40164450e-1f, 6.93151312e-1f, 1});
    NJT_UNROLL for (int i = 0; i < Count; ++i) {
      const __mmask16 is_normal = _mm512_cmp_ps_mask(power[i], broadcast(-126.f), _CMP_NLT_UQ);
      x[i] = _mm512_maskz_scalef_ps(is_normal, x[i], power[i]);
    }
#else
    // Here |r| <= 1/2.
    V biased_n[Count];
    NJT_UNROLL for (V& each : power) each = max_or_second(broadcast(-127.f), each);
    NJT_UNROLL for (int i = 0; i < Count; ++i) biased_n[i] = power[i] + Parts::kRounder;
    NJT_UNROLL for (int i = 0; i < Count; ++i) r[i] = power[i] - (biased_n[i] - Parts::kRounder);
    sum_series({1.32647272e-3f, 9.67151265e-3f, 5.55073374e-2f, 2.40222421e-1f, 6.93146978e-1f, 1});
    NJT_UNROLL for (int i = 0; i < Count; ++i) x[i] *= Parts::power_of_two(biased_n[i]);
#endif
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
    if (a_.pair_bias.given) add_pair_bias(scores);
    if (a_.cell_bias.given) add_cell_bias(scores);
    if (sequence_.ranges) {
      hide_outside_ranges(scores);
    } else {
      hide_outside_window(scores);
    }
  }

  // Copies this column of a tile to its place in a (B, H, keys, queries) array.
  NJT_NOINLINE void write_pairs(const T* tile, const Array& pairs) const {
    for (int64_t i = 0; i < real_lanes(); ++i) {
      T* to = pairs_of(pairs, i);
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        to[key * pairs.stride[2]] = at(tile, key)[i];
      }
    }
  }

  // The same for an (H, cells) array.
  NJT_NOINLINE void write_cells(const T* tile, const Array& cells) const {
    int64_t firsts[kLanes<T>];
    find_cells(cells, firsts);
    for (int64_t key = keys.begin; key < keys.end; key += kLanes<T>) {
      const int64_t count = smaller(kLanes<T>, keys.end - key);
      Vec<T> square[kLanes<T>];
      NJT_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = load(at(tile, key + smaller(i, count - 1)));
      }
      transpose<T>(square);
      for (int64_t i = 0; i < real_lanes(); ++i) {
        store_some(cells.at<T>() + firsts[i] + key, square[i], count);
      }
    }
  }

  // The maximum of the scores and `floor`, in which NaN does not count.
  NJT_INLINE Vec<T> highest(const T* scores, Vec<T> floor) const {
    Vec<T> partial[4] = {floor, floor, floor, floor};
    int64_t key = keys.begin;
    for (; key + 4 <= keys.end; key += 4) {
      NJT_UNROLL for (int i = 0; i < 4; ++i) {
        partial[i] = max_or_second(load(at(scores, key + i)), partial[i]);
      }
    }
    for (; key < keys.end; ++key) floor = max_or_second(load(at(scores, key)), floor);
    NJT_UNROLL for (const Vec<T>& each : partial) floor = max_or_second(each, floor);
    return floor;
  }

  // Calls visit(key, e^(score - shift)).
  template <class Visit>
  NJT_INLINE void for_each_weight(const T* scores, Vec<T> shift, Visit visit) const {
    const int64_t key = weigh_in_groups<kVectorRegisters / 4>(keys.begin, scores, shift, visit);
    weigh_in_groups<1>(key, scores, shift, visit);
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
  // Returns the first key that is left over.
  template <int Count, class Visit>
  NJT_INLINE int64_t weigh_in_groups(int64_t key, const T* scores, Vec<T> shift,
                                     Visit visit) const {
    for (; key + Count <= keys.end; key += Count) {
      Vec<T> weights[Count];
      NJT_UNROLL for (int i = 0; i < Count; ++i) weights[i] = load(at(scores, key + i)) - shift;
      exponentiate(weights);
      NJT_UNROLL for (int i = 0; i < Count; ++i) visit(key + i, weights[i]);
    }
    return key;
  }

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

  NJT_INLINE int64_t real_lanes() const { return smaller(kLanes<T>, block_.count - lane); }

  // Where the column's lane `i` meets the tile's first key.
  NJT_INLINE T* pairs_of(const Array& pairs, int64_t i) const {
    const int64_t query = block_.first_position + block_.step[lane + i];
    return pairs.at<T>(sequence_.index, block_.head[lane + i], first_key_) +
           query * pairs.stride[3];
  }

  NJT_NOINLINE void add_pair_bias(T* scores) const {
    const Array& pairs = a_.pair_bias;
    const int64_t lanes = real_lanes(), stride = pairs.stride[2];
    const auto add = [&](auto read) NJT_INLINE_LAMBDA {
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        const Vec<T> bias = read(key * stride);
        store(at(scores, key), bias == -kInfinity<T> ? bias : load(at(scores, key)) + bias);
      }
    };
    if (a_.group * block_.key_heads.size() == 1 && pairs.stride[3] == 1) {
      const T* first = pairs_of(pairs, 0);
      return add([&](int64_t place) NJT_INLINE_LAMBDA { return load_some(first + place, lanes); });
    }
    const T* firsts[kLanes<T>];
    for (int i = 0; i < kLanes<T>; ++i) firsts[i] = pairs_of(pairs, i < lanes ? i : 0);
    add([&](int64_t place) NJT_INLINE_LAMBDA {
      Vec<T> bias{};
      NJT_UNROLL for (int i = 0; i < kLanes<T>; ++i) bias[i] = firsts[i][place];
      return bias;
    });
  }

  // Where each lane meets the tile's first key. Spare lanes repeat the first.
  NJT_INLINE void find_cells(const Array& cells, int64_t* firsts) const {
    const int64_t corner = a_.first_cells[sequence_.index] + first_key_;
    for (int64_t i = 0; i < kLanes<T>; ++i) {
      const int64_t own = lane + (i < real_lanes() ? i : 0);
      const int64_t query = block_.first_position + block_.step[own];
      firsts[i] = block_.head[own] * cells.stride[0] + corner + query * sequence_.keys;
    }
  }

  // A query's cells lie along the keys, so a square of them is transposed at a time.
  NJT_NOINLINE void add_cell_bias(T* scores) const {
    int64_t firsts[kLanes<T>];
    find_cells(a_.cell_bias, firsts);
    for (int64_t key = keys.begin; key < keys.end; key += kLanes<T>) {
      const int64_t count = smaller(kLanes<T>, keys.end - key);
      Vec<T> square[kLanes<T>];
      with_stored_type<T>(a_.cell_bias.dtype, [&](auto stored) NJT_INLINE_LAMBDA {
        const auto* cells = a_.cell_bias.at<decltype(stored)>() + key;
        const uintptr_t to_next_column = kLanes<T> * sequence_.keys * sizeof(stored);
        for (int i = 0; i < kLanes<T>; ++i) {
          square[i] = load_some(cells + firsts[i], count);
          const uintptr_t next = reinterpret_cast<uintptr_t>(cells + firsts[i]) + to_next_column;
          __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
        }
      });
      transpose<T>(square);
      NJT_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
        if (i < count) store(at(scores, key + i), load(at(scores, key + i)) + square[i]);
      }
    }
  }

  NJT_NOINLINE void hide_outside_ranges(T* scores) const {
    using Index = IntLike<T>;
    Vec<Index> begin, end;
    __builtin_memcpy(&begin, block_.first_seen + lane, sizeof(begin));
    __builtin_memcpy(&end, block_.end_of_seen + lane, sizeof(end));
    const Vec<T> hidden = broadcast(-kInfinity<T>);
    for (int64_t key = keys.begin; key < unmasked_.begin; ++key) {
      store(at(scores, key), begin > Index(first_key_ + key) ? hidden : load(at(scores, key)));
    }
    for (int64_t key = unmasked_.end; key < keys.end; ++key) {
      store(at(scores, key), end <= Index(first_key_ + key) ? hidden : load(at(scores, key)));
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

      const Vec<T> before = load(highest + column.lane);
      const Vec<T> after = column.highest(scores, before), shift = softmax_shift(after);
      Vec<T> factor[] = {before - shift}, sum{};
      exponentiate(factor);
      column.for_each_weight(scores, shift, [&](int64_t key, Vec<T> weight) NJT_INLINE_LAMBDA {
        store(column.at(scores, key), weight);
        sum += weight;
      });
      store(highest + column.lane, after);
      store(total + column.lane, load(total + column.lane) * factor[0] + sum);
      store(rescale + column.lane, factor[0]);

      if (a.dropout > 0) {
        column.for_each_dropout([&](int64_t key, Vec<T> factors) NJT_INLINE_LAMBDA {
          store(column.at(scores, key), load(column.at(scores, key)) * factors);
        });
      }
    }
  }
};

}  // namespace njt::NJT_ISA
