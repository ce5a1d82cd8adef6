"""New tensors shaped like a batch, fills, casts and random ops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ..batches import MISMATCH, NONEMPTY, STANDARD, WITH_PAIRS, Batch
from ..entry import EACH_KIND, FLOATS, WIDE_FLOATS, Generator, Op
from ..operands import B, J
from ..references import real_elements
from ..sample import Sample, call

CASTS = ("float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool")


def given(*args: Any, **kwargs: Any) -> Generator:
    return lambda b: [call(b.jagged(), *args, **kwargs)]


def like(*args: Any) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        yield call(b.jagged(), *args)
        if b.thorough:
            yield call(b.jagged(), *args, dtype=torch.float32)
            yield call(b.jagged(), *args, memory_format=torch.contiguous_format)

    return generate


def new(*args: Any) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        yield call(b.jagged(), b.shape, *args)
        yield call(b.jagged(), (B, J, 3), *args, dtype=torch.int32)
        yield call(b.jagged(), (B, 3), *args)
        yield call(b.jagged(), (2, 3), *args).using(real_elements)

    return generate


def from_shape(name: str, *args: Any, **fields: Any) -> Op:
    """A factory such as `torch.zeros`, given a batch's shape."""

    def make(x: Any) -> Any:
        before, after = (args, ()) if name == "randint" else ((), args)
        return getattr(torch, name)(*before, x.shape, *after, device=x.device)

    fields = {"title": f"torch.{name}(x.shape)", "dtypes": EACH_KIND[:1], **fields}
    return constant("", given(), call=make, extra={name: make}, **fields)


def fill(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), 1)
    yield call(b.jagged(), b.dense(()))


def copy(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.other())
    yield call(b.jagged(), b.other(dtype=torch.int32))
    for shape in b.broadcast_shapes()[:2]:
        yield call(b.jagged(), b.dense(shape))
    if b.plain:
        yield call(b.jagged(), b.mismatched()).raises(MISMATCH)


def to(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), torch.float32)
    yield call(b.jagged(), dtype=torch.int32)
    if b.thorough:
        yield call(b.jagged(), "cpu", torch.bfloat16)
        yield call(b.jagged(), b.dense((2,), torch.float32, grad=False))
        yield call(b.jagged(), b.other(dtype=torch.float32, grad=False))
        yield call(b.jagged(), b.dtype, copy=True)


def on_meta(x: Any) -> tuple[Any, ...]:
    moved = [x.to("meta"), torch.zeros_like(x, device="meta")]
    return tuple((y.device.type, y.dtype, y.dim()) for y in moved)


