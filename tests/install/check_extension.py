"""Calls the installed extension on each instruction set. Needs no torch."""

import importlib.machinery
import importlib.util
import sys
from array import array

FLOAT32, INT64 = 0, 4  # DType in csrc/runtime/array.h.
CALLS = 100_000  # Far more than there are references to None.


def load_extension():
    # Importing it by name would import the package, and so torch.
    folders = importlib.util.find_spec("njt").submodule_search_locations
    spec = importlib.machinery.PathFinder.find_spec("njt._C", folders)
    assert spec is not None, "njt is installed without its kernels"
    return importlib.util.module_from_spec(spec)


def main():
    extension = load_extension()
    values, offsets = array("f", [1, 2, 3, 4, 5, 6]), array("q", [0, 1, 3])
    for name in extension.instruction_sets():
        extension.select_instruction_set(name)
        out = array("f", [0] * 4)
        arguments = (
            (values.buffer_info()[0], FLOAT32, (3, 2), (2, 1)),
            (offsets.buffer_info()[0], INT64, (3,), (1,)),
            (out.buffer_info()[0], FLOAT32, (2, 2), (2, 1)),
            False,
        )
        before = sys.getrefcount(None)
        for _ in range(CALLS):
            extension.segment_sum(*arguments)
        assert abs(sys.getrefcount(None) - before) < 100, "calls change the references to None"
        assert list(out) == [1, 2, 8, 10], (name, out)
    print(f"Python {sys.version.split()[0]} runs", *extension.instruction_sets())


if __name__ == "__main__":
    main()
