"""Each hook into the compiler does what njt counts on, or raises."""

import operator
import warnings
from pathlib import Path

import pytest
import torch
import torch._dynamo
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.functional_export import dynamo_graph_capture_for_export
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, statically_known_true

import njt
from njt._torch import autograd, dynamo, symbolic
from njt.core.compile import source


def seen_while_tracing(hook, compile=torch.compile, **options):
    """What `hook` gives each time that a compiler runs a call in a graph."""
    seen = []

    @torch.compiler.allow_in_graph
    def probe(t):
        if symbolic.is_traced(t):
            seen.append(hook())
        return t.sin()

    torch.compiler.reset()
    compile(lambda t: probe(t), **options)(torch.ones(2))
    return seen


def test_traced_code_tells_export_from_compile():
    class Model(torch.nn.Module):
        def forward(self, t):
            return t + 1 if dynamo.is_exporting() else t - 1

    zero = torch.zeros(1)
    assert torch.compile(Model(), backend="eager", fullgraph=True)(zero) == -1
    for strict in False, True:
        assert torch.export.export(Model(), (zero,), strict=strict).module()(zero) == 1


def test_symbols():
    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes):
        first, second = torch.zeros(3), torch.zeros(3)
        symbol = dynamo.symbolic_nested_int(first)
        dynamo.bind_nested_int(second, symbol)
        assert symbol.node.is_nested_int()
        assert dynamo.symbolic_nested_int(second).node.expr == symbol.node.expr
        size = first.long()[0].item()
        dynamo.allow_unused_symbol(size)
    assert shapes.ignorable_fresh_unbacked_symbols == [size.node.expr]
    with FunctionalTensorMode():
        dynamo.trace_cache()["key"] = 1
        assert dynamo.trace_cache() == {"key": 1}
    assert dynamo.trace_cache() == {}


def test_dynamo_obeys_the_marks():
    def constant():
        return len(Path(__file__).read_text()) * 0 + 3

    def skipped(t):
        return t.sin()

    dynamo.assume_constant_result(constant)
    dynamo.skip_frames([skipped.__code__])
    graphs, marked = [], torch.ones(3)
    for attribute in dynamo.DYNAMIC_DIMS_ATTRIBUTES:
        setattr(marked, attribute, {0})

    def backend(module, _):
        graphs.append(module)
        return module

    torch.compiler.reset()
    torch.compile(skipped, backend=backend)(marked)
    assert not graphs
    graph = torch.compile(lambda t: t * constant(), backend=backend, fullgraph=True)
    assert [graph(t).sum() for t in (marked, torch.ones(5))] == [9, 15] and len(graphs) == 1


def test_the_backend_of_one_graph_can_be_wrapped():
    graphs = []

    def wrapper(backend, module, inputs):
        graphs.append(module.graph)
        return backend(module, inputs)

    @torch.compiler.allow_in_graph
    def probe(t):
        dynamo.wrap_backend(wrapper)
        return t.add_(1)

    def fn(t):
        with torch.no_grad():
            t = probe(probe(t))
        torch._dynamo.graph_break()
        return t.sin()

    torch.compiler.reset()
    torch.compile(fn, backend="eager")(torch.ones(2))
    (graph,) = graphs
    given, off, changed, _, on, _ = graph.nodes
    assert dynamo.example_value(given) is dynamo.example_value(changed) is not None
    assert [node for node in graph.nodes if dynamo.switches_grad_mode(node)] == [off, on]


def test_what_a_compiled_backward_saved_can_be_listed():
    torch.compiler.reset()
    t, saved = torch.ones(2, requires_grad=True), []
    result = torch.compile(lambda t: t.sin(), backend="aot_eager")(t)
    (node,) = dynamo.compiled_backwards([result[1:], t, t * 2])
    node.register_prehook(lambda _: saved.extend(autograd.saved_by_running_node()))
    result.sum().backward()
    assert [tensor.data_ptr() for tensor in saved] == [t.data_ptr()]


def test_aot_autograd_is_detected():
    assert not dynamo.aot_is_tracing()
    with FunctionalTensorMode():
        assert dynamo.aot_is_tracing()


