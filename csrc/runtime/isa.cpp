#include "runtime/isa.h"

#include <atomic>

#include "runtime/binding.h"

namespace njt {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "avx512_bf16"};

// Every set includes the ones before it.
Isa widest_isa() {
#ifdef NJT_HAS_X86_SETS
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#ifdef NJT_HAS_BFLOAT16_SET
  if (avx512 && __builtin_cpu_supports("avx512bf16")) return Isa::kAvx512Bf16;
#endif
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

// The bfloat16 dot product has been timed against float32's multiply-add only on AMD's processors.
// Intel's put their speed for bfloat16 into AMX, so there that set must be asked for.
Isa default_isa() {
  const Isa widest = widest_isa();
#ifdef NJT_HAS_BFLOAT16_SET
  if (widest == Isa::kAvx512Bf16 && !__builtin_cpu_is("amd")) return Isa::kAvx512;
#endif
  return widest;
}

std::atomic<Isa> selected{default_isa()};

}  // namespace

Isa current_isa() { return selected.load(std::memory_order_relaxed); }

NJT_FUNCTION(instruction_sets) {
  args.finish();
  const int count = static_cast<int>(widest_isa()) + 1;
  constexpr const char* kFormats[] = {"(s)", "(ss)", "(sss)", "(ssss)"};
  return Py_BuildValue(kFormats[count - 1], kNames[0], kNames[1], kNames[2], kNames[3]);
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
