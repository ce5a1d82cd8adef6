"""Random dense programs that use their data, and a judge of what `njt.vectorize` makes of them.

    python -m tests.vectorize.programs [--count 20000] [--compiled 300] [--seed 0]

A step changes `p`, and may use the input `x`, its sizes `B, T, D`, and the dims `d` and `e`.
"""

import argparse
import collections
import contextlib
import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import njt
from njt.core.scope import thread

_numbers = torch.Generator().manual_seed(0)
TABLE = torch.randn(40, 40, generator=_numbers, dtype=torch.float64).requires_grad_()
REFUSALS = (RuntimeError, TypeError, IndexError, ValueError, ZeroDivisionError)
# B equals a width, a length or 1, and often divides the number of tokens.
LENGTH_SETS = [
    (3, 5), (2, 4), (4, 2, 6), (3, 5, 4), (3, 2, 7), (4, 6, 2, 4), (5, 4, 2, 1), (4, 4, 4, 4),
    (2, 2), (3, 3, 3), (4,), (6, 2, 3, 5),
]  # fmt: skip


def changed(tensor, change):
    change(tensor)
    return tensor


def put(tensor, key, value):
    tensor[key] = value
    return tensor


def hooked(tensor, hook):
    tensor = tensor * 1
    if tensor.requires_grad:
        tensor.register_hook(hook)
    return tensor


class Custom(torch.autograd.Function):
    """Its backward is any function of the gradient and the saved input."""

    @staticmethod
    def forward(ctx, tensor, backward):
        ctx.save_for_backward(tensor)
        ctx.shape, ctx.function = tensor.shape, backward
        return tensor.sin()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.function(gradient, *ctx.saved_tensors).reshape(ctx.shape), None


def weights(*sizes):
    return TABLE[: sizes[0], 0] if len(sizes) == 1 else TABLE[: sizes[0], : sizes[1]]


def routed(tokens):
    """Two experts, in the ways in which models send tokens to them."""
    choice = (tokens.sum(-1) > 0).long()
    order = choice.argsort(stable=True)
    scaled = tokens[order] * (1 + choice[order])[:, None]
    result = torch.empty_like(scaled).index_copy_(0, order, scaled)
    out, (picked,) = torch.zeros_like(tokens), torch.where(choice == 1)
    return result + out.index_add_(0, picked, tokens[picked].tanh())


def lines(text):
    return text.strip().replace("\n", " ; ").split(" ; ")


