"""Batches in every storage, beside the dense sequences that they hold."""

import torch

import njt

LENGTHS = (3, 0, 5, 1, 4)
LONG = (4, 6, 5, 8)
STORAGES = ("packed", "transposed", "gaps", "stepped", "pairs", "swapped pairs", "sliced pairs")


def batch_of(parts, dim=1):
    values = torch.cat(parts, dim - 1)
    lengths = torch.tensor([part.shape[dim - 1] for part in parts])
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return njt.nested_tensor_from_jagged(values, offsets, jagged_dim=dim)


def make(storage, lengths=LENGTHS, grad=False):
    """A four-dim batch, its sequences, and the leaves that both derive from."""
    generator = torch.Generator().manual_seed(0)

    def leaves(shape):
        return [
            torch.randn(shape(n), generator=generator, dtype=torch.float64, requires_grad=grad)
            for n in lengths
        ]

    if "pairs" in storage:
        rows, columns = leaves(lambda n: (n, 1, 3)), leaves(lambda n: (1, n + 1, 3))
        x, parts = batch_of(rows) * batch_of(columns, 2), [a * b for a, b in zip(rows, columns)]
        roots = rows + columns
    else:
        room = {"gaps": lambda n: n + 2, "stepped": lambda n: 2 * n}.get(storage, lambda n: n)
        roots = leaves(lambda n: (room(n), 4, 3))
        x, parts = batch_of(roots), [root.clone() for root in roots]
    view = {
        "transposed": lambda t: t.transpose(1, 2),
        "gaps": lambda t: t[:, 1:-1],
        "stepped": lambda t: t[:, 1::2],
        "swapped pairs": lambda t: t.permute(0, 3, 2, 1),
        "sliced pairs": lambda t: t[:, :, 1:],
    }.get(storage, lambda t: t)
    return view(x), [view(part[None])[0] for part in parts], roots


def assert_holds(got, parts, roots=()):
    """`got` is a jagged or dense batch of `parts`, with their gradients."""
    found = got.unbind()
    assert len(found) == len(parts)
    for mine, theirs in zip(found, parts):
        torch.testing.assert_close(mine, theirs)
    if any(part.requires_grad for part in parts):
        losses = [sum((t * t).sin().sum() for t in side) for side in (found, parts)]
        options = {"allow_unused": True, "materialize_grads": True, "retain_graph": True}
        torch.testing.assert_close(*(torch.autograd.grad(v, roots, **options) for v in losses))


def each(fn, *batches):
    return [fn(*(part[None] for part in parts))[0] for parts in zip(*batches)]