def test_ddp_splits_only_graphs_without_jagged_tensors():
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))

    def parts(x):
        splitter = DDPOptimizer(1, lambda graph, inputs, **_: graph, first_bucket_cap=1)
        torch._dynamo.reset()
        torch._dynamo.optimize(splitter.compile_fn)(lambda x: layers(x))(x)
        return len(splitter.buckets)

    assert parts(torch.ones(1, 3, 2)) == 2
    assert parts(njt.nested_tensor([torch.ones(3, 2)])) == 1


def test_the_node_and_the_frame_that_dynamo_is_at_can_be_read():
    seen = []

    @torch.compiler.allow_in_graph
    def probe(x):
        if call := dynamo.current_call(probe):
            seen.append((call[0].op, call[1]("flag")))
        return x + 1

    compiled = torch.compile(lambda x, flag: probe(x) * flag, backend="eager", fullgraph=True)
    compiled(torch.ones(1), True)
    assert seen == [("call_function", True)]


def test_compiling_is_detected():
    assert seen_while_tracing(dynamo.is_compiling, backend="eager") == [True]
    assert not dynamo.is_compiling()


def test_a_frame_s_inputs_and_their_first_versions():
    def versions():
        return [
            (t.shape, t._version - dynamo.first_version(t, True)) for t in dynamo.frame_inputs()
        ]

    assert seen_while_tracing(versions, backend="eager") == [[((2,), 0)]]
    assert dynamo.frame_inputs() == []


def test_inductor_is_recognised():
    hook = dynamo.backend_needs_saved_tensors_counted
    in_dynamo, *in_later_passes = seen_while_tracing(hook)
    assert in_dynamo and not any(in_later_passes)
    assert seen_while_tracing(hook, backend="eager") == [
        not dynamo.COMPILES_TRACKED_CHANGES_TO_INPUTS
    ]


def test_a_graph_that_is_stored_is_recognised():
    assert seen_while_tracing(dynamo.graph_is_stored, backend="eager") == [False]
    assert seen_while_tracing(dynamo.graph_is_stored, dynamo_graph_capture_for_export)[0]


def test_a_graph_can_be_broken():
    def fn(t):
        t = t.sin()
        dynamo.break_graph()
        return t.cos()

    assert torch._dynamo.explain(fn)(torch.ones(2)).graph_count == 2


def test_a_fact_can_be_assumed_without_a_guard():
    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes):
        first, second = (torch.zeros((), dtype=torch.int64).item() for _ in range(2))
    dynamo.assume(first != second)
    assert statically_known_true(first != second) and not shapes.guards


def test_export_is_seen_taking_a_result(monkeypatch):
    class Returns(torch.nn.Module):
        def forward(self, values, offsets):
            return njt.nested_tensor_from_jagged(values, offsets)

    seen = record(monkeypatch, "export_is_taking_a_result")
    with pytest.raises(RuntimeError, match="cannot take or return"):
        torch.export.export(Returns(), (torch.ones(3), torch.tensor([0, 2, 3])))
    assert seen[-1] and not dynamo.export_is_taking_a_result()


def test_aot_autograd_is_seen_cloning_an_input(monkeypatch):
    seen = record(monkeypatch, "aot_is_cloning_an_input")
    x = (njt.nested_tensor([torch.ones(3), torch.ones(2)], requires_grad=True) * 1)[:, 1:]
    if not dynamo.COMPILES_TRACKED_CHANGES_TO_INPUTS:
        pytest.skip("this change breaks the graph")
    torch.compile(lambda x: x.mul_(2).sum(), backend="aot_eager")(x)
    assert any(seen) and not dynamo.aot_is_cloning_an_input()


def test_the_state_of_the_frame_can_be_read():
    def state():
        return dynamo.is_building_a_graph(), dynamo.current_node().op, dynamo.may_break_graph()

    for fullgraph in (False, True):
        seen = seen_while_tracing(state, backend="eager", fullgraph=fullgraph)
        assert seen == [(True, "call_function", not fullgraph)]
    assert not dynamo.is_building_a_graph() and dynamo.current_node() is None


def test_user_code_is_told_from_pytorch_s():
    assert dynamo.caller_is_user_code()
    assert not torch.no_grad()(dynamo.caller_is_user_code)()


