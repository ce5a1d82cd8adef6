// Working memory for kernels.
#pragma once

#include <cstddef>

namespace njt {

constexpr size_t kCacheLine = 64;

// At least `bytes` of uninitialised memory, aligned to a cache line. It belongs to the calling
// thread until that thread's next call here. Throws std::bad_alloc.
void* thread_scratch(size_t bytes);

}  // namespace njt
