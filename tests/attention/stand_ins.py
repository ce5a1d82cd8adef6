"""CPU stand-ins for PyTorch's six varlen CUDA attention ops.

Each one refuses what the real kernel's contract forbids, imitates its conventions, and leaves NaN
wherever the real kernel may write nothing. Backward works from the output and lse that it is
handed, as the real ones do. What is unknown about a real kernel is taken to be the worst.
"""

import contextlib
import math
from typing import NamedTuple

import torch

HALF = (torch.float16, torch.bfloat16)


class Mask(NamedTuple):
    left: int = -1
    right: int = -1
    bottom_right: bool = False


def demand(condition, what):
    if not condition:
        raise AssertionError(f"kernel contract broken: {what}")


def check_operands(q, k, v, dtypes):
    demand(q.dtype in dtypes and q.dtype == k.dtype == v.dtype, "dtype")
    for tensor in q, k, v:
        demand(tensor.ndim == 3 and tensor.stride(2) == 1, "layout")
        demand(tensor.numel() > 0, "an operand has no elements")
        sizes = tensor.shape[2], tensor.stride(0), tensor.stride(1)
        demand(all(n * tensor.element_size() % 16 == 0 for n in sizes), "aligned rows and heads")
        demand(tensor.data_ptr() % 16 == 0, "aligned pointer")


def spans_of(offsets, longest, rows, lengths=None):
    demand(offsets.dtype == torch.int32 and offsets.is_contiguous(), "int32 offsets")
    demand(1 < len(offsets) <= 65536, "number of sequences")
    demand(lengths is None or lengths.dtype == torch.int32, "int32 lengths")
    lengths = offsets.diff() if lengths is None else lengths
    demand(lengths.min() >= 0 and lengths.max() <= longest, "longest length")
    demand(offsets[-1] <= rows, "offsets within the buffer")
    return [slice(start, start + n) for start, n in zip(offsets.tolist(), lengths.tolist())]


class Problem:
    def __init__(self, q, k, v, rows, columns, scale, mask, dropout_p=0.0, seed=0):
        self.q, self.k, self.v, self.pairs = q, k, v, list(zip(rows, columns, strict=True))
        self.scale = q.shape[2] ** -0.5 if scale is None else scale
        self.mask, self.dropout_p, self.seed = mask, dropout_p, seed

    def heads_first(self, tensor, span):
        group = self.q.shape[1] // tensor.shape[1]
        return tensor[span].double().repeat_interleave(group, 1).transpose(0, 1)

    def sequences(self):
        """Each sequence with both queries and keys: its spans, scores and dropout factors."""
        generator = torch.Generator().manual_seed(self.seed)
        for rows, columns in self.pairs:
            q, k = self.heads_first(self.q, rows), self.heads_first(self.k, columns)
            n, m = q.shape[1], k.shape[1]
            if not (n and m):
                continue
            left, right, bottom_right = self.mask
            ahead = torch.arange(m) - torch.arange(n)[:, None] - (m - n) * bottom_right
            hidden = (ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0)
            scores = (q @ k.mT * self.scale).masked_fill(hidden, -math.inf)
            kept = torch.rand(scores.shape, generator=generator) >= self.dropout_p
            yield rows, columns, scores, kept.double() / (1 - self.dropout_p)

    def forward(self, blind_out, blind_lse):
        """`blind_*` is what the kernel writes for a query that sees no key."""
        out = self.q.new_full((*self.q.shape[:2], self.v.shape[2]), math.nan)
        lse = torch.full((self.q.shape[1], len(self.q)), math.nan)
        for rows, _ in self.pairs:
            out[rows], lse[:, rows] = blind_out, blind_lse
        for rows, columns, scores, factors in self.sequences():
            blind = (scores == -math.inf).all(-1)
            mixed = scores.softmax(-1) * factors @ self.heads_first(self.v, columns)
            out[rows] = mixed.masked_fill(blind[..., None], blind_out).transpose(0, 1)
            lse[:, rows] = scores.logsumexp(-1).masked_fill(blind, blind_lse)
        return out, lse

    def backward(self, grad, out, lse):
        demand(grad.shape == out.shape and grad.dtype == out.dtype == self.q.dtype, "gradient")
        demand(grad.is_contiguous() and out.is_contiguous(), "contiguous gradient and output")
        demand(lse.shape == (self.q.shape[1], len(self.q)) and lse.dtype == torch.float32, "lse")
        dq, dk, dv = (t.new_full(t.shape, math.nan) for t in (self.q, self.k, self.v))

        def per_key_head(tensor):
            return tensor.unflatten(0, (self.k.shape[1], -1)).sum(1).transpose(0, 1)

        for rows, columns, scores, factors in self.sequences():
            weights = (scores - lse[:, rows, None]).exp()
            upstream = self.heads_first(grad, rows)
            delta = (upstream * self.heads_first(out, rows)).sum(-1, keepdim=True)
            d_weights = upstream @ self.heads_first(self.v, columns).mT * factors
            d_products = weights * (d_weights - delta) * self.scale
            dq[rows] = (d_products @ self.heads_first(self.k, columns)).transpose(0, 1)
            dk[columns] = per_key_head(d_products.mT @ self.heads_first(self.q, rows))
            dv[columns] = per_key_head((weights * factors).mT @ upstream)
        return dq, dk, dv


