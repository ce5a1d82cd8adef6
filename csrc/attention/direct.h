// The products of attention/products.h for a sequence with very few queries, as in decoding. They
// read keys where they lie, with features in the lanes. Each key head has `rows` adjacent queries.
#pragma once

#include "attention/prefetch.h"
#include "attention/rows.h"
#include "simd/matmul_tile.h"

namespace njt::NJT_ISA {

// Such sequences may also be tiny and countless. Then the next ones' queries are wanted soon.
template <class T>
NJT_INLINE void prefetch_following(const Array& array, const QueryBlock<T>& block) {
  with_stored_type<T>(array.dtype, [&](auto stored) NJT_INLINE_LAMBDA {
    const auto row_of = block.template rows_in<decltype(stored)>(array);
    for (int64_t lane = 0; lane < block.count; ++lane) {
      for (int64_t feature = 0; feature < array.size[2]; feature += kCacheLine / sizeof(stored)) {
        prefetch_ahead(row_of(lane) + feature, array.stride[0]);
      }
    }
  });
}

// Some keys of a (Tk, Hkv, features) tensor, for the key heads of a block.
struct KeyBlock {
  const Array& array;
  const AttentionSequence& sequence;
  Range keys, key_heads;
};

// The same, with their type.
template <class Stored>
struct DirectKeys {
  Stored* data;
  int64_t count, heads, key_stride, head_stride;

  NJT_INLINE explicit DirectKeys(const KeyBlock& block)
      : data(block.array.at<Stored>(block.sequence.first_key + block.keys.begin,
                                    block.key_heads.begin)),
        count(block.keys.size()),
        heads(block.key_heads.size()),
        key_stride(block.array.stride[0]),
        head_stride(block.array.stride[1]) {}

  NJT_INLINE Stored* at(int64_t key, int64_t head) const {
    return data + key * key_stride + head * head_stride;
  }
};

template <class Stored, class T>
NJT_NOINLINE NJT_FLATTEN void pair_up_direct(T* scores, DirectKeys<Stored> keys, Rows<T> queries,
                                             int64_t rows) {
  with_constant<Attention::kMostDirectRows>(rows, [&](auto constant) NJT_OUTER_LAMBDA {
    constexpr int kRows = decltype(constant)::value;
    for (int64_t key = 0; key < keys.count; ++key, scores += kBlockRows<T>) {
      store(scores + (keys.heads * kRows - 1) / kLanes<T> * kLanes<T>, Vec<T>{});  // Spare lanes.
      for (int64_t head = 0; head < keys.heads; ++head) {
        const Stored* from = keys.at(key, head);
        const Rows<T> own = queries.from(head * kRows);
        Vec<T> sums[kRows] = {};
        for_each_vector<T>(queries.size, [&](int64_t feature, int64_t lanes) NJT_INLINE_LAMBDA {
          const Vec<T> part = load_some(from + feature, lanes);
          prefetch_ahead(from + feature, keys.key_stride);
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
NJT_NOINLINE NJT_FLATTEN void sum_over_keys_direct(Rows<T> sums, const T* weights,
                                                   DirectKeys<Stored> keys, int64_t rows) {
  constexpr int64_t kKeysAtOnce = 4;  // Few enough for the processor to follow each as a stream.
  with_constant<Attention::kMostDirectRows>(rows, [&](auto constant) NJT_OUTER_LAMBDA {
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
            prefetch_ahead(keys.at(key, head) + feature, keys.key_stride);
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
        prefetch_ahead(sums.at(key, head) + feature, sums.key_stride);
      });
    }
  }
}

// The three, for keys of any dtype.

template <class T>
NJT_INLINE void pair_up_direct(T* scores, const KeyBlock& keys, Rows<T> queries, int64_t rows) {
  with_stored_type<T>(keys.array.dtype, [&](auto stored) NJT_INLINE_LAMBDA {
    pair_up_direct(scores, DirectKeys<decltype(stored)>(keys), queries, rows);
  });
}

template <class T>
NJT_INLINE void sum_over_keys_direct(Rows<T> sums, const T* weights, const KeyBlock& keys,
                                     int64_t rows) {
  with_stored_type<T>(keys.array.dtype, [&](auto stored) NJT_INLINE_LAMBDA {
    sum_over_keys_direct(sums, weights, DirectKeys<decltype(stored)>(keys), rows);
  });
}

template <class T>
NJT_INLINE void sum_over_queries_direct(const KeyBlock& sums, const T* weights, Rows<T> queries,
                                        int64_t rows) {
  with_stored_type<T>(sums.array.dtype, [&](auto stored) NJT_INLINE_LAMBDA {
    sum_over_queries_direct(DirectKeys<decltype(stored)>(sums), weights, queries, rows);
  });
}

}  // namespace njt::NJT_ISA
