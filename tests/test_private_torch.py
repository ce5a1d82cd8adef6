"""What njt counts on each private PyTorch name to do. A failure here explains many elsewhere."""

import ast
import importlib
from pathlib import Path

import pytest
import torch
import torch._dynamo
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.flop_counter import FlopCounterMode

import njt
from njt import _torch
from njt import _torch_subclass as private


def dotted_torch_names():
    for path in Path(_torch.__file__).parent.glob("_torch*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            name = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
            if name.startswith("torch.") and all(map(str.isidentifier, name.split("."))):
                yield name


@pytest.mark.parametrize("name", sorted(set(dotted_torch_names())))
def test_the_name_exists(name):
    found = torch
    for part in name.split(".")[1:]:
        has_it = hasattr(found, part)
        found = (
            getattr(found, part) if has_it else importlib.import_module(f"{found.__name__}.{part}")
        )
    assert found is not None


def observed_in(transform, probe):
    seen = []
    transform(lambda t: seen.append(probe(t)) or t.sum())(torch.ones(2))
    return seen[0]


def test_transforms_are_detected():
    for probe in (_torch.functorch_is_active, private.inside_torch_func_grad):
        assert observed_in(torch.func.grad, lambda _, probe=probe: probe()) and not probe()
    assert observed_in(torch.vmap, _torch.is_vmapped)
    assert observed_in(torch.func.grad, private.without_functorch_wrappers).numpy().shape == (2,)
    with forward_ad.dual_level():
        assert _torch.forward_ad_is_active()
    assert not _torch.forward_ad_is_active()


def test_modes_are_detected_and_escaped():
    plain = (torch.ones(1),)
    assert _torch.reaches_kernel_unchanged(plain)
    with FlopCounterMode(display=False):
        assert not _torch.reaches_kernel_unchanged(plain)
    with FakeTensorMode(), torch.inference_mode():
        assert _torch.is_traced(torch.ones(1))
        with private.outside_transforms():
            ordinary = torch.ones(1)
    assert not _torch.is_traced(ordinary) and not ordinary.is_inference()


def test_the_state_inside_a_custom_function():
    seen = {}

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen["forward"] = private.forward_grad_is_enabled(), private.in_custom_backward()
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            seen["backward"] = private.in_custom_backward()
            return gradient

    result = private.bare_apply(Probe)(torch.ones((), requires_grad=True))
    result.backward()
    assert isinstance(result.grad_fn, private.node_class(Probe))
    assert seen == {"forward": (False, False), "backward": True}
    with torch.no_grad():
        assert private.forward_grad_is_enabled()


def test_versions_and_bases():
    base = torch.zeros(2)
    view = base[:1].add_(1)
    assert private.version(base) == private.raw_version(view) == 1
    assert private.base_of(view) is base is private.base_of(base)
    assert private.any_requires_grad(1, [torch.ones(1, requires_grad=True)])
    assert not private.any_requires_grad(base)
    assert not private.was_changed_through_a_view(base)
    view.add_(torch.ones(1, requires_grad=True))
    assert private.was_changed_through_a_view(base) and private.was_changed_through_a_view(view)


def test_ops_describe_themselves():
    assert private.qualified_name(torch.ops.aten.add.Tensor) == "aten::add"
    assert private.output_names(torch.ops.aten.max.dim_max) == ["max", "max_values"]
    assert private.is_python_composite(torch.ops.njt.jagged_from_list.default)
    assert not private.is_python_composite(torch.ops.aten.expand_as.default)


def test_checks_raise():
    with pytest.raises(RuntimeError, match="no"):
        private.assert_on_device(torch.tensor(False), "no")
    with pytest.raises(RuntimeError, match="no"):
        private.check(False, lambda: "no")


def test_symbols():
    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes):
        first, second = torch.zeros(3), torch.zeros(3)
        symbol = private.symbolic_nested_int(first)
        private.bind_nested_int(second, symbol)
        assert symbol.node.is_nested_int()
        assert private.symbolic_nested_int(second).node.expr == symbol.node.expr
        size = first.long()[0].item()
        private.allow_unused_symbol(size)
    assert shapes.ignorable_fresh_unbacked_symbols == [size.node.expr]
    with FunctionalTensorMode():
        private.trace_notes()["key"] = 1
        assert private.trace_notes() == {"key": 1}
    assert private.trace_notes() == {}


