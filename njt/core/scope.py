"""The one place where code below `njt.vectorize` learns that it runs inside it."""

import threading
from typing import Any


class _Thread(threading.local):
    scope: Any = None  # the innermost one that is open
    active: Any = None  # the same while the user's code runs, and None while njt's own does
    waiting: Any = None  # that of a call on dense arguments, which opens if a batch appears


thread = _Thread()
# Of all threads. Reading these is cheaper than reading `thread`.
open_scopes: list[object] = []
waiting_scopes: list[object] = []


def scope_for_a_batch() -> Any:
    """The scope that the user's code runs in, now that it makes or uses a batch. Or None."""
    if thread.waiting is not None:
        thread.waiting.open_late()
    return thread.active
