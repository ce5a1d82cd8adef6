#include "peak.h"
#include "simd.h"

namespace njt::NJT_ISA {

int64_t spin_multiply_add() {
  constexpr int kChains = kVectorRegisters * 3 / 4;  // Independent, so no result is waited for.
  constexpr int64_t kSteps = 1 << 15;
  volatile float opaque = 0.5f;  // Keeps the compiler from working out or dropping the sums.
  const Vec<float> factor = broadcast<float>(opaque);
  Vec<float> sums[kChains];
  NJT_UNROLL for (Vec<float>& sum : sums) sum = broadcast<float>(opaque);
  for (int64_t step = 0; step < kSteps; ++step) {
    NJT_UNROLL for (Vec<float>& sum : sums) sum = sum * factor + factor;
  }
  NJT_UNROLL for (Vec<float>& sum : sums) opaque = sum_lanes(sum);
  return 2 * kSteps * kChains * kLanes<float>;
}

}  // namespace njt::NJT_ISA