def test_dynamo_obeys_the_marks():
    def constant():
        return len(Path(__file__).read_text()) * 0 + 3

    def skipped(t):
        return t.sin()

    private.assume_constant_result(constant)
    private.skip_frames([skipped.__code__])
    graphs, marked = [], torch.ones(3)
    for attribute in private.DYNAMIC_DIMS_ATTRIBUTES:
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
        private.wrap_backend(wrapper)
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
    assert private.example(given) is private.example(changed) is not None
    assert [node for node in graph.nodes if private.switches_grad_mode(node)] == [off, on]


def test_what_a_compiled_backward_saved_can_be_listed():
    torch.compiler.reset()
    t, saved = torch.ones(2, requires_grad=True), []
    result = torch.compile(lambda t: t.sin(), backend="aot_eager")(t)
    (node,) = private.compiled_backwards([result[1:], t, t * 2])
    node.register_prehook(lambda _: saved.extend(private.saved_by_running_node()))
    result.sum().backward()
    assert [tensor.data_ptr() for tensor in saved] == [t.data_ptr()]


def test_aot_autograd_is_detected():
    assert not private.aot_is_tracing()
    with FunctionalTensorMode():
        assert private.aot_is_tracing()


def test_other_tensor_classes():
    nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
    assert private.torch_nested_ragged_dim(nested.transpose(1, 2)) == 2
    assert private.torch_nested_values(nested).shape == (3, 3)
    assert private.is_parameter(torch.nn.Parameter(nested)) and not private.is_parameter(nested)
    assert private.format_elements(torch.tensor([1, 2])) == "[1, 2]"
    assert isinstance(nested.shape[1].node, private.NestedIntNode)


def test_ddp_splits_only_graphs_without_jagged_tensors():
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))

    def parts(x):
        splitter = DDPOptimizer(1, lambda graph, inputs, **_: graph, first_bucket_cap=1)
        torch._dynamo.reset()
        torch._dynamo.optimize(splitter.compile_fn)(lambda x: layers(x))(x)
        return len(splitter.buckets)

    assert parts(torch.ones(1, 3, 2)) == 2
    assert parts(njt.nested_tensor([torch.ones(3, 2)])) == 1


def test_the_priority_order_follows_sdpa_kernel():
    backends = torch.nn.attention.SDPBackend
    order = [backends.MATH, backends.FLASH_ATTENTION]
    with torch.nn.attention.sdpa_kernel(order, set_priority=True):
        assert _torch.sdpa_priority_order()[:2] == [backend.value for backend in order]


def test_the_node_and_the_frame_that_dynamo_is_at_can_be_read():
    seen = []

    @torch.compiler.allow_in_graph
    def probe(x):
        if call := _torch.dynamo_call(probe):
            seen.append((call[0].op, call[1]("flag")))
        return x + 1

    compiled = torch.compile(lambda x, flag: probe(x) * flag, backend="eager", fullgraph=True)
    compiled(torch.ones(1), True)
    assert seen == [("call_function", True)]


def test_a_single_level_function_serves_each_level_of_torch_func():
    def backward(ctx, grad):
        return (3 * ctx.saved_tensors[0] ** 2 * grad,)

    library = torch.library.Library("njt_pins", "FRAGMENT")
    library.define("cube(Tensor x) -> Tensor")
    library.impl("cube", lambda x: x**3, "CompositeExplicitAutograd")
    cube = torch.ops.njt_pins.cube.default
    kernel = _torch.autograd_kernel(cube, lambda ctx, x, _: ctx.save_for_backward(*x), backward)
    library.impl("cube", kernel, "Autograd", with_keyset=True)
    # The second derivative of x^6, which needs the outer level to have recorded the op too.
    assert torch.func.grad(torch.func.grad(lambda x: cube(x) ** 2))(torch.tensor(2.0)) == 480
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(cube, (torch.ones(1),), (torch.ones(1),))
