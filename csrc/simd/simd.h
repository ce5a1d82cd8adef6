// Vectors of float and double, as wide as the instruction set being compiled. They are the
// compiler's own vector types, so +, *, <, ?: and [] work on them, with scalars too.
#pragma once

#include "runtime/array.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define NJT_UNROLL _Pragma("GCC unroll 32")

namespace njt::NJT_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vec = typename VectorOf<T, kLanes<T>>::type;
// The type of one lane of the vector type V.
template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;
// A signed integer as wide as T. Comparing two Vec<T> gives a Vec<IntLike<T>> of -1 and 0.
template <class T>
using IntLike = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

template <class T>
constexpr T kInfinity = static_cast<T>(__builtin_inf());

template <class To, class From>
NJT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

NJT_INLINE constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
NJT_INLINE constexpr int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
NJT_INLINE constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
NJT_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

template <class T>
NJT_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};  // Unlike adding zero, this keeps -0 and so compiles to nothing.
}

// 0, 1, 2, ...
template <class T>
NJT_INLINE Vec<T> lane_indices() {
  Vec<T> indices{};
  NJT_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) indices[lane] = lane;
  return indices;
}

// Each returns `b` where either is NaN, as the x86 instruction does.
template <class V>
NJT_INLINE V max_or_second(V a, V b) {
  if constexpr (std::is_same_v<V, Vec<float>>) {
#if defined(__AVX512F__)
    return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#elif defined(__SSE2__)
    return _mm_max_ps(a, b);
#endif
  }
#if defined(__SSE2__) && !defined(__SSE4_2__)
  if constexpr (std::is_same_v<V, Vec<int64_t>>) {
    // SSE2 compares only 32 bits. Where the high halves are equal, the borrow of b - a decides.
    const __m128i x = __m128i(a), y = __m128i(b);
    const __m128i high = _mm_cmpgt_epi32(x, y) | (_mm_cmpeq_epi32(x, y) & _mm_sub_epi64(y, x));
    return b ^ ((a ^ b) & V(_mm_shuffle_epi32(high, 0xf5)));
  }
#endif
  return a > b ? a : b;
}
template <class V>
NJT_INLINE V min_or_second(V a, V b) {
  return a < b ? a : b;
}

// Each returns NaN where either is NaN, as torch.maximum does. They take scalars too.
template <class V>
NJT_INLINE V maximum(V a, V b) {
  return a != a ? a : max_or_second(a, b);
}
template <class V>
NJT_INLINE V minimum(V a, V b) {
  return a != a ? a : min_or_second(a, b);
}

// Folds the lanes in halves with `combine`, which is given vectors of several widths.
template <class V, class Combine>
NJT_INLINE Lane<V> reduce_lanes(V vector, Combine combine) {
  constexpr int kCount = sizeof(V) / sizeof(Lane<V>);
  if constexpr (kCount == 2) {
    return combine(vector[0], vector[1]);
  } else {
    struct Halves {
      typename VectorOf<Lane<V>, kCount / 2>::type low, high;
    };
    const Halves halves = bit_cast<Halves>(vector);
    return reduce_lanes(combine(halves.low, halves.high), combine);
  }
}
template <class V>
NJT_INLINE Lane<V> sum_lanes(V vector) {
  return reduce_lanes(vector, [](auto a, auto b) NJT_INLINE_LAMBDA { return a + b; });
}
template <class V>
NJT_INLINE Lane<V> max_lanes(V vector) {
  return reduce_lanes(vector, [](auto a, auto b) NJT_INLINE_LAMBDA { return maximum(a, b); });
}

// Conversions between float and the 16-bit types. Narrowing rounds to nearest, ties to even.

using HalfBits = VectorOf<uint16_t, kLanes<float>>::type;

NJT_INLINE Vec<uint32_t> zero_extend(HalfBits bits) {
#if defined(__AVX512F__)
  return bit_cast<Vec<uint32_t>>(_mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(bits)));
#elif defined(__AVX2__)
  return bit_cast<Vec<uint32_t>>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(bits)));
#else
  return __builtin_convertvector(bits, Vec<uint32_t>);
#endif
}

NJT_INLINE Vec<float> widen(HalfBits bits, BFloat16) {
  return bit_cast<Vec<float>>(zero_extend(bits) << 16);
}

NJT_INLINE HalfBits narrow(Vec<float> vector, BFloat16) {
#if defined(NJT_BFLOAT16_PAIRS)
  return bit_cast<HalfBits>(
      _mm512_cvtneps_pbh(vector));  // Subnormals become 0, as in its products.
#else
  const auto bits = bit_cast<Vec<uint32_t>>(vector);
  const auto rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(vector != vector ? broadcast(0x7fc0u) : rounded, HalfBits);
#endif
}

NJT_INLINE Vec<float> widen(HalfBits bits, Float16) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(bits));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(bit_cast<__m128i>(bits));
#else
  const auto wide = zero_extend(bits), magnitude = wide & 0x7fff;
  const auto subnormal = bit_cast<Vec<uint32_t>>(
      __builtin_convertvector(bit_cast<Vec<int32_t>>(magnitude), Vec<float>) * 0x1p-24f);
  const auto normal = (magnitude << 13) + ((127 - 15) << 23);
  const auto finite = magnitude < 0x400 ? subnormal : normal;
  const auto result = magnitude >= 0x7c00 ? normal | 0x7f800000 : finite;
  return bit_cast<Vec<float>>(result | (wide & 0x8000) << 16);
#endif
}

