"""A small convnet on images of different sizes: against a loop over them, and against padding."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

import njt
from benchmarks.common import Report, main, ratio, uniform_lengths

COUNT, LEAST, MOST = 64, 32, 224
CHANNELS = (3, 16, 32, 64)


def convnet(with_norms: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(CHANNELS):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1)]
        layers += [nn.GroupNorm(4, outputs)] * with_norms + [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(outputs, 10))


def ways(model: nn.Module, images: list[Tensor]) -> dict[str, Callable[[], Tensor]]:
    """Each starts from the list. Padding is timed without the masks that would make it right."""

    def padded() -> Tensor:
        height, width = (max(image.shape[dim] for image in images) for dim in (1, 2))
        batch = images[0].new_zeros(len(images), CHANNELS[0], height, width)
        for place, image in zip(batch, images):
            place[:, : image.shape[1], : image.shape[2]] = image
        return model(batch)

    return {
        "njt": lambda: model(njt.nested_tensor(images, jagged_dim=(2, 3))),
        "loop": lambda: torch.cat([model(image[None]) for image in images]),
        "padding": padded,
    }


def convnets(report: Report) -> None:
    table = report.table(f"A convnet on {COUNT} images with sides from {LEAST} to {MOST}")
    sides = uniform_lengths(2 * COUNT, LEAST, MOST).view(COUNT, 2).tolist()
    images = [torch.randn(CHANNELS[0], *pair, device=report.device) for pair in sides]
    for with_norms in (False, True):
        runs = ways(convnet(with_norms).to(report.device), images)
        with torch.no_grad():
            torch.testing.assert_close(runs["njt"](), runs["loop"](), atol=1e-3, rtol=1e-3)
        steps = {
            "forward": {name: torch.no_grad()(run) for name, run in runs.items()},
            "with backward": {
                name: lambda r=run: r().sum().backward() for name, run in runs.items()
            },
        }
        for label, timed in steps.items():
            seconds = report.time(timed, least_budget=3.0)
            cells = {f"x {peer}": ratio(seconds, peer) for peer in ("loop", "padding")}
            table.add(label + ", GroupNorm" * with_norms, {"njt ms": seconds["njt"] * 1e3, **cells})


SECTIONS = {"convnets": convnets}

if __name__ == "__main__":
    main(SECTIONS, __doc__)
