"""What njt reads from the code of its caller."""

import sys

import torch

import njt
from njt._torch import bytecode, callers

_SPY = """
class Spy:
    def __init__(self, ask): self.ask, self.answers = ask, []
    def __getitem__(self, key): self.answers.append(self.ask()); return 0
    def __setitem__(self, key, value): pass
"""


def spy(question, *args):
    """Its indexing asks the question from a module of njt, as a rule does."""
    names = {"__name__": "njt.spy", "question": question, "args": args}
    exec(_SPY + "spy = Spy(lambda: question(*args))", names)
    return names["spy"]


def test_the_users_frame_is_the_nearest_outside_njt():
    x = spy(callers.users_frame)
    x[0]
    assert x.answers == [sys._getframe()]


def test_a_constant_index_is_told_from_a_computed_one():
    x, i, j = spy(bytecode.index_is_computed, 0), 0, 0
    x[0], x[0, 0], x[0, i], x[0, i:j], x[0, len([i, j]) - j, None], x[-1]
    assert x.answers == [False] * 6
    x.answers.clear()
    x[i], x[i, 0], x[i, j], x[i + 0, :j], x[i, len([0]), ...]
    x[i, 0] += 1
    assert x.answers == [True] * 6
    x = spy(bytecode.index_is_computed, 1)
    x[:, 0], x[i, 0], x[i, 0, j], x[:, i], x[0, i, 0], x[i, j]
    assert x.answers == [False] * 3 + [True] * 3


def test_only_a_loop_within_the_vectorized_call_counts():
    x = spy(bytecode.caller_is_in_a_loop)

    def ask():
        return x[0]

    def forward(batch):
        ask()
        for _ in range(1):
            ask()
        ask()
        return [x[0] for _ in range(1)]

    for _ in range(1):
        njt.vectorize(forward)(njt.nested_tensor([torch.ones(1)]))
    assert x.answers == [False, True, False, True]


def test_the_numbers_that_are_being_searched():
    class Key:
        def __hash__(self):
            seen.append(sorted(bytecode.numbers_being_searched(sys._getframe(1))))
            return 0

    seen, table = [], {3: None, "other": None}
    assert Key() not in {1, 2} and Key() not in table and table.get(Key()) is None
    assert seen == [[1, 2], [3], []]
