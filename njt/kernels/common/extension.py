"""Finding the compiled extension, and what to tell a user who lacks it."""

import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

_NAME = "njt._C"
_PACKAGE = Path(__file__).parents[2]


class _BuiltFromOtherSource(ImportError):
    pass


def load() -> ModuleType:
    """The extension of this package, or else that of an installed copy with the same kernels.

    Python that starts in a clone imports the source folder, although `pip install .` has put the
    extension in site-packages.
    """
    try:
        return importlib.import_module(_NAME)
    except ModuleNotFoundError:
        if _NAME in sys.modules or (spec := _installed_extension()) is None:
            raise
    sys.modules[_NAME] = module = importlib.util.module_from_spec(spec)
    return module


def _installed_extension() -> importlib.machinery.ModuleSpec | None:
    installed = next(iter(importlib.metadata.distributions(name="njt")), None)
    if installed is None:
        return None
    folder = Path(str(installed.locate_file("njt")))
    spec = importlib.machinery.PathFinder.find_spec(_NAME, [str(folder)])
    # The extension takes raw pointers, so only the Python that was built with it may call it.
    if spec is not None and _callers_in(folder) != _callers_in(_PACKAGE):
        raise _BuiltFromOtherSource(f"those in {folder} were not built from {_PACKAGE}")
    return spec


def _callers_in(package: Path) -> dict[Path, bytes]:
    return {
        path.relative_to(package): path.read_bytes() for path in package.glob("kernels/**/*.py")
    }


def remedy(failure: Exception) -> str:
    if sys.platform == "win32":
        return "They do not build on Windows, with any compiler. To get them, install njt in WSL."
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "They need a Python that is not free-threaded."
    if isinstance(failure, _BuiltFromOtherSource):
        return "Run `pip install -e .` in the clone, or start Python in another folder."
    if isinstance(failure, ModuleNotFoundError):
        return (
            "To build them, install GCC or Clang and Python's headers (on Debian and Ubuntu: "
            "apt install g++ python3-dev). Then reinstall njt with NJT_REQUIRE_KERNELS=1 set, "
            "which shows the error if the build fails."
        )
    return "Reinstall njt to build them again."
