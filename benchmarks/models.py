"""Whole training steps: against padding, and compiled against a model packed by hand."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import njt
from benchmarks.common import WORKLOADS, Report, main, offsets_of, ratio
from njt.kernels.attention import Options, attention

WIDTH, HEADS, LAYERS = 256, 4, 2


def training_step(model: nn.Module, loss: Callable[[nn.Module], Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step() -> None:
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    return step


def encoder(report: Report) -> None:
    table = report.table(f"A training step of nn.TransformerEncoder ({LAYERS} x {WIDTH})")
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True)
    model = nn.TransformerEncoder(layer, LAYERS).to(report.device)
    for name in ("short", "text"):
        parts = [torch.randn(n, WIDTH, device=report.device) for n in WORKLOADS[name].lengths]
        x = njt.nested_tensor(parts)
        padded, real = x.to_padded_tensor(), x.padding_mask()

        def jagged_loss(model: nn.Module, x: Tensor = x) -> Tensor:
            return model(x).square().mean()

        def padded_loss(model: nn.Module, padded: Tensor = padded, real: Tensor = real) -> Tensor:
            return model(padded, src_key_padding_mask=~real)[real].square().mean()

        seconds = report.time(
            {
                "njt": training_step(copy.deepcopy(model), jagged_loss),
                "padding": training_step(copy.deepcopy(model), padded_loss),
            }
        )
        table.add(
            name,
            {
                "njt ms": seconds["njt"] * 1e3,
                "x padding": ratio(seconds, "padding"),
                "padded / real tokens": real.numel() / int(real.sum()),
            },
        )


class Block(nn.Module):
    """Runs on a jagged batch, or by hand on packed values and their offsets."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, offsets: Tensor | None) -> Tensor:
        q, k, v = (t.unflatten(-1, (HEADS, -1)) for t in self.qkv(self.norm(x)).chunk(3, -1))
        if offsets is None:
            heads = (t.transpose(1, 2) for t in (q, k, v))
            attended = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)
        else:
            attended = attention(q, k, v, offsets, offsets, Options(right=0))[0]
        x = x + self.out(attended.flatten(-2))
        return x + self.mlp(x)


class Model(nn.ModuleList):
    def forward(self, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        for block in self:
            x = block(x, offsets)
        return x.square().mean()


def compiled(report: Report) -> None:
    table = report.table(f"A compiled training step of a causal transformer ({LAYERS} x {WIDTH})")
    model = Model(Block() for _ in range(LAYERS)).to(report.device)
    on_jagged, by_hand = (
        torch.compile(copy.deepcopy(model), fullgraph=True, dynamic=True) for _ in range(2)
    )
    for name in ("short", "text"):
        offsets = offsets_of(WORKLOADS[name].lengths).to(report.device)
        values = torch.randn(int(offsets[-1]), WIDTH, device=report.device)
        x = njt.nested_tensor_from_jagged(values, offsets)
        steps = {
            "njt": training_step(on_jagged, lambda m, x=x: m(x)),
            "by hand": training_step(by_hand, lambda m, v=values, o=offsets: m(v, o)),
            "eager": training_step(model, lambda m, x=x: m(x)),
        }
        for step in steps.values():
            step()  # compiles
        # The three differ by less than one step differs from the next.
        seconds = report.time(steps, rounds=41, least_budget=20.0)
        table.add(
            name,
            {
                "njt ms": seconds["njt"] * 1e3,
                "x packed by hand": ratio(seconds, "by hand"),
                "x eager njt": ratio(seconds, "eager"),
            },
        )


SECTIONS = {"encoder": encoder, "compiled": compiled}

if __name__ == "__main__":
    main(SECTIONS, __doc__)
