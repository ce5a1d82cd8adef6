"""Keeps what a kernel op plans from the lengths, so that each later layer finds it."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from torch import Tensor

from njt._torch.functorch import outside_transforms
from njt.kernels.common.host_lengths import host_lengths_of
from njt.kernels.common.streams import stream_cache

_T = TypeVar("_T")

# A kept index has at most this many elements. A larger one takes the device longer to use than it
# takes the host to make again.
MOST_KEPT = 1 << 23
_MOST_PLANS = 16


def once_for_batch(
    offsets: Sequence[Tensor],
    key: Hashable,
    plan: Callable[[], _T],
    is_small: Callable[[_T], bool],
) -> _T:
    """`plan()`, kept while the structures of one or two `offsets` live, if it `is_small`.

    Only the offsets of an immutable structure carry lengths for the host, so nothing goes stale.
    The plan must not hold the offsets, which would make a cycle.
    """
    first, last = host_lengths_of(offsets[0]), host_lengths_of(offsets[-1])
    if first is None or last is None or not (first.is_on_host and last.is_on_host):
        return plan()
    cache = stream_cache(first, offsets[0].device)
    if "plans" not in cache:
        cache["plans"] = weakref.WeakKeyDictionary()
    plans = cache["plans"].setdefault(last, {})
    if (found := plans.get(key)) is None:
        with outside_transforms():
            found = plan()
        if is_small(found):
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plans[key] = found
    return found