ELEMENTS = lines("""
p.sin() ; p * p ; p + 1 ; p / T ; p * (T - 1) ; p.clamp(max=1 / T) ; torch.where(p > 0, p, T)
p * weights(p.shape[-1]) ; p @ weights(p.shape[-1], 4) ; F.linear(p, weights(2, p.shape[-1]))
p.softmax(d) ; p.cumsum(d) ; p.flip(d) ; p.roll(1, d) ; p.sort(d)[0] ; F.normalize(p, dim=d)
p - p.mean(d, keepdim=True) ; F.layer_norm(p, p.shape[-1:]) ; p.masked_fill(p > 0.5, 0)
p.gather(d, p.argsort(d)) ; p * (p.numel() // B) ; p * (B / p.numel()) ; p / (p.shape[1] + 1)
p * (len(p) / B) ; p.detach() + p ; p + torch.zeros(p.shape) ; p + p.new_ones(p.shape[-1])
torch.add(p, p.cos(), alpha=T) ; p.tril() ; p * torch.arange(p.shape[-1])
changed(p.clone(), lambda t: t.select(d, 0).mul_(2))
changed(p.clone(), lambda t: t[:, -1][..., :1].zero_())
changed(p.clone(), lambda t: t.narrow(d, 0, 1).add_(1))
changed(p.clone(), lambda t: t.transpose(d, e).mul_(T))
changed(p.clone(), lambda t: t.flatten(0, 1).add_(1))
changed(p.clone(), lambda t: t.unbind(d)[0].detach().zero_())
changed(torch.zeros(p.shape, dtype=p.dtype), lambda t: t.add_(p))
changed(torch.zeros(len(p), *p.shape[1:], dtype=p.dtype), lambda t: t.copy_(p))
changed(torch.empty_like(p), lambda t: torch.mul(p.detach(), 2, out=t))
put(p.clone(), p > 0, 0) ; put(p.clone(), p > 0, p[p > 0] * 2) ; put(p.clone(), (..., 0), T)
put(p.clone(), (slice(None), slice(1, None)), p[:, :-1])
put(p.clone(), (torch.arange(p.shape[0]), 0), 3)
(lambda t: (t[:, 0], t.mul_(2))[0][:, None] + t)(p.clone())
hooked(p, lambda g: g / T) ; hooked(p, lambda g: g.cumsum(d)) ; hooked(p, lambda g: g * g.shape[-1])
Custom.apply(p, lambda g, t: g * t.cos()) ; Custom.apply(p, lambda g, t: g / T)
Custom.apply(p, lambda g, t: g.reshape(B, -1).cumsum(1))
Custom.apply(p, lambda g, t: g - t.mean(d, keepdim=True))
checkpoint(lambda t: t.tanh() / T, p, use_reentrant=False)
checkpoint(lambda t: t.reshape(B, -1).cumsum(1).view(t.shape), p, use_reentrant=True)
checkpoint(lambda t: t.sin().cumsum(d) * T, p, use_reentrant=False)
routed(p) ; torch.cat([t.tanh() for t in p.split(3)])
torch.cat([t.cos() for t in p.chunk(2, d)], d)
torch.cdist(p, weights(3, p.shape[-1])) ; weights(40, 4)[p.argmax(-1)] ; F.pad(p, (1, 1))
p[torch.arange(p.shape[0])] ; p[torch.arange(len(p)), p.flatten(1).argmax(1) % p.shape[1]]
""")
SHAPES = lines("""
p.sum(d) ; p.mean(d, keepdim=True) ; p.amax(d) ; p.max(d)[0] ; p.logsumexp((d, e)) ; p.std(d)
p.unsqueeze(d) ; p.transpose(d, e) ; p.movedim(d, e) ; p.flatten(d) ; p.flatten(0, 1) ; p.flatten()
p.reshape(B, -1) ; p.reshape(len(x), -1) ; p.reshape(-1, D) ; p.reshape(B * T, -1)
p.reshape(B, T, -1)
p.reshape(len(x), -1, D) ; p.reshape(-1, T, D) ; p.reshape(T, B, -1) ; p.reshape(-1, B, D)
p.reshape(2, B, -1) ; p.reshape(B, 2, -1) ; p.reshape(2, -1) ; p.reshape(-1, 2)
p.reshape(B * 2, -1)
p.reshape(2, len(x), -1) ; p.unflatten(d, (B, -1)) ; p.unflatten(d, (-1, 2)) ; p.reshape_as(x)
p[:, 0] ; p[:, -1] ; p[:, 1:] ; p[:, :2] ; p[..., ::2] ; p[None] ; p[1] ; p[:, T // 2]
p[:, : T - 1]
p[::T] ; p[T - 1 :: T] ; p[:B] ; p[p > 0] ; p[p.flatten(1).sum(1) > -99] ; p[x[..., 0] > -9]
p[torch.arange(B) * T] ; p[torch.arange(B), x[..., 0].argmax(1)] ; p.select(d, 0) ; p.unbind(d)[-1]
p[torch.arange(B)[:, None], x[..., 0].argsort(1)] ; p.index_select(d, torch.tensor([0, 0]))
p[(x[..., 0].argsort(1) + torch.arange(B)[:, None] * T).flatten()]
p[torch.ones(B, T).sum(1).long().cumsum(0) - 1] ; torch.stack([t.sum(0) for t in p.chunk(B)])
torch.stack([t.mean(0) for t in p.chunk(len(x))]) ; torch.stack([t.sum(0) for t in p.split(T)])
torch.stack([t * 2 for t in p]) ; torch.cat([p, p * 2], d) ; torch.stack([p, p * 2], d)
p.chunk(2, d)[-1] ; p.repeat(2, *[1] * (p.ndim - 1)) ; p.repeat_interleave(2, d)
p.repeat_interleave(T, 0) ; p.expand(2, *p.shape) ; p[:, None].expand(-1, T, *p.shape[1:])
p + x ; p * x.mean(1) ; p + x.flatten(0, 1) ; p[:, None] * x ; p * x.transpose(0, 1) ; p @ x.mT
p @ p.mT ; p @ x ; torch.einsum("b...d,btd->b...t", p, x) ; torch.cat([p, x], d) ; p + weights(T, D)
p + weights(T)[:, None] ; p * torch.ones(len(x), T, 1) ; p + torch.arange(T).repeat(B)[:, None]
F.scaled_dot_product_attention(p, p, p) ; F.avg_pool1d(p, 2, 1)
F.conv1d(p, TABLE[:2, : p.shape[1], None])
F.cross_entropy(p, p.argmin(1), reduction="none") ; F.mse_loss(p, p.cos(), reduction="none")
p.topk(1, d)[0] ; torch.diagonal(p, 0, -1, -2) ; torch.trapezoid(p, dim=d) ; p.unfold(d, 2, 1)
""")
# Each goes to another form, and later back.
DETOURS = [
    ("p.flatten(0, 1)", "p.unflatten(0, (B, -1))"),
    ("p.reshape(-1, p.shape[-1])", "p.reshape(len(x), -1, p.shape[-1])"),
    ("p.reshape(B * T, -1)", "p.reshape(B, T, -1)"),
    ("p.transpose(0, 1)", "p.transpose(0, 1)"),
    ("p.transpose(0, 1).flatten(0, 1)", "p.reshape(-1, B, p.shape[-1]).transpose(0, 1)"),
    ("p.unflatten(-1, (2, -1)).movedim(-2, 1).flatten(0, 1)", "p.unflatten(0, (B, 2))"),
    ("p.unflatten(-1, (2, -1)).movedim(-2, 0).flatten(0, 1)", "p.unflatten(0, (2, B)).sum(0)"),
    ("torch.cat([p, p.cos()])", "sum(p.chunk(2))"),
    ("p.mean(1)", "p[:, None] + x[..., :1]"),
]
NAMES = globals() | {"F": F, "checkpoint": checkpoint}


