// A loop of nothing but multiply-adds: the limit that benchmarks compare the kernels with.
#pragma once

#include <cstdint>

#include "isa.h"

namespace njt {

// Returns the number of floating-point operations that it did.
NJT_PER_ISA(int64_t spin_multiply_add());

}  // namespace njt
