"""Keeps a rule's result from being a view of the rule's own temporaries.

Autograd goes past the hooks of a view once it is changed in place, and the dense op's result is no
view.
"""

from typing import Any

import torch
from torch import Tensor

from njt._torch.autograd import bare_apply, base_of, storage_id
from njt._torch.functorch import forward_ad_is_active, functorch_is_active
from njt._torch.tensors import tree_leaves
from njt.core.autograd.versions import watch_for_changes
from njt.core.bases import JaggedBase
from njt.core.structure.checks import after_checks

_MOST_RESULTS = 4  # more are the pieces of a split
_CHEAP_TO_COPY = 1 << 15


def own_results(results: Any, arguments: tuple) -> Any:
    """`results`, in which a tensor is a view only if it is one of some of the `arguments`."""
    if isinstance(results, Tensor):
        _watch_viewed(results, arguments)
        return _own(results, arguments)
    if not isinstance(results, (tuple, list)) or not results:
        return results
    _watch_viewed(results[0], arguments)
    if len(results) > _MOST_RESULTS:
        return results
    views = getattr(arguments[0], "_views", None)
    if views is not None and all(getattr(item, "_views", None) is views for item in results):
        return results  # the usual case, as in a split: all are views of the first argument
    owned = [_own(item, arguments) if isinstance(item, Tensor) else item for item in results]
    return results if all(a is b for a, b in zip(owned, results)) else type(results)(owned)


def _watch_viewed(result: object, arguments: tuple) -> None:
    """A dense view may be changed without njt seeing it."""
    if isinstance(result, JaggedBase) or not isinstance(result, Tensor):
        return
    if type(result) is not Tensor or base_of(result) is not result:
        x = arguments[0].get("input") if type(arguments[0]) is dict else arguments[0]
        if isinstance(x, JaggedBase):
            watch_for_changes(x)  # type: ignore[arg-type]


def _own(result: Any, arguments: Any) -> Tensor:
    if type(result) is not Tensor:  # jagged, or a compiler's
        views = getattr(result, "_views", None)
        if views is not None and result._is_a_view:
            given = (getattr(leaf, "_views", None) for leaf in tree_leaves(arguments))
            result._is_a_view = any(views is theirs for theirs in given)  # see hooks.py
        elif torch.compiler.is_exporting() and all(x is not result for x in tree_leaves(arguments)):
            return after_checks(result)
        return result
    if not result.requires_grad or base_of(result) is result or not torch.is_grad_enabled():
        return result
    if functorch_is_active() or forward_ad_is_active():
        return result
    tensors = (getattr(t, "_data", t) for t in tree_leaves(arguments) if isinstance(t, Tensor))
    if any(t.layout is torch.strided and storage_id(t) == storage_id(result) for t in tensors):
        return result
    return result.clone() if result.numel() <= _CHEAP_TO_COPY else _alias(result)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, view: Tensor) -> Tensor:
        return view.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


_alias = bare_apply(_Alias)
