// Loads and stores of the first lanes of a vector, which short sequences make the common case.
// They touch no memory beyond those lanes.
#pragma once

#include "simd/simd.h"

namespace njt::NJT_ISA {

// A value of 2, 4, 8 or 16 bytes that fits a register.
template <int Size>
using Bytes =
    std::conditional_t<(Size > 4),
                       std::conditional_t<Size == 8, uint64_t, VectorOf<uint64_t, 2>::type>,
                       std::conditional_t<Size == 2, uint16_t, uint32_t>>;

template <int Size>
struct ByteHalves {
  Bytes<Size / 2> low, high;
};

// Without masked moves, fewer than `Size` bytes move as a half, a quarter and so on, down to one
// element of `Least` bytes: one move for each bit of `bytes`.

template <int Size, int Least>
NJT_INLINE Bytes<Size> load_pieces(const char* from, int64_t bytes) {
  if constexpr (Size == Least) {
    return 0;
  } else {
    constexpr int kHalf = Size / 2;
    Bytes<kHalf> low = load_pieces<kHalf, Least>(from + (bytes & kHalf), bytes), high = 0;
    if (bytes & kHalf) {
      high = low;
      __builtin_memcpy(&low, from, kHalf);
    }
    if constexpr (Size == 16) {
      return Bytes<Size>{low, high};
    } else {
      return bit_cast<Bytes<Size>>(ByteHalves<Size>{low, high});
    }
  }
}

template <int Size, int Least>
NJT_INLINE void store_pieces(char* to, Bytes<Size> value, int64_t bytes) {
  if constexpr (Size > Least) {
    constexpr int kHalf = Size / 2;
    const auto halves = bit_cast<ByteHalves<Size>>(value);
    Bytes<kHalf> rest = halves.low;
    if (bytes & kHalf) {
      __builtin_memcpy(to, &rest, kHalf);
      to += kHalf;
      rest = halves.high;
    }
    store_pieces<kHalf, Least>(to, rest, bytes);
  }
}

// Inlined at each of their many uses, these branches would take much of the time to build. The
// functions are static so that GCC knows which registers they leave alone.

template <int Size, int Least>
static NJT_NOINLINE Bytes<Size> call_load_pieces(const char* from, int64_t bytes) {
  return load_pieces<Size, Least>(from, bytes);
}

template <int Size, int Least>
static NJT_NOINLINE void call_store_pieces(char* to, Bytes<Size> value, int64_t bytes) {
  store_pieces<Size, Least>(to, value, bytes);
}

template <class Stored, class Result = Unconverted<Stored>>
NJT_INLINE Result load_first_unconverted(const Stored* from, int64_t count) {
#if defined(__AVX512F__)
  const uint16_t mask = (1u << count) - 1;
  if constexpr (sizeof(Stored) == 8) return Result(_mm512_maskz_loadu_epi64(mask, from));
  if constexpr (sizeof(Stored) == 4) return Result(_mm512_maskz_loadu_epi32(mask, from));
  if constexpr (sizeof(Stored) == 2) return Result(_mm256_maskz_loadu_epi16(mask, from));
#else
  constexpr int kSize = sizeof(Result), kLeast = sizeof(Stored);
  if (count == kSize / kLeast) return load_unconverted(from);
  if constexpr (kSize == 32) {
#if defined(__AVX2__)
    const auto mask = __m256i(first_lanes<float>(count * (kLeast / sizeof(float))));
    return Result(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
#endif
  } else if constexpr (kSize == 2 * kLeast) {
    Result vector{};
    if (count > 0) vector[0] = *from;
    return vector;
  } else if constexpr (kSize == 8) {
    return bit_cast<Result>(
        load_pieces<kSize, kLeast>(reinterpret_cast<const char*>(from), count * kLeast));
  } else {
    return bit_cast<Result>(
        call_load_pieces<kSize, kLeast>(reinterpret_cast<const char*>(from), count * kLeast));
  }
#endif
}

template <class Stored>
NJT_INLINE void store_first_unconverted(Stored* to, Unconverted<Stored> vector, int64_t count) {
#if defined(__AVX512F__)
  const uint16_t mask = (1u << count) - 1;
  if constexpr (sizeof(Stored) == 8) _mm512_mask_storeu_epi64(to, mask, __m512i(vector));
  if constexpr (sizeof(Stored) == 4) _mm512_mask_storeu_epi32(to, mask, __m512i(vector));
  if constexpr (sizeof(Stored) == 2) _mm256_mask_storeu_epi16(to, mask, __m256i(vector));
#else
  constexpr int kSize = sizeof(vector), kLeast = sizeof(Stored);
  if (count == kSize / kLeast) {
    store_unconverted(to, vector);
  } else if constexpr (kSize == 32 || kSize == 2 * kLeast) {
    // A call gains nothing here: these are few lanes, or their loads are already masked.
    NJT_UNROLL for (int lane = 0; lane + 1 < kSize / kLeast; ++lane) {
      if (lane >= count) break;
      to[lane] = vector[lane];
    }
  } else {
    call_store_pieces<kSize, kLeast>(reinterpret_cast<char*>(to), bit_cast<Bytes<kSize>>(vector),
                                     count * kLeast);
  }
#endif
}

// Reads `count` elements, from 0 to a whole vector. The other lanes hold zero.
template <class Stored>
NJT_INLINE Vec<Number<Stored>> load_first(const Stored* from, int64_t count) {
  if constexpr (std::is_arithmetic_v<Stored>) {
    return load_first_unconverted(from, count);
  } else {
    // AVX2 converts straight from memory. Elsewhere a second conversion would only be more code.
    if (kVectorBytes == 32 && count == kLanes<float>) return load(from);
    return widen(load_first_unconverted(from, count), Stored{});
  }
}

// Writes `count` elements, from 0 to a whole vector.
template <class Stored>
NJT_INLINE void store_first(Stored* to, Vec<Number<Stored>> vector, int64_t count) {
  if constexpr (std::is_arithmetic_v<Stored>) {
    store_first_unconverted(to, vector, count);
  } else {
    store_first_unconverted(to, narrow(vector, Stored{}), count);
  }
}

}  // namespace njt::NJT_ISA
