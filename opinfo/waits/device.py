"""A device for a machine that has none. It notes each time that CUDA would make the host wait.

Its tensors are plain ones of a PrivateUse1 backend, whose memory is the CPU's, and each op runs
the CPU's kernel on that memory. `install` cannot be undone, so it needs a process of its own.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from numbers import Number
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils import backend_registration

import njt
from njt.kernels.attention import padded
from njt.kernels.define import DEFINITIONS

DEVICE = "simulated"
IN_BACKWARD = "in backward, "
aten = torch.ops.aten

# Their result is a Python value, or has a size that depends on the data.
_READ_BACK = {
    *"_local_scalar_dense equal nonzero masked_select bincount".split(),
    *"_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive".split(),
}
_INDEXING = {"index", "_index_put_impl_"}
# They touch no data, so the CPU's kernel takes the device's tensor as it is.
_VIEWS = {*"as_strided view _reshape_alias unfold view_as_real view_as_complex set_".split()}
# Composite, but they choose a kernel by the device.
_RUN_WHOLE = {"convolution", "convolution_backward", "native_group_norm", "native_layer_norm"}
# They only allocate.
_NO_LAUNCH = {"empty", "empty_strided", "resize_"}
_PACKAGE = str(Path(njt.__file__).parent)

_libraries: list[torch.library.Library] = []
_logs: list[list[str]] = []
_launch_logs: list[list[str]] = []


class DeviceAssert(BaseException):
    """A check failed on the device. With CUDA that ends the process, so nothing may catch it."""


@contextlib.contextmanager
def watching() -> Iterator[list[str]]:
    """Gives the list of the waits within the block, each with njt's calls that led to it."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


@contextlib.contextmanager
def counting() -> Iterator[list[str]]:
    """As `watching`, for the ops that would launch a kernel or a copy."""
    _launch_logs.append([])
    try:
        yield _launch_logs[-1]
    finally:
        _launch_logs.pop()


def note_launch(what: str) -> None:
    if _launch_logs:
        _launch_logs[-1].append(_with_callers(what))


def _wait(what: str) -> None:
    if _logs:
        _logs[-1].append(_with_callers(what))


def _with_callers(what: str) -> str:
    frame: Any = sys._getframe()
    places = []
    while frame is not None:
        if frame.f_code.co_filename.startswith(_PACKAGE):
            places.append(f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}")
        frame = frame.f_back
    if torch._C._current_graph_task_id() != -1:
        what = f"{IN_BACKWARD}{what}"
    return f"{what} at {' < '.join(places)}" if places else what


def host_view(tensor: Tensor) -> Tensor:
    """The CPU tensor over the same memory. It is no wait."""
    view = torch.empty(0, dtype=tensor.dtype)
    view.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj() or tensor.is_neg():
        torch._C._set_conj(view, tensor.is_conj())
        torch._C._set_neg(view, tensor.is_neg())
    return view


def _point(tensor: Tensor, at: Tensor) -> Tensor:
    """Give the device's `tensor` the memory and the sizes of the CPU tensor `at`."""
    host = at.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), tensor.device, host.nbytes()
    )
    storage.host = host
    geometry = at.storage_offset(), at.shape, at.stride()
    return aten.set_.source_Storage_storage_offset._op_dk(
        DispatchKey.CPU, tensor, storage, *geometry
    )


def on_device(tensor: Tensor) -> Tensor:
    """The inverse of `host_view`."""
    empty = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _point(empty, tensor.resolve_conj().resolve_neg())


def _on_device(result: Any, given: dict[int, tuple[Tensor, Tensor]]) -> Any:
    if isinstance(result, (tuple, list)):
        return type(result)([_on_device(part, given) for part in result])
    if not isinstance(result, Tensor):
        return result
    if id(result) in given:
        return given[id(result)][0]
    return on_device(result)


