"""Which backend runs a call, and why: a pure function of the call's sizes and the machine."""

import functools
from dataclasses import dataclass

from njt.attention.backends import Backend, cudnn, dense, efficient, flash, flex, math, padded
from njt.attention.backends.own import native, tiled, triton
from njt.attention.call import Call
from njt.attention.facts import CallFacts, Environment, current_environment, describe
from njt.core.errors import warn_once
from njt.kernels.attention.ops import Results

BACKENDS: dict[str, Backend] = {
    "dense": dense,
    "native": native,
    "triton": triton,
    "flash": flash,
    "efficient": efficient,
    "cudnn": cudnn,
    "padded": padded,
    "flex": flex,
    "tiled": tiled,
    "math": math,
}

_DEFAULT_ORDER = ("flash", "efficient", "math", "cudnn")
_GPU_KERNELS = ("flash", "efficient", "cudnn")


@dataclass(frozen=True)
class Choice:
    """The backend that runs a call, or None, and why each one before it was passed over."""

    backend: str | None
    declined: tuple[tuple[str, str], ...]

    def __str__(self) -> str:
        head = f"the {self.backend} backend" if self.backend else "no backend"
        reasons = (f"\n  not {name}: {reason}" for name, reason in self.declined)
        return f"Attention runs on {head}" + "".join(reasons)


def _candidates(facts: CallFacts, environment: Environment) -> list[str]:
    """The backends that `sdpa_kernel` allows, in the order to try them."""
    enabled = environment.enabled
    if not enabled:
        return []
    if enabled[0] == "math":
        return ["math"]
    if environment.capability is None:
        # sdpa_kernel has no names for these, so any fused kernel stands for them.
        if environment.device_type != "cpu":
            return (
                ["tiled", "math"]
                if environment.device_type == "meta"
                else ["padded", "tiled", "math"]
            )
        if environment.triton.passed:  # on Triton's interpreter
            return ["triton", "native", "tiled", "math"]
        return [*["dense"] * environment.matrix_units, "native", "tiled", "math"]
    kernels = [name for name in enabled if name != "math"]
    # PyTorch moves cuDNN to the front by itself on some GPUs, at its first dense call.
    is_default = enabled in (_DEFAULT_ORDER, ("cudnn", *_DEFAULT_ORDER[:-1]))
    if is_default and environment.cudnn_requested:
        kernels.sort(key=lambda name: name != "cudnn")
    if "math" not in enabled:
        return kernels
    is_slower = f"attention {facts.regime} {facts.dtype.itemsize}" in environment.triton.lost
    goes_first = is_default and not (is_slower or environment.cudnn_requested)
    kernels.insert(0 if goes_first else len(kernels), "triton")
    # The tiled reference does math's job of being the last resort, in far less memory.
    return [*kernels, "padded", "flex", "tiled", "math"]


@functools.lru_cache(maxsize=1024)
def choose(facts: CallFacts, environment: Environment) -> Choice:
    candidates = _candidates(facts, environment)
    kernels: tuple[str, ...] = _GPU_KERNELS if environment.capability is not None else ()
    if environment.capability is None and environment.device_type == "cpu":
        kernels = ("native",)
    declined = [(name, "sdpa_kernel rules it out") for name in kernels if name not in candidates]
    for name in candidates:
        reasons = "; ".join(BACKENDS[name].unsupported_reasons(facts, environment))
        if not reasons:
            return Choice(name, tuple(declined))
        declined.append((name, reasons))
    return Choice(None, tuple(declined))


def simplified(call: Call) -> Call:
    """Drops the causal mask of a single query at the bottom right, which sees every key anyway.

    More kernels can then run the call.
    """
    options = call.options
    if options.bottom_right and options.right >= 0 and options.left < 0:
        longest = call.queries.max_length_bound
        if type(longest) is int and longest <= 1:
            return call._replace(options=options._replace(right=-1))
    return call


def explain(call: Call) -> Choice:
    environment = current_environment(call.q.device)
    return choose(describe(simplified(call), environment), environment)


def backend_for(call: Call) -> Backend:
    """The best backend that can give the meaning of `call`."""
    environment = current_environment(call.q.device)
    choice = choose(describe(call, environment), environment)
    if choice.backend is None:
        raise RuntimeError(f"{choice}\nAllow SDPBackend.MATH in sdpa_kernel to have a fallback.")
    if choice.backend == "tiled" and environment.capability is not None:
        warn_once(f"{choice}\nThat is much slower than a fused kernel.")
    return BACKENDS[choice.backend]


def attend(call: Call) -> Results:
    call = simplified(call)
    backend = backend_for(call)
    if call.key_starts is not None and not backend.reads_gaps(call):
        call = call.without_gaps()
    return backend.run(call)