def test_dynamo_is_seen_answering_for_the_user(monkeypatch):
    for_hasattr = record(monkeypatch, "is_answering_hasattr")
    x = njt.nested_tensor([torch.ones(3, 5), torch.ones(2, 5)])
    torch.compile(lambda x: x.lengths(), backend="eager")(x)
    assert not any(for_hasattr)
    ask = torch.compile(lambda x: (x * hasattr(x, "lengths"), (x * 2).stride(1)), backend="eager")
    assert ask(x)[1] == 5 and any(for_hasattr)
    assert not dynamo.is_answering_hasattr() and not dynamo.is_answering_stride()


def test_a_static_size_is_seen_and_can_be_refused():
    class Size:
        def __int__(self):
            if dynamo.is_making_a_size_static():
                dynamo.refuse_input("it is no number")
            return 3

    assert int(Size()) == 3
    with pytest.raises(RuntimeError, match="it is no number"):
        ShapeEnv().create_symbol(Size(), ConstantSource("size"), DimDynamic.STATIC, positive=None)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it does not fix a size to look it up")
def test_fixing_a_ragged_size_breaks_the_graph():
    dynamo.break_graph_if_fixing_a_size("nothing is being compiled")
    x = njt.nested_tensor([torch.ones(3), torch.ones(2)])
    with pytest.raises(Exception, match="not a number"):
        torch.compile(lambda x: x * (x.shape[1] in {1, 3}), backend="eager", fullgraph=True)(x)


def record(monkeypatch, name):
    hook, seen = getattr(dynamo, name), []
    monkeypatch.setattr(dynamo, name, lambda: seen.append(hook()) or seen[-1])
    return seen


# When a target has moved


@pytest.fixture
def compile_a_batch():
    """As the first compile of a process would."""

    def run():
        torch.compiler.reset()
        x = njt.nested_tensor([torch.ones(3), torch.ones(2)])
        assert torch.compile(lambda x: x.sum(1), backend="eager")(x).tolist() == [3, 2]

    dynamo.check_hooks.cache_clear()
    yield run
    dynamo.check_hooks.cache_clear()


@pytest.mark.parametrize(
    ("module", "name"), [(m, name) for m, names in dynamo.TARGETS.items() for name in names]
)
def test_a_missing_target_stops_the_compile(monkeypatch, compile_a_batch, module, name):
    names_in = dynamo._names_in
    monkeypatch.setattr(
        dynamo, "_names_in", lambda m: names_in(m) - ({name} if m == module else set())
    )
    with pytest.raises(Exception, match=f"does not find {name} in {module}"):
        compile_a_batch()


def test_a_missing_module_stops_the_compile(monkeypatch, compile_a_batch):
    monkeypatch.setitem(dynamo.TARGETS, "torch._dynamo.moved_away", ("name",))
    with pytest.raises(Exception, match="does not find name in"):
        compile_a_batch()


@pytest.mark.parametrize(
    "hook",
    [
        dynamo.keep_graph_whole,
        dynamo.backend_needs_saved_tensors_counted,
        dynamo.graph_is_stored,
        lambda: dynamo.wrap_backend(None),
    ],
)
@pytest.mark.parametrize("lost", ["current_tx", "compiler_fn"])
def test_a_hook_that_has_lost_the_backend_raises(hook, lost):
    def without_its_target():
        state = torch._dynamo.symbolic_convert.tls
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(state if lost == "current_tx" else state.current_tx.output, lost)
            with pytest.raises((RuntimeError, AttributeError), match=r"does not find|compiler_fn"):
                hook()
        return "raised"

    assert seen_while_tracing(without_its_target, backend="eager") == ["raised"]


def test_a_newer_torch_compiles_and_warns_once(monkeypatch, compile_a_batch):
    monkeypatch.setattr(dynamo, "NEWEST_TESTED_TORCH", (2, 10))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        njt.nested_tensor([torch.ones(2)]).sum(1)
        assert not caught
        compile_a_batch()
        compile_a_batch()
    assert sum("tested up to torch 2.10" in str(warning.message) for warning in caught) == 1


def test_the_pinned_torch_is_the_newest_tested():
    pinned = (Path(__file__).parents[2] / ".ci" / "requirements-newest.txt").read_text()
    assert "torch=={}.{}.".format(*dynamo.NEWEST_TESTED_TORCH) in pinned


def test_the_key_of_a_cached_graph_covers_all_of_the_source(monkeypatch):
    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    source.source_hash.__wrapped__()
    assert set(read) == set(Path(njt.__file__).parent.rglob("*.py"))


