"""Formulas that let `FlopCounterMode` count the ragged products and attention.

They give what PyTorch counts for the dense op on each sequence: two operations for each
multiplication in a matrix product, with no discount for a causal mask or a window. Attention needs
the lengths. Where they cannot be read (meta or fake offsets), it counts every query against every
key in the batch, which is an upper bound. The products' counts are always exact.
"""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from njt._torch import is_traced
from njt.kernels import attention, products  # noqa: F401  (They define the ops.)

_COUNTER = "torch.utils.flop_counter"


def _matmul(x: Tensor, w: Tensor, *_: Any, **__: Any) -> int:
    """Serves segment_contract too: each element of the first operand meets a row of the second."""
    return 2 * x.numel() * w.shape[-1]


def _pair_product(a: Tensor, *_: Any, out_val: Tensor) -> int:
    return 2 * out_val.numel() * a.shape[-1]


def _pairs(q: Tensor, k: Tensor, q_offsets: Tensor, k_offsets: Tensor, k_lengths: Any) -> int:
    """How many pairs of a query and a key lie in the same sequence."""
    if any(offsets.is_meta or is_traced(offsets) for offsets in (q_offsets, k_offsets)):
        return q.shape[0] * k.shape[0]
    return int((q_offsets.diff() * (k_offsets.diff() if k_lengths is None else k_lengths)).sum())


def _attention(backward: bool, packed: bool) -> Callable[..., int]:
    # Backward computes the scores again, then the gradients of the weights, v, q and k.
    key_products, value_products = (3, 2) if backward else (1, 1)

    def formula(*args: Any, out_val: Any) -> int:
        operands = args[4:] if backward else args
        if packed:
            qkv, offsets = operands[:2]
            operands = (qkv, qkv, qkv, offsets, offsets, None)
        q, k, v, *sequences = operands[:6]
        per_pair = key_products * q.shape[-1] + value_products * v.shape[-1]
        return 2 * _pairs(q, k, *sequences) * q.shape[-2] * per_pair

    return formula


def _register(counter: ModuleType) -> None:
    formulas: dict[str, Callable[..., int]] = {
        "segment_matmul": _matmul,
        "segment_contract": _matmul,
        "pair_apply": _matmul,
        "pair_product": _pair_product,
        "attention": _attention(backward=False, packed=False),
        "attention_backward": _attention(backward=True, packed=False),
        "attention_qkvpacked": _attention(backward=False, packed=True),
        "attention_qkvpacked_backward": _attention(backward=True, packed=True),
    }
    for name, formula in formulas.items():
        counter.register_flop_formula(getattr(torch.ops.njt, name), get_raw=True)(formula)


class _RegisterOnImport(importlib.abc.MetaPathFinder):
    """Waits for someone else to import the counter, which imports Triton and so can be slow."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _COUNTER:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


if _COUNTER in sys.modules:
    _register(sys.modules[_COUNTER])
else:
    sys.meta_path.insert(0, _RegisterOnImport())
