cmake_minimum_required(VERSION 3.26)
project(njt LANGUAGES CXX)

if(WIN32)
  message(FATAL_ERROR "njt's kernels need POSIX, so they do not build on Windows. Use WSL")
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "njt's kernels use the vector extensions of GCC and Clang")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The hot loops are vectorised and unrolled by hand; -O3 only makes them slower to build.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra -Wno-psabi)
# One unit for each target: the intrinsics' headers are parsed, and shared templates compiled, once.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

set(kernel_options -ffp-contract=fast -fno-math-errno)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # These passes take time to run and gain the kernels nothing. Measure before adding one: without
  # gcse, schedule-insns2, thread-jumps, tree-pta or tree-vectorize, some kernels are slower.
  list(APPEND kernel_options
    -fno-tree-vrp -fno-tree-bit-ccp -fno-store-merging -fno-ipa-icf -fno-ipa-modref)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.SABIModule)

# A *_kernels.cpp file is compiled once per instruction set, and any other file once.
# See csrc/runtime/isa.h.
file(GLOB sources CONFIGURE_DEPENDS csrc/*/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/*/*_kernels.cpp)
list(FILTER sources EXCLUDE REGEX "_kernels\\.cpp$")

include_directories(csrc)
python_add_library(_C MODULE USE_SABI 3.10 WITH_SOABI ${sources})

function(add_instruction_set name)
  if(kernel_sources)
    add_library(${name} OBJECT ${kernel_sources})
    target_compile_definitions(${name} PRIVATE NJT_ISA=${name})
    target_compile_options(${name} PRIVATE ${kernel_options} ${ARGN})
    target_link_libraries(_C PRIVATE ${name})
  endif()
endfunction()

# Narrowest first: of several copies of an inline function, the linker keeps the first.
add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_C PRIVATE NJT_HAS_X86_SETS)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  set(avx512_options -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_instruction_set(avx512 ${avx512_options})

  # Only attention uses the bfloat16 dot product, which older compilers do not know.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_FLAGS -mavx512bf16)
  check_cxx_source_compiles("int main() { return __builtin_cpu_supports(\"avx512bf16\"); }"
    has_bfloat16_set)
  if(has_bfloat16_set)
    list(FILTER kernel_sources INCLUDE REGEX "/csrc/attention/[^/]*$")
    target_compile_definitions(_C PRIVATE NJT_HAS_BFLOAT16_SET)
    add_instruction_set(avx512_bf16 ${avx512_options} -mavx512bf16 -DNJT_BFLOAT16_PAIRS)
  endif()
endif()

install(TARGETS _C LIBRARY DESTINATION njt)