def run(steps, x):
    B, T, D = x.shape
    names = NAMES | {"x": x, "p": x, "B": B, "T": T, "D": D}
    for line, d, e in steps:
        names = names | {"d": d, "e": e}  # a copy, since hooks read it later
        names = names | {"p": eval(line, names)}
    return names["p"]


def as_a_function(steps):
    """Real source, which a compiled call can guard."""
    body = "".join(f"    p = (lambda p, d, e: {line})(p, {d}, {e})\n" for line, d, e in steps)
    names = dict(NAMES)
    exec(f"def program(x):\n    (B, T, D), p = x.shape, x\n{body}    return p", names)
    return names["program"]


def draw(choices, x):
    """Steps that run on the dense batch `x`."""
    steps, returns = [], []
    for _ in range(choices.randint(1, 5)):
        for _ in range(8):
            there, back = choices.choice(DETOURS)
            line = choices.choices([there, *map(choices.choice, (ELEMENTS, SHAPES))], [2, 4, 4])[0]
            step = line, choices.randint(-2, 2), choices.randint(-2, 2)
            try:
                with torch.no_grad():
                    run([*steps, step], x)
            except REFUSALS:
                continue
            steps.append(step)
            returns += [(back, 0, 0)] * (line is there)
            break
    return steps + returns[::-1]


def outcome(results, leaves):
    """The elements of each result, and the gradients of a sum that weighs them all differently."""
    flat = torch.cat([result.flatten() for result in results]).double()
    for leaf in leaves:
        leaf.grad = None
    if flat.requires_grad:
        (flat * torch.arange(len(flat)).cos()).sum().backward()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
    return [flat.detach(), *gradients]


def agree(a, b):
    return all(
        x.shape == y.shape and torch.allclose(x, y, 1e-6, 1e-6, equal_nan=True)
        for x, y in zip(a, b)
    )


def sequences_of(lengths, width):
    return [torch.randn(n, width, dtype=torch.float64, requires_grad=True) for n in lengths]


def alone(function, sequences):
    return outcome([function(x[None].clone()) for x in sequences], [TABLE, *sequences])


