"""Every hook that reads or changes the state of Dynamo, AOTAutograd or export.

A hook whose target has moved must raise: without it a gradient can be wrong, with no other sign.
So attributes are read with no default, and `check_hooks` covers the targets that are strings.
"""

import contextlib
import functools
import itertools
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch
from torch import SymInt, Tensor
from torch._subclasses.fake_tensor import UnsupportedFakeTensorException
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor

from njt._torch.autograd import base_of
from njt._torch.dispatch import HigherOrderOperator, without_torch_function
from njt._torch.source import code_in
from njt._torch.versions import TORCH_VERSION

NEWEST_TESTED_TORCH = (2, 16)

# The names that a hook compares with, or sets for PyTorch to read, by a module that must have them.
TARGETS = {
    "torch": ("compiler_name",),
    "torch._dynamo.backends.distributed": ("DDPOptimizer", "first_bucket_cap", "bucket_bytes_cap"),
    "torch._dynamo.convert_frame": ("fullgraph_compiler",),
    "torch._dynamo.output_graph": ("compiler_fn",),
    "torch._dynamo.repro.after_dynamo": ("_torchdynamo_orig_backend",),
    "torch._dynamo.symbolic_convert": ("current_tx", "truth_fn"),
    "torch._dynamo.variables.builder": ("_dynamo_weak_dynamic_indices", "example_value"),
    "torch._dynamo.variables.functions": ("_dynamo_marked_constant",),
    "torch._dynamo.variables.tensor": ("call_obj_hasattr", "_method_size_stride"),
    "torch._functorch._aot_autograd.runtime_wrappers": ("CompiledFunction",),
    "torch._functorch._aot_autograd.utils": ("maybe_to_fresh_input",),
    "torch._subclasses.fake_tensor": ("nested_int_memo",),
    "torch.fx.proxy": ("create_arg",),
}


@functools.cache
def check_hooks() -> None:
    """Raise if this torch lacks one of `TARGETS`, and warn if it is newer than those tested."""
    for module, names in TARGETS.items():
        found = _names_in(module)
        for name in names:
            if name not in found:
                raise _missing(f"{name} in {module}")
    if TORCH_VERSION[:2] > NEWEST_TESTED_TORCH:
        newest = ".".join(map(str, NEWEST_TESTED_TORCH))
        warnings.warn(
            f"njt has been tested up to torch {newest}, and compiling depends on internals that "
            f"torch {torch.__version__} may have changed. Compare a compiled step with an eager "
            "one, or upgrade njt",
            stacklevel=2,
        )


def _names_in(module: str) -> set[str]:
    """All that the module's code defines, reads or spells as a string. It need not be imported."""
    names: set[str] = set()
    for code in code_in(module):
        names.update(code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars)
        names.update([code.co_name], (c for c in code.co_consts if type(c) is str))
    return names


def _missing(target: str) -> RuntimeError:
    return RuntimeError(
        f"njt cannot compile on torch {torch.__version__}, where it does not find {target}. "
        "Upgrade njt, or run this code eagerly"
    )


def compiled_backwards(tensors: list[Tensor]) -> set[Any]:
    """The autograd nodes of the compiled graphs that returned these tensors, or their bases."""
    with without_torch_function():
        nodes = {base_of(tensor).grad_fn for tensor in tensors}
    return {node for node in nodes if type(node).__name__ == "CompiledFunctionBackward"}


def is_compiling() -> bool:
    """Whether this thread is compiling. PyTorch's own function is true while any thread is."""
    guards = torch._guards
    return (
        guards.TracingContext.try_get() is not None or guards.CompileContext.try_get() is not None
    )


def symbolic_nested_int(offsets: Tensor) -> SymInt:
    """The symbol that stands for the lengths of traced offsets. Needs the fake mode active."""
    return mb_unwrap_functional_tensor(offsets).get_nested_int()  # type: ignore[attr-defined]


