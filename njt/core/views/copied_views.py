"""Results that are views in dense PyTorch, and that the ragged dim makes copies.

Such a copy is kept in step with its base: a change to it is written back at once, and a change to
the base is read in before the copy is next used.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from copy import copy as shallow_copy
from typing import TypeVar

import torch
from torch import Tensor

from njt._torch.autograd import forward_grad_is_enabled, version_of
from njt._torch.functorch import below_wrappers, functorch_is_active
from njt._torch.symbolic import is_traced
from njt.core.autograd.link import buffer_of, wrap
from njt.core.autograd.versions import saved_for_this_backward
from njt.core.scope import thread
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor, make_wrapper
from njt.core.views.dense_views import DenseView, copy_behind, dense_view, shares_memory
from njt.core.views.mutation import catch_up, change_shared_buffer, count_changes, register_view

_Base = TypeVar("_Base", bound=Tensor)
_READ_ONLY = (
    "this would be a view in dense PyTorch, but the ragged dim makes it a copy, so the change "
    "would not reach its base. Use the out-of-place op, or clone() it"
)
_OUT_OF_STEP = (
    "this would be a view in dense PyTorch, but the ragged dim makes it a copy, and it cannot "
    "follow the change in place to its base here. Take the view again after the change"
)


def copied_view(
    base: _Base,
    take: Callable[[_Base], JaggedTensor],
    put: Callable[[_Base, JaggedTensor], object] | None = None,
    is_reshape: bool = False,
) -> JaggedTensor:
    """`take(base)`, a copy, made to act as a view. Without `put(base, copy)`, writes raise."""
    if torch.is_inference_mode_enabled() and not is_traced(getattr(base, "_data", base)):
        with torch.inference_mode(False), torch.no_grad():  # an inference tensor counts no writes
            if isinstance(base, JaggedTensor) and base._data.is_inference():
                count_changes(base)
            copy = take(base)
    else:
        copy = take(base)
    copy._copied_view, copy._catch_up = _CopiedView(base, copy, take, put), catch_up
    copy._is_a_view, copy._copied_view.is_reshape = True, is_reshape
    return copy


def copied_dense_view(
    base: JaggedTensor,
    take: Callable[[JaggedTensor], Tensor],
    put: Callable[[JaggedTensor, Tensor], object],
) -> Tensor:
    """As `copied_view`, where `take(base)` is dense, as `x[:, 0]` is."""
    if thread.scope is not None:  # a scope follows its copies itself
        return take(base)

    def as_a_batch(base: JaggedTensor) -> JaggedTensor:
        dense = take(base)
        return wrap(dense[None, None], Layout(Ragged.uniform(1, 1, dense.device), 1))

    copy = copied_view(base, as_a_batch, lambda base, copy: put(base, buffer_of(copy)[0, 0]))
    return dense_view(buffer_of(copy).squeeze((0, 1)), copy)


def reshaped_base(x: JaggedTensor) -> JaggedTensor | None:
    """The batch whose sequences, reshaped, are true views of what those of `x` only copy."""
    copied = x._copied_view
    if copied is None or not copied.is_reshape or x._data is not copied.data:
        return None
    return None if x._layout.ragged.traced else copied.base


class _Seen:
    """The last version of a copy's memory that was accounted for. Its twins share this."""

    version = 0