def certain_draws(b: Batch) -> list[Sample]:
    weights = b.each(lambda n: (torch.arange(n) == n // 2).to(b.dtype), 1)
    return [call(weights, 1), call(weights, 3, replacement=True)]


def dropout(b: Batch) -> Iterator[Sample]:
    """The cases that are not random."""
    yield call(b.jagged(), 0.5, False)
    yield call(b.jagged(), 0.0, True)
    yield call(b.jagged(), 1.0, True)


def undo_dropout(x: Any) -> Any:
    """Kept elements are doubled, in the result and in the gradient, whichever they are."""
    dropped = F.dropout(x, 0.5)
    return dropped + 2 * x * (dropped == 0)


def channels_agree(drop: Any, x: Any) -> Any:
    """Channel dropout keeps or drops a channel of a sequence as a whole."""
    dropped = drop(x, 0.5, True).flatten(2)
    return dropped.amax(2) == dropped.amin(2)


def channel_dropout(name: str, *sizes: int) -> Op:
    def form(namespace: Any, name: str) -> Any:
        return lambda x: channels_agree(getattr(namespace, name), x.clone())

    forms = {each: form(torch, each) for each in (name, f"{name}_") if hasattr(torch, each)}
    return constant(
        name,
        lambda b: [call(b.jagged((B, 6, J, *sizes)))],
        title=name,
        call=forms.get(name) or form(F, name),
        extra=forms,
        dtypes=WIDE_FLOATS,
        layouts=NONEMPTY,
        domain=(1, 1),
    )


def within(low: float, high: float) -> Any:
    return lambda values: bool(((values >= low) & (values <= high)).all())


def varied_within(low: float, high: float) -> Any:
    return lambda values: within(low, high)(values) and (len(values) < 40 or values.var() > 0)


def one_of(*allowed: float) -> Any:
    return lambda values: set(values.tolist()) <= set(allowed)


def anything(values: torch.Tensor) -> bool:
    return True


def constant(names: str, generate: Generator, **fields: Any) -> Op:
    return Op(names, generate, differentiable=False, **{"layouts": WITH_PAIRS, **fields})


def random(names: str, generate: Generator, holds: Any, **fields: Any) -> Op:
    return constant(names, generate, holds=holds, **{"dtypes": WIDE_FLOATS, **fields})


OPS = [
    constant("zeros_like", like()),
    constant("ones_like", like()),
    constant("full_like", like(3)),
    constant("empty_like", like(), holds=anything),
    constant("new_zeros", new(), layouts=STANDARD),
    constant("new_ones", new(), layouts=STANDARD),
    constant("new_full", new(3), layouts=STANDARD),
    constant("new_empty", new(), layouts=STANDARD, holds=anything),
    from_shape("zeros"),
    from_shape("ones"),
    from_shape("full", 2.5),
    from_shape("empty", holds=anything),
    from_shape("rand", holds=varied_within(0, 1)),
    from_shape("randn", holds=varied_within(-7, 7)),
    from_shape("randint", 2, 5, holds=one_of(2, 3, 4)),
    constant("new_tensor new", lambda b: [call(b.jagged(), [1, 2]).using(real_elements)],
             layouts=STANDARD),
    Op("constant_", given(2.0), call=torch.nn.init.constant_, mutates=True, differentiable=False),
    Op("fill", fill, layouts=WITH_PAIRS),
    Op("zero_", given(), layouts=WITH_PAIRS),
    Op("copy_ copy", copy, layouts=WITH_PAIRS),
    Op(
        "to",
        to,
        layouts=WITH_PAIRS,
        aten={"_to_copy": lambda op, x, dtype: op(x, dtype=dtype)},
    ),
    constant("", given(), title="to the meta device", call=on_meta, layouts=STANDARD),
    Op("type", given(torch.float32)),
    Op("type_as", lambda b: [call(b.jagged(), b.other(dtype=torch.float32, grad=False))]),
    Op("cpu", given(), title="cpu", call=lambda x: x.cpu()),
    *(Op(cast, given(), differentiable=cast in CASTS[:4], domain=(0, 9)) for cast in CASTS),
    *(Op(cast, given(), differentiable=False) for cast in ("cfloat", "cdouble")),
    Op("chalf", given(), title="chalf", call=lambda x: x.chalf().cfloat(),
       differentiable=False),
    random("rand_like", like(), varied_within(0, 1)),
    random("randn_like", like(), varied_within(-7, 7)),
    random("randint_like", like(2, 5), one_of(2, 3, 4)),
    random("uniform_", given(3, 4), varied_within(3, 4)),
    random("normal_", given(100, 1), varied_within(93, 107)),
    random("exponential_", given(), varied_within(0, 50), domain=(-2, -1)),
    random("log_normal_", given(), varied_within(0, torch.inf), domain=(-2, -1)),
    random("geometric_", given(0.5), varied_within(1, 100), domain=(-2, -1)),
    random("cauchy_", given(), varied_within(-torch.inf, torch.inf)),
    random("random_", given(2, 5), one_of(2, 3, 4)),
    random("bernoulli", lambda b: [*given()(b), *given(0.5)(b)], one_of(0, 1), domain=(0, 1)),
    random("poisson", given(), within(0, 100), domain=(1, 4)),
    random("binomial", lambda b: [call(b.jagged(low=3, high=3), b.other(low=0, high=1))],
           one_of(0, 1, 2, 3)),
    random("_standard_gamma", given(), varied_within(0, 100), domain=(1, 4)),
    random("_sample_dirichlet", lambda b: [call(b.jagged((B, J, 3)))], varied_within(0, 1),
           domain=(1, 4)),
    Op("_dirichlet_grad", lambda b: [call(b.jagged(), b.other(), b.other(low=2, high=3))],
       domain=(0.1, 0.9), dtypes=WIDE_FLOATS, differentiable=False),
    Op("multinomial", certain_draws, dtypes=WIDE_FLOATS, layouts=NONEMPTY, differentiable=False,
       note="draws positions of each sequence from `(B, j)` weights"),
    random("gumbel_softmax", given(), varied_within(0, 1), layouts=STANDARD),
    random("normal", given(1.0), varied_within(90, 110), domain=(99, 101), title="normal",
           call=torch.normal, aten={"normal": lambda op, *args: op(*args)}),
    Op("dropout", dropout, dtypes=FLOATS, layouts=WITH_PAIRS),
    Op("alpha_dropout", dropout, dtypes=WIDE_FLOATS),
    random(
        "dropout",
        given(0.5, True),
        one_of(0, 2),
        title="dropout at random",
        domain=(1, 1),
        aten={"native_dropout": lambda op, *args: op(*args)[0]},
    ),
    Op("", given(), title="dropout's scale", call=undo_dropout, dtypes=WIDE_FLOATS,
       layouts=WITH_PAIRS, domain=(1, 2)),
    channel_dropout("dropout1d"),
    channel_dropout("dropout2d", 2),
    channel_dropout("dropout3d", 2, 2),
    channel_dropout("feature_dropout"),
    channel_dropout("feature_alpha_dropout"),
]  # fmt: skip