def scalar():
    return torch.zeros((), dtype=torch.int64)


class StandIns:
    """`calls` lists the ops that ran, and `longest` the longest lengths that each was told."""

    def __init__(self, torch_version):
        self.torch_version, self.calls, self.longest = torch_version, [], []

    def note(self, name, max_q, max_k):
        self.calls.append(name)
        self.longest.append((max_q, max_k))

    def flash(self, q, k, v, cu_q, cu_k, max_q, max_k, p, causal, seed, **keywords):
        check_operands(q, k, v, HALF)
        demand(q.shape[2] == k.shape[2] == v.shape[2] <= 256, "head size")
        demand(p < 1, "dropout below 1")
        if max_q == 1 and q.shape[1] != k.shape[1]:
            demand(len(q) == len(cu_q) - 1, "exactly one query in each sequence")
        rows = spans_of(cu_q, max_q, len(q))
        columns = spans_of(cu_k, max_k, len(k), keywords.pop("seqused_k", None))
        scale = keywords.pop("scale", None)
        left, right = (keywords.pop(f"window_size_{side}", -1) for side in ("left", "right"))
        demand(not keywords, f"unexpected {keywords}")
        demand(scale is None or scale > 0, "a positive scale")
        demand(max(left, right) + max(max_q, max_k) < 2**31, "a window within int32")
        left, right = (-1 if n >= max_k else n for n in (left, right))
        right = 0 if causal else max_k if left >= 0 > right else right
        return Problem(q, k, v, rows, columns, scale, Mask(left, right, True), p, seed)

    def from_pages(self, k, v, table, cu_k, p, lengths):
        demand(self.torch_version >= (2, 13) and p == 0, "a table, from 2.13 and with no dropout")
        demand(k.ndim == v.ndim == 4 and k.shape[1] % 256 == 0, "pages in multiples of 256")
        demand(table.dtype == torch.int32 and table.stride(1) == 1, "an int32 table")
        demand(len(table) == len(lengths) == len(cu_k) - 1, "a row for each sequence")
        used = [row[: max(1, math.ceil(n / k.shape[1]))] for row, n in zip(table, lengths.tolist())]
        pages = torch.cat(used)
        demand(pages.min() >= 0 and pages.max() < len(k), "pages within the pool")
        starts = torch.tensor([0, *map(len, used)]).cumsum(0).int() * k.shape[1]
        return k[pages].flatten(0, 1), v[pages].flatten(0, 1), starts

    def flash_forward(self, q, k, v, cu_q, cu_k, max_q, max_k, p, causal, debug, **keywords):
        self.note("flash_forward", max_q, max_k)
        state = torch.randint(2**62, (2,)) if p else torch.zeros(2, dtype=torch.int64)
        if (table := keywords.pop("block_table", None)) is not None:
            self.calls[-1] = "flash_forward_from_pages"
            k, v, cu_k = self.from_pages(k, v, table, cu_k, p, keywords["seqused_k"])
        sizes = cu_q, cu_k, max_q, max_k
        problem = self.flash(q, k, v, *sizes, p, causal, int(state[0]), **keywords)
        out, lse = problem.forward(0.0, math.inf)
        return out, lse, state.view(torch.uint64), scalar().view(torch.uint64), q.new_empty(0)

    def flash_backward(self, grad, q, k, v, out, lse, *rest, **keywords):
        *sizes, p, causal, state, _ = rest
        self.note("flash_backward", *sizes[2:])
        demand(state.dtype == torch.uint64 and state.shape == (2,), "random state")
        demand(lse.is_contiguous(), "contiguous lse")
        seed = int(state.view(torch.int64)[0]) if p else 0
        return self.flash(q, k, v, *sizes, p, causal, seed, **keywords).backward(grad, out, lse)

    def efficient(self, q, k, v, bias, cu_q, cu_k, max_q, max_k, p, mask_type, **keywords):
        demand(q.ndim == 4 and len(q) == len(k) == len(v) == 1 and bias is None, "layout")
        q, k, v = q[0], k[0], v[0]
        check_operands(q, k, v, (*HALF, torch.float32))
        demand(q.shape[1] == k.shape[1], "no grouped heads")
        demand(k.stride(1) and v.stride(1), "a head stride of 0 drops the causal mask")
        demand(p == 0, "forward and backward disagree on dropout")
        rows = spans_of(cu_q, max_q, len(q))
        columns = spans_of(cu_k, max_k, len(k), keywords.pop("seqlen_k", None))
        if mask_type == 2:
            demand((cu_q.diff() <= cu_k.diff()).all(), "no more queries than keys")
        window, scale = keywords.pop("window_size", None), keywords.pop("scale", None)
        demand((window or 0) + max_k < 2**31, "a window within int32")
        demand(mask_type or not window, "a window needs a causal mask")
        demand(not keywords, f"unexpected {keywords}")
        mask = Mask(window - 1 if window else -1, 0 if mask_type else -1, mask_type == 2)
        return Problem(q, k, v, rows, columns, scale, mask)

    def efficient_forward(self, q, k, v, bias, cu_q, cu_k, max_q, max_k, *rest, **keywords):
        self.note("efficient_forward", max_q, max_k)
        p, mask_type, want_lse = (*rest, False)[:3]
        problem = self.efficient(q, k, v, bias, cu_q, cu_k, max_q, max_k, p, mask_type, **keywords)
        out, lse = problem.forward(math.nan, 0.0)
        width = math.ceil(max_q / 32) * 32 if want_lse else 0
        padded = torch.full((len(cu_q) - 1, q.shape[2], width), math.nan)
        for block, (rows, _) in zip(padded if want_lse else (), problem.pairs):
            length = rows.stop - rows.start
            block[:, : math.ceil(length / 32) * 32] = math.inf
            block[:, :length] = lse[:, rows]
        return out[None], padded, scalar(), scalar(), max_q, max_k

    def efficient_backward(self, grad, q, k, v, bias, out, *rest, **keywords):
        cu_q, cu_k, max_q, max_k, padded, p, _, _, mask_type, _ = rest
        self.note("efficient_backward", max_q, max_k)
        demand(0 < max_q <= q.shape[1] and 0 < max_k <= k.shape[1], "longest within the total")
        demand(padded.shape == (len(cu_q) - 1, q.shape[2], math.ceil(max_q / 32) * 32), "lse")
        problem = self.efficient(q, k, v, bias, cu_q, cu_k, max_q, max_k, p, mask_type, **keywords)
        blocks = list(zip(padded, cu_q.diff().tolist()))
        for block, n in blocks:
            demand((block[:, n : math.ceil(n / 32) * 32] == math.inf).all(), "lse padded with inf")
        lse = torch.cat([block[:, :n] for block, n in blocks], 1)
        return *(t[None] for t in problem.backward(grad[0], out[0], lse)), None

    def cudnn(self, q, k, v, bias, cu_q, cu_k, max_q, max_k, p, causal, scale=None):
        check_operands(q, k, v, HALF)
        demand(q.shape[1:] == k.shape[1:] == v.shape[1:] and q.shape[2] <= 128, "heads")
        demand(bias is None and p == 0, "no bias, and no exact dropout")
        demand(max_q > 128, "longest length above 128")
        demand(cu_q.diff().min() > 0 and cu_k.diff().min() > 0, "no empty sequence")
        rows, columns = spans_of(cu_q, max_q, len(q)), spans_of(cu_k, max_k, len(k))
        return Problem(q, k, v, rows, columns, scale, Mask(right=0 if causal else -1))

    def cudnn_forward(self, q, k, v, bias, cu_q, cu_k, max_q, max_k, want_lse, *rest, **keywords):
        self.note("cudnn_forward", max_q, max_k)
        p, causal = (*rest, 0.0, False)[:2] if len(rest) != 1 else (rest[0], False)
        sizes = cu_q, cu_k, max_q, max_k
        out, lse = self.cudnn(q, k, v, bias, *sizes, p, causal, **keywords).forward(*[math.nan] * 2)
        if self.torch_version < (2, 14):
            lse = lse.mT[..., None].contiguous()
        return out, lse, *sizes, scalar(), scalar(), None

    def cudnn_backward(self, grad, q, k, v, out, lse, seed, offset, *rest, **keywords):
        self.note("cudnn_backward", *rest[3:5])
        demand(self.torch_version >= (2, 14, 1), "backward overruns its buffer")
        return self.cudnn(q, k, v, *rest, **keywords).backward(grad, out, lse)


@contextlib.contextmanager
def installed(torch_version):
    stand_ins = StandIns(torch_version)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for kernel in "flash", "efficient", "cudnn":
            for direction in "forward", "backward":
                function = getattr(stand_ins, f"{kernel}_{direction}")
                library.impl(f"_{kernel}_attention_{direction}", function, "CPU")
        yield stand_ins
