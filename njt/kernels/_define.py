"""Turns the parts of a ragged kernel into one `torch.ops.njt` op and a fast Python entry."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from njt._torch import autograd_kernel, check_size, reaches_kernel_unchanged
from njt.kernels.native import available as native_is_available

Size = int | torch.SymInt
Layout = tuple[Sequence[Size], torch.dtype]

_library = torch.library.Library("njt", "FRAGMENT")

# The layout and the reference of every op defined here, by name.
DEFINITIONS: dict[str, tuple[Callable[..., Layout], Callable[..., Tensor]]] = {}


def define_op(
    schema: str,
    *,
    layout: Callable[..., Layout],
    reference: Callable[..., Tensor],
    vmap: Callable[..., tuple[Tensor, int]],
    native: Callable[..., Tensor | None] | None = None,
    save: Callable[..., None] | None = None,
    backward: Callable[..., tuple[Tensor | None, ...]] | None = None,
) -> Callable[..., Tensor]:
    """Register an op with one fresh, contiguous result, and return the function that calls it.

    Args:
        schema: The op's signature. Tensors come first.
        layout: Checks the arguments without reading data, and gives the result's shape and dtype.
        reference: The op in plain PyTorch. Its result may have a wider dtype and any strides.
        vmap: Takes the op, the mapped size, the mapped dims and the arguments, and gives the
            result and its mapped dim.
        native: Takes the result's shape and the arguments, and gives None if it does not apply.
        save, backward: As `setup_context` and `backward` of an `autograd.Function`.
    """
    name = schema[: schema.index("(")]
    tensor_count = schema.count("Tensor ")

    def checked_layout(*args: Any) -> Layout:
        device = args[0].device
        for tensor in args[1:tensor_count]:
            if tensor.device != device:
                raise RuntimeError(f"{name}: tensors are on both {device} and {tensor.device}")
        return layout(*args)

    def fake(*args: Any) -> Tensor:
        shape, dtype = checked_layout(*args)
        return args[0].new_empty(shape, dtype=dtype)

    def plain(*args: Any) -> Tensor:
        dtype = checked_layout(*args)[1]
        with torch.no_grad(), without_autocast(args[0].device.type):
            # Autograd forbids in-place changes to a result that is a view, hence the detach.
            return reference(*args).to(dtype).contiguous().detach()

    def run(*args: Any) -> Tensor:
        if native is not None and args[0].is_cpu and native_is_available():
            result = native(checked_layout(*args)[0], *args)
            if result is not None:
                return result
        return plain(*args)

    def batched(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        return vmap(op, info.batch_size, dims, *args)

    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.njt, name).default
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_vmap(op, batched, lib=_library)
    DEFINITIONS[name] = layout, reference

    recorded = op
    if save is not None and backward is not None:
        _library.impl(name, autograd_kernel(op, save, backward), "Autograd", with_keyset=True)
        recorded = eager_function(name, run, save, backward).apply

    def call(*args: Any) -> Tensor:
        tensors = args[:tensor_count]
        if torch.compiler.is_compiling() or not reaches_kernel_unchanged(tensors):
            return op(*args)
        # The dispatcher would only add time: more than the kernel takes on a small batch.
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor.requires_grad:
                    return recorded(*args)
        return run(*args)

    return call


def eager_function(
    name: str, run: Callable[..., Tensor], save: Callable[..., None], backward: Callable
) -> type[torch.autograd.Function]:
    """It has no `setup_context`, which would make `apply` inspect a signature on each call."""

    def forward(ctx: Any, *args: Any) -> Tensor:
        result = run(*args)
        save(ctx, args, result)
        return result

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), members)


def without_autocast(device_type: str) -> torch.autocast:
    known = torch.amp.is_autocast_available(device_type)
    return torch.autocast(device_type if known else "cpu", enabled=False)


def require(condition: bool | torch.SymBool, message: Callable[[], str]) -> None:
    """Raise unless `condition` holds. A symbolic condition becomes a check in the graph."""
    if condition is not True:
        check_size(condition, message)


def sequence_count(name: str, offsets: Tensor) -> int:
    """The number of sequences that `offsets` describes, once its form is checked."""
    if offsets.dtype is not torch.int64 or offsets.ndim != 1:
        raise RuntimeError(
            f"{name}: offsets must be a 1-D int64 tensor, got {offsets.dtype} of shape "
            f"{tuple(offsets.shape)}"
        )
    size = offsets.shape[0]
    require(size >= 1, lambda: f"{name}: offsets must hold at least the first 0")
    return size - 1


def packed_shape(name: str, values: Tensor, offsets: Tensor) -> torch.Size:
    """The shape of `values`, once it is known to have a packed dim and well-formed offsets."""
    sequence_count(name, offsets)
    if values.ndim == 0:
        raise RuntimeError(f"{name}: values must have at least one dim")
    return values.shape


def check_choice(name: str, how: str, choices: tuple[str, ...]) -> None:
    if how not in choices:
        raise ValueError(f"{name}: how must be one of {', '.join(choices)}, got {how!r}")


def check_dtype(name: str, tensor: Tensor, accepted: bool) -> None:
    if not accepted:
        raise RuntimeError(f"{name} is not defined for {tensor.dtype}")


def check_alike(name: str, first: Tensor, second: Tensor) -> None:
    """Raise unless the two tensors have one dtype and one shape."""

    def message() -> str:
        return (
            f"{name}: expected tensors of one dtype and shape, got {first.dtype} "
            f"{tuple(first.shape)} and {second.dtype} {tuple(second.shape)}"
        )

    require(first.dtype is second.dtype and first.ndim == second.ndim, message)
    for first_size, second_size in zip(first.shape, second.shape):
        require(first_size == second_size, message)


def mapped_to(position: int, size: int, tensor: Tensor, dim: int | None) -> Tensor:
    """`tensor` with vmap's dim at `position`, expanded to `size` if it has none."""
    if dim is None:
        tensor, dim = tensor.expand(size, *tensor.shape), 0
    return tensor.movedim(dim, position)


def refuse_mapped_offsets(*dims: int | None) -> None:
    if any(dim is not None for dim in dims):
        raise RuntimeError("vmap cannot map over offsets: every mapped batch needs equal lengths")


def vmap_as_feature(
    op: Callable[..., Tensor], size: int, dims: tuple[int | None, ...], *args: Any
) -> tuple[Tensor, int]:
    """The vmap rule of ops that treat all features alike, and whose last tensor is the offsets."""
    last = sum(isinstance(arg, Tensor) for arg in args) - 1
    refuse_mapped_offsets(dims[last])
    result = op(*(mapped_to(-1, size, args[i], dims[i]) for i in range(last)), *args[last:])
    return result, result.ndim - 1
