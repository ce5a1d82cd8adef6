"""Which Triton kernels run. None does until `python -m njt.selftest` has proved it on this GPU."""

import contextlib
import functools
import hashlib
import importlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from njt._version import __version__

FLAG = "NJT_TRITON"
ADVICE = "`python -m njt.selftest` turns on njt's Triton kernels, if they pass on this GPU"

# Triton's interpreter runs kernels on CPU tensors. Triton too reads this only once.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1" and FLAG in os.environ
DEVICE_TYPES = ("cuda", "cpu") if IS_INTERPRETED else ("cuda",)

_HALF = (torch.float16,) if IS_INTERPRETED else (torch.bfloat16, torch.float16)  # its own is wrong
_FLOATS = (*_HALF, torch.float32)
# The families of kernels, and the dtypes that each takes. The self-test checks every pair.
DTYPES = {
    "attention": _FLOATS,
    "reduce": (*_FLOATS, torch.float64, torch.int64),
    "softmax": (*_FLOATS, torch.float64),
    "scan": (*_FLOATS, torch.float64, torch.int64),
    "copy": (*_FLOATS, torch.float64, torch.int64, torch.int32, torch.bool),
    "product": _FLOATS,
}
TMA = "attention with TMA"


def group_name(family: str, dtype: torch.dtype) -> str:
    return f"{family} {str(dtype).removeprefix('torch.')}"


class Outcome(NamedTuple):
    """What the self-test found.

    Attributes:
        passed: The groups of checks that passed: each `group_name`, and `TMA`.
        lost: The families that were slower than the default route, and for attention the regimes.
        tiles: For some regimes and head sizes, the variant of the tile shapes that was fastest.
    """

    passed: frozenset[str] = frozenset()
    lost: frozenset[str] = frozenset()
    tiles: tuple[tuple[str, str], ...] = ()


NOTHING = Outcome()
EVERYTHING = Outcome(
    frozenset([TMA, *(group_name(family, dtype) for family in DTYPES for dtype in DTYPES[family])])
)

_forced: Outcome | None = None


@contextlib.contextmanager
def forced(outcome: Outcome) -> Iterator[None]:
    """For the self-test and benchmarks: every thread acts on `outcome`."""
    global _forced
    previous, _forced = _forced, outcome
    try:
        yield
    finally:
        _forced = previous


def current_outcome(device: torch.device) -> Outcome:
    if _forced is not None:
        return _forced
    flag = os.environ.get(FLAG, "")
    if flag not in ("", "0", "1"):
        raise ValueError(f"{FLAG} must be 0, 1 or unset, got {flag!r}")
    return stored_outcome(device) if not flag else EVERYTHING if flag == "1" else NOTHING


def late_kernel(family: str, name: str) -> Callable[..., Any]:
    """The kernel `njt.kernels.<name>` for `define_op`, imported when it is first allowed to run."""
    module, _, function = f"njt.kernels.{name}".rpartition(".")
    groups = {dtype: group_name(family, dtype) for dtype in DTYPES[family]}

    def kernel(specs: Any, first: torch.Tensor, *args: Any) -> Any:
        outcome = current_outcome(first.device)
        if groups.get(first.dtype) not in outcome.passed or family in outcome.lost:
            return None
        with torch.cuda.device_of(first):  # Triton launches on the current device
            return getattr(_imported(module), function)(specs, first, *args)

    return kernel


_imported = functools.cache(importlib.import_module)


# The stored outcome


def machine(device: torch.device) -> dict[str, str]:
    """Everything that an outcome depends on.

    The digest tells apart commits that share a version.
    """
    sources = sorted(
        path
        for path in Path(__file__).parents[1].rglob("*.py")
        if "triton" in path.name + path.parent.name
    )
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter",
        "torch": torch.__version__,
        "triton": importlib.import_module("triton").__version__,
        "njt": f"{__version__}+{digest[:8]}",
    }


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "njt")


def _path(device: torch.device) -> Path:
    key = hashlib.sha256(json.dumps(machine(device)).encode()).hexdigest()
    return _folder() / f"selftest-{key[:16]}.json"


def store_outcome(device: torch.device, outcome: Outcome) -> Path:
    fields = {"passed": sorted(outcome.passed), "lost": sorted(outcome.lost)}
    path = _path(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps({**machine(device), **fields, "tiles": dict(outcome.tiles)}, indent=1)
    )
    stored_outcome.cache_clear()
    return path


@functools.cache
def stored_outcome(device: torch.device) -> Outcome:
    try:
        if not _folder().is_dir():  # the usual case, which must not import Triton
            return NOTHING
        stored = json.loads(_path(device).read_text())
        passed, lost = frozenset(stored["passed"]), frozenset(stored["lost"])
        return Outcome(passed, lost, tuple(stored["tiles"].items()))
    except (ImportError, OSError, ValueError, KeyError):
        return NOTHING
