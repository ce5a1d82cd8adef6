"""Runs every native kernel on random sizes, strides and offsets, straight through torch.ops.njt.

Good calls must agree with the plain PyTorch reference, and calls with bad offsets must raise.
run.sh runs this under the sanitizers. `--seed N --rounds 1` repeats one round.
"""

import argparse
import collections
import contextlib
import itertools
import math
import random
import sys
import time

import torch

from njt.attention.flex import routes
from njt.kernels.common import native

ops = torch.ops.njt
FLOATS = native.FLOATING_DTYPES
NUMBERS = (*FLOATS, torch.int64)
COPIED = (*NUMBERS, torch.bool, torch.int16, torch.complex128)
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 0.1}


class Draw(random.Random):
    """Makes arguments, and remembers which are offsets."""

    def __init__(self, seed):
        super().__init__(seed)
        self.indices = []
        torch.manual_seed(seed)

    def flag(self):
        return self.random() < 0.5

    def size(self, most):
        """Mostly small or beside a power of two, where loops have their edges."""
        edge = 2 ** self.randint(0, most.bit_length() - 1) + self.randint(-1, 1)
        return min(most, self.choice([self.randint(0, 4), edge, edge, self.randint(0, most)]))

    def lengths(self, longest, count=None):
        count = self.size(24) if count is None else count
        lengths = [self.size(min(40, longest)) for _ in range(count)]
        if lengths and self.random() < 0.25:
            lengths[self.randrange(count)] = self.randint(longest // 2, longest)
        return lengths

    def offsets(self, lengths):
        offsets = self.strided(torch.tensor([0, *itertools.accumulate(lengths)]))
        self.indices.append(offsets)
        return offsets

    def strided(self, tensor):
        """A copy with random strides that ends where its memory does, so an overrun is seen."""
        if self.flag():
            return tensor.clone()
        dims = list(reversed(range(tensor.ndim)))
        if self.flag():
            self.shuffle(dims)
        strides, step = [0] * tensor.ndim, self.choice([1, 1, 1, 2])
        for dim in dims:
            strides[dim] = step
            step = step * max(tensor.shape[dim], 1) + self.choice([0, 0, 1, 5])
        return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)

    def tensor(self, shape, dtype, special=False):
        stored = [min(size, 1) if self.random() < 0.04 else size for size in shape]
        if dtype.is_floating_point or dtype.is_complex:
            # Quarters make ties, and make sums exact in any order.
            values = (torch.randint(-6, 7, stored) / 4).to(dtype)
            if special and self.random() < 0.3:
                rare = torch.rand(stored) < self.choice([1e-4, 0.02, 0.9])
                values[rare] = self.choice([math.nan, math.inf, -math.inf])
        else:
            values = torch.randint(-(2**62), 2**62, stored).to(dtype)
        return self.strided(values).expand(shape)

    def batch(self, dtypes):
        """Packed values and their offsets."""
        features = self.choice([(), (self.size(9),), (self.size(600),), (self.size(4), 3)])
        lengths = self.lengths(200_000 // max(math.prod(features), 1))
        values = self.tensor((sum(lengths), *features), self.choice(dtypes), special=True)
        return values, self.offsets(lengths)


# Each case draws the arguments of one op.


def segment_reduce(draw):
    how = draw.choice(["sum", "mean", "prod", "amax", "amin"])
    return *draw.batch(FLOATS if how == "mean" else NUMBERS), how


def segment_argreduce(draw):
    return *draw.batch((*NUMBERS, torch.int8)), draw.choice(["amax", "amin"])


def segment_extremum_backward(draw):
    values, offsets = draw.batch(FLOATS)
    shape = (len(offsets) - 1, *values.shape[1:])
    result = draw.strided(ops.segment_reduce(values, offsets, "amax"))
    return draw.tensor(shape, values.dtype), values, result, offsets


def segment_softmax(draw):
    return *draw.batch(FLOATS), draw.flag()


def segment_softmax_backward(draw):
    (values, offsets), log = draw.batch(FLOATS), draw.flag()
    result = draw.strided(ops.segment_softmax(values, offsets, log))
    return draw.tensor(values.shape, values.dtype), result, offsets, log


def segment_scan(draw):
    how = draw.choice(["sum", "prod", "logsumexp"])
    return *draw.batch(FLOATS if how == "logsumexp" else NUMBERS), how, draw.flag()


def segment_argscan(draw):
    return *draw.batch((*NUMBERS, torch.int8)), draw.choice(["amax", "amin"])


def segment_recurrence(draw):
    terms, offsets = draw.batch(FLOATS)
    # Factors from 0.8 to 1: the reference multiplies them together, and must not reach zero.
    factors = 1 - draw.tensor(terms.shape, terms.dtype).abs() / max(len(terms) / 100, 8)
    return factors, terms, offsets, draw.flag()


def segment_group_norm(draw):
    groups, lengths = draw.randint(1, 4), draw.lengths(900)
    shape = sum(lengths), groups * draw.size(20)
    values, weight, bias = (
        draw.tensor(own, torch.float32) for own in (shape, shape[1:], shape[1:])
    )
    return values, weight, bias, draw.offsets(lengths), groups, 0.01


def segment_group_norm_backward(draw):
    values, weight, _, *rest = segment_group_norm(draw)
    return draw.tensor(values.shape, values.dtype), values, weight, *rest


def segment_argsort(draw):
    return *draw.batch((*NUMBERS, torch.int8)), draw.flag()


def segment_broadcast(draw):
    values, offsets = draw.batch(COPIED)
    return draw.tensor((len(offsets) - 1, *values.shape[1:]), values.dtype), offsets, len(values)


def to_padded(draw):
    return *draw.batch(COPIED), draw.size(70), draw.randint(0, 1)


def from_padded(draw):
    values, offsets = draw.batch(COPIED)
    shape = (len(offsets) - 1, draw.size(70), *values.shape[1:])
    return draw.tensor(shape, values.dtype), offsets, len(values)


def runs(draw, dtypes):
    """Values, runs of them, and a width that holds those."""
    features, width = draw.choice([(), (draw.size(40),), (2, 3)]), draw.size(20)
    values, table = draw.tensor((draw.size(3000), *features), draw.choice(dtypes), True), []
    for _ in range(draw.size(300) + 1):
        count = draw.randint(0, min(width, len(values)))
        table.append([draw.randint(0, len(values) - count), count, draw.randint(0, width - count)])
    draw.indices.append(draw.strided(torch.tensor(table)))
    return values, draw.indices[-1], width


def gather_runs(draw):
    return *runs(draw, COPIED), draw.flag()


def scatter_runs(draw):
    values, table, width = runs(draw, FLOATS[:2] if draw.flag() else FLOATS)
    lines = draw.tensor((len(table), width, *values.shape[1:]), values.dtype, True)
    # In 16 bits the sums are rounded one by one, so they must be exact.
    return lines.sign() if lines.itemsize == 2 else lines, table, len(values), draw.flag()


def moves(draw, dtypes):
    """Values, moves of their rows, and as many rows as the targets need."""
    shape = draw.size(5), draw.size(3000), draw.choice([1, 1, draw.size(40)])
    rows, table, end = shape[1], [], 0
    for _ in range(draw.size(100) + 1):
        step, source = draw.choice([1, 1, 1, -1, 0, 3]), draw.randrange(max(rows, 1))
        room = 20 if step == 0 else (rows - 1 - source if step > 0 else source) // abs(step) + 1
        count, target = draw.size(room) if rows else 0, end + draw.size(5)
        table.append([source, step, target, count])
        end = target + count
    draw.indices.append(draw.strided(torch.tensor(table)))
    return draw.tensor(shape, draw.choice(dtypes), True), draw.indices[-1], end + draw.size(5)


def copy_moves(draw):
    return *moves(draw, COPIED), draw.choice([0, 1])


def undo_moves(draw):
    values, table, rows = moves(draw, FLOATS)
    moved = draw.tensor((len(values), rows, values.shape[2]), values.dtype, True)
    # In 16 bits the sums are rounded one by one, so they must be exact.
    return moved.sign() if moved.itemsize == 2 else moved, table, values.shape[1]


def images(draw):
    """Any sides suit any window. Gives the shapes, the window, and the rows on both sides."""
    sides = [
        [draw.size(draw.choice([9, 9, 50])) for _ in range(4)] for _ in range(draw.randint(1, 4))
    ]
    window = [draw.randint(low, high) for low, high in [(1, 4), (1, 3), (0, 4), (1, 2)] * 2]
    draw.indices.append(draw.strided(torch.tensor(sides)))
    return draw.indices[-1], window, [sum(own[at] * own[at + 1] for own in sides) for at in (0, 2)]


def image_conv(draw):
    (shapes, window, rows), transposed = images(draw), draw.flag()
    channels = [draw.size(20), draw.size(90)]
    weight = draw.tensor((*channels[::-1], window[0], window[4]), torch.float32)
    values = draw.tensor((rows[transposed], channels[transposed]), torch.float32, True)
    bias = draw.tensor((channels[not transposed],), torch.float32) if draw.flag() else None
    return values, weight, bias, shapes, window, rows[not transposed], transposed


def image_conv_weight(draw):
    shapes, window, rows = images(draw)
    operands = [draw.tensor((n, draw.size(most)), torch.float32) for n, most in zip(rows, (20, 90))]
    return *operands, shapes, window


def image_max_pool(draw):
    (shapes, window, rows), transposed, channels = images(draw), draw.flag(), draw.size(300)
    values, keys = (
        draw.tensor((rows[at], channels), torch.float32, True) for at in (transposed, 0)
    )
    return values, keys, shapes, window, rows[not transposed], transposed


def product_sizes(draw):
    """A dtype, groups and two widths, at most one of them large."""
    widths = [draw.size(70), draw.size(draw.choice([70, 70, 600]))]
    draw.shuffle(widths)
    return draw.choice(FLOATS), draw.choice([0, 1, 1, 1, 1, 2, 2, 3]), *widths


def segment_matmul(draw):
    (dtype, groups, depth, width), lengths = product_sizes(draw), draw.lengths(900)
    x = draw.tensor((sum(lengths), groups, depth), dtype, special=True)
    return x, draw.tensor((len(lengths), groups, depth, width), dtype), draw.offsets(lengths)


def segment_contract(draw):
    (dtype, groups, *widths), lengths = product_sizes(draw), draw.lengths(3000)
    operands = [draw.tensor((sum(lengths), groups, width), dtype, True) for width in widths]
    return *operands, draw.offsets(lengths)


def pair_lengths(draw):
    rows = draw.lengths(600)
    cols = draw.choice([rows, draw.lengths(1200, len(rows))])
    return rows, cols, sum(height * width for height, width in zip(rows, cols))


def pair_product(draw):
    (dtype, groups, depth, _), (rows, cols, cells) = product_sizes(draw), pair_lengths(draw)
    a, b = (draw.tensor((sum(lengths), groups, depth), dtype, True) for lengths in (rows, cols))
    return a, b, draw.offsets(rows), draw.offsets(cols), cells


def pair_apply(draw):
    (dtype, groups, width, _), (rows, cols, cells) = product_sizes(draw), pair_lengths(draw)
    transpose = draw.flag()
    kept, summed = (cols, rows) if transpose else (rows, cols)
    p, x = (
        draw.tensor((groups, cells), dtype, True),
        draw.tensor((sum(summed), groups, width), dtype),
    )
    return p, x, draw.offsets(rows), draw.offsets(cols), sum(kept), transpose


def attention_options(draw, dtype, count, key_rows, heads):
    def sometimes(make, otherwise=None):
        return make() if draw.random() < 0.3 else otherwise

    slopes = sometimes(lambda: draw.tensor(draw.choice([(heads,), (count, heads)]), dtype) / 64)
    bias = sometimes(lambda: draw.tensor((key_rows, draw.choice([1, heads])), dtype))
    window = [sometimes(lambda: draw.choice([0, draw.size(80), 2**63 - 1]), -1) for _ in range(2)]
    seed, scale = torch.tensor([draw.getrandbits(62)]), sometimes(lambda: draw.uniform(-0.3, 0.3))
    softcap, dropout = sometimes(lambda: 3.0, 0.0), sometimes(lambda: draw.choice([0.3, 1.0]), 0.0)
    return slopes, bias, seed, scale, *window, draw.flag(), softcap, dropout


def attention(draw):
    dtype, key_heads, group = draw.choice(FLOATS), draw.size(3), draw.choice([1, 1, 2, 5])
    rows = draw.lengths(draw.choice([2, 150, 600]), draw.size(6))
    cols = draw.choice([rows, draw.lengths(700, len(rows))])
    size, value_size = draw.size(draw.choice([40, 40, 200])), draw.size(draw.choice([40, 40, 200]))
    q = draw.tensor((sum(rows), key_heads * group, size), dtype)
    k, v = (draw.tensor((sum(cols), key_heads, width), dtype) for width in (size, value_size))
    operands = q, k, v, draw.offsets(rows), draw.offsets(cols)
    lengths = None
    if cols and draw.random() < 0.3:
        lengths = draw.strided(torch.tensor([draw.randint(0, room) for room in cols]))
        draw.indices.append(lengths)
    options = attention_options(draw, dtype, len(rows), len(k), q.shape[1])
    return *operands, lengths, *options, draw.flag(), draw.flag()


def attention_qkvpacked(draw):
    dtype, heads, lengths = draw.choice(FLOATS), draw.size(3), draw.lengths(600, draw.size(6))
    qkv = draw.tensor((sum(lengths), 3, heads, draw.size(70)), dtype)
    options = attention_options(draw, dtype, len(lengths), len(qkv), heads)
    return qkv, draw.offsets(lengths), *options, draw.flag(), draw.flag()


def backward_of(case, draw):
    *args, _, _ = case(draw)
    with native.use("reference"):
        out, lse, _ = getattr(ops, case.__name__)(*args, True, False)
    grad_lse = draw.tensor(lse.shape, lse.dtype) if draw.flag() else None
    results = draw.strided(out), draw.strided(lse)
    has_bias = args[-8] is not None
    return draw.tensor(out.shape, out.dtype), grad_lse, *results, *args, has_bias and draw.flag()


def attention_backward(draw):
    return backward_of(attention, draw)


def attention_qkvpacked_backward(draw):
    return backward_of(attention_qkvpacked, draw)


def pair_attention(draw):
    dtype, key_heads, group = draw.choice(FLOATS), draw.randint(1, 2), draw.choice([1, 1, 3])
    rows = draw.lengths(draw.choice([2, 150, 300]), draw.size(4))
    cols = draw.choice([rows, draw.lengths(600, len(rows))])
    size, value_size, heads = draw.size(70), draw.size(70), key_heads * group
    q = draw.tensor((sum(rows), heads, size), dtype)
    k, v = (draw.tensor((sum(cols), key_heads, width), dtype) for width in (size, value_size))
    shape = draw.choice([1, heads]), sum(height * width for height, width in zip(rows, cols))
    bias = draw.tensor(shape, draw.choice([dtype, torch.promote_types(dtype, torch.float32)]))
    if draw.flag():
        bias = bias.masked_fill(bias > 0, -math.inf)
    options = attention_options(draw, dtype, len(rows), len(k), heads)[2:]
    return q, k, v, bias, draw.offsets(rows), draw.offsets(cols), *options


def pair_attention_backward(draw):
    args = pair_attention(draw)
    with native.use("reference"):
        results = [draw.strided(result) for result in ops.pair_attention(*args)]
    return draw.tensor(results[0].shape, results[0].dtype), *results, *args, draw.flag()


def flex_attention(draw):
    """Key ranges and biases for pairs, which reach the kernel by no op."""
    dtype, key_heads, group = draw.choice(FLOATS[:2]), draw.randint(1, 2), draw.choice([1, 1, 3])
    rows = draw.lengths(draw.choice([2, 150, 400]), draw.randint(1, 4))
    cols, size = draw.choice([rows, draw.lengths(700, len(rows))]), draw.size(40) + 1
    q = draw.tensor((sum(rows), key_heads * group, size), dtype)
    k, v = (draw.tensor((sum(cols), key_heads, size), dtype) for _ in range(2))
    width = draw.size(200) + 1
    masks = [
        None,
        lambda b, h, i, j: (i - j).abs() < width,
        lambda b, h, i, j: i // width == j // width,
        lambda b, h, i, j: (i + j + h) % 3 > 0,
    ]
    table = draw.tensor((key_heads * group, 7), dtype)
    offsets = [torch.tensor([0, *itertools.accumulate(own)]) for own in (rows, cols)]
    return q, k, v, table, offsets, draw.choice(masks), draw.flag()


def flex_with_gradients(q, k, v, table, offsets, mask_mod, has_bias):
    q, k, v, table = leaves = [x.detach().requires_grad_() for x in (q, k, v, table)]
    score_mod = (lambda s, b, h, i, j: s + table[h, (i - j) % 7]) if has_bias else None
    out, lse, _ = routes.attend(q, k, v, *offsets, score_mod, mask_mod, 0.2)
    return out, lse, *torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)


