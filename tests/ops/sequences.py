"""The names under which tests/compile/test_indexing.py imports from `tests.support`."""

from tests.support import assert_sequences as assert_holds
from tests.support import make_batch as make
from tests.support import on_each as each

__all__ = ["assert_holds", "each", "make"]
