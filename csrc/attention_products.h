// The three matrix products of a tile. Each has a form for keys in scratch memory, and a direct
// form for keys in their tensor.
//
//   pair_up          tile[key][query] = keys[key] . queries[query]
//   sum_over_keys    sums[query] += tile[key][query] * keys[key]
//   sum_over_queries sums[key] += tile[key][query] * queries[query]
#pragma once

#include "attention_rows.h"
#include "matmul_tile.h"

namespace njt::NJT_ISA {

// `columns` holds the queries transposed.
template <class T>
NJT_NOINLINE void pair_up(T* scores, const Tile& tile, Rows<T> keys, const T* columns) {
  tile.split_by_keys([&](Range some, Range vectors) NJT_INLINE_LAMBDA {
    const int64_t lane = vectors.begin * kLanes<T>;
    T* corner = scores + some.begin * kBlockRows<T> + lane;
    multiply(
        LeftOperand<T>{keys[some.begin], keys.width, 1},
        RightOperand<T>{columns + lane, kBlockRows<T>}, some.size(), vectors.size() * kLanes<T>,
        keys.size, [](int64_t, int64_t) NJT_INLINE_LAMBDA { return Vec<T>{}; },
        [=](int64_t key, int64_t query, Vec<T> sum)
            NJT_INLINE_LAMBDA { store(corner + key * kBlockRows<T> + query, sum); });
  });
}

// Multiplies the old sums by `rescale`, one for each query, if that is given.
template <bool Rescales, class T>
NJT_NOINLINE void sum_over_keys(Rows<T> sums, const T* rescale, const T* weights, const Tile& tile,
                                const QueryBlock<T>& block, Rows<T> keys) {
  tile.split_by_vectors([&](Range some, Range vectors) NJT_INLINE_LAMBDA {
    const Range lanes = block.lanes(vectors);
    const Rows<T> own = sums.from(lanes.begin);
    multiply(
        LeftOperand<T>{weights + some.begin * kBlockRows<T> + lanes.begin, 1, kBlockRows<T>},
        RightOperand<T>{keys[some.begin], keys.width}, lanes.size(), keys.width, some.size(),
        [=](int64_t query, int64_t feature) NJT_INLINE_LAMBDA {
          const Vec<T> sum = load(own[query] + feature);
          return Rescales ? sum * rescale[lanes.begin + query] : sum;
        },
        [=](int64_t query, int64_t feature, Vec<T> sum)
            NJT_INLINE_LAMBDA { store(own[query] + feature, sum); });
  });
}

template <class T>
NJT_NOINLINE void sum_over_queries(Rows<T> sums, const T* weights, const Tile& tile,
                                   const QueryBlock<T>& block, Rows<T> queries) {
  tile.split_by_keys([&](Range some, Range vectors) NJT_INLINE_LAMBDA {
    const Range lanes = block.lanes(vectors);
    const Rows<T> own = sums.from(some.begin);
    multiply(
        LeftOperand<T>{weights + some.begin * kBlockRows<T> + lanes.begin, kBlockRows<T>, 1},
        RightOperand<T>{queries[lanes.begin], queries.width}, some.size(), queries.width,
        lanes.size(),
        [=](int64_t key, int64_t feature) NJT_INLINE_LAMBDA { return load(own[key] + feature); },
        [=](int64_t key, int64_t feature, Vec<T> sum)
            NJT_INLINE_LAMBDA { store(own[key] + feature, sum); });
  });
}

// Some keys of a (Tk, Hkv, features) tensor, for the key heads of a block.
template <class Stored>
struct DirectKeys {
  Stored* data;
  int64_t count, heads, key_stride, head_stride;

  NJT_INLINE DirectKeys(const Array& array, const AttentionSequence& sequence, Range keys,
                        Range key_heads)
      : data(array.at<Stored>(sequence.first_key + keys.begin, key_heads.begin)),
        count(keys.size()),
        heads(key_heads.size()),
        key_stride(array.stride[0]),
        head_stride(array.stride[1]) {}

