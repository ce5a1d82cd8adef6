#!/bin/sh
# Builds the C++ kernels with AddressSanitizer and UBSan, apart from the usual build, and fuzzes them.
#
#   tests/sanitize/run.sh [--seconds N] [--seed N] [--rounds N]
#
# Needs Linux, GCC, CMake 3.26 and a Python with torch ($PYTHON, by default `python`).
set -eu
cd "$(dirname "$0")/../.."
python=$(command -v "${PYTHON:-python}")
compiler=${CXX:-g++}
build=build/sanitize

# With the checks in them, inlined and unrolled loops take many times longer to compile.
flags="-O0 -g1 -Dalways_inline=unused -fsanitize=address,undefined -fno-sanitize-recover=all"
cmake -S . -B $build -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_FLAGS_SANITIZE="$flags" \
  -DCMAKE_CXX_COMPILER="$compiler" -DPython_EXECUTABLE="$python" >/dev/null
cmake --build $build --parallel "${JOBS:-$(nproc)}"

# A copy of the package holds the instrumented module, so the usual one stays in place.
rm -rf $build/package
mkdir $build/package
cp -R njt $build/package/
rm -f $build/package/njt/_C*.so
cmake --install $build --prefix $build/package >/dev/null

# An editable install of njt would come before that copy, so Python runs with -S, which skips its hook.
path=$PWD/$build/package:$("$python" -c 'import sys; print(*filter(None, sys.path), sep=":")')

# Python is not instrumented, so the runtime must come first, with the C++ library whose exceptions
# it intercepts. It then guards PyTorch's allocations too. Python and PyTorch leak at exit.
LD_PRELOAD="$($compiler -print-file-name=libasan.so) $($compiler -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
  PYTHONPATH=$path exec "$python" -S tests/sanitize/fuzz_kernels.py "$@"