CASES = [
    *(segment_reduce, segment_argreduce, segment_extremum_backward),
    *(segment_softmax, segment_softmax_backward, segment_scan, segment_argsort),
    *(segment_argscan, segment_recurrence, segment_group_norm, segment_group_norm_backward),
    *(segment_broadcast, to_padded, from_padded, gather_runs, scatter_runs),
    *(copy_moves, undo_moves),
    *(image_conv, image_conv_weight, image_max_pool),
    *(segment_matmul, segment_contract, pair_product, pair_apply),
    *(attention, attention_backward, attention_qkvpacked, attention_qkvpacked_backward),
    *(pair_attention, pair_attention_backward, flex_attention),
]


def check_agreement(op, args):
    actual = op(*args)
    # oneDNN's bfloat16 products can turn an infinity into NaN.
    with native.use("reference"), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        expected = op(*args)
    if isinstance(actual, torch.Tensor):
        actual, expected = [actual], [expected]
    for got, wanted in zip(actual, expected, strict=True):
        tolerance = TOLERANCES.get(args[0].dtype, 0) if wanted.is_floating_point() else 0
        torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance, equal_nan=True)


def check_bad_offsets(draw, op, args):
    """Offsets outside the buffer must raise. Merely different ones may also be good."""
    victim = draw.choice(draw.indices)
    place = draw.randrange(len(victim))
    victim[place] += draw.choice([-3, -1, 1, 17])
    with contextlib.suppress(ValueError, RuntimeError):
        op(*args)
    victim[place] = draw.choice([-1, -(2**63), 2**31, 2**32 + 1, 2**62, 2**63 - 1])
    try:
        op(*args)
    except (ValueError, RuntimeError):
        return
    raise AssertionError(f"accepted {victim.tolist()}")