def bind_nested_int(offsets: Tensor, size: SymInt) -> None:
    mb_unwrap_functional_tensor(offsets).nested_int_memo = size  # type: ignore[attr-defined]


def aot_is_tracing() -> bool:
    """True within one of AOTAutograd's passes over a graph, where an op may still be added."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def trace_cache() -> dict[Any, Any]:
    """A dict that lives as long as AOTAutograd's current pass over a graph."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    return {} if mode is None else vars(mode).setdefault("_njt_cache", {})


def frame_inputs() -> list[Tensor]:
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


def swapped_operator() -> str | None:
    """The operator, such as "isub", whose operands Dynamo has swapped for `__torch_function__`.

    It takes a left operand that is no tensor for a number: `x @ w` arrives as `w.matmul(x)`, and
    `x -= w` as `w.__rsub__(x)`. It is "" if none were swapped, and None if that is unclear.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    dispatch = next((f for f in frames if f.f_code.co_name == "dispatch_torch_function"), None)
    caller = dispatch and dispatch.f_back
    if caller is not None and caller.f_globals["__name__"] != "torch._dynamo.variables.builtin":
        return ""
    if caller is None or "tmp" not in caller.f_code.co_varnames:  # which holds one for the swap
        return None
    return caller.f_locals["self"].fn.__name__.rstrip("_") if "tmp" in caller.f_locals else ""


def is_tracing_a_custom_function() -> bool:
    apply = torch._dynamo.variables.misc.AutogradFunctionVariable.call_apply.__code__
    return any(frame.f_code is apply for frame, _ in traceback.walk_stack(sys._getframe()))


def show_fields_to_custom_functions() -> None:
    """For a traced `__post_init__`, as a constant: `apply` will see the tensors that `self` holds.

    Dynamo inlines `forward` and drops `backward` unless it finds a tensor that requires grad among
    the attributes of its records of the arguments. Up to torch 2.13 those of a new object include
    what the constructor was given. In 2.16 they do not.
    """
    output = _dynamo_output()
    record = output.current_tx.symbolic_locals["self"]
    record.njt_fields = list(output.side_effects.store_attr_mutations[record].values())


def show_input_to_custom_functions(value: object) -> None:
    """Has each traced `apply` that gets `value` ask for its `__class__`. Call it from there.

    Dynamo asks while it builds its record of an input, but `apply` looks only at the attributes of
    that record. The record exists as soon as its builder is gone.
    """
    output = _dynamo_output()

    def show() -> None:
        record = output.side_effects.id_to_variable.get(id(value))
        if record is not None:
            record.njt_value = value

    build = torch._dynamo.variables.builder.VariableBuilder.__call__.__code__
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    builder = next((frame.f_locals["self"] for frame in frames if frame.f_code is build), None)
    if builder is not None:
        weakref.finalize(builder, show)


def export_is_taking_a_result() -> bool:
    """Export has no hook for this, and would store a jagged result as a constant."""
    return _is_called_from("create_arg")


def aot_is_cloning_an_input() -> bool:
    """Whether AOTAutograd is cloning an input that a graph changes.

    The clone must have the same metadata.
    """
    return _is_called_from("maybe_to_fresh_input")


def assume(fact: Any) -> None:
    """Let the compiler take `fact` as given, with no guard and no check."""
    if isinstance(fact, torch.SymBool) and hasattr(fact.node, "expr"):
        shapes = fact.node.shape_env
        shapes.axioms.update(shapes.get_implications(fact.node.expr))


def allow_unused_symbol(size: SymInt) -> None:
    """Lifts Dynamo's demand that a size read from data appears in the op's result."""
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


def is_exporting() -> bool:
    """Whether export is running.

    Under Dynamo on torch 2.11, PyTorch's own answer is always true.
    """
    return torch.compiler.is_exporting()


assume_constant_result(is_exporting)


def keep_graph_whole() -> None:
    """Stop DistributedDataParallel from splitting the graph that Dynamo is tracing, and no other.

    To compile the next part it fakes a part's results, which fails if one is a tensor subclass.
    """
    for backend in _backends():
        splitter: Any = getattr(backend, "__self__", None)
        if type(splitter).__name__ == "DDPOptimizer":
            splitter.first_bucket_cap = splitter.bucket_bytes_cap = sys.maxsize


# Earlier releases miscount the saved tensors on every backend, and 2.16 cannot partition the graph.
COMPILES_TRACKED_CHANGES_TO_INPUTS = (2, 13) <= TORCH_VERSION < (2, 15)


def backend_needs_saved_tensors_counted() -> bool:
    """Whether the backend counts saved tensors, as Inductor does.

    False once Dynamo has handed its graph on.
    """
    if aot_is_tracing():
        return False
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        return False
    names = [getattr(backend, "compiler_name", None) for backend in _backends()]
    return "inductor" in names or (bool(names) and not COMPILES_TRACKED_CHANGES_TO_INPUTS)


def wrap_backend(wrapper: Callable[..., Any]) -> None:
    """Have the graph that Dynamo is tracing, and no other, compiled by `wrapper(backend, ...)`."""
    output = _dynamo_output()
    if output is None or getattr(output.compiler_fn, "func", None) is wrapper:
        return
    backend = output.compiler_fn
    output.compiler_fn = functools.partial(wrapper, backend)
    output.compiler_fn.__name__ = getattr(backend, "__name__", "backend")
    output.compiler_fn._torchdynamo_orig_backend = backend


def keep_torch_functions_on() -> None:
    """Keeps torch functions on in a graph.

    Torch 2.13 turns them off once Dynamo has inlined a `__torch_function__`.
    """
    _dynamo_output().torch_function_subclass_inlined = False


def graph_is_stored() -> bool:
    """Whether Dynamo keeps the graph for later, and drops the function that the backend returns."""
    names = [getattr(backend, "__name__", None) for backend in _backends()]
    return "fullgraph_compiler" in names or _dynamo_output().package is not None


def example_value(node: torch.fx.Node) -> Any:
    """The stand-in that Dynamo computed for the value of a node."""
    return node.meta.get("example_value")


def subgraph_calls() -> int:
    """How many higher-order ops, such as custom Functions, Dynamo's current graph holds so far."""
    nodes = _dynamo_output().current_tracer.graph.nodes
    return sum(isinstance(node.target, HigherOrderOperator) for node in nodes)


