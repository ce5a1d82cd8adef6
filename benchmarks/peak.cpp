// A loop of nothing but multiply-adds: the limit that benchmarks compare the kernels with.
#include <cstdint>

#include "simd/simd.h"

namespace njt::NJT_ISA {

// Returns the number of floating-point operations that it did.
extern "C" int64_t spin_multiply_add(int64_t steps) {
  constexpr int kChains = kVectorRegisters * 3 / 4;  // Independent, so no result is waited for.
  volatile float opaque = 0.5f;  // Keeps the compiler from working out or dropping the sums.
  const Vec<float> factor = broadcast<float>(opaque);
  Vec<float> sums[kChains];
  NJT_UNROLL for (Vec<float>& sum : sums) sum = broadcast<float>(opaque);
  for (int64_t step = 0; step < steps; ++step) {
    NJT_UNROLL for (Vec<float>& sum : sums) sum = sum * factor + factor;
  }
  NJT_UNROLL for (Vec<float>& sum : sums) opaque = sum_lanes(sum);
  return 2 * steps * kChains * kLanes<float>;
}

}  // namespace njt::NJT_ISA
