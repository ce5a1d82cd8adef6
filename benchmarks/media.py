"""Pretrained speech and vision models on samples of different sizes: against a loop and padding.

The inputs are synthetic: tones that glide like a voice, and smooth pictures. Each error is the
largest for any sample, relative to the norm of that sample's result alone.
"""

import copy
import re
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

import njt
from benchmarks.common import Report, main, ratio

RATE = 16_000
SECONDS = (1.3, 2.1, 3.4, 4.6, 6.2, 9.8)
# Multiples of DINOv2's patches.
PHOTOS = (
    (224, 308),
    (308, 224),
    (168, 392),
    (224, 224),
    (392, 266),
    (140, 182),
    (266, 350),
    (182, 126),
)
SCENES = ((320, 480), (480, 320), (256, 512), (384, 384), (512, 352), (240, 320))

Way = Callable[[], Sequence[Tensor]]


def clip(seconds: float, device: str) -> Tensor:
    count = int(seconds * RATE)
    pitch, *gains = F.interpolate(torch.rand(1, 9, int(8 * seconds) + 2), count, mode="linear")[0]
    phase = 2 * torch.pi * (100 + 120 * pitch).cumsum(0) / RATE
    wave = sum(gain**4 * torch.sin(n * phase) for n, gain in enumerate(gains, 1))
    wave = wave + 0.02 * torch.randn(count)
    return ((wave - wave.mean()) / wave.std()).to(device)


def picture(sides: tuple[int, int], device: str) -> Tensor:
    layers = (F.interpolate(torch.randn(1, 3, n, n), sides, mode="bicubic") for n in (3, 9, 40))
    return (sum(layers)[0] / 2).to(device)


def padded(samples: list[Tensor], dims: int | tuple[int, int]) -> tuple[Tensor, Tensor]:
    batch = njt.nested_tensor(samples, jagged_dim=dims)
    mask = torch.ones_like(batch if batch.ndim == 2 else batch[:, 0], dtype=torch.int64)
    return batch.to_padded_tensor(0), mask.to_padded_tensor(0)


def error(results: Sequence[Tensor], alone: Sequence[Tensor]) -> float:
    pairs = zip(results, alone, strict=True)
    return max(float((x[: len(own)] - own).norm() / own.norm()) for x, own in pairs)


@torch.no_grad()
def compare(report: Report, title: str, label: str, ways: dict[str, Way]) -> None:
    alone = ways["loop"]()
    ours, theirs = (error(ways[name](), alone) for name in ("njt", "padding"))
    assert ours < 1e-3, ours
    seconds = report.time(ways, rounds=3, least_budget=6.0)
    cells = {f"x {peer}": ratio(seconds, peer) for peer in ("loop", "padding")}
    errors = {"njt's error": f"{ours:.0e}", "padding's error": f"{theirs:.0%}"}
    report.table(title).add(label, {"njt ms": seconds["njt"] * 1e3, **cells, **errors})


def speech(report: Report) -> None:
    stock = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    model = njt.hf.unpad(copy.deepcopy(stock.to(report.device)))
    clips = [clip(seconds, report.device) for seconds in SECONDS]
    inputs = padded(clips, 1)
    ways: dict[str, Way] = {
        "njt": lambda: model(*inputs).logits,
        "loop": lambda: [stock(x[None]).logits[0] for x in clips],
        "padding": lambda: stock(*inputs).logits,
    }
    title = f"wav2vec2-base on {len(clips)} clips of {min(SECONDS)} to {max(SECONDS)} seconds"
    compare(report, title, "logits", ways)


def embeddings(report: Report) -> None:
    """DINOv2 takes no mask, so its images are passed jagged."""
    stock = transformers.AutoModel.from_pretrained("facebook/dinov2-small").to(report.device)
    model = njt.hf.unpad(copy.deepcopy(stock))
    images = [picture(sides, report.device) for sides in PHOTOS]
    pixels = padded(images, (2, 3))[0]
    ways: dict[str, Way] = {
        "njt": lambda: model(njt.nested_tensor(images, jagged_dim=(2, 3))).pooler_output,
        "loop": lambda: [stock(x[None]).pooler_output[0] for x in images],
        "padding": lambda: stock(pixels).pooler_output,
    }
    compare(report, f"DINOv2-small on {described(PHOTOS)}", "embeddings", ways)


def detection(report: Report) -> None:
    stock = detr().to(report.device)
    model = njt.hf.unpad(copy.deepcopy(stock))
    images = [picture(sides, report.device) for sides in SCENES]
    inputs = padded(images, (2, 3))
    ways: dict[str, Way] = {
        "njt": lambda: model(*inputs).pred_boxes,
        "loop": lambda: [stock(x[None]).pred_boxes[0] for x in images],
        "padding": lambda: stock(*inputs).pred_boxes,
    }
    compare(report, f"DETR with ResNet-50 on {described(SCENES)}", "boxes", ways)


def described(sizes: Sequence[tuple[int, int]]) -> str:
    return f"{len(sizes)} images with sides from {min(map(min, sizes))} to {max(map(max, sizes))}"


def detr() -> torch.nn.Module:
    """The checkpoint's backbone is timm's. Transformers has the same ResNet under other names."""
    weights = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        None,
        config=transformers.DetrConfig(backbone_config=backbone, num_labels=91),
        state_dict={renamed(name): x for name, x in weights.items() if "num_batches" not in name},
        output_loading_info=True,
    )
    assert not report["missing_keys"], report
    return model


def renamed(name: str) -> str:
    pattern = r"(.*conv_encoder\.model)\.(?:layer(\d)\.(\d+)\.)?(conv|bn|downsample\.)(\d)\.(\w+)"
    if (found := re.fullmatch(pattern, name)) is None:
        return name
    owner, stage, block, kind, number, weight = found.groups()
    is_shortcut = kind == "downsample."
    part = "convolution" if kind == "conv" or (is_shortcut and number == "0") else "normalization"
    if stage is None:
        return f"{owner}.embedder.embedder.{part}.{weight}"
    layer = "shortcut" if is_shortcut else f"layer.{int(number) - 1}"
    return f"{owner}.encoder.stages.{int(stage) - 1}.layers.{block}.{layer}.{part}.{weight}"


SECTIONS = {"speech": speech, "embeddings": embeddings, "detection": detection}

if __name__ == "__main__":
    main(SECTIONS, __doc__)