def _on_host(name: str, given: dict[int, tuple[Tensor, Tensor]], arg: Any) -> Any:
    if isinstance(arg, Tensor):
        if not arg.is_cpu:
            for known, view in given.values():
                if known is arg:  # a kernel tells an op in place by that
                    return view
            view = host_view(arg)
            given[id(view)] = arg, view
            return view
        if arg.ndim and name != "copy_":
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
    elif isinstance(arg, (tuple, list)):
        return [_on_host(name, given, item) for item in arg]
    return torch.device("cpu") if isinstance(arg, torch.device) else arg


def _run(op: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    given: dict[int, tuple[Tensor, Tensor]] = {}

    on_host = partial(_on_host, name, given)
    if name in _READ_BACK or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        _wait(name)
    elif name in _INDEXING:
        args = args[0], [_as_index(index, args[0]) for index in args[1]], *args[2:]
    elif name == "copy_" and args[0].is_cpu:
        _wait("copy to the host")
    elif name == "copy_" and args[1].is_cpu and not any(args[2:]) and args[1].numel():
        _wait("blocking upload")
    # A number that C++ had wrapped in a tensor arrives as a number, which needs another overload.
    has_number = any(isinstance(args[at], Number) for at in _tensor_places(op) if at < len(args))
    call = op.overloadpacket if has_number else op
    result = call(*on_host(args), **{key: on_host(arg) for key, arg in kwargs.items()})
    has_elements = not given or any(view.numel() for _, view in given.values())
    if name not in _NO_LAUNCH and has_elements:
        note_launch(name)
    if op._schema.is_mutable:
        for tensor, view in given.values():
            if tensor.shape != view.shape or tensor.data_ptr() != view.data_ptr():
                _point(tensor, view)
        if name == "copy_":
            return args[0]
    return _on_device(result, given)


@cache
def _tensor_places(op: Any) -> list[int]:
    return [
        at for at, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"
    ]


def _as_index(index: Tensor | None, indexed: Tensor) -> Tensor | None:
    if index is not None and index.is_cpu:
        return index.to(indexed.device)
    if index is not None and index.dtype in (torch.bool, torch.uint8):
        _wait("indexing with a mask")
    return index


def _assert(condition: Tensor, message: str = "") -> None:
    if not host_view(condition):
        raise DeviceAssert(message)


def _kernel(op: Any, name: str) -> Callable[..., Any]:
    if name in _VIEWS:
        return partial(op._op_dk, DispatchKey.CPU)
    if name == "histc":  # CUDA's takes integers too
        return lambda x, *rest: _run(op, name, x.double(), *rest).to(x.dtype)
    return _assert if name == "_assert_async" else partial(_run, op, name)


def _lstm_cell(gates: Tensor, hidden: Tensor, cell: Tensor, *biases: Any) -> tuple[Tensor, ...]:
    gates = sum((bias for bias in biases if bias is not None), gates + hidden)
    keep, forget, new, out = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * new.tanh()
    return out.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    gates: Tensor, hidden: Tensor, state: Tensor, bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, ...]:
    if bias is not None:
        gates, hidden = gates + bias, hidden + hidden_bias
    (reset, update, new), own = gates.chunk(3, 1), hidden.chunk(3, 1)
    new = (new + (reset + own[0]).sigmoid() * own[2]).tanh()
    return new + (update + own[1]).sigmoid() * (state - new), gates


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device: Any = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: Any = None) -> None:
        torch.set_rng_state(state)


def install() -> None:
    """Make `DEVICE` a device, on which njt's kernel ops take their route for CUDA."""
    if _libraries:
        return
    backend_registration._setup_privateuseone_for_python_backend(DEVICE, _Module())
    torch.autograd.set_multithreading_enabled(False)
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CPU")
        if namespace == "aten" and (has_kernel or full_name in (*_RUN_WHOLE, "copy_")):
            op = getattr(getattr(aten, name), overload or "default")
            library.impl(op, _kernel(op, name), "PrivateUse1")
    # Recurrent layers call these off the CPU, which has no kernel for them.
    library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    padded.seeded_state = lambda device, seed: torch.Generator().manual_seed(seed).get_state()
    for definition in DEFINITIONS.values():
        if "cuda" in definition.kernels:
            definition.kernels[DEVICE] = definition.kernels["cuda"]
