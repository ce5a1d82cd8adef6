"""The one place where code below `njt.vectorize` learns that it runs inside it."""

import threading
from typing import Any


class _Thread(threading.local):
    scope: Any = None  # the innermost one that is open
    active: Any = None  # the same while the user's code runs, and None while njt's own does


thread = _Thread()
open_scopes: list[Any] = []  # of all threads. Reading this is cheaper than reading `thread`
