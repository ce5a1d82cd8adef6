"""The private PyTorch names that a tensor subclass needs. tests/test_private_torch.py pins them."""

import contextlib
import functools
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._subclasses.functional_tensor import FunctionalTensor, mb_unwrap_functional_tensor
from torch.nested._internal.nested_int import NestedIntNode
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["NestedIntNode"]

# Dispatch

make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
without_torch_function = torch._C.DisableTorchFunctionSubclass
with_torch_function = torch._C._EnableTorchFunction
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator

# With these keys autograd makes a missing gradient by zeros_like, not from the C++ sizes.
NESTED_KEYS = DispatchKeySet(DispatchKey.NestedTensor).add(DispatchKey.AutogradNestedTensor)


@contextlib.contextmanager
def as_if_called_from_python() -> Iterator[None]:
    """Inside `__torch_dispatch__`: track views and versions again, and call torch functions.

    Lazy conjugation and negation are off there too, so ops would read such a view's raw memory.
    """
    with (
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Conjugate, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Negative, False),
        with_torch_function(),
        torch.no_grad(),
    ):
        yield


def qualified_name(op: Any) -> str:
    """The name of an overload or of its packet, such as "aten::add"."""
    return getattr(op, "overloadpacket", op)._qualified_op_name


def is_python_composite(op: Any) -> bool:
    """Whether Python code, registered through `torch.library`, defines `op` by other ops."""
    if isinstance(op, OpOverloadPacket):
        return all(is_python_composite(getattr(op, name)) for name in op.overloads())
    return f"{op.name().replace('::', '/')}/CompositeImplicitAutograd" in torch.library._impls


def run_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run such an op's definition. `op.decompose` would come back to `__torch_function__`."""
    key = DispatchKey.AutogradNestedTensor
    return torch.library.get_kernel(op, key).call_boxed(DispatchKeySet(key), *args, **kwargs)


def inside_torch_func_grad() -> bool:
    """True even in `__torch_dispatch__`, where the transforms themselves are suspended."""
    reason = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    return reason is not None and "torch.func" in reason


def output_names(op: Any) -> list[str]:
    """The names of the `out` arguments of an overload."""
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def outside_transforms() -> contextlib.AbstractContextManager[None]:
    """Make ordinary tensors, fit to be cached, whatever mode or transform the caller is in."""
    if (
        torch.is_inference_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    ):
        return _leave_transforms()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _leave_transforms() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        stack.enter_context(torch._C._DisableFuncTorch())
        yield


def without_functorch_wrappers(tensor: Tensor) -> Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        if torch._C._functorch.is_batchedtensor(tensor):
            raise RuntimeError("vmap cannot map over lengths or offsets")
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


# Autograd

any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
# False inside the forward of an autograd.Function, and in inference mode.
forward_grad_is_enabled = torch._C._is_fwd_grad_enabled


raw_version: Callable[[Tensor], int] = operator.attrgetter("_version")


def version(tensor: Tensor) -> int:
    """How many times `tensor` has been changed in place. Inference tensors do not count."""
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int:
    """Unlike the data pointer, this exists for the zeros that autograd never allocates."""
    return tensor.untyped_storage()._cdata


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def was_changed_through_a_view(tensor: Tensor) -> bool:
    """Whether the last change that autograd followed was made to a view of `tensor`'s base."""
    node = base_of(tensor).grad_fn
    return node is not None and node.name().endswith("CopySlices")


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble, which only serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def node_class(function: type[torch.autograd.Function]) -> type:
    return function._backward_cls


def in_custom_backward() -> bool:
    node = torch._C._current_autograd_node()
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def compiled_backwards(tensors: list[Tensor]) -> set[Any]:
    """The autograd nodes of the compiled graphs that returned these tensors, or their bases."""
    with without_torch_function():
        nodes = {base_of(tensor).grad_fn for tensor in tensors}
    return {node for node in nodes if type(node).__name__ == "CompiledFunctionBackward"}


def saved_by_running_node() -> list[Any]:
    """What a custom Function's backward is about to get, without running any unpack hook."""
    node: Any = torch._C._current_autograd_node()
    return [saved.data for saved in node._raw_saved_tensors]


# Sizes and checks under the compiler

constant_bool_node = torch._C._get_constant_bool_symnode
assert_on_device = torch._assert_async
check = torch._check
builtin_pad = torch._C._nn.pad  # what Dynamo records for F.pad


def is_known_contiguous(tensor: Tensor, memory_format: torch.memory_format) -> bool:
    """False, not an error, if the answer depends on a size that a graph reads from data."""
    return torch._prims_common.is_contiguous_for_memory_format_or_false(
        tensor, memory_format=memory_format
    )


def is_compiling() -> bool:
    # In torch 2.11 is_compiling() is False while Dynamo converts a frame's inputs.
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


def symbolic_nested_int(offsets: Tensor) -> SymInt:
    """The symbol that stands for the lengths of traced offsets. Needs the fake mode active."""
    return mb_unwrap_functional_tensor(offsets).get_nested_int()  # type: ignore[attr-defined]


def bind_nested_int(offsets: Tensor, size: SymInt) -> None:
    mb_unwrap_functional_tensor(offsets).nested_int_memo = size  # type: ignore[attr-defined]


def aot_is_tracing() -> bool:
    """True within one of AOTAutograd's passes over a graph, where an op may still be added."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def is_functional(tensor: Tensor) -> bool:
    """Whether such a pass records a change to this tensor as an op that is out of place."""
    return isinstance(tensor, FunctionalTensor)


def apply_pending_changes(tensor: Tensor) -> None:
    """Bring a functional tensor up to date with changes that were made through its views."""
    if is_functional(tensor):
        torch._sync(tensor)


def trace_notes() -> dict[Any, Any]:
    """A dict that lives as long as AOTAutograd's current pass over a graph."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    return {} if mode is None else vars(mode).setdefault("_njt_notes", {})