assume_constant_result(subgraph_calls)


def switches_grad_mode(node: torch.fx.Node) -> bool:
    modes = torch.autograd.grad_mode
    return node.target in (
        torch._C._set_grad_enabled,
        modes._enter_inference_mode,
        modes._exit_inference_mode,
    )


def _dynamo_output() -> Any:
    """The graph that Dynamo is building on this thread, or None."""
    if "torch._dynamo" not in sys.modules:
        return None
    # The attribute is missing on a thread that has never compiled.
    tracer = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    if tracer is None and torch._dynamo.utils.get_current_node() is not None:
        raise _missing("the frame that Dynamo is tracing")
    return None if tracer is None else tracer.output


def _backends() -> Iterator[Any]:
    """The backend of the frame that Dynamo is compiling, and each one that it wraps."""
    output = _dynamo_output()
    backend = None if output is None else output.compiler_fn
    while backend is not None:
        yield backend
        backend = getattr(backend, "_torchdynamo_orig_backend", None)


def break_graph() -> None:
    torch._dynamo.graph_break()


def current_node() -> torch.fx.Node | None:
    """The node that Dynamo is adding to its graph on this thread."""
    return torch._dynamo.utils.get_current_node() if "torch._dynamo" in sys.modules else None


def current_call(function: object) -> tuple[torch.fx.Node, Callable[[str], object]] | None:
    """If Dynamo is adding a call of `function` to its graph, that node and the caller's locals."""
    node = current_node()
    if node is None or node.target is not function:
        return None
    frame = _dynamo_output().current_tx
    return node, lambda name: frame.symbolic_locals[name].as_python_constant()


