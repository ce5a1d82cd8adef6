#!/bin/sh
# Cross-compiles the kernels for 64-bit Arm, and checks them against scalar loops under qemu.
# On Debian and Ubuntu it needs the packages g++-aarch64-linux-gnu and qemu-user.
# On an Arm machine: CXX=g++ EMULATOR= tests/neon/run.sh
set -eu
cd "$(dirname "$0")/../.."
compiler=${CXX:-aarch64-linux-gnu-g++}
build=build/neon
rm -rf $build
mkdir -p $build

# Everything that does not need Python, with the kernels' flags from CMakeLists.txt.
{ grep -L '"runtime/binding.h"' csrc/*/*.cpp; ls tests/neon/*.cpp; } |
  xargs -P "${JOBS:-$(nproc)}" -I FILE sh -c "$compiler -std=c++17 -O2 -Wall -Wextra -Wno-psabi \
    -ffp-contract=fast -fno-math-errno -DNJT_ISA=baseline -Icsrc -c FILE -o $build/\$(echo FILE | tr / -).o"
$compiler -static -pthread $build/*.o -o $build/check
${EMULATOR-qemu-aarch64} $build/check