def dynamo_inputs() -> list[Tensor]:
    """The fake inputs of the frame that is being compiled, as Dynamo's trace has left them."""
    context = torch._guards.TracingContext.try_get()
    shapes = context and context.fake_mode and context.fake_mode.shape_env
    tracked = (shapes.tracked_fakes or ()) if shapes else ()
    return list({id(t.fake): t.fake for t in tracked if isinstance(t.fake, Tensor)}.values())


def first_version(fake: Tensor, is_first_on_its_storage: bool) -> int:
    """An input's version before the trace. Dynamo places a fake by `set_`, which counts as one."""
    offset = base_of(fake).storage_offset()
    return 0 if is_first_on_its_storage and type(offset) is int and offset == 0 else 1


def _is_called_from(name: str) -> bool:
    return any(frame.f_code.co_name == name for frame, _ in traceback.walk_stack(sys._getframe()))


# Export has no hook for these two, and would store a jagged result as a constant without a word.


def export_is_taking_an_input() -> bool:
    return _is_called_from("fakify")


def export_is_taking_a_result() -> bool:
    return _is_called_from("create_arg")


def aot_is_cloning_an_input() -> bool:
    """It does so before a graph changes one, and counts on the clone having the same form."""
    return _is_called_from("maybe_to_fresh_input")


def assume(fact: Any) -> None:
    """Let the compiler take `fact` as given, with no guard and no check."""
    if isinstance(fact, torch.SymBool) and hasattr(fact.node, "expr"):
        shapes = fact.node.shape_env
        shapes.axioms.update(shapes.get_implications(fact.node.expr))


def allow_unused_symbol(size: SymInt) -> None:
    """Dynamo otherwise demands that a size read from data appears bare in the op's result."""
    size.node.shape_env.ignorable_fresh_unbacked_symbols.append(size.node.expr)


DYNAMIC_DIMS_ATTRIBUTES = ("_dynamo_propagated_dynamic_indices", "_dynamo_weak_dynamic_indices")


def skip_frames(codes: Iterable[CodeType]) -> None:
    """Stop Dynamo from compiling these functions, and their callees, as frames of their own."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for code in codes:
        frames.set_code_exec_strategy(code, skip)


def assume_constant_result(function: Callable[..., Any]) -> None:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def keep_graph_whole() -> None:
    """Stop DistributedDataParallel from splitting the graph that Dynamo is tracing, and no other.

    To compile the next part it fakes a part's results, which fails if one is a tensor subclass.
    """
    for backend in _backends():
        splitter: Any = getattr(backend, "__self__", None)
        if type(splitter).__name__ == "DDPOptimizer":
            splitter.first_bucket_cap = splitter.bucket_bytes_cap = sys.maxsize


def backend_needs_saved_tensors_counted() -> bool:
    """Inductor does, and before torch 2.13 all do. False once Dynamo has handed its graph on."""
    if aot_is_tracing():
        return False
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        return False
    names = [getattr(backend, "compiler_name", None) for backend in _backends()]
    return "inductor" in names or (bool(names) and torch.__version__ < "2.13")


def wrap_backend(wrapper: Callable[..., Any]) -> None:
    """Have the graph that Dynamo is tracing, and no other, compiled by `wrapper(backend, ...)`."""
    output = _dynamo_output()
    if output is None or getattr(output.compiler_fn, "func", None) is wrapper:
        return
    backend = output.compiler_fn
    output.compiler_fn = functools.partial(wrapper, backend)
    output.compiler_fn.__name__ = getattr(backend, "__name__", "backend")
    output.compiler_fn._torchdynamo_orig_backend = backend


def graph_is_stored() -> bool:
    """Whether Dynamo keeps the graph for later, and drops the function that the backend returns."""
    names = [getattr(backend, "__name__", None) for backend in _backends()]
    return "fullgraph_compiler" in names or _dynamo_output().package is not None


def example(node: torch.fx.Node) -> Any:
    """The stand-in that Dynamo computed for the value of a node."""
    return node.meta.get("example_value")


def switches_grad_mode(node: torch.fx.Node) -> bool:
    modes = torch.autograd.grad_mode
    return node.target in (
        torch._C._set_grad_enabled,
        modes._enter_inference_mode,
        modes._exit_inference_mode,
    )


def _dynamo_output() -> Any:
    state = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    tracer = getattr(state, "current_tx", None)
    return None if tracer is None else tracer.output


def _backends() -> Iterator[Any]:
    """The backend of the frame that Dynamo is compiling, and each one that it wraps."""
    backend = getattr(_dynamo_output(), "compiler_fn", None)
    while backend is not None:
        yield backend
        backend = getattr(backend, "_torchdynamo_orig_backend", None)


def break_graph() -> None:
    torch._dynamo.graph_break()


# Other tensor classes


def torch_nested_ragged_dim(nested: Tensor) -> int:
    return nested._ragged_idx  # type: ignore[attr-defined]


def torch_nested_values(nested: Tensor) -> Tensor:
    """Unlike `values()`, this runs no op."""
    return nested._values  # type: ignore[return-value]


def torch_nested_in_a_graph(values: Tensor, offsets: Tensor, lengths: Any, dim: int) -> Tensor:
    """The public constructor refuses to be traced from inside another op."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    return nested_view_from_values_offsets_lengths(values, offsets, lengths, dim)


def is_parameter(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_param", False)


def format_elements(tensor: Tensor) -> str:
    """The bracketed elements of a dense tensor, as `torch.set_printoptions` has them."""
    return torch._tensor_str._tensor_str(tensor, 0)
