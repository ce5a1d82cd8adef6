"""The roads by which a call reaches njt: eagerly, through the dispatcher, or compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .operands import B, Binding, J, K, Pairs, Ragged, Size, find_nested, map_nested
from .references import Call, as_rectangles, each_sequence, on_sequence
from .sample import Inputs, Sample
from .variants import Variant


@dataclass
class Route:
    call: Callable[[Inputs], Any]
    context: Callable[[], Any] = contextlib.nullcontext  # holds from binding to comparing
    for_views: Route | None = None  # to be taken too, if the result is a view of an argument


def _with_sizes(op: Call, sample: Sample) -> Callable[[Any, Any, Any], Any]:
    """The op on (args, kwargs, first batch), with B, J and K read from that batch's shape."""
    arguments = (sample.args, sample.kwargs)
    if not find_nested(Size, arguments):
        return lambda args, kwargs, batch: op(*args, **kwargs)
    first = find_nested(Ragged | Pairs, arguments)[0]
    dims = {B: 0, **(first.dims if isinstance(first, Pairs) else {J: first.dim, K: -1})}

    def run(args: Any, kwargs: Any, batch: Any) -> Any:
        def size(item: Any) -> Any:
            if item is B or item is J or item is K:
                return batch.shape[dims[item]]
            return item

        return op(*map_nested(size, args), **map_nested(size, kwargs))

    return run


def _feed(run: Callable[[Any, Any, Any], Any]) -> Callable[[Inputs], Any]:
    def call(inputs: Inputs) -> Any:
        values = (bound.value for bound in inputs.operands)
        batch = next((value for value in values if hasattr(value, "offsets")), None)
        return run(inputs.args, inputs.kwargs, batch)

    return call


def eager(op: Call, sample: Sample) -> Callable[[Inputs], Any]:
    return _feed(_with_sizes(op, sample))


def dispatched(variant: Variant, sample: Sample, device: str) -> Route:
    """Call an aten overload with `__torch_function__` off, as C++ code does."""
    packet, overloads = getattr(torch.ops.aten, variant.name), []

    def resolve(*args: Any, **kwargs: Any) -> Any:
        name = torch._C._jit_resolve_packet(f"aten::{variant.name}", *args, **kwargs)
        overloads.append(getattr(packet, name))
        return packet(*args, **kwargs)

    def without_torch_function(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return overloads[0](*args, **kwargs)

    dense = sample.bind_dense(Binding(device))
    if sample.reference is each_sequence:
        on_sequence(partial(variant.adapter, resolve), dense.args, dense.kwargs, 0)
    else:
        args, kwargs = as_rectangles(dense.args, dense.kwargs)
        variant.adapter(resolve, *args, **kwargs)
    # Autograd takes a composite op apart, so only in inference mode does it arrive whole.
    whole = overloads[0].has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    call = eager(partial(variant.adapter, without_torch_function), sample)
    return Route(call, torch.inference_mode if whole else contextlib.nullcontext)


def compiled(op: Call, sample: Sample, backend: str, dynamic: bool | None = None) -> Route:
    @contextlib.contextmanager
    def fresh_compiler() -> Iterator[None]:
        torch.compiler.reset()
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            yield

    run = torch.compile(_with_sizes(op, sample), fullgraph=True, backend=backend, dynamic=dynamic)
    return Route(_feed(run), fresh_compiler)


def _cloning(op: Call) -> Call:
    def clone(item: Any) -> Any:
        return item.clone() if isinstance(item, torch.Tensor) else item

    return lambda *args, **kwargs: map_nested(clone, op(*args, **kwargs))


def choose(mode: str, variant: Variant, sample: Sample, device: str) -> Route:
    if mode == "dispatch":
        return dispatched(variant, sample, device)
    if mode in ("compile", "inductor"):
        backend = "aot_eager" if mode == "compile" else "inductor"
        route = compiled(variant.call, sample, backend)
        if not variant.mutates:  # njt takes a returned view after the graph, a cloned one inside it
            route.for_views = compiled(_cloning(variant.call), sample, backend)
        return route
    return Route(eager(variant.call, sample))
