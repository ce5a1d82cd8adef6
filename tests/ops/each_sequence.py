"""Compares a call on a jagged batch with the same call on each sequence alone."""

import torch
from torch.testing import assert_close

import njt


def batch(shape, lengths, dtype=torch.float64, grad=True):
    """A random batch. `shape` leaves out the batch dim, and has None for the ragged one."""
    rows = torch.randn(sum(lengths), *(size for size in shape if size is not None), dtype=dtype)
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    x = njt.nested_tensor_from_jagged(rows, offsets).movedim(1, shape.index(None) + 1)
    return x.detach().requires_grad_(grad)


def dense(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


def check(call, *batches, parameters=(), **tolerance):
    """`batches` are jagged, or dense with a row per sequence. Compares values and gradients."""
    leaves = [t for t in (*batches, *parameters) if t.requires_grad]
    results = _listed(call(*batches))
    pairs = []
    for i in range(len(batches[0])):
        alone = _listed(call(*(x[i][None] for x in batches)))
        pairs += [(got[i], wanted[0]) for got, wanted in zip(results, alone, strict=True)]
    assert_same(pairs, leaves, **tolerance)


def assert_same(pairs, leaves, **tolerance):
    for got, wanted in pairs:
        assert_close(got, wanted, equal_nan=True, **tolerance)
    pairs = [pair for pair in pairs if pair[1].requires_grad]
    if not pairs:
        return
    seeds = [torch.randn_like(wanted) for _, wanted in pairs]
    ours, theirs = (
        torch.autograd.grad(side, leaves, seeds, retain_graph=True) for side in zip(*pairs)
    )
    for got, wanted in zip(ours, theirs):
        if isinstance(got, njt.JaggedTensor):
            got, wanted = got.unbind(), wanted.unbind()
        assert_close(got, wanted, equal_nan=True, **tolerance)


def _listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def largest_tensor(call):
    """The most elements in any dense tensor that `call` makes."""
    from torch.utils._python_dispatch import TorchDispatchMode

    sizes = [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            for tensor in result if isinstance(result, (tuple, list)) else [result]:
                if type(tensor) is torch.Tensor:
                    sizes.append(tensor.untyped_storage().nbytes() // tensor.itemsize)
            return result

    with Watch():
        call()
    return max(sizes)
