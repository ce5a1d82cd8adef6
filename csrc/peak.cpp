#include "peak.h"

#include <atomic>

#include "binding.h"
#include "parallel.h"

namespace njt {

NJT_FUNCTION(spin_multiply_add) {
  const int64_t items = args.integer();
  args.finish();
  std::atomic<int64_t> operations{0};
  without_gil([&] {
    parallel_for(items, [&](int64_t) { operations += NJT_CURRENT_ISA(spin_multiply_add)(); });
  });
  return PyLong_FromLongLong(operations);
}

}  // namespace njt