def test_a_function_may_have_any_number_of_variants():
    compiled = torch.compile(lambda x, name: getattr(x, name)(), backend="eager", fullgraph=True)
    x = torch.rand(3)
    for name in "abs sin cos tanh exp sigmoid neg relu erf atan".split():
        assert torch.equal(dynamo.without_recompile_limit(compiled)(x, name), getattr(x, name)())


class Operand:
    """No tensor, like a batch with two levels. A call on it gives what `hook` does."""

    def __init__(self, hook):
        self.hook = hook

    @classmethod
    def __torch_function__(cls, called, types, args=(), kwargs=None):
        return next(arg for arg in args if isinstance(arg, cls)).hook()


def test_swapped_operator():
    def calls(x, t):
        return x @ t, t @ x, operator.isub(x, t), x & t, torch.sub(t, x)

    compiled = torch.compile(calls, backend="eager", fullgraph=True)
    found = compiled(Operand(dynamo.swapped_operator), torch.ones(2))
    assert found == ("matmul", "", "isub", "and", "")
    assert dynamo.swapped_operator() is None


def test_is_tracing_a_custom_function():
    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, t: t + is_inside())
        backward = staticmethod(lambda ctx, gradient: gradient)

    def is_inside():
        return dynamo.is_tracing_a_custom_function()

    dynamo.assume_constant_result(is_inside)
    compiled = torch.compile(lambda t: (Probe.apply(t), t + is_inside()), backend="eager")
    for requires_grad in (False, True):
        assert [*map(int, compiled(torch.zeros((), requires_grad=requires_grad)))] == [1, 0]


def test_show_fields_to_custom_functions():
    class Holder:
        def __init__(self, t):
            self.held = t * 2
            dynamo.show_fields_to_custom_functions()

    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, holder: holder.held + 1)
        backward = staticmethod(lambda ctx, gradient: None)

    def backend(module, inputs):
        targets.extend(str(node.target) for node in module.graph.nodes)
        return lambda *_: (torch.zeros(()),)

    targets, t = [], torch.zeros((), requires_grad=True)
    dynamo.assume_constant_result(dynamo.show_fields_to_custom_functions)
    torch.compile(lambda: Probe.apply(Holder(t * 1)), backend=backend, fullgraph=True)()
    assert "autograd_function_apply" in targets


def test_show_input_to_custom_functions():
    class Input:
        @property
        def __class__(self):
            if dynamo.is_building_a_graph():
                dynamo.show_input_to_custom_functions(self)
                asked.append(dynamo.is_tracing_a_custom_function())
            return Input

    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value, t: t + 1)

    def step(value, t):
        return t if value is None else Probe.apply(value, t)

    asked = []
    torch.compile(step, backend="eager", fullgraph=True)(Input(), torch.zeros(()))
    assert not asked[0]
    assert any(asked)


def test_keep_torch_functions_on():
    def backend(module, inputs):
        dynamo.keep_torch_functions_on()
        return lambda t: (t + torch._C._is_torch_function_enabled(),)

    compiled = torch.compile(lambda x, t: t + torch.neg(x), backend=backend, fullgraph=True)
    assert compiled(Operand(lambda: 5), torch.zeros(())) == 1


def test_compiled_code_can_be_run_eagerly():
    compiled = torch.compile(lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager")
    assert dynamo.run_eagerly(lambda: compiled(torch.zeros(()))) == 0
    assert compiled(torch.zeros(())) == 1


def test_a_custom_function_counts_as_a_subgraph_call():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, t: t * 2)

    def counts(t):
        before = dynamo.subgraph_calls()
        return Twice.apply(t), before, dynamo.subgraph_calls()

    compiled = torch.compile(counts, backend="eager", fullgraph=True)
    assert compiled(torch.ones(2, requires_grad=True))[1:] == (0, 1)


def test_the_traced_function_is_seen_to_be_the_user_s():
    assert seen_while_tracing(dynamo.is_tracing_user_code, backend="eager") == [True]


def test_a_branch_on_a_size_is_seen(monkeypatch):
    found, ask = [], dynamo.size_in_a_branch
    monkeypatch.setattr(dynamo, "size_in_a_branch", lambda f: found.append(ask(f)) or found[-1])
    x = njt.nested_tensor([[1.0], [2.0, 3.0]])
    torch.compile(lambda x: x + 1 if x.shape[1] else x, backend="eager")(x)
    assert sum(proxy is not None for proxy in found) == 1
