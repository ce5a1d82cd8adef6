"""`njt.check`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from njt.core.tensor import JaggedTensor, SequenceFirst
from njt.vectorize.containers import leaves_of, zipped
from njt.vectorize.running import first_batch
from njt.vectorize.split import chosen


def check(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Compares `fn` on a jagged batch with `fn` on each sequence alone, as a dense batch of one.

    It compares each tensor that `fn` returns for each sequence, and the gradients of the floating
    arguments and of every parameter that the results depend on. No `.grad` is changed. A result
    without dims, such as a loss, is left out. Turn dropout off first.

    Raises:
        AssertionError: It names the first sequence that differs, the result, and by how much.
    """
    batch = first_batch((args, kwargs))
    if batch is None or len(batch) == 0:
        raise ValueError("njt.check: one argument must be a jagged batch, with a sequence or more")
    count, arguments = len(batch), zipped(_as_a_leaf, [(args, kwargs)])

    def results_on(some: Any) -> list[Tensor]:
        args, kwargs = zipped(lambda x: x.clone() if _is_an_input(x) else x, [some])
        return [_batch_first(x) for x in leaves_of(fn(*args, **kwargs)) if _has_dims(x)]

    together, ours, theirs = results_on(arguments), [], []
    alone = [
        results_on(zipped(_dense, [chosen(arguments, slice(at, at + 1), count)]))
        for at in range(count)
    ]
    for at, results in enumerate(alone):
        _require(
            len(results) == len(together), f"sequence {at} alone gives another number of tensors"
        )
    for place, (got, *wanted) in enumerate(zip(together, *alone)):
        for at, pair in enumerate(_by_sequence(got, wanted, place)):
            _compare(pair[0], pair[1], f"result {place} of sequence {at}", fn)
            ours.append(pair[0])
            theirs.append(pair[1])
    if not ours:
        raise ValueError("njt.check: the function returns no tensor with a batch dim to compare")
    names = {id(p): name for name, p in fn.named_parameters()} if isinstance(fn, nn.Module) else {}
    _compare_gradients(ours, theirs, names, fn)


def _by_sequence(got: Tensor, wanted: list[Tensor], place: int) -> list[tuple[Tensor, Tensor]]:
    """Each sequence's part of a result: a row, its flattened tokens, or its final state."""
    if len(got) == len(wanted) and all(len(x) == 1 for x in wanted):
        return [(got[at], x[0]) for at, x in enumerate(wanted)]
    for dim in range(got.ndim) if type(got) is not JaggedTensor else ():
        sizes = [x.shape[dim] for x in wanted if x.ndim == got.ndim]
        if sum(sizes) == got.shape[dim] and len(sizes) == len(wanted):
            return list(zip(got.split(sizes, dim), wanted))
    if all(x.shape == got.shape for x in wanted):
        return [(got, x) for x in wanted]
    warnings.warn(f"njt.check cannot tell which part of result {place} is whose", stacklevel=4)
    return []


def _is_an_input(x: Any) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, nn.Parameter)


def _has_dims(x: Any) -> bool:
    return isinstance(x, (Tensor, SequenceFirst)) and x.ndim > 0


def _batch_first(x: Any) -> Tensor:
    return x.transpose(0, 1) if type(x) is SequenceFirst else x


def _as_a_leaf(x: Any) -> Any:
    return x.detach().requires_grad_() if _is_an_input(x) and x.is_floating_point() else x


def _dense(x: Any) -> Any:
    if type(x) is SequenceFirst:
        return _dense(x.transpose(0, 1)).transpose(0, 1)
    return x[0].unsqueeze(0) if type(x) is JaggedTensor else x


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(f"njt.check: {message}")


def _compare(got: Tensor, wanted: Tensor, what: str, fn: Any, scale: float = 0.0) -> None:
    """Sums run in another order, so the tolerance follows the tensor's largest element."""
    tolerance = 0.0
    if wanted.is_floating_point() or wanted.is_complex():
        tolerance = torch.finfo(wanted.dtype).eps ** 0.5
        scale = max(scale, _largest(wanted))
    advice = ". The module is in training mode" if getattr(fn, "training", False) else ""
    torch.testing.assert_close(
        got.detach(),
        wanted.detach(),
        rtol=0,
        atol=tolerance * scale,
        equal_nan=True,
        msg=lambda text: f"njt.check: {what} is not what it is alone{advice}.\n{text}",
    )


def _largest(x: Tensor) -> float:
    return float(x.detach().abs().nan_to_num(0, 0, 0).max()) if x.numel() else 0.0


def _leaves_behind(results: list[Tensor]) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    nodes = [x.grad_fn for x in results if x.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        if (leaf := getattr(node, "variable", None)) is not None:
            found[id(leaf)] = leaf
        following = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= following
        nodes += following
    return list(found.values())


def _compare_gradients(
    ours: list[Tensor], theirs: list[Tensor], names: dict[int, str], fn: Any
) -> None:
    leaves = _leaves_behind([*ours, *theirs])
    if not leaves:
        return
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(x.shape, generator=generator).to(x.device) for x in theirs]

    def gradients(results: list[Tensor]) -> Any:
        terms = [(x * w).real.nan_to_num(0, 0, 0).sum() for x, w in zip(results, weights)]
        total = torch.stack([term.float() for term in terms]).sum()
        _require(total.requires_grad, "only one of the two runs has gradients")
        return torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)

    all_got, all_wanted = gradients(ours), gradients(theirs)
    # A gradient that should be 0, such as that of the keys' bias, is rounding error in both.
    floor = 1e-2 * max(_largest(x.values() if type(x) is JaggedTensor else x) for x in all_wanted)
    for leaf, got, wanted in zip(leaves, all_got, all_wanted):
        if type(leaf) is JaggedTensor:
            for at, (one, other) in enumerate(zip(got.unbind(), wanted.unbind())):
                _compare(one, other, f"the gradient of sequence {at}", fn, floor)
        else:
            name = names.get(id(leaf), f"a tensor of shape {list(leaf.shape)}")
            _compare(got, wanted, f"the gradient of {name}", fn, floor)
