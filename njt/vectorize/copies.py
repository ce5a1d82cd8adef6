"""Views that are copies here, such as `x[:, 0]`. A change to one side reaches the other, or raises.

A copy is known by its memory, so its views need no bookkeeping of their own.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from njt._torch.autograd import base_of, forward_grad_is_enabled
from njt.core.autograd.link import to_packed, wrap
from njt.core.tensor import JaggedTensor
from njt.vectorize.state import current
from njt.vectorize.values.base import data_of, memory_of

_READ_ONLY = (
    "this would be a view for one sequence, but is a copy for the batch, so the change would not "
    "reach its base. Use the out-of-place op, or clone() it"
)
_OUT_OF_STEP = (
    "a view of this tensor is still in use, and is a copy for the batch, so it would not follow "
    "the change. Use the out-of-place op, or clone() the view"
)


class Copy:
    """It lasts as long as the copy's memory, and does not keep that alive."""

    def __init__(
        self,
        stack: Tensor,
        base: Tensor,
        take: Callable[[], Tensor] | None,
        put: Callable[[Tensor], object] | None,
    ) -> None:
        data, copies, key = data_of(stack), current().copies, memory_of(stack)
        self.base, self.take, self.put, self.is_busy = memory_of(base), take, put, False
        self.layout = stack._layout if isinstance(stack, JaggedTensor) else None
        self.geometry = data.shape, data.stride(), data.storage_offset()
        self.root, self.dtype = weakref.ref(base_of(data)), data.dtype
        storage = torch.func.debug_unwrap(data).untyped_storage()
        self.storage = weakref.ref(storage, lambda _: copies.pop(key, None))
        self.keeps_alive = data_of(base)  # or another tensor could get its id

    def data(self) -> Tensor:
        root, storage = self.root(), self.storage()
        if root is None:  # only views that autograd does not follow are left
            assert storage is not None
            root = torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage)
        return root.as_strided(*self.geometry)

    def write_back(self) -> None:
        assert self.put is not None
        self.put(self.data() if self.layout is None else wrap(self.data(), self.layout))
        after_a_change(self.base)

    def read_in(self) -> None:
        assert self.take is not None
        fresh = self.take()
        self.data().copy_(to_packed(fresh)[0] if isinstance(fresh, JaggedTensor) else fresh)
        after_a_change(memory_of(self.data()))


def note_copy(
    stack: Tensor,
    base: Tensor,
    take: Callable[[], Tensor] | None = None,
    put: Callable[[Tensor], object] | None = None,
) -> None:
    """`stack` is `take()`, and stands for a view of `base`. Without `put` it is read-only."""
    if memory_of(stack) != memory_of(base):
        current().copies[memory_of(stack)] = Copy(stack, base, take, put)


def before_a_change(memory: int) -> None:
    copies = current().copies
    own = copies.get(memory)
    in_a_function = not (forward_grad_is_enabled() or torch.is_inference_mode_enabled())
    if own is not None and (own.put is None or (in_a_function and own.keeps_alive.requires_grad)):
        raise RuntimeError(_READ_ONLY)
    if own is not None:
        before_a_change(own.base)
    if any(copy.base == memory and copy.take is None for copy in list(copies.values())):
        raise RuntimeError(_OUT_OF_STEP)


def after_a_change(memory: int) -> None:
    scope = current()
    scope.writes[memory] += 1
    for key, copy in list(scope.copies.items()):
        if memory in (key, copy.base) and not copy.is_busy and copy.storage() is not None:
            copy.is_busy = True
            try:
                copy.write_back() if memory == key else copy.read_in()
            finally:
                copy.is_busy = False
