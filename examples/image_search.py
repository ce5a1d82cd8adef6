"""Finds similar images with DINOv2, each at its own resolution: no resizing, cropping or padding.

python examples/image_search.py

The pictures are drawn here. Any `(3, H, W)` tensors with values from 0 to 1 will do in their place.
"""

import torch
import torch.nn.functional as F
from transformers import AutoModel

import njt

NAME = "facebook/dinov2-small"
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
PATTERNS = {
    "stripes": lambda y, x: torch.sin((x + y) / 4),
    "rings": lambda y, x: torch.sin(torch.hypot(x, y) / 3),
    "checks": lambda y, x: torch.sin(x / 5) * torch.sin(y / 5),
}
QUERIES = [("rings", 98, 168), ("checks", 154, 84), ("stripes", 112, 112)]
GALLERY = [("stripes", 84, 196), ("rings", 140, 126), ("checks", 98, 140)]


def draw(pattern, height, width):
    y, x = torch.arange(height)[:, None] - height / 2, torch.arange(width) - width / 2
    return (PATTERNS[pattern](y, x) > 0).float().expand(3, -1, -1)


@torch.no_grad()
def embed(model, images):
    pixels = njt.nested_tensor(images, jagged_dim=(2, 3))  # (B, 3, j1, j2)
    return F.normalize(model((pixels - MEAN) / STD).pooler_output)  # (B, 384)


def main():
    model = njt.hf.unpad(AutoModel.from_pretrained(NAME))
    queries, gallery = (embed(model, [draw(*x) for x in each]) for each in (QUERIES, GALLERY))
    for query, best in zip(QUERIES, (queries @ gallery.T).argmax(1)):
        print("{} ({} x {}) -> {} ({} x {})".format(*query, *GALLERY[best]))


if __name__ == "__main__":
    main()
