"""Sends the small samples down the routes that njt keeps for large batches."""

import contextlib
from collections.abc import Iterator
from unittest.mock import patch

from njt.kernels.moves import ops as moves
from njt.ops.common import large
from njt.ops.common.indexing import slices

ROUTES = ("moves", "loop")


@contextlib.contextmanager
def as_if_large(route: str | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if route is not None:
            stack.enter_context(patch.object(moves, "_LEAST_ELEMENTS", 1))
            stack.enter_context(patch.object(slices, "_MANY_ROWS", 0))
            stack.enter_context(patch.object(large, "_outweighs", lambda *_: route == "loop"))
        yield
