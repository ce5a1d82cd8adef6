"""`define_op`, which registers each kernel op with PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from njt._torch.autograd import autograd_kernel, bare_apply
from njt._torch.dispatch import argument_defaults, reaches_kernel_unchanged, tensor_arguments
from njt.kernels.common import triton_switch
from njt.kernels.common.dtypes import without_autocast
from njt.kernels.common.sizes import Size
from njt.kernels.common.streams import is_capturing

# The shape and dtype of a result. An op with several results has a list of these.
TensorSpec = tuple[Sequence[Size], torch.dtype]


@dataclass(frozen=True)
class Definition:
    """What can be looked up, once an op is registered."""

    meta: Callable[..., Any]
    reference: Callable[..., Any]
    kernels: dict[str, Callable[..., Any]]
    triton: Callable[..., Any] | None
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
    triton: Callable[..., Any] | None = None,
    save: Callable[..., None] | None = None,
    backward: Callable[..., tuple[Tensor | None, ...]] | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[..., Any]:
    """Register an op whose results are fresh and contiguous, and return the function that calls it.

    Args:
        schema: The op's signature. Saved programs name it, so it may only gain optional trailing
            arguments. All tensors are on the device of the first, but for those named `host_*`.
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
        triton: As a kernel, and tried before that for "cuda". See `triton_switch.late_kernel`.
        save, backward: As `setup_context` and `backward` of an `autograd.Function`.
    """
    name = schema[: schema.index("(")]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op = getattr(torch.ops.njt, name).default
    tensor_names, defaults = tensor_arguments(op), argument_defaults(op)
    on_device = [at for at, each in tensor_names.items() if not each.startswith("host_")][1:]
    for device_type in () if triton is None else triton_switch.DEVICE_TYPES:
        kernels[device_type] = _first_of(triton, kernels.get(device_type))

    def completed(function: Callable[..., Any], skip: int = 0) -> Callable[..., Any]:
        """Restores the trailing default arguments, which the dispatcher leaves out."""
        return lambda *args: function(*args, *defaults[len(args) - skip :])

    def checked_meta(*args: Any) -> Any:
        device = args[0].device
        for at in on_device:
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
        # A reference may plan by the lengths, which a graph would keep for every replay.
        plain = decomposition if is_capturing(args[0].device) else reference
        with torch.no_grad(), without_autocast(device_type):
            # Autograd forbids in-place changes to a result that is a view, hence the detach.
            return _conformed(plain(*args), specs, lambda t: t.contiguous().detach())

    def decomposed(*args: Any) -> Any:
        specs, results = meta(*args), decomposition(*args)
        return _conformed(results, specs, lambda t: t.clone(memory_format=torch.contiguous_format))

    def batched(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Any, Any]:
        return vmap(op, info.batch_size, dims, *args)

    _library.impl(name, completed(run), "CompositeExplicitAutograd")
    torch.library.register_fake(op, completed(fake), lib=_library)
    torch.library.register_vmap(op, batched, lib=_library)
    if flops is not no_flops:  # Inductor takes any op with a formula for a heavy one
        count = completed(flops)
        register_flop_formula(op.overloadpacket, get_raw=True)(lambda *args, out_val: count(*args))
    DEFINITIONS[op] = Definition(meta, reference, kernels, triton, flops, completed(decomposed))

    recorded = op
    if save is not None and backward is not None:
        with_autograd = completed(autograd_kernel(op, save, backward), skip=1)
        _library.impl(name, with_autograd, "Autograd", with_keyset=True)
        recorded = bare_apply(_eager_function(name, run, save, backward))

    def call(*args: Any) -> Any:
        tensors = tuple([args[at] for at in tensor_names if args[at] is not None])
        if torch.compiler.is_compiling() or not reaches_kernel_unchanged(tensors):
            return op(*args)
        # The dispatcher would only add time: more than the kernel takes on a small batch.
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor.requires_grad:
                    return recorded(*args)
        return run(*args)

    return call


def _first_of(kernel: Any, other: Callable[..., Any] | None) -> Callable[..., Any]:
    def either(*args: Any) -> Any:
        results = kernel(*args)
        return other(*args) if results is None and other is not None else results

    return either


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