class _CopiedView:
    """Shared by the copy and its views."""

    is_reshape = False
    is_expanded = False  # so the dense view is not contiguous, although this copy is
    original: weakref.ref[_CopiedView] | None = None  # of a detached twin

    def __init__(
        self, base: Tensor, copy: JaggedTensor, take: Callable, put: Callable | None
    ) -> None:
        self.base, self.take, self.put = base, take, put
        self.data, self.layout = copy._data, copy._layout
        self.is_tracked = torch.is_grad_enabled() and not copy._data.is_inference()
        self.seen = _Seen()
        self.record_versions()

    def detached(self, copy: JaggedTensor) -> JaggedTensor:
        """A twin of `copy` in the same memory, which holds on to no autograd graph."""
        if not (self.base.requires_grad or self.data.requires_grad):
            return copy
        base = self.base
        parent = base._copied_view if isinstance(base, JaggedTensor) else None
        twin, result = shallow_copy(self), make_wrapper(self.data.detach(), self.layout)
        if parent is None:
            twin.base = base.detach()
        else:
            twin.base = make_wrapper(base._data.detach(), base._layout)  # type: ignore[attr-defined]
            register_view(parent.detached(base), twin.base)
        twin.data, twin.is_tracked = result._data, False
        twin.original = self.original or weakref.ref(self)
        twin.base_version = twin._base_version()
        result._copied_view, result._catch_up, result._is_a_view = twin, catch_up, True
        return result

    def _own_version(self) -> int:
        return version_of(below_wrappers(self.data))

    def _base_version(self) -> tuple[int, int]:
        if not isinstance(self.base, JaggedTensor):
            return version_of(below_wrappers(self.base)), 0
        return version_of(below_wrappers(self.base._data)), self.base._changes

    def with_dense_views(self, results: object, x: JaggedTensor) -> object:
        """What an op gave for `x`, the copy or one of its views. A dense view acts as one too."""
        if type(results) in (tuple, list):
            return type(results)(self.with_dense_views(each, x) for each in results)  # type: ignore[attr-defined, call-arg]
        is_dense = (
            isinstance(results, Tensor)
            and not isinstance(results, (JaggedTensor, DenseView))
            and results.layout is torch.strided
        )
        if not is_dense or not shares_memory(results, self.data):  # type: ignore[arg-type]
            return results
        return dense_view(results, x)  # type: ignore[arg-type]

    def record_versions(self) -> None:
        self.seen.version, self.base_version = self._own_version(), self._base_version()

    def was_changed(self) -> bool:
        return self._own_version() != self.seen.version

    def is_in_step(self) -> bool:
        return not self.was_changed() and self._base_version() == self.base_version

    def require_writable(self) -> None:
        if self.put is None:
            raise RuntimeError(_READ_ONLY)
        if functorch_is_active():  # there every batch is a leaf, and autograd checks its data
            return
        if torch.is_grad_enabled() and self.base.requires_grad and self.base.is_leaf:
            raise RuntimeError("a view of a leaf that requires grad cannot be modified in place")

    def write_back(self) -> None:
        self.require_writable()
        assert self.put is not None
        # If the base refuses, the copy goes back to the base's values when it is next read.
        self.seen.version, self.base_version = self._own_version(), (-1, -1)
        self.put(self.base, wrap(self.data.view_as(self.data), self.layout))
        self.record_versions()

    def write_back_uncounted(self) -> None:
        """Writes back a change that autograd is not meant to see, such as one through `data`."""
        original = None if self.original is None else self.original()
        is_in_step = original is not None and original.is_in_step()
        with torch.no_grad():
            self.write_back()
        if is_in_step:
            original.record_versions()  # type: ignore[union-attr]

    def synchronize(self, x: JaggedTensor) -> None:
        """`x` is the copy or one of its views. A dense view or a graph may have changed it."""
        if isinstance(self.base, JaggedTensor) and self.base._catch_up is not None:
            self.base._catch_up(self.base)
        was_changed = self.was_changed()
        is_stale = self._base_version() != self.base_version
        if not (was_changed or is_stale):
            return
        if not was_changed and self._is_saved_as_a_dense_view():
            return  # autograd has checked its version already, and needs the values that it saved
        if (was_changed and is_stale) or self._would_bypass_a_function(was_changed):
            raise RuntimeError(_OUT_OF_STEP)
        is_inference = torch.is_inference_mode_enabled() and not self.is_tracked
        with torch.inference_mode(is_inference), torch.set_grad_enabled(self.is_tracked):
            if was_changed:
                self.write_back()
            else:
                self._read_in(x)

    def _is_saved_as_a_dense_view(self) -> bool:
        copies = map(copy_behind, saved_for_this_backward())
        return any(copy is not None and copy._copied_view.seen is self.seen for copy in copies)

    def _would_bypass_a_function(self, was_changed: bool) -> bool:
        """A custom Function whose forward is running has taken its inputs' `grad_fn` already."""
        if forward_grad_is_enabled() or torch.is_inference_mode_enabled() or not self.is_tracked:
            return False
        return was_changed or self.base.requires_grad or self.data.requires_grad

    def _read_in(self, x: JaggedTensor) -> None:
        fresh = buffer_of(self.take(self.base))
        self.record_versions()

        def change(_: Tensor) -> None:
            self.data.copy_(fresh)

        change_shared_buffer(x, change)
        self.record_versions()
