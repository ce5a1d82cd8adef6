"""`define_op`, the only place that registers a kernel op with PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from njt._torch.autograd import autograd_kernel
from njt._torch.dispatch import reaches_kernel_unchanged, tensor_argument_names
from njt.kernels.dtypes import without_autocast
from njt.kernels.sizes import Size

# The shape and dtype of a result. An op with several results has a list of these.
TensorSpec = tuple[Sequence[Size], torch.dtype]


@dataclass(frozen=True)
class Definition:
    """What can be looked up, once an op is registered."""

    kernels: dict[str, Callable[..., Any]]
    flops: Callable[..., int]
    decomposition: Callable[..., Any]


# By overload, such as `torch.ops.njt.segment_reduce.default`.
DEFINITIONS: dict[Any, Definition] = {}

_library = torch.library.Library("njt", "FRAGMENT")


def no_flops(*args: Any) -> int:
    """The formula of an op without a matrix product, which is all that PyTorch counts."""
    return 0


def define_op(
    schema: str,
    *,
    meta: Callable[..., TensorSpec | list[TensorSpec]],
    reference: Callable[..., Any],
    kernels: dict[str, Callable[..., Any]],
    decomposition: Callable[..., Any],
    flops: Callable[..., int],
    vmap: Callable[..., tuple[Any, Any]],
    save: Callable[..., None] | None = None,
    backward: Callable[..., tuple[Tensor | None, ...]] | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[..., Any]:
    """Register an op whose results are fresh and contiguous, and return the function that calls it.

    Args:
        schema: The op's signature. Tensors come first. Saved programs name it, so it may only gain
            optional trailing arguments.
        meta: Checks the arguments without reading data, and describes the results.
        reference: The op in plain PyTorch, on any device. Its results may have wider dtypes and
            any strides.
        kernels: By device type. Each takes what `meta` gave and the arguments, and gives None for
            a case that it leaves to the reference.
        decomposition: As `reference`, but in core ATen ops that trace for every batch size and
            token count. It trusts the offsets, since core ATen has no assertions.
        flops: What `FlopCounterMode` counts for the dense op on each sequence.
        vmap: Takes the op, the mapped size, the mapped dims and the arguments, and gives the
            results and their mapped dims.
        save, backward: As `setup_context` and `backward` of an `autograd.Function`.
    """
    name = schema[: schema.index("(")]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op = getattr(torch.ops.njt, name).default
    tensor_names = tensor_argument_names(op)
    tensor_count, has_optional_tensors = len(tensor_names), "Tensor?" in schema

    def checked_meta(*args: Any) -> Any:
        device = args[0].device
        for at in range(1, tensor_count):
            if args[at] is not None and args[at].device != device:
                raise RuntimeError(
                    f"{name}: {tensor_names[0]} is on {device} but {tensor_names[at]} is on "
                    f"{args[at].device}"
                )
        return meta(*args)

    def fake(*args: Any) -> Any:
        specs = checked_meta(*args)
        if isinstance(specs, list):
            return tuple(args[0].new_empty(shape, dtype=dtype) for shape, dtype in specs)
        return args[0].new_empty(specs[0], dtype=specs[1])

    def run(*args: Any) -> Any:
        specs = checked_meta(*args)
        device_type = "cpu" if args[0].is_cpu else args[0].device.type
        kernel = kernels.get(device_type)
        results = None if kernel is None else kernel(specs, *args)
        if results is not None:
            return results
        with torch.no_grad(), without_autocast(device_type):
            # Autograd forbids in-place changes to a result that is a view, hence the detach.
            return _conformed(reference(*args), specs, lambda t: t.contiguous().detach())

    def decomposed(*args: Any) -> Any:
        specs, results = meta(*args), decomposition(*args)
        return _conformed(results, specs, lambda t: t.clone(memory_format=torch.contiguous_format))

    def batched(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Any, Any]:
        return vmap(op, info.batch_size, dims, *args)

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_vmap(op, batched, lib=_library)
    if flops is not no_flops:  # Inductor takes any op with a formula for a heavy one
        register_flop_formula(op.overloadpacket, get_raw=True)(lambda *args, out_val: flops(*args))
    DEFINITIONS[op] = Definition(kernels, flops, decomposed)

    recorded = op
    if save is not None and backward is not None:
        _library.impl(name, autograd_kernel(op, save, backward), "Autograd", with_keyset=True)
        recorded = _eager_function(name, run, save, backward).apply

    def call(*args: Any) -> Any:
        tensors = args[:tensor_count]
        if has_optional_tensors:
            tensors = tuple([tensor for tensor in tensors if tensor is not None])
        if torch.compiler.is_compiling() or not reaches_kernel_unchanged(tensors):
            return op(*args)
        # The dispatcher would only add time: more than the kernel takes on a small batch.
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor.requires_grad:
                    return recorded(*args)
        return run(*args)

    return call


def _conformed(results: Any, specs: Any, make_contiguous: Callable[[Tensor], Tensor]) -> Any:
    """`results` with the dtypes and strides that the op promises."""
    if isinstance(results, Tensor):
        return make_contiguous(results.to(specs[1]))
    return tuple(make_contiguous(result.to(dtype)) for result, (_, dtype) in zip(results, specs))


def _eager_function(
    name: str, run: Callable[..., Any], save: Callable[..., None], backward: Callable
) -> type[torch.autograd.Function]:
    """It has no `setup_context`, which would make `apply` inspect a signature on each call."""

    def forward(ctx: Any, *args: Any) -> Any:
        results = run(*args)
        save(ctx, args, results)
        return results

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), members)
