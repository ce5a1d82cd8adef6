#!/bin/sh
# Installs njt as a user would, in a new environment, and checks the result.
#
#   tests/install/run.sh no-compiler PYTHON   without a compiler; PYTHON has torch
#   tests/install/run.sh kernels PYTHON       with $CXX, then tests/kernels; PYTHON has pytest too
#   tests/install/run.sh abi3 NEW OLD         a wheel built on the Python NEW, and run on OLD
#   tests/install/run.sh release PYTHON       the tutorial, from a wheel and from a git URL
set -eu
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python=$work/env/bin/python
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1 NJT_REQUIRE_KERNELS=1

# The environment sees the packages of the Python $1, but not its .pth files, and so not its njt.
borrow_packages() {
  site='import sysconfig; print(sysconfig.get_path("platlib"))'
  "$1" -m venv "$work/env"
  "$1" -c 'import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec("torch").origin).parents[1])' \
    >"$("$python" -c "$site")/borrowed.pth"
}

install() { "$python" -m pip install --no-deps --ignore-installed "$@"; }

# Runs a command that must fail, and print the pattern $1.
refused() {
  pattern=$1
  shift
  if ("$@") >"$work/log" 2>&1 || ! grep -q "$pattern" "$work/log"; then
    cat "$work/log"
    echo "Expected '$*' to fail with '$pattern'" >&2
    exit 1
  fi
}

install_without_compiler() {
  env -u CC -u CXX PATH="$work/bin" "$python" -m pip install --no-deps --ignore-installed .
}

install_with_compile_error() { CXXFLAGS=-Dnjt=0 install .; }

case ${1-} in
  no-compiler)
    borrow_packages "$2"
    mkdir "$work/bin"
    ln -s "$(command -v uname)" "$work/bin" # CMake asks it for the system's name.
    refused CMAKE_CXX_COMPILER install_without_compiler
    refused "csrc/.*error" install_with_compile_error
    unset NJT_REQUIRE_KERNELS
    install_without_compiler
    "$python" -I tests/install/check_references.py
    ;;
  kernels)
    borrow_packages "$2"
    install --editable .
    "$python" -c "from njt import _C; assert _C.__file__.startswith('$work'), _C.__file__"
    OMP_NUM_THREADS=1 "$python" -m pytest -n "${JOBS:-2}" tests/kernels
    ;;
  abi3)
    "$2" -m venv "$work/new"
    "$work/new/bin/python" -m pip wheel --no-deps --wheel-dir "$work" .
    "$3" -m venv "$work/env"
    install "$work"/njt-*-abi3-*.whl
    "$python" -I tests/install/check_extension.py
    ;;
  release)
    borrow_packages "$2"
    git clone --quiet . "$work/clone"
    url=git+file://$PWD@$(git rev-parse HEAD)
    cd "$work"
    "$python" -m pip wheel --no-deps --wheel-dir . ./clone
    for source in njt-*.whl "$url"; do
      install "$source"
      "$python" -I clone/tests/install/check_tutorial.py clone/docs/tutorial.md
      # Python that starts in a clone imports the source folder, and must still find the kernels.
      (cd clone && "$python" -c 'from njt.kernels.common import native; assert native.available()')
      "$python" -m pip uninstall --yes njt
    done
    ;;
  *)
    sed -n '2,7s/^# \{0,1\}//p' "tests/install/run.sh" >&2
    exit 2
    ;;
esac
