"""Attention against the ways to run the same batch on PyTorch's own kernels.

A column "x peer" is the peer's time over njt's, so above 1 njt is the faster. The peers:

  loop     fused dense attention on each sequence, then one concatenation
  buckets  the same on groups of lengths within 25% of each other, gathered by ready-made indices
  best     the faster of those two
  padding  one call with a mask, on inputs that are already padded
  dense    one call with no mask, where all lengths are equal
  nested   torch.nested, with the jagged layout
  danling  the NestedTensor of the danling package, with its structure ready-made
  raw      torch.nn.attention.varlen.varlen_attn, on CUDA
"""

import functools
import importlib.util
import itertools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import njt
from benchmarks.common import (
    WORKLOADS,
    Cell,
    Report,
    Table,
    Workload,
    fma_peak,
    main,
    offsets_of,
    ratio,
    threads,
    uniform_lengths,
)

Run = Callable[[], object]
Prepared = tuple[list[Tensor], Callable[..., Tensor]]  # Inputs, and the function to call on them.

MOST_PADDED_SCORES = 150e6  # Beyond this, torch.nested takes seconds and gigabytes on the CPU.


@dataclass
class Case:
    """Self-attention on a workload. Each method prepares one way to compute it."""

    workload: Workload
    device: str
    causal: bool = False
    window: int | None = None  # How many earlier keys a causal query sees.
    dropout_p: float = 0.0
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        self.lengths, self.longest = self.workload.lengths, int(self.workload.lengths.max())
        self.offsets = offsets_of(self.lengths).to(self.device)
        shape = int(self.lengths.sum()), self.workload.heads, self.workload.head_size
        self.dtype = self.dtype or default_dtype(self.device)
        self.qkv = [torch.randn(shape, dtype=self.dtype, device=self.device) for _ in range(3)]

    def operations(self, backward: bool) -> float:
        """Of the matrix products on visible pairs: two forward, and five more backward."""
        lengths = self.lengths.double()
        pairs = (lengths * (lengths + 1) / 2 if self.causal else lengths**2).sum().item()
        return (14 if backward else 4) * pairs * self.workload.heads * self.workload.head_size

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """Dense attention on (B, L, H, D). Padding comes last, so a causal mask hides it."""
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        causal = self.causal and mask is None
        out = F.scaled_dot_product_attention(*heads_first, mask, self.dropout_p, causal)
        return out.transpose(1, 2)

    def _pad(self, members: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The packed rows (members, longest) of some sequences, which are real, and their mask."""
        lengths = self.lengths[members, None]
        positions = torch.arange(int(lengths.max()))
        real = positions < lengths
        rows = (offsets_of(self.lengths)[members, None] + positions) * real
        mask = None if self.causal or real.all() else real[:, None, None].to(self.device)
        return rows.to(self.device), real.to(self.device), mask

    def njt(self, **options: object) -> Prepared:
        if self.window is not None:
            options["window"] = (self.window, 0)
        if options:
            call = functools.partial(njt.varlen_attention, causal=self.causal, **options)
        else:
            call = functools.partial(F.scaled_dot_product_attention, is_causal=self.causal)

        def run(*qkv: Tensor) -> Tensor:
            jagged = (
                njt.nested_tensor_from_jagged(x, self.offsets, max_seqlen=self.longest) for x in qkv
            )
            out = call(*(x.transpose(1, 2) for x in jagged), dropout_p=self.dropout_p)
            return (out[0] if isinstance(out, tuple) else out).transpose(1, 2).values()

        return self.qkv, run

    def loop(self) -> Prepared:
        lengths = self.lengths.tolist()
        masks: list[Tensor | None] = [None] * len(lengths)
        if self.window is not None:
            squares = (torch.ones(n, n, dtype=torch.bool, device=self.device) for n in lengths)
            masks = [square.tril().triu(-self.window) for square in squares]

        def run(*qkv: Tensor) -> Tensor:
            pieces = zip(*(x[None].split(lengths, 1) for x in qkv), masks)
            return torch.cat([self._fused(*piece) for piece in pieces], 1).squeeze(0)

        return self.qkv, run

    def buckets(self) -> Prepared:
        classes = (self.lengths.log() / math.log(1.25)).floor()
        padded = [self._pad((classes == each).nonzero()[:, 0]) for each in classes.unique()]
        gather = torch.cat([rows.flatten() for rows, _, _ in padded])
        real = torch.cat([real.flatten() for _, real, _ in padded]).nonzero()[:, 0]
        restore = real[gather[real].argsort()]
        sizes = [rows.numel() for rows, _, _ in padded]

        def run(*qkv: Tensor) -> Tensor:
            pieces = zip(*(x.index_select(0, gather).split(sizes) for x in qkv))
            outs = [
                self._fused(*(x.unflatten(0, rows.shape) for x in piece), mask).flatten(0, 1)
                for piece, (rows, _, mask) in zip(pieces, padded)
            ]
            return torch.cat(outs).index_select(0, restore)

        return self.qkv, run

    def padding(self) -> Prepared:
        rows, _, mask = self._pad(torch.arange(len(self.lengths)))
        return [x[rows] for x in self.qkv], functools.partial(self._fused, mask=mask)

    def dense(self) -> Prepared:
        return [x.unflatten(0, (-1, self.longest)) for x in self.qkv], self._fused

    def nested(self) -> Prepared:
        scores = len(self.lengths) * self.workload.heads * self.longest**2
        if self.device == "cpu" and self.causal:
            raise NotImplementedError("it has no causal attention on the CPU")
        if self.device == "cpu" and scores > MOST_PADDED_SCORES:
            raise NotImplementedError("it would take seconds")
        bounds = {"min_seqlen": int(self.lengths.min()), "max_seqlen": self.longest}

        def run(*qkv: Tensor) -> Tensor:
            jagged = (
                torch.nested.nested_tensor_from_jagged(x, self.offsets, **bounds) for x in qkv
            )
            return self._fused(*jagged).values()

        return self.qkv, run

    def danling(self) -> Prepared:
        if importlib.util.find_spec("danling") is None:
            raise NotImplementedError("it is not installed")
        from danling.tensors import NestedTensor

        parts = self.qkv[0].split(self.lengths.tolist())
        structure = NestedTensor(list(parts))

        def run(*qkv: Tensor) -> Tensor:
            return self._fused(*map(structure.packed_like, qkv)).concat

        return self.qkv, run

    def raw(self) -> Prepared:
        from torch.nn.attention.varlen import varlen_attn

        offsets, window = self.offsets.int(), (self.window or -1, 0 if self.causal else -1)
        layout = offsets, offsets, self.longest, self.longest
        return self.qkv, lambda *qkv: varlen_attn(*qkv, *layout, window_size=window)


def default_dtype(device: str) -> torch.dtype:
    return torch.float32 if device == "cpu" else torch.bfloat16


def runner(prepared: Prepared, backward: bool) -> Run:
    inputs, function = prepared
    if not backward:
        return lambda: function(*inputs)
    leaves = [x.detach().requires_grad_() for x in inputs]
    incoming = torch.randn_like(inputs[0])
    return lambda: torch.autograd.grad(function(*leaves), leaves, incoming)


def check_agreement(peer: str, ours: Tensor, theirs: Tensor) -> None:
    tolerance = 1e-4 if ours.dtype is torch.float32 else 5e-2
    torch.testing.assert_close(
        ours.flatten(), theirs.flatten(), atol=tolerance, rtol=0, msg=f"njt and {peer} disagree"
    )


def compare(
    report: Report,
    table: Table,
    label: str,
    case: Case,
    peers: list[str],
    passes: tuple[bool, ...] = (False, True),
    peak: float | None = None,
) -> None:
    """Adds a row for forward and one for forward plus backward, once the results agree."""
    ways = {"njt": case.njt()}
    ours = runner(ways["njt"], False)()
    for peer in [*peers, *(["raw"] if case.device != "cpu" and not case.dropout_p else [])]:
        try:
            prepared = getattr(case, peer)()
            theirs = runner(prepared, False)()
        except RuntimeError as error:
            table.note(f"{peer} skipped on {label}: {str(error).splitlines()[0][:70]}")
            continue
        ways[peer] = prepared
        if peer != "padding" and not case.dropout_p:
            check_agreement(peer, ours, theirs)
    for backward in passes:
        seconds = report.time({name: runner(way, backward) for name, way in ways.items()})
        cells: dict[str, Cell] = {"njt ms": seconds["njt"] * 1e3}
        if peak:
            cells["% of peak"] = 100 * case.operations(backward) / seconds["njt"] / peak
        if {"loop", "buckets"} <= ways.keys():
            cells["x best"] = ratio(seconds, "loop", "buckets")
        cells |= {f"x {peer}": ratio(seconds, peer) for peer in ways if peer != "njt"}
        table.add(label + (", with backward" if backward else ""), cells)


def workloads(report: Report) -> None:
    table, peak = report.table("Attention on ragged workloads"), None
    report.budget *= 8  # or the long workload would get one or two rounds
    if report.device == "cpu":
        peak = fma_peak()
        table.note(f"The multiply-add peak is {peak / 1e9:.0f} GFLOP/s.")
    for name, workload in WORKLOADS.items():
        for causal in (False, True):
            label, case = (
                f"{name} {'causal' if causal else 'full'}",
                Case(workload, report.device, causal),
            )
            peers = ["loop", "buckets", "padding", "nested", "danling"]
            compare(report, table, label, case, peers, peak=peak)


def scaling(report: Report) -> None:
    table = report.table("Two threads against one")
    if report.device != "cpu":
        table.note("Only for the CPU.")
        return
    lopsided = Workload(torch.tensor([8192] + [64] * 32), 1, 64)
    for name, workload in {**WORKLOADS, "one holds most, one head": lopsided}.items():
        case = Case(workload, "cpu", causal=True)
        for backward in (False, True):
            run = runner(case.njt(), backward)
            seconds = report.time({"one": threads(1)(run), "njt": threads(2)(run)})
            cells = {"njt ms": seconds["njt"] * 1e3, "x one thread": ratio(seconds, "one")}
            table.add(f"{name}, causal" + (", with backward" if backward else ""), cells)


def shapes(report: Report) -> None:
    table = report.table("Attention where dense kernels are at their best")

    def equal(count: int, length: int, heads: int, size: int, **options: object) -> None:
        case = Case(Workload(torch.full((count,), length), heads, size), report.device, **options)
        kind = str(case.dtype).removeprefix("torch.") + (" causal" if case.causal else "")
        compare(report, table, f"{count} x {length}, {heads} x {size}, {kind}", case, ["dense"])

    for size in (16, 32, 64, 128, 256):
        equal(4, 512, 512 // size, size)
    for dtype in (torch.bfloat16, torch.float16):
        equal(4, 512, 8, 64, dtype=dtype)
        equal(1, 2048, 2, 128, dtype=dtype)
    equal(256, 32, 8, 64)
    equal(1, 16384, 1, 64, causal=True)
    tiny = Case(Workload(uniform_lengths(100_000, 1, 4), 4, 16), report.device)
    compare(report, table, "100,000 of 1 to 4, 4 x 16", tiny, ["buckets", "padding"])


def options(report: Report) -> None:
    table = report.table("Attention with options")
    window = Case(WORKLOADS["long"], report.device, causal=True, window=128)
    compare(report, table, "long, causal window of 128", window, ["loop"])
    dropout = Case(WORKLOADS["text"], report.device, dropout_p=0.1)
    compare(report, table, "text, dropout", dropout, ["loop"], passes=(True,))
    decode(report, table, key_heads=8)
    decode(report, table, key_heads=2)

    table = report.table("The cost of asking for lse and max_scores")
    for name, workload in WORKLOADS.items():
        case = Case(workload, report.device, causal=True)
        asking = case.njt(return_aux=njt.AuxRequest(lse=True, max_scores=True))
        plain = case.njt(return_aux=None)
        seconds = report.time({"njt": runner(plain, False), "asking": runner(asking, False)})
        table.add(f"{name} causal", {"% more": 100 * (seconds["asking"] / seconds["njt"] - 1)})


def bfloat16(report: Report) -> None:
    table = report.table("Attention in bfloat16")
    if report.device != "cpu":
        table.note("Only for the CPU.")
        return
    minilm = Workload(uniform_lengths(64, 8, 128), 12, 32)
    for name, workload in {**WORKLOADS, "64 of 8 to 128, 12 x 32": minilm}.items():
        for causal, backward in itertools.product((False, True), repeat=2):
            narrow, wide = (
                Case(workload, "cpu", causal, dtype=torch.bfloat16),
                Case(workload, "cpu", causal),
            )
            ways = {"njt": narrow.njt(), "float32": wide.njt(), "loop": narrow.loop()}
            check_agreement("loop", *(runner(ways[way], False)() for way in ("njt", "loop")))
            seconds = report.time({way: runner(ways[way], backward) for way in ways})
            cells: dict[str, Cell] = {"njt ms": seconds["njt"] * 1e3}
            cells |= {f"x {peer}": ratio(seconds, peer) for peer in ("float32", "loop")}
            label = f"{name} {'causal' if causal else 'full'}"
            table.add(label + (", with backward" if backward else ""), cells)


def pair_masks(report: Report) -> None:
    table = report.table("Attention with a mask or a bias for each pair")
    longer = Workload(uniform_lengths(8, 128, 512), 8, 64)
    for name, workload in {"text": WORKLOADS["text"], "8 of 128 to 512": longer}.items():
        for kind in ("bool mask", "bias", "learned bias"):
            ways = with_pairs(Case(workload, report.device), kind)
            check_agreement("loop", *(runner(ways[way], False)() for way in ("njt", "loop")))
            for backward in (True,) if kind == "learned bias" else (False, True):
                seconds = report.time({way: runner(ways[way], backward) for way in ways})
                cells: dict[str, Cell] = {"njt ms": seconds["njt"] * 1e3}
                cells |= {f"x {peer}": ratio(seconds, peer) for peer in ("loop", "padding")}
                table.add(f"{name}, {kind}" + (", with backward" if backward else ""), cells)


def with_pairs(case: Case, kind: str) -> dict[str, Prepared]:
    """A bool mask serves all heads, and a bias has its own for each. Each way has them ready."""
    lengths, heads = case.lengths.tolist(), 1 if kind == "bool mask" else case.workload.heads
    blocks = [torch.randn(heads, n, n, dtype=case.dtype, device=case.device) for n in lengths]
    rows, real, _ = case._pad(torch.arange(len(lengths)))
    padded = torch.stack([F.pad(x, (0, case.longest - x.shape[1]) * 2) for x in blocks])
    padded = padded.masked_fill(~real[:, None, None], -math.inf)
    if kind == "bool mask":
        blocks = [
            (x > 0) | torch.eye(x.shape[1], dtype=torch.bool, device=x.device) for x in blocks
        ]
        padded = padded >= 0
    packed, learned = njt.nested_tensor(blocks), kind == "learned bias"

    def jagged(x: Tensor) -> Tensor:
        return njt.nested_tensor_from_jagged(x, case.offsets, max_seqlen=case.longest).transpose(
            1, 2
        )

    def ours(q: Tensor, k: Tensor, v: Tensor, mask: Tensor = packed) -> Tensor:
        out = F.scaled_dot_product_attention(jagged(q), jagged(k), jagged(v), mask)
        return out.transpose(1, 2).values()

    def loop(q: Tensor, k: Tensor, v: Tensor, *masks: Tensor) -> Tensor:
        pieces = zip(*(x[None].split(lengths, 1) for x in (q, k, v)), masks or blocks)
        return torch.cat([case._fused(*qkv, mask[None]) for *qkv, mask in pieces], 1).squeeze(0)

    def padding(q: Tensor, k: Tensor, v: Tensor, mask: Tensor = padded) -> Tensor:
        return case._fused(q, k, v, mask)

    return {
        "njt": ([*case.qkv, *[packed] * learned], ours),
        "loop": ([*case.qkv, *blocks * learned], loop),
        "padding": ([*(x[rows] for x in case.qkv), *[padded] * learned], padding),
    }


def flex(report: Report) -> None:
    table = report.table("flex_attention with backward, in times the fused call's time")
    workload = WORKLOADS["text"]
    shape = workload.heads, workload.head_size
    like = {"device": report.device, "dtype": default_dtype(report.device)}
    parts = [torch.randn(n, *shape, **like) for n in workload.lengths.tolist()]
    x = njt.nested_tensor(parts, requires_grad=True)
    slopes = torch.linspace(0.01, 0.5, workload.heads, device=report.device)

    def step(attend: Callable[..., Any], **options: Any) -> None:
        q = x.transpose(1, 2)
        torch.autograd.grad(attend(q, q, q, **options).sum(), x)

    for label, mods, options in (
        ("causal", {"mask_mod": lambda b, h, i, j: i >= j}, {"causal": True}),
        ("window", {"mask_mod": lambda b, h, i, j: (i >= j) & (i - j <= 32)}, {"window": (32, 0)}),
        (
            "bias",
            {"score_mod": lambda s, b, h, i, j: s - slopes[h] * (i - j).abs()},
            {"alibi_slopes": slopes},
        ),
    ):
        runs = {
            "njt": functools.partial(step, njt.flex_attention, **mods),
            "fused": functools.partial(step, njt.varlen_attention, **options),
        }
        seconds = report.time(runs, least_budget=1.0)
        table.add(f"text, {label}", {"times fused": seconds["njt"] / seconds["fused"]})


def decode(report: Report, table: Table, key_heads: int) -> None:
    """One new query for each sequence, over the filled part of a preallocated cache."""
    lengths = uniform_lengths(64, 16, 2048)
    like = {"device": report.device, "dtype": default_dtype(report.device)}
    q = torch.randn(64, 1, 8, 64, **like)
    caches = [torch.randn(64, 2048, key_heads, 64, **like) for _ in range(2)]
    zeros, filled = torch.zeros_like(lengths).to(report.device), lengths.to(report.device)
    fused = functools.partial(F.scaled_dot_product_attention, enable_gqa=key_heads < 8)

    def ours() -> Tensor:
        jagged = [
            njt.narrow(q, 1, zeros, zeros + 1),
            *(njt.narrow(x, 1, zeros, filled) for x in caches),
        ]
        out = njt.varlen_attention(*(x.transpose(1, 2) for x in jagged), causal="bottom_right")
        return out.transpose(1, 2).values()

    def loop() -> Tensor:
        pieces = ((q[b], *(x[b, :n] for x in caches)) for b, n in enumerate(lengths.tolist()))
        return torch.cat([fused(*(x.transpose(0, 1)[None] for x in piece)) for piece in pieces])

    check_agreement("loop", ours(), loop())
    seconds = report.time({"njt": ours, "loop": loop})
    cells = {"njt ms": seconds["njt"] * 1e3, "x loop": ratio(seconds, "loop")}
    table.add(f"decoding, 8 heads on {key_heads}", cells)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="torch.nested")
    sections = {"workloads": workloads, "threads": scaling, "shapes": shapes, "options": options}
    main(sections | {"bfloat16": bfloat16, "pairs": pair_masks, "flex": flex}, __doc__)
