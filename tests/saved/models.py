"""The user's classes and functions that saved files name, so they keep their names and path."""

import dataclasses

import torch
from torch import nn


def fill(module):
    """With no random numbers, which may differ between versions of torch."""
    module.double().eval()
    with torch.no_grad():
        for at, parameter in enumerate(module.parameters()):
            parameter.copy_((torch.arange(parameter.numel()) + at).cos().view_as(parameter))
    return module


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Parameter(torch.empty(6, 8)), nn.Linear(8, 2)

    def forward(self, x):
        return self.linear(x + self.table[: x.shape[1]])


class Branching(Positioned):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[1] > 2 else 3)


def scaled_by_length(x):
    return x * x.shape[1]


def negated_if_long(x):
    return -x if x.shape[1] > 2 else x


def dense_callables():
    """Each with the `split` that it is vectorized with."""
    return {
        "module": (fill(Positioned()), False),
        "module that splits": (fill(Branching()), True),
        "function": (scaled_by_length, False),
        "function that splits": (negated_if_long, True),
    }


@dataclasses.dataclass
class Sample:
    tokens: torch.Tensor
    label: int
