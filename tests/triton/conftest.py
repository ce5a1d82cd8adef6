"""These run on a GPU, or by `make test-triton` on Triton's interpreter."""

import functools

import pytest
import torch

from njt.kernels.common import triton_switch

DEVICE = "cpu" if triton_switch.IS_INTERPRETED else "cuda"
if DEVICE == "cuda" and not torch.cuda.is_available():
    collect_ignore_glob = ["test_*.py"]
elif DEVICE == "cpu":
    from triton.runtime import interpreter

    # It patches all of `triton.language` again at each inner call, which takes most of its time.
    _patched = functools.cache(interpreter._patch_lang)
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **keywords: (
        _patched(self.fn) and self.rewrite()(*args, **keywords)
    )


@pytest.fixture
def device():
    """With every Triton kernel on."""
    torch.manual_seed(0)
    with triton_switch.forced(triton_switch.EVERYTHING):
        yield DEVICE
    torch.compiler.reset()


@pytest.fixture
def launches(monkeypatch):
    """The modules whose kernels were called, to show that a test did not take another route."""
    seen, imported = [], triton_switch._imported
    monkeypatch.setattr(
        triton_switch, "_imported", lambda name: seen.append(name) or imported(name)
    )
    return seen
