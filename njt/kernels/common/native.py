"""The C++ kernels: `if native.available(): native.C.kernel(native.array(x), ...)`."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from njt._torch.dispatch import parallel_for_address
from njt.kernels.common import extension

FLOATING_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

# The order is that of DType in csrc/runtime/array.h.
_DTYPE_CODES = {dtype: code for code, dtype in enumerate((*FLOATING_DTYPES, torch.int64))}
_OTHER_DTYPE = len(_DTYPE_CODES)
HUGE_PAGE_THRESHOLD = 4 << 20

_enabled = False
_unreported_failure: Exception | None = None

try:
    if TYPE_CHECKING:
        from njt import _C as C
    else:
        C = extension.load()
    C.set_parallel_for(parallel_for_address())
except (ImportError, OSError, AttributeError) as error:
    _loaded = False
    _unreported_failure = error
else:
    _loaded = _enabled = True
    if os.environ.get("NJT_ISA"):
        try:
            C.select_instruction_set(os.environ["NJT_ISA"])
        except ValueError as error:
            raise ValueError(f"NJT_ISA: {error}") from None


def available() -> bool:
    """Whether to call the C++ kernels. Warns the first time that they are missed."""
    global _unreported_failure
    if _unreported_failure is not None:
        failure, _unreported_failure = _unreported_failure, None
        warnings.warn(
            f"njt could not load its CPU kernels ({failure}), so it uses slower PyTorch code. "
            + extension.remedy(failure),
            RuntimeWarning,
            stacklevel=2,
        )
    return _enabled


def array(tensor: torch.Tensor | None) -> tuple[int, int, tuple[int, ...], tuple[int, ...]] | None:
    """A CPU tensor as C++ reads it. The caller must keep the tensor alive during the call."""
    if tensor is None:
        return None
    if not tensor.is_cpu:
        raise ValueError(f"njt's CPU kernels were given a tensor on {tensor.device}")
    code = _DTYPE_CODES.get(tensor.dtype, _OTHER_DTYPE)
    return tensor.data_ptr(), code, tensor.shape, tensor.stride()


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An output for a C++ kernel. A large one asks for huge pages, which fault in far faster."""
    return advised(torch.empty(shape, dtype=dtype, device="cpu"))


def advised(tensor: torch.Tensor) -> torch.Tensor:
    """A new CPU tensor that nothing has written to yet, in huge pages if it is large."""
    if _loaded and tensor.nbytes >= HUGE_PAGE_THRESHOLD:
        C.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this machine can run, narrowest first."""
    return C.instruction_sets() if _loaded else ()


@contextlib.contextmanager
def use(backend: str) -> Iterator[None]:
    """For tests: run every thread's kernels on one of `instruction_sets()`, or on "reference"."""
    global _enabled
    was_enabled = _enabled
    previous = C.instruction_set() if _loaded else None
    if backend != "reference":
        if not _loaded:
            raise ValueError(f"cannot use {backend!r}: njt's CPU kernels are not built")
        C.select_instruction_set(backend)
    _enabled = backend != "reference"
    try:
        yield
    finally:
        _enabled = was_enabled
        if previous is not None:
            C.select_instruction_set(previous)
