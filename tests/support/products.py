"""Operands of products, described by their einsum labels."""

from tests.support.batches import random_batch, random_dense

RAGGED_LENGTHS = {"i": (3, 0, 5, 1), "j": (2, 4, 0, 3), "k": (1, 2, 3, 2)}
SIZES = {"b": 4, "d": 3, "e": 2, "h": 2, "g": 3, "u": 1}


def operand(labels):
    """A random tensor with a dim for each label, such as "bid". i, j and k are ragged."""
    ragged = [label for label in labels if label in RAGGED_LENGTHS]
    if not ragged:
        return random_dense(*(SIZES[label] for label in labels))
    parts = [
        random_batch(
            [None if at == own else SIZES.get(at, 1) for at in labels[1:]], RAGGED_LENGTHS[own]
        )
        for own in ragged
    ]
    x = parts[0] if len(parts) == 1 else (parts[0] * parts[1]).sin()
    return x.detach().requires_grad_()
