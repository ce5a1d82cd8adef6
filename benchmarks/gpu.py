"""njt's Triton kernels, and its default route, against PyTorch's raw FlashAttention-2, in bfloat16.

python -m benchmarks.gpu --device cuda
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn

import njt
from benchmarks.common import (
    Report,
    Workload,
    copy_bandwidth,
    lognormal_lengths,
    main,
    offsets_of,
    uniform_lengths,
)
from njt.kernels.common import triton_switch

HALF = torch.bfloat16
# With the speed-up over FlashAttention-2 that is the goal on an H100.
WORKLOADS = {
    "short": (Workload(lognormal_lengths(8192, 16, 1, 128), 4, 64), 3.0),
    "text": (Workload(lognormal_lengths(512, 64, 4, 512), 12, 64), 1.5),
    "long": (Workload(uniform_lengths(16, 1024, 8192), 16, 128), 1.3),
}


def on_both_routes(run):
    def under(outcome):
        with triton_switch.forced(outcome):
            run()

    under(triton_switch.EVERYTHING)  # which compiles
    return {
        "njt": functools.partial(under, triton_switch.EVERYTHING),
        "default": functools.partial(under, triton_switch.NOTHING),
    }


def flash(q, k, v, offsets, longest, causal):
    sizes = offsets, offsets, longest, longest
    return torch.ops.aten._flash_attention_forward(q, k, v, *sizes, 0.0, causal, False)[0]


def operands(workload, device):
    """Packed q, k and v, the same as jagged batches, and a gradient for each form of the output."""
    shape = int(workload.lengths.sum()), workload.heads, workload.head_size
    packed = [torch.randn(shape, dtype=HALF, device=device, requires_grad=True) for _ in "qkv"]
    jagged = [njt.nested_tensor_from_jagged(x.detach(), lengths=workload.lengths) for x in packed]
    jagged = [x.transpose(1, 2).requires_grad_() for x in jagged]
    return packed, jagged, torch.randn_like(packed[0]), torch.randn_like(jagged[0])


def step(attend, leaves, upstream, backward):
    if backward:
        return lambda: torch.autograd.grad(attend(*leaves), leaves, upstream)
    return torch.no_grad()(lambda: attend(*leaves))


def attention(report: Report) -> None:
    table = report.table("Attention against raw varlen FlashAttention-2")
    for name, (workload, goal) in WORKLOADS.items():
        packed, jagged, for_packed, for_jagged = operands(workload, report.device)
        offsets, longest = (
            offsets_of(workload.lengths).int().to(report.device),
            int(workload.lengths.max()),
        )
        for causal in False, True:
            ours = functools.partial(njt.varlen_attention, causal=causal)
            theirs = functools.partial(flash, offsets=offsets, longest=longest, causal=causal)
            for backward in False, True:
                runs = on_both_routes(step(ours, jagged, for_jagged, backward))
                seconds = report.time({**runs, "flash": step(theirs, packed, for_packed, backward)})
                label = f"{name}, {'causal' if causal else 'full'}{', with backward' * backward}"
                table.add(label, {
                    "Triton ms": seconds["njt"] * 1e3,
                    "Triton x flash": seconds["flash"] / seconds["njt"],
                    "goal": goal,
                    "default x flash": seconds["flash"] / seconds["default"],
                })  # fmt: skip


def options(report: Report) -> None:
    table = report.table(
        "The time of causal attention with an option, over that without (goal: 1.5)"
    )
    for name in "text", "long":
        workload = WORKLOADS[name][0]
        _, jagged, _, upstream = operands(workload, report.device)
        each_head = torch.rand(workload.heads, device=report.device) / 8
        choices = {
            "plain": {},
            "window": {"window": (128, 0)},
            "softcap": {"softcap": 30.0},
            "ALiBi": {"alibi_slopes": each_head},
            "sinks": {"sinks": each_head},
            "dropout": {"dropout_p": 0.1},
        }
        for backward in False, True:
            runs = {}
            for label, chosen in choices.items():
                attend = functools.partial(njt.varlen_attention, causal=True, **chosen)
                runs[label] = on_both_routes(step(attend, jagged, upstream, backward))["njt"]
            seconds = report.time(runs)
            ratios = {label: each / seconds["plain"] for label, each in seconds.items()}
            table.add(name + ", with backward" * backward, ratios)


def ragged_ops(report: Report) -> None:
    table = report.table("Ragged ops on wide rows, in % of copy bandwidth (goal: 80)")
    peak = copy_bandwidth(report.device)
    for lengths, width in (
        (lognormal_lengths(65536, 16, 0, 512), 256),
        (lognormal_lengths(512, 512, 1, 8192), 1024),
    ):
        values = torch.randn(int(lengths.sum()), width, dtype=HALF, device=report.device)
        x = njt.nested_tensor_from_jagged(values, lengths=lengths)
        for name in "sum", "amax", "softmax", "cumsum":
            run = functools.partial(getattr(x, name), 1)
            moved, seconds = x.nbytes + run().nbytes, report.time(on_both_routes(run))
            shares = {"Triton": seconds["njt"], "default": seconds["default"]}
            table.add(
                f"{name}, {len(lengths)} x {width}",
                {route: 100 * moved / each / peak for route, each in shares.items()},
            )


class Layer(nn.Module):
    def __init__(self, width=768, heads=12):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, attend):
        parts = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        x = x + self.out(attend(*parts).flatten(-2))
        return x + self.mlp(x)


def training(report: Report) -> None:
    table = report.table("A training step's time, over that of hand-packed code (goal: 1.05)")
    lengths = WORKLOADS["text"][0].lengths
    values = torch.randn(int(lengths.sum()), 768, dtype=HALF, device=report.device)
    layers = nn.ModuleList(Layer() for _ in range(6)).to(values)
    offsets = offsets_of(lengths).int().to(report.device)

    def jagged_attention(*parts):
        heads_first = (part.transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    def train(x, attend):
        for layer in layers:
            x = layer(x, attend)
        torch.autograd.grad(x.mean(), list(layers.parameters()))

    by_hand = functools.partial(flash, offsets=offsets, longest=int(lengths.max()), causal=True)
    runs = on_both_routes(
        lambda: train(njt.nested_tensor_from_jagged(values, lengths=lengths), jagged_attention)
    )
    seconds = report.time({**runs, "by hand": lambda: train(values, by_hand)}, least_budget=1.0)
    table.add("six layers of width 768", {
        "by hand, ms": seconds["by hand"] * 1e3,
        "Triton": seconds["njt"] / seconds["by hand"],
        "default": seconds["default"] / seconds["by hand"],
    })  # fmt: skip


if __name__ == "__main__":
    sections = attention, options, ragged_ops, training
    main({section.__name__: section for section in sections}, __doc__)
