// A strided view of memory that Python owns, and the element types it can hold.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#define NJT_INLINE inline __attribute__((always_inline))
#define NJT_NOINLINE __attribute__((noinline))
#define NJT_INLINE_LAMBDA __attribute__((always_inline))

// GCC optimises an NJT_INLINE function again in each caller, so a large body costs its time once
// for each level of calls above it. Mark those levels NJT_OUTER instead, and the function that
// holds them all NJT_FLATTEN, which inlines them in one go. Clang flattens only one level.
#define NJT_FLATTEN __attribute__((flatten))
#if defined(__clang__)
#define NJT_OUTER NJT_INLINE
#define NJT_OUTER_LAMBDA NJT_INLINE_LAMBDA
#else
#define NJT_OUTER inline
#define NJT_OUTER_LAMBDA
#endif

namespace njt {

// The order is that of _DTYPE_CODES in njt/kernels/common/native.py.
enum class DType { kFloat32, kFloat64, kBFloat16, kFloat16, kInt64, kOther };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// The type in which elements stored as `Stored` are computed.
template <class Stored>
using Accumulator = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

struct Array {
  static constexpr int kMaxDims = 4;

  bool given = false;  // False for an optional argument that was None.
  void* data = nullptr;
  DType dtype = DType::kOther;
  int dims = 0;
  int64_t size[kMaxDims] = {};
  int64_t stride[kMaxDims] = {};  // In elements.

  // The address of element (i, j, k); indices left out are zero.
  template <class T>
  NJT_INLINE T* at(int64_t i = 0, int64_t j = 0, int64_t k = 0) const {
    return static_cast<T*>(data) + i * stride[0] + j * stride[1] + k * stride[2];
  }
};

// Calls `function` with a value of the C++ type that `dtype` stands for.
template <class Function>
void with_floating_type(DType dtype, Function function) {
  switch (dtype) {
    case DType::kFloat32:
      return function(float{});
    case DType::kFloat64:
      return function(double{});
    case DType::kBFloat16:
      return function(BFloat16{});
    case DType::kFloat16:
      return function(Float16{});
    default:
      throw std::invalid_argument("expected float32, float64, bfloat16 or float16");
  }
}

// The same for a `dtype` that is known to be computed as T.
template <class T, class Function>
NJT_INLINE void with_stored_type(DType dtype, Function function) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::kBFloat16) return function(BFloat16{});
    if (dtype == DType::kFloat16) return function(Float16{});
  }
  function(T{});
}

// The size of an element of a floating `dtype`.
NJT_INLINE int64_t floating_bytes(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kFloat64 ? 8 : 2;
}

}  // namespace njt
