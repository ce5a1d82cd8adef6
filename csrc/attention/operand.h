// Rows of q, k, v or grad_out in scratch memory, in the form that the matrix products read.
//
// That is the accumulator's type, except in the unit that is built for the bfloat16 dot product.
// It multiplies two pairs of bfloat16 and adds both products to a float. There each "float" of an
// operand is really such a pair, of two terms that lie side by side in the product's sum.
#pragma once

#include "attention/rows.h"
#include "simd/matmul_tile.h"

namespace njt::NJT_ISA {

#if !defined(NJT_BFLOAT16_PAIRS)

template <class T>
using Left = LeftOperand<T>;

template <class T>
struct Operand {
  Rows<T> rows;

  static Operand take(Arena& arena, int64_t count, int64_t size) {
    return {arena.take_rows<T>(count, size)};
  }
  NJT_INLINE Operand from(int64_t row) const { return {rows.from(row)}; }

  NJT_INLINE void read(const Array& array, int64_t first, int64_t count, int64_t head) const {
    read_keys(rows, array, first, count, head);
  }
  // Only here is `scale` applied. See kInPairs.
  NJT_INLINE void read(const Array& array, const QueryBlock<T>& block, T scale) const {
    read_queries(rows, array, block, scale);
  }
  NJT_INLINE void prepare_sums_over_rows(int64_t) const {}
};

#else

template <class T>
struct Left : LeftOperand<T> {
  NJT_INLINE static Vec<T> spread(const T* pair) { return _mm512_set1_ps(*pair); }
  NJT_INLINE static Vec<T> multiply_add(Vec<T> sum, Vec<T> a, Vec<T> b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
};

// The 32 bfloat16 of a vector in the order 0, 16, 1, 17, ...
NJT_INLINE Vec<float> interleave_halves(__m512i halves) {
  const auto order = lane_indices<uint32_t>() * 0x10001u + (16u << 16);
  return Vec<float>(_mm512_permutexvar_epi16(__m512i(order), halves));
}

template <class T>
struct Operand {
  Rows<T> rows;       // Pairs of features.
  Rows<T> row_pairs;  // Row n has a pair for each feature, from rows 2n and 2n + 1.

  static Operand take(Arena& arena, int64_t count, int64_t size) {
    return {arena.take_rows<T>(count, divide_up(size, 2)),
            arena.take_rows<T>(divide_up(count, 2), size)};
  }
  NJT_INLINE Operand from(int64_t row) const { return {rows.from(row), row_pairs.from(row / 2)}; }

  NJT_NOINLINE void read(const Array& array, int64_t first, int64_t count, int64_t head) const {
    const BFloat16* start = array.at<BFloat16>(first, head);
    const int64_t stride = array.stride[0];
    copy(array, count, [=](int64_t row) NJT_INLINE_LAMBDA { return start + row * stride; });
  }
  NJT_NOINLINE void read(const Array& array, const QueryBlock<T>& block, T) const {
    copy(array, block.count, block.template rows_in<BFloat16>(array));
  }

  // A last row without a partner is paired with zeros.
  NJT_NOINLINE void prepare_sums_over_rows(int64_t count) const {
    const Rows<T> from = rows, to = row_pairs;
    for (int64_t row = 0; row < count; row += 2) {
      const __mmask8 has_partner = row + 1 < count ? 0xf0 : 0;
      const T *even = from[row], *odd = from[smaller(row + 1, count - 1)];
      for (int64_t feature = 0; feature < to.width; feature += kLanes<T>) {
        const auto half = [=](const T* pairs) NJT_INLINE_LAMBDA {
          return _mm256_load_si256(reinterpret_cast<const __m256i*>(pairs + feature / 2));
        };
        const __m512i low = _mm512_maskz_broadcast_i64x4(0x0f, half(even));
        store(to[row / 2] + feature,
              interleave_halves(_mm512_mask_broadcast_i64x4(low, has_partner, half(odd))));
      }
    }
  }

 private:
  template <class Source>
  NJT_INLINE void copy(const Array& array, int64_t count, Source source) const {
    const Rows<T> to = rows;
    const int64_t size = array.size[2], stride = array.stride[2];
    if (stride != 1) {
      to.clear(count);
      for (int64_t row = 0; row < count; ++row) {
        char* bytes = reinterpret_cast<char*>(to[row]);
        for (int64_t i = 0; i < size; ++i) {
          __builtin_memcpy(bytes + i * sizeof(BFloat16), source(row) + i * stride,
                           sizeof(BFloat16));
        }
      }
      return;
    }
    constexpr int64_t kCount = 2 * kLanes<T>;
    for (int64_t feature = 0; feature < size; feature += kCount) {
      const __mmask32 real = (uint64_t{1} << smaller(kCount, size - feature)) - 1;
      for (int64_t row = 0; row < count; ++row) {
        store(to[row] + feature / 2, Vec<T>(_mm512_maskz_loadu_epi16(real, source(row) + feature)));
      }
    }
  }
};

#endif

}  // namespace njt::NJT_ISA
