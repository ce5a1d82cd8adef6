// Loads and stores for the segment kernels. Short sequences make partial vectors the common case,
// so every element type gets masked moves where the instruction set has them.
#pragma once

#include "simd.h"

namespace njt::NJT_ISA {

// The type in which the segment kernels compute: integers stay as they are.
template <class Stored>
using Number = std::conditional_t<std::is_integral_v<Stored>, Stored, Accumulator<Stored>>;

template <class Stored>
NJT_INLINE Vec<Number<Stored>> load_all(const Stored* from) {
  if constexpr (std::is_integral_v<Stored>) {
    Vec<Stored> vector;
    __builtin_memcpy(&vector, from, sizeof(vector));
    return vector;
  } else {
    return load(from);
  }
}

template <class Stored>
NJT_INLINE void store_all(Stored* to, Vec<Number<Stored>> vector) {
  if constexpr (std::is_integral_v<Stored>) {
    __builtin_memcpy(to, &vector, sizeof(vector));
  } else {
    store(to, vector);
  }
}

// Reads `count` elements, from 0 to a whole vector. The other lanes hold zero.
template <class Stored, class T = Number<Stored>>
NJT_INLINE Vec<T> load_first(const Stored* from, int64_t count) {
#if defined(__AVX512F__)
  const uint16_t mask = (1u << count) - 1;
  if constexpr (sizeof(Stored) == 8) {
    return bit_cast<Vec<T>>(_mm512_maskz_loadu_epi64(mask, from));
  } else if constexpr (sizeof(Stored) == 4) {
    return bit_cast<Vec<T>>(_mm512_maskz_loadu_epi32(mask, from));
  } else {
    return widen(bit_cast<HalfBits>(_mm256_maskz_loadu_epi16(mask, from)), Stored{});
  }
#else
  if (count == kLanes<T>) return load_all(from);
  if constexpr (std::is_integral_v<Stored>) {
    Vec<T> vector{};
    NJT_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (lane < count) vector[lane] = from[lane];
    }
    return vector;
  } else {
    return load_partial(from, count);
  }
#endif
}

// Writes `count` elements, from 0 to a whole vector.
template <class Stored, class T = Number<Stored>>
NJT_INLINE void store_first(Stored* to, Vec<Number<Stored>> vector, int64_t count) {
#if defined(__AVX512F__)
  const uint16_t mask = (1u << count) - 1;
  if constexpr (sizeof(Stored) == 8) {
    _mm512_mask_storeu_epi64(to, mask, bit_cast<__m512i>(vector));
  } else if constexpr (sizeof(Stored) == 4) {
    _mm512_mask_storeu_epi32(to, mask, bit_cast<__m512i>(vector));
  } else {
    _mm256_mask_storeu_epi16(to, mask, bit_cast<__m256i>(narrow(vector, Stored{})));
  }
#else
  if (count == kLanes<T>) return store_all(to, vector);
  if constexpr (std::is_integral_v<Stored>) {
    NJT_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (lane < count) to[lane] = vector[lane];
    }
  } else {
    store_partial(to, vector, count);
  }
#endif
}

// Exchanges each lane with the one whose index differs in the bit `distance`.
template <class V>
NJT_INLINE V exchange_lanes(V vector, int distance) {
#if defined(__clang__)
  V result;
  NJT_UNROLL for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) {
    result[lane] = vector[lane ^ distance];
  }
  return result;
#else
  return __builtin_shuffle(vector, lane_indices<IntLike<Lane<V>>>() ^ distance);
#endif
}

}  // namespace njt::NJT_ISA
