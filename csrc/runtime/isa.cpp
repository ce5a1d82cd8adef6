#include "runtime/isa.h"

#include <atomic>

#include "runtime/binding.h"

namespace njt {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};

// Every set includes the ones before it.
Isa widest_isa() {
#ifdef NJT_HAS_X86_SETS
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

std::atomic<Isa> selected{widest_isa()};

}  // namespace

Isa current_isa() { return selected.load(std::memory_order_relaxed); }

NJT_FUNCTION(instruction_sets) {
  args.finish();
  const int count = static_cast<int>(widest_isa()) + 1;
  constexpr const char* kFormats[] = {"(s)", "(ss)", "(sss)"};
  return Py_BuildValue(kFormats[count - 1], kNames[0], kNames[1], kNames[2]);
}

NJT_FUNCTION(instruction_set) {
  args.finish();
  return PyUnicode_FromString(kNames[static_cast<int>(current_isa())]);
}

NJT_FUNCTION(select_instruction_set) {
  const std::string name = args.text();
  args.finish();
  std::string runnable;
  for (int isa = 0; isa <= static_cast<int>(widest_isa()); ++isa) {
    if (name == kNames[isa]) {
      selected = static_cast<Isa>(isa);
      return none();
    }
    runnable += message(isa ? ", " : "", kNames[isa]);
  }
  refuse("this machine cannot run the instruction set '", name, "'; it can run ", runnable);
}

}  // namespace njt
