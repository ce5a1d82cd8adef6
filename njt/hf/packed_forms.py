"""The functions by which transformers' recurrent layers mix tokens, for packed rows.

Each takes the stock function's arguments by their names. Tokens are in dim 0, with no batch dim.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.structure.ragged import Ragged
from njt.hf import models, recurrences
from njt.hf.models import Arguments, Output


class PackedForm(NamedTuple):
    """Attributes:
    run: It takes the `Ragged`, and those of the stock arguments that it names.
    token_dims: Where the stock arguments have their tokens. The result is like the first.
    ignored: Arguments that only choose how the stock code computes.
    returns_a_state: Whether the stock result is a pair, with None for a state that is not wanted.
    """

    run: Callable[..., Tensor]
    token_dims: Mapping[str, int]
    ignored: tuple[str, ...] = ()
    returns_a_state: bool = False

    @property
    def result_dim(self) -> int:
        return next(iter(self.token_dims.values()))


def _wide(*tensors: Tensor) -> list[Tensor]:
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors), torch.float32)
    return [x.to(dtype) for x in tensors]


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager:
    """A state adds up many terms, which 16 bits would lose."""
    is_on = models.autocast_dtype(x.device) is not None
    return torch.autocast(x.device.type, enabled=False) if is_on else contextlib.nullcontext()


def _steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return F.softplus(dt) if softplus else dt


def _convolution(
    ragged: Ragged,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> Tensor:
    from transformers.activations import ACT2FN

    x = hidden_states.to(weight.dtype)
    y = recurrences.causal_convolution(x, weight, bias, dilation, ragged)
    return (y if activation is None else ACT2FN[activation](y)).to(hidden_states.dtype)


def _mamba(
    ragged: Ragged,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
) -> Tensor:
    x, steps, rates, write, read = _wide(
        hidden_states, _steps(dt, delta_bias, delta_softplus), A, B, C
    )
    with _without_autocast(x):
        y = recurrences.selective_scan(x, steps, rates, write, read, ragged)
    y = y.to(hidden_states.dtype)
    y = y if D is None else y + hidden_states * D
    return y if z is None else y * F.silu(z)


def _mamba2(
    ragged: Ragged,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
) -> Tensor:
    steps = _steps(dt, dt_bias, dt_softplus).clamp(*dt_limit).float()
    x, write, read = hidden_states.float(), B.float(), C.float()
    with _without_autocast(x):
        terms, log_decays = x * steps.unsqueeze(-1), steps * A.float()
        y = recurrences.scalar_decay_scan(terms, log_decays, write, read, ragged)
    return y if D is None else y + x * D.unsqueeze(-1)


def _delta_rule(
    ragged: Ragged,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> Tensor:
    q, k, v, log_decays, rates = (x.float() for x in (query, key, value, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    with _without_autocast(q):
        y = recurrences.gated_delta_rule(q * q.shape[-1] ** -0.5, k, v, log_decays, rates, ragged)
    return y.to(query.dtype)


# By the stock function's name.
FORMS = {
    "causal_conv1d_fn": PackedForm(_convolution, {"hidden_states": 2}),
    "mamba_selective_scan": PackedForm(
        _mamba,
        dict.fromkeys(("hidden_states", "dt", "B", "C", "z"), 2),
        ignored=("use_mambapy", "use_associative_scan"),
    ),
    "mamba2_chunk_scan": PackedForm(
        _mamba2,
        dict.fromkeys(("hidden_states", "dt", "B", "C"), 1),
        ignored=("chunk_size",),
    ),
    "torch_chunk_gated_delta_rule": PackedForm(
        _delta_rule,
        dict.fromkeys(("query", "key", "value", "g", "beta"), 1),
        ignored=("chunk_size",),
        returns_a_state=True,
    ),
}
_SIGNS = {"A": -1, "g": -1, "beta": 1, "dt": 1}  # with which a state does not grow
_TRIAL_LENGTHS = (70, 3)  # the first has several chunks, for stock code too


def run_packed(form: PackedForm, ragged: Ragged, arguments: Arguments) -> Tensor:
    """The tokens of `arguments` and of the result are packed, in a dense batch of one."""
    own = {name: x for name, x in arguments.items() if name in parameters_of(form)}
    for name, dim in form.token_dims.items():
        if own.get(name) is not None:
            own[name] = own[name].squeeze(0).movedim(dim - 1, 0)
    return form.run(ragged, **own).movedim(0, form.result_dim - 1).unsqueeze(0)


def parameters_of(form: PackedForm) -> tuple[str, ...]:
    code = form.run.__code__
    return code.co_varnames[1 : code.co_argcount]


def agrees(form: PackedForm, stock: Callable[..., Output], kinds: Arguments) -> bool:
    """Whether both give the same on random tensors, in which `kinds` has shapes for tensors.

    The shape of tokens is that for one sequence of length 1.
    """
    generator = torch.Generator().manual_seed(0)
    ragged = Ragged.from_lengths(torch.tensor(_TRIAL_LENGTHS, device="cpu"))

    def random(name: str, shape: torch.Size) -> Tensor:
        sizes = [
            ragged.total if at == form.token_dims.get(name) else n for at, n in enumerate(shape)
        ]
        x = torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")
        return x.sigmoid() / 4 * _SIGNS[name] if name in _SIGNS else x

    given = {name: random(name, x) if type(x) is torch.Size else x for name, x in kinds.items()}
    parts = {
        name: given[name].split(_TRIAL_LENGTHS, dim)
        for name, dim in form.token_dims.items()
        if given.get(name) is not None
    }
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        try:
            apart = [stock(**given | dict(zip(parts, each))) for each in zip(*parts.values())]
            got = run_packed(form, ragged, given)
        except (RuntimeError, ValueError, IndexError):  # these shapes mean something else
            return False
    if form.returns_a_state:
        if any(type(each) is not tuple or each[1:] != (None,) for each in apart):
            return False
        apart = [each[0] for each in apart]
    return all(
        type(a) is Tensor and a.shape == b.shape and bool((a - b).norm() <= 1e-4 * a.norm())
        for a, b in zip(apart, got.split(_TRIAL_LENGTHS, form.result_dim))
    )