def may_break_graph() -> bool:
    """Whether a graph break is allowed, which it is not under `fullgraph=True`."""
    frame = _dynamo_output().current_tx
    return not (frame.one_graph or frame.error_on_graph_break)


def caller_is_user_code() -> bool:
    """Whether the nearest frame outside njt is neither PyTorch's nor a generated graph's."""
    return _outside_caller().f_globals.get("__name__", "torch").partition(".")[0] != "torch"


def is_tracing_user_code() -> bool:
    """Whether the function that Dynamo is tracing, its own stand-ins aside, is the user's."""
    frame = _dynamo_output().current_tx
    while frame.f_globals.get("__name__", "").startswith("torch._dynamo") and frame.parent:
        frame = frame.parent
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "njt")


def size_in_a_branch(caller: FrameType) -> torch.fx.Proxy | None:
    """The size of an `if size:`, if `caller` is Dynamo asking `size != 0` without recording it."""
    if caller.f_globals.get("__name__") != "torch._dynamo.symbolic_convert":
        return None
    return caller.f_locals["value"].as_proxy() if "truth_fn" in caller.f_locals else None


def is_building_a_graph() -> bool:
    return _dynamo_output() is not None


def is_making_a_size_static() -> bool:
    """Whether the compiler is making a size static, which it does by `sympy.Integer(size)`."""
    nearest = itertools.islice(traceback.walk_stack(sys._getframe()), 4)
    return any(frame.f_globals.get("__name__") == "sympy.core.numbers" for frame, _ in nearest)


def break_graph_if_fixing_a_size(reason: str) -> None:
    """Dynamo asks sympy for the value. It breaks the graph if that depends on the data."""
    if _outside_caller().f_code.co_name == "_sympy_" and is_building_a_graph():
        from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

        raise GuardOnDataDependentSymNode(None, reason)


def refuse_input(reason: str) -> NoReturn:
    """While a tensor is made fake: Dynamo breaks the graph at this, and export passes it on."""
    raise UnsupportedFakeTensorException(reason)


def is_answering_hasattr() -> bool:
    return _is_called_from("call_obj_hasattr")


def is_answering_stride() -> bool:
    """Whether Dynamo wants strides for the user's call, not to build a tensor of its own."""
    node = current_node()
    is_recorded = node is not None and node.target == "stride"
    return is_recorded or _outside_caller().f_code.co_name == "_method_size_stride"


def _outside_caller() -> FrameType:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(
        frame
        for frame in frames
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("njt", "functools")
    )


def without_recompile_limit(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """`compiled`, which may then have any number of variants, whatever the user's limits are."""
    from torch._dynamo import config

    def call(*args: Any, **kwargs: Any) -> Any:
        with config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20):
            return compiled(*args, **kwargs)

    return call


_eager_runs: list[None] = []  # of all threads, since the stance is not a thread's own
_eager_stance, _stance_lock = contextlib.ExitStack(), threading.Lock()


def run_eagerly(function: Callable[[], Any]) -> Any:
    """Dynamo sees none of `function`, and what is compiled inside it runs as it was written."""
    if "torch._dynamo" not in sys.modules:
        return function()
    return _hidden_run()(function)


@contextlib.contextmanager
def eager_stance() -> Iterator[None]:
    """A context in which compiled functions run eagerly."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with _stance_lock:
        if not _eager_runs:
            _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_runs.append(None)
    try:
        yield
    finally:
        with _stance_lock:
            _eager_runs.pop()
            if not _eager_runs:
                _eager_stance.close()


@functools.cache
def _hidden_run() -> Callable[..., Any]:
    @torch.compiler.disable
    def run(function: Callable[[], Any]) -> Any:
        with eager_stance():
            return function()

    return run
