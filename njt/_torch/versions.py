"""The versions of PyTorch and of other packages, as numbers to compare."""

import re

import torch


def parse_version(text: str) -> tuple[int, ...]:
    """The numbers of the release: (2, 13, 0) for "2.13.0", "2.13.0a0+git1" or "2.13.0.dev1"."""
    release = re.match(r"[\d.]*", text)
    assert release is not None
    return tuple(int(part) for part in release[0].split(".") if part)


TORCH_VERSION = parse_version(torch.__version__)
