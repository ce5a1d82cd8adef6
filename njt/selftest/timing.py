"""Times the Triton kernels against the default route, through the calls that users make."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import njt
from njt.kernels.common.triton_switch import IS_INTERPRETED


class Workload(NamedTuple):
    """`name` is what the outcome calls it, if it loses. `shape` is that of a token."""

    name: str
    dtype: torch.dtype
    sequences: int
    median: int
    shape: tuple[int, ...]
    has_variants: bool = False

    @property
    def family(self) -> str:
        return self.name.split()[0]

    @property
    def label(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        name = " ".join(self.name.split()[:2])
        return f"{name}: {self.sequences} x ~{self.median} x {self.shape}, {dtype}"


HALF = torch.float16 if IS_INTERPRETED else torch.bfloat16
WORKLOADS = [
    Workload("attention short 2", HALF, 1024, 48, (12, 64), True),
    Workload("attention long 2", HALF, 64, 512, (12, 64), True),
    Workload("attention long 2", HALF, 16, 2048, (16, 128), True),
    Workload("attention decode 2", HALF, 64, 2048, (8, 128)),
    Workload("attention short 4", torch.float32, 1024, 48, (12, 64)),
    Workload("attention long 4", torch.float32, 64, 512, (12, 64)),
    Workload("attention decode 4", torch.float32, 64, 2048, (8, 128)),
    *(Workload(family, HALF, 4096, 48, (256,)) for family in ("reduce", "softmax", "scan", "copy")),
    Workload("product", HALF, 1024, 48, (256,)),
]
if IS_INTERPRETED:  # its times mean nothing, so they only try the code
    WORKLOADS = [
        w._replace(sequences=2, median=5, shape=(1, 16)[-len(w.shape) :]) for w in WORKLOADS
    ]


def step_of(workload: Workload, device: torch.device) -> Callable[[], Any]:
    """A call and its backward pass."""
    generator = torch.Generator().manual_seed(0)
    spread = (0.8 * torch.randn(workload.sequences, generator=generator)).exp()
    lengths = (workload.median * spread).long().clamp(1, 8 * workload.median)

    def batch(*shape: int) -> Any:
        values = torch.randn(int(lengths.sum()), *shape, dtype=workload.dtype, device=device)
        return njt.nested_tensor_from_jagged(values, lengths=lengths).requires_grad_()

    x, width = batch(*workload.shape), workload.shape[-1]
    if "decode" in workload.name:
        keys = x.detach().transpose(1, 2)
        q = x.values().new_ones(workload.sequences, 4 * workload.shape[0], 1, width)
        return lambda: njt.varlen_attention(q, keys, keys, causal="bottom_right")
    weights = (
        x.values().new_ones(workload.sequences, width, width)
        if workload.family == "product"
        else None
    )
    calls: dict[str, Callable[[], Any]] = {
        "attention": lambda: njt.varlen_attention(*[x.transpose(1, 2)] * 3, causal=True),
        "reduce": lambda: x.amax(1),
        "softmax": lambda: x.softmax(1),
        "scan": lambda: x.cumsum(1),
        "copy": lambda: x.to_padded_tensor(0),
        "product": lambda: x @ weights,
    }
    call = calls[workload.family]
    upstream = functools.cache(lambda: torch.ones_like(call()))
    return lambda: torch.autograd.grad(call(), x, upstream())


def seconds(step: Callable[[], Any], device: torch.device) -> float:
    """The median of some rounds, after one that compiles. Python's time counts too."""
    rounds, calls = (1, 1) if IS_INTERPRETED else (5, 5)
    times = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        for _ in range(calls):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])
