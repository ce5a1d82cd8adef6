// The choice of instruction set at run time.
//
// A family of kernels is three files, which the build finds by their names:
//   NAME.h            declares each entry point:  NJT_PER_ISA(void scale(const Array& x));
//   NAME_kernels.cpp  defines it in `namespace njt::NJT_ISA`, and is compiled once per set
//   NAME.cpp          checks Python's arguments (binding.h) and calls NJT_CURRENT_ISA(scale)(x)
//
// All *_kernels.cpp files are compiled as one unit, and so are all the others, so even their
// private names must differ.
//
// In a *_kernels.cpp file, keep all code inside that namespace, define no global that needs a
// constructor, and leave standard containers and algorithms alone: the linker keeps one copy of
// a template, and an AVX copy would crash an older processor.
#pragma once

namespace njt {

// Baseline is SSE2 on x86 and NEON on Arm. Only attention is built for the last set, which adds
// the bfloat16 dot product. Other kernels run their AVX-512 code there.
enum class Isa { kBaseline, kAvx2, kAvx512, kAvx512Bf16 };

Isa current_isa();

#define NJT_PER_ISA(...) \
  namespace baseline {   \
  __VA_ARGS__;           \
  }                      \
  namespace avx2 {       \
  __VA_ARGS__;           \
  }                      \
  namespace avx512 {     \
  __VA_ARGS__;           \
  }                      \
  static_assert(true)

#ifdef NJT_HAS_X86_SETS
#define NJT_CURRENT_ISA(name)                   \
  (current_isa() >= Isa::kAvx512 ? avx512::name \
   : current_isa() == Isa::kAvx2 ? avx2::name   \
                                 : baseline::name)
#else
#define NJT_CURRENT_ISA(name) baseline::name
#endif

// The kernel of Isa::kAvx512Bf16, which is never current if the compiler could not build it.
#ifdef NJT_HAS_BFLOAT16_SET
#define NJT_BFLOAT16_IS_CURRENT (current_isa() == Isa::kAvx512Bf16)
#define NJT_FOR_BFLOAT16(name) avx512_bf16::name
#else
#define NJT_BFLOAT16_IS_CURRENT false
#define NJT_FOR_BFLOAT16(name) baseline::name
#endif

}  // namespace njt