  NJT_INLINE Stored* at(int64_t key, int64_t head) const {
    return data + key * key_stride + head * head_stride;
  }
};

// In the direct forms, each key head has `rows` adjacent lanes.

template <class Stored, class T>
NJT_NOINLINE void pair_up_direct(T* scores, DirectKeys<Stored> keys, Rows<T> queries,
                                 int64_t rows) {
  with_constant<Attention::kMostDirectRows>(rows, [&](auto constant) NJT_INLINE_LAMBDA {
    constexpr int kRows = decltype(constant)::value;
    for (int64_t key = 0; key < keys.count; ++key, scores += kBlockRows<T>) {
      store(scores + (keys.heads * kRows - 1) / kLanes<T> * kLanes<T>, Vec<T>{});  // Spare lanes.
      for (int64_t head = 0; head < keys.heads; ++head) {
        const Stored* from = keys.at(key, head);
        const Rows<T> own = queries.from(head * kRows);
        Vec<T> sums[kRows] = {};
        for_each_vector<T>(queries.size, [&](int64_t feature, int64_t lanes) NJT_INLINE_LAMBDA {
          const Vec<T> part = load_some(from + feature, lanes);
          NJT_UNROLL for (int row = 0; row < kRows; ++row) {
            sums[row] += part * load(own[row] + feature);
          }
        });
        NJT_UNROLL for (int row = 0; row < kRows; ++row) {
          scores[head * kRows + row] = sum_lanes(sums[row]);
        }
      }
    }
  });
}

template <class Stored, class T>
NJT_NOINLINE void sum_over_keys_direct(Rows<T> sums, const T* weights, DirectKeys<Stored> keys,
                                       int64_t rows) {
  constexpr int64_t kKeysAtOnce = 4;  // Few enough for the processor to follow each as a stream.
  with_constant<Attention::kMostDirectRows>(rows, [&](auto constant) NJT_INLINE_LAMBDA {
    constexpr int kRows = decltype(constant)::value;
    for (int64_t first = 0; first < keys.count; first += kKeysAtOnce) {
      const int64_t end = smaller(first + kKeysAtOnce, keys.count);
      for (int64_t head = 0; head < keys.heads; ++head) {
        const Rows<T> own = sums.from(head * kRows);
        for_each_vector<T>(sums.size, [&](int64_t feature, int64_t lanes) NJT_INLINE_LAMBDA {
          Vec<T> sum[kRows];
          NJT_UNROLL for (int row = 0; row < kRows; ++row) sum[row] = load(own[row] + feature);
          for (int64_t key = first; key < end; ++key) {
            const Vec<T> part = load_some(keys.at(key, head) + feature, lanes);
            const T* weight = weights + key * kBlockRows<T> + head * kRows;
            NJT_UNROLL for (int row = 0; row < kRows; ++row) sum[row] += part * weight[row];
          }
          NJT_UNROLL for (int row = 0; row < kRows; ++row) store(own[row] + feature, sum[row]);
        });
      }
    }
  });
}

// A block holds all the rows of its key heads, so this writes each finished sum to its tensor.
template <class Stored, class T>
NJT_NOINLINE void sum_over_queries_direct(DirectKeys<Stored> sums, const T* weights,
                                          Rows<T> queries, int64_t rows) {
  for (int64_t key = 0; key < sums.count; ++key, weights += kBlockRows<T>) {
    for (int64_t head = 0; head < sums.heads; ++head) {
      for_each_vector<T>(queries.size, [&](int64_t feature, int64_t lanes) NJT_INLINE_LAMBDA {
        Vec<T> sum{};
        for (int64_t lane = head * rows; lane < (head + 1) * rows; ++lane) {
          sum += load(queries[lane] + feature) * weights[lane];
        }
        store_some(sums.at(key, head) + feature, sum, lanes);
      });
    }
  }
}

}  // namespace njt::NJT_ISA