def run_round(seed):
    """Runs the round with this seed, and gives its op's name."""
    draw, case = Draw(seed), CASES[seed % len(CASES)]
    op = flex_with_gradients if case is flex_attention else getattr(ops, case.__name__)
    threads = torch.get_num_threads()
    torch.set_num_threads(draw.choice([1, 1, 3]))
    try:
        with native.use(draw.choice(native.instruction_sets())):
            args = case(draw)
            check_agreement(op, args)
            if case is not flex_attention:  # its offsets come from a batch, which has checked them
                check_bad_offsets(draw, op, args)
    finally:
        torch.set_num_threads(threads)
    return case.__name__


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="that of the first round")
    parser.add_argument("--rounds", type=int, default=sys.maxsize)
    options = parser.parse_args()
    if not native.available():
        sys.exit("the C++ kernels are not built")
    print(f"fuzzing {native.C.__file__} on {', '.join(native.instruction_sets())}", flush=True)
    counts, end = collections.Counter(), time.monotonic() + options.seconds
    failures = []
    for seed in range(options.seed, options.seed + options.rounds):
        # A sanitizer ends the process at once, so the seed is shown first.
        print(f"\rseed {seed} ", end="", file=sys.stderr, flush=True)
        try:
            counts[run_round(seed)] += 1
        except AssertionError as error:
            failures.append(seed)
            print(f"failed in {CASES[seed % len(CASES)].__name__}: {error}", flush=True)
        if time.monotonic() > end:
            break
    print(f"\npassed {counts.total()} rounds of {len(counts)} ops")
    if failures:
        sys.exit(f"failed with the seeds {failures}")


if __name__ == "__main__":
    main()