NJT_INLINE HalfBits narrow(Vec<float> vector, Float16) {
#if defined(__AVX512F__)
  return bit_cast<HalfBits>(_mm512_maskz_cvtps_ph(0xffff, vector, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return bit_cast<HalfBits>(_mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
#else
  const auto bits = bit_cast<Vec<uint32_t>>(vector), magnitude = bits & 0x7fffffff;
  const auto absolute = bit_cast<Vec<float>>(magnitude);
  // The last place of 0.5f is 2^-24, the step between subnormal halves, so adding it rounds.
  const auto subnormal = bit_cast<Vec<uint32_t>>(absolute + 0.5f) - bit_cast<uint32_t>(0.5f);
  const auto normal = (magnitude - ((127 - 15) << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  auto result = absolute < 0x1p-14f ? subnormal : normal;
  result = absolute >= 0x1p16f ? broadcast(0x7c00u) : result;
  result = vector != vector ? broadcast(0x7e00u) : result;
  return __builtin_convertvector(result | (bits >> 16 & 0x8000), HalfBits);
#endif
}

// Loads and stores need no alignment, and convert between the stored type and this one.
template <class Stored>
using Number = std::conditional_t<std::is_integral_v<Stored>, Stored, Accumulator<Stored>>;

// A vector's worth of elements as they are stored.
template <class Stored>
using Unconverted = std::conditional_t<sizeof(Stored) == 2, HalfBits, Vec<Number<Stored>>>;

template <class Stored>
NJT_INLINE Unconverted<Stored> load_unconverted(const Stored* from) {
  if constexpr (std::is_floating_point_v<Stored>) {
    typedef Stored Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(Stored))));
    return *reinterpret_cast<const Unaligned*>(from);
  } else {
    Unconverted<Stored> bits;
    __builtin_memcpy(&bits, from, sizeof(bits));
    return bits;
  }
}

template <class Stored>
NJT_INLINE void store_unconverted(Stored* to, Unconverted<Stored> vector) {
  if constexpr (std::is_floating_point_v<Stored>) {
    typedef Stored Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(Stored))));
    *reinterpret_cast<Unaligned*>(to) = vector;
  } else {
    __builtin_memcpy(to, &vector, sizeof(vector));
  }
}

template <class Stored>
NJT_INLINE Vec<Number<Stored>> load(const Stored* from) {
  if constexpr (std::is_arithmetic_v<Stored>) {
    return load_unconverted(from);
  } else {
    return widen(load_unconverted(from), Stored{});
  }
}

template <class Stored>
NJT_INLINE void store(Stored* to, Vec<Number<Stored>> vector) {
  if constexpr (std::is_arithmetic_v<Stored>) {
    store_unconverted(to, vector);
  } else {
    store_unconverted(to, narrow(vector, Stored{}));
  }
}

// True in the first `count` lanes of a Vec<T>.
template <class T>
NJT_INLINE Vec<IntLike<T>> first_lanes(int64_t count) {
  return lane_indices<IntLike<T>>() < static_cast<IntLike<T>>(count);
}

template <class Stored>
NJT_INLINE Accumulator<Stored> load_one(const Stored* from) {
  if constexpr (std::is_floating_point_v<Stored>) {
    return *from;
  } else {
    return widen(HalfBits{from->bits}, Stored{})[0];
  }
}

template <class Stored>
NJT_INLINE void store_one(Stored* to, Accumulator<Stored> value) {
  if constexpr (std::is_floating_point_v<Stored>) {
    *to = value;
  } else {
    to->bits = narrow(broadcast(value), Stored{})[0];
  }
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

// Transposes the square matrix whose rows are the kLanes<T> vectors at `rows`.
template <class T>
NJT_INLINE void transpose(Vec<T>* rows) {
  constexpr int kCount = kLanes<T>;
#if defined(__AVX2__) && !defined(__AVX512F__)
  // AVX2 shuffles cheaply only within each half of a vector.
  if constexpr (std::is_same_v<T, float>) {
    Vec<float> pairs[8], quads[8];
    NJT_UNROLL for (int i = 0; i < 8; i += 2) {
      pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
      pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    NJT_UNROLL for (int i = 0; i < 8; i += 2) {
      const int pair = i / 4 * 4 + i / 2 % 2;
      quads[i] = _mm256_shuffle_ps(pairs[pair], pairs[pair + 2], 0x44);
      quads[i + 1] = _mm256_shuffle_ps(pairs[pair], pairs[pair + 2], 0xee);
    }
    NJT_UNROLL for (int i = 0; i < 4; ++i) {
      rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
      rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
    return;
  }
#endif
  // Interleaving the top half of the rows with the bottom half, log2(kCount) times, transposes.
  NJT_UNROLL for (int step = 1; step < kCount; step *= 2) {
    Vec<T> mixed[kCount];
    NJT_UNROLL for (int row = 0; row < kCount; ++row) {
      const Vec<T> top = rows[row / 2], bottom = rows[row / 2 + kCount / 2];
#if defined(__clang__)
      NJT_UNROLL for (int lane = 0; lane < kCount; ++lane) {
        mixed[row][lane] = (lane % 2 ? bottom : top)[row % 2 * kCount / 2 + lane / 2];
      }
#else
      const auto lanes = lane_indices<IntLike<T>>();
      mixed[row] = __builtin_shuffle(top, bottom,
                                     row % 2 * kCount / 2 + (lanes >> 1) + (lanes & 1) * kCount);
#endif
    }
    NJT_UNROLL for (int row = 0; row < kCount; ++row) rows[row] = mixed[row];
  }
}

}  // namespace njt::NJT_ISA