def alone_side_by_side(function, sequences):
    """The results alone, joined along the first dim that grows with the batch."""
    together, results = (
        function(torch.stack(sequences)),
        [function(x[None].clone()) for x in sequences],
    )
    dims = [dim for dim, (a, b) in enumerate(zip(together.shape, results[0].shape)) if a != b]
    return outcome([torch.cat(results, dims[0])] if dims else results, [TABLE, *sequences])


def dense(function, sequences):
    return outcome([function(torch.stack(sequences))], [TABLE, *sequences])


def has_the_batch_first(function, sequences):
    together, one = function(torch.stack(sequences)), function(sequences[0][None])
    return one.ndim > 0 and together.shape == (len(sequences) * len(one), *one.shape[1:])


def reads_as_alone(function, sequences):
    """`x[0]` and `x.max()` give each sequence its own, whatever else a program mixes."""

    def watched(x):
        with contextlib.suppress(*REFUSALS):
            function(x)
        return thread.scope.reads_as_alone

    return njt.vectorize(watched)(njt.as_nested_tensor(sequences))


def judge(choices, compiled=False):
    """ "right", "refused", "WRONG", or None for a program that says nothing. Then the program."""
    lengths, width = choices.choice(LENGTH_SETS), choices.choice([2, 4, 4, 6])
    equal = sequences_of([lengths[0]] * len(lengths), width)
    steps = draw(choices, torch.stack(equal))
    function, sequences = as_a_function(steps), sequences_of(lengths, width)
    split = not compiled and choices.random() < 0.2
    about = steps, lengths, width, split
    try:
        others = [equal, *(sequences_of([n] * max(len(lengths), 2), width) for n in (4, 6))]
        mixes = not all(agree(dense(function, x), alone(function, x)) for x in others)
        mixes = mixes or not has_the_batch_first(function, others[1])
        if not mixes and any(line.startswith("p.repeat(2, *") for line, _, _ in steps):
            return None, about  # it reorders the rows, which equal lengths can hide
        if mixes:  # on purpose, so it must mix as it does on a dense batch
            sequences = equal
        wanted = (dense if mixes else alone)(function, sequences)
    except REFUSALS:
        return None, about
    counts_alone = any("numel" in line or line == "p[p > 0]" for line, _, _ in steps)
    is_a_blend = mixes and (counts_alone or reads_as_alone(function, sequences))
    if is_a_blend or not all(x.isfinite().all() for x in wanted):
        return None, about
    vectorized = njt.vectorize(function, split=split)
    if compiled:
        torch.compiler.reset()
        vectorized = torch.compile(vectorized, backend="aot_eager")
    try:
        result = vectorized(njt.as_nested_tensor(sequences))
        if (
            isinstance(result, njt.JaggedTensor)
            and not isinstance(result.shape[1], torch.SymInt)
            and isinstance(result.shape[0], torch.SymInt)
        ):
            return None, about  # time comes first
        parts = result.unbind() if isinstance(result, njt.JaggedTensor) else [result]
        got = outcome(parts, [TABLE, *sequences])
    except REFUSALS as error:
        return "refused", (*about, mixes, str(error)[:300])
    if agree(got, wanted):
        return "right", about
    # A result that has no batch dim gets one, and then each sequence has what it has alone.
    is_as_alone = mixes and (
        agree(got, alone(function, sequences))
        or (split and agree(got, alone_side_by_side(function, sequences)))
    )
    return "right" if is_as_alone else "WRONG", (*about, mixes)


def tally(seed, count, compiled=False):
    """How many of `count` programs had each verdict, and the programs."""
    choices, verdicts = random.Random(seed), collections.defaultdict(list)
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        while sum(map(len, verdicts.values())) < count:
            verdict, about = judge(choices, compiled)
            if verdict is not None:
                verdicts[verdict].append(about)
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20000)
    parser.add_argument("--compiled", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1000)
    arguments, is_wrong = parser.parse_args(), False
    for count, compiled in (arguments.count, False), (arguments.compiled, True):
        verdicts = tally(arguments.seed, count, compiled)
        print("compiled" if compiled else "eager", {key: len(x) for key, x in verdicts.items()})
        for about in sorted(verdicts["WRONG"], key=lambda about: len(about[0])):
            is_wrong = True
            print("   ", *about)
    return is_wrong


if __name__ == "__main__":
    sys.exit(main())
