"""What njt counts on each private name to do. A failure here explains many elsewhere."""

import io

import pytest
import torch
import torch._dynamo
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.flop_counter import FlopCounterMode

from njt._torch import attention, autograd, dispatch, dynamo, functorch, modules, symbolic, tensors


def observed_in(transform, probe):
    seen = []
    transform(lambda t: seen.append(probe(t)) or t.sum())(torch.ones(2))
    return seen[0]


def test_transforms_are_detected():
    for probe in (functorch.functorch_is_active, functorch.inside_torch_func_grad):
        assert observed_in(torch.func.grad, lambda _, probe=probe: probe()) and not probe()
    assert observed_in(torch.vmap, functorch.is_vmapped)
    assert not functorch.is_vmapped(observed_in(torch.vmap, functorch.below_wrappers))
    assert observed_in(torch.func.grad, functorch.without_functorch_wrappers).numpy().shape == (2,)
    with forward_ad.dual_level():
        assert functorch.forward_ad_is_active()
    assert not functorch.forward_ad_is_active()


def test_modes_are_detected_and_escaped():
    plain = (torch.ones(1),)
    assert dispatch.reaches_kernel_unchanged(plain)
    with FlopCounterMode(display=False):
        assert not dispatch.reaches_kernel_unchanged(plain)
    with FakeTensorMode(), torch.inference_mode():
        assert symbolic.is_traced(torch.ones(1))
        with functorch.outside_transforms():
            ordinary = torch.ones(1)
    assert not symbolic.is_traced(ordinary) and not ordinary.is_inference()


def test_autograd_and_vmap_can_be_turned_on_inside_a_kernel():
    @torch.library.custom_op("njt_tests::slope_of_square", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with dispatch.with_transforms(), torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(torch.vmap(torch.square)(x.view(-1)).sum(), x)[0]

    assert slope(torch.tensor([3.0], requires_grad=True)).tolist() == [6]
    with FlopCounterMode(display=False):  # below a mode, far more is off
        assert slope(torch.tensor([3.0])).tolist() == [6]


def test_the_state_inside_a_custom_function():
    seen = {}

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen["forward"] = autograd.forward_grad_is_enabled(), autograd.running_node_number()
            ctx.save_for_backward(x)
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            seen["backward"] = autograd.running_node_number()
            seen["saved"] = [t is leaf for t in autograd.held_by_running_node()]
            return gradient

    leaf, number = torch.ones((), requires_grad=True), autograd.next_node_number()
    result = autograd.bare_apply(Probe)(leaf)
    result.backward()
    assert isinstance(result.grad_fn, autograd.node_class(Probe))
    assert seen == {"forward": (False, None), "backward": number, "saved": [True]}
    with torch.no_grad():
        assert autograd.forward_grad_is_enabled()


def test_versions_and_bases():
    base = torch.zeros(2)
    view = base[:1].add_(1)
    assert autograd.version_of(base) == autograd.raw_version_of(view) == 1
    assert autograd.base_of(view) is base is autograd.base_of(base)
    assert autograd.any_requires_grad(1, [torch.ones(1, requires_grad=True)])
    assert not autograd.any_requires_grad(base)
    assert not autograd.was_changed_through_a_view(base)
    view.add_(torch.ones(1, requires_grad=True))
    assert autograd.was_changed_through_a_view(base) and autograd.was_changed_through_a_view(view)


def test_ops_describe_themselves():
    assert dispatch.qualified_name(torch.ops.aten.add.Tensor) == "aten::add"
    assert dispatch.output_names(torch.ops.aten.max.dim_max) == ["max", "max_values"]
    assert dispatch.is_python_composite(torch.ops.njt.jagged_from_list.default)
    assert not dispatch.is_python_composite(torch.ops.aten.expand_as.default)


def test_checks_raise():
    with pytest.raises(RuntimeError, match="no"):
        symbolic.assert_on_device(torch.tensor(False), "no")
    with pytest.raises(RuntimeError, match="no"):
        symbolic.check_symbolic(False, lambda: "no")


def test_other_tensor_classes():
    nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
    assert tensors.torch_nested_ragged_dim(nested.transpose(1, 2)) == 2
    assert tensors.torch_nested_values(nested).shape == (3, 3)
    assert tensors.is_parameter(torch.nn.Parameter(nested)) and not tensors.is_parameter(nested)
    assert tensors.format_elements(torch.tensor([1, 2])) == "[1, 2]"


def test_the_priority_order_follows_sdpa_kernel():
    backends = torch.nn.attention.SDPBackend
    order = [backends.MATH, backends.FLASH_ATTENTION]
    with torch.nn.attention.sdpa_kernel(order, set_priority=True):
        assert attention.sdpa_priority_order()[:2] == [backend.value for backend in order]


def test_a_single_level_function_serves_each_level_of_torch_func():
    def backward(ctx, grad):
        return (3 * ctx.saved_tensors[0] ** 2 * grad,)

    library = torch.library.Library("njt_pins", "FRAGMENT")
    library.define("cube(Tensor x) -> Tensor")
    library.impl("cube", lambda x: x**3, "CompositeExplicitAutograd")
    cube = torch.ops.njt_pins.cube.default
    kernel = autograd.autograd_kernel(cube, lambda ctx, x, _: ctx.save_for_backward(*x), backward)
    library.impl("cube", kernel, "Autograd", with_keyset=True)
    # The second derivative of x^6, which needs the outer level to have recorded the op too.
    assert torch.func.grad(torch.func.grad(lambda x: cube(x) ** 2))(torch.tensor(2.0)) == 480
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(cube, (torch.ones(1),), (torch.ones(1),))


def test_a_schema_names_its_tensors():
    names = dispatch.tensor_arguments(torch.ops.aten.native_layer_norm.default)
    assert names == {0: "input", 2: "weight", 3: "bias"}


def test_the_defaults_of_a_schema():
    assert dispatch.argument_defaults(torch.ops.aten.triu.default) == (None, 0)


def test_which_devices_have_a_kernel():
    assert dispatch.has_kernel(torch.ops.aten.nonzero.default, "cpu")
    assert not dispatch.has_kernel(torch.ops.aten._flash_attention_forward.default, "cpu")


def test_memory_has_one_name():
    base = torch.zeros(4)
    assert autograd.storage_id(base[2:]) == autograd.storage_id(base)
    assert autograd.storage_id(base.clone()) != autograd.storage_id(base)


def test_the_thread_pool_has_a_c_entry():
    assert dispatch.parallel_for_address() > 0


def test_a_python_composite_runs_its_definition():
    library = torch.library.Library("njt_pins", "FRAGMENT")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x + x, "CompositeImplicitAutograd")
    assert dispatch.run_composite(torch.ops.njt_pins.twice.default, torch.ones(1)) == 2


def test_views_are_tracked_again_below_the_dispatcher():
    seen = []

    class Probe(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(args[0].view(-1)._base)
            with dispatch.as_if_called_from_python():
                seen.append(args[0].view(-1)._base)
            return op(*args)

    base = torch.ones(2)
    with Probe():
        base.sin()
    assert seen[0] is None and seen[1] is base


def test_a_functional_tensor_catches_up_with_its_views():
    plain, one = torch.zeros(2), torch.ones(1)
    with FunctionalTensorMode():
        base, one = map(FunctionalTensor.to_functional, (plain, one))
        base[:1].add_(one)
        symbolic.apply_pending_changes(base)
    assert symbolic.is_functional(base) and not symbolic.is_functional(torch.zeros(2))
    assert torch._from_functional_tensor(base.elem).tolist() == [1, 0]


def test_contiguity_that_depends_on_data_is_unknown():
    with FakeTensorMode(shape_env=ShapeEnv()):
        size = torch.zeros((), dtype=torch.int64).item()
        torch._check(size >= 0)
        rows = torch.empty(size, 3)
        assert symbolic.is_known_contiguous(rows, torch.contiguous_format)
        assert not symbolic.is_known_contiguous(rows.T, torch.contiguous_format)


def test_a_nested_tensor_can_be_built_without_its_public_constructor():
    nested = tensors.torch_nested_in_a_graph(torch.arange(3.0), torch.tensor([0, 2, 3]), None, 1)
    assert [part.tolist() for part in nested.unbind()] == [[0, 1], [2]]


def test_autocast_s_lists_can_be_read():
    assert dispatch.has_autocast_kernel("prod", "cpu") and dispatch.has_autocast_kernel(
        "sum", "cuda"
    )
    assert not dispatch.has_autocast_kernel("sum", "cpu")


def test_a_counter_follows_changes_without_holding_memory():
    tensor = torch.ones(9)
    counter = autograd.change_counter(tensor)
    tensor.add_(1)
    assert autograd.version_of(counter) == 1 and counter.untyped_storage().nbytes() == 0


class Spy(torch.Tensor):
    seen = ()

    @classmethod
    def __torch_function__(cls, op, types, args=(), kwargs=None):
        if op == torch.Tensor.grad_fn.__get__:
            cls.seen += (autograd.is_registering_a_multi_grad_hook(),)
        return super().__torch_function__(op, types, args, kwargs)


def test_a_multi_grad_hook_is_seen_asking_for_a_node():
    tensor = (torch.ones(1, requires_grad=True) * 2).as_subclass(Spy)
    assert tensor.grad_fn is not None
    torch.autograd.graph.register_multi_grad_hook([tensor], print)
    assert not Spy.seen[0] and Spy.seen[1]


@pytest.mark.parametrize("is_older", [False, True])
def test_the_older_container_is_recognised(is_older):
    class Probe:
        def __reduce__(self):
            return tensors.is_reading_the_older_container, ()

    file = io.BytesIO()
    torch.save(Probe(), file, _use_new_zipfile_serialization=not is_older)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False) is is_older


def test_the_hooks_on_saved_tensors_can_be_read_and_replaced():
    x, seen = torch.ones(2, requires_grad=True), []
    assert autograd.saved_tensors_hooks() is None and not autograd.in_backward()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.neg):
        assert autograd.saved_tensors_hooks() == (torch.clone, torch.neg)
        autograd.replace_saved_tensors_hooks(
            torch.clone, lambda t: seen.append(autograd.in_backward()) or t
        )
        y = x.sin()
    y.sum().backward()
    assert seen == [True] and autograd.saved_tensors_hooks() is None


@pytest.mark.parametrize("retain", [False, True])
def test_a_backward_tells_its_nodes_and_whether_it_retains_them(retain):
    x, seen = torch.ones(2, requires_grad=True), []
    used, unused = x.sin(), x.cos()
    loss = used.sum()
    loss.register_hook(lambda _: seen.extend(autograd.will_run(y.grad_fn) for y in (used, unused)))
    loss.register_hook(lambda _: seen.append(autograd.retains_the_graph()))
    loss.backward(retain_graph=retain)
    assert seen == [True, False, retain]


def test_dispatch_modes_are_counted():
    assert dispatch.dispatch_mode_count() == 0
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        assert dispatch.dispatch_mode_count() == 1


def test_a_tensor_can_refuse_its_data_pointer():
    tensor = torch.ones(2)
    dispatch.refuse_data_pointer(tensor)
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.to_dlpack(tensor)


def test_a_mode_enters_and_leaves_below_another():
    seen = []

    class Named(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, op, types, args=(), kwargs=None):
            seen.append(self)
            return op(*args, **(kwargs or {}))

    lower, upper = Named(), Named()
    with upper:
        dispatch.insert_mode(lower, 0)
        with dispatch.without_mode(lower):
            torch.ones(1)
        torch.ones(1)
    dispatch.remove_mode(lower)
    assert seen == [upper, upper, lower] and dispatch.mode_count() == 0


def test_a_compiled_function_runs_as_written_in_the_eager_stance():
    compiled = torch.compile(lambda: torch.compiler.is_compiling(), backend="eager")
    with dynamo.eager_stance():
        assert not compiled()


def test_aliases_and_the_order_of_nodes():
    x = torch.ones(2, requires_grad=True)
    assert not autograd.has_aliases(x)
    alias, early, start, late = x.detach(), x * 2, autograd.next_node_number(), x * 3
    assert autograd.has_aliases(x) and autograd.has_aliases(alias)
    assert autograd.node_number(early.grad_fn) < start <= autograd.node_number(late.grad_fn)


def test_has_backward_hooks():
    x = torch.ones(1, requires_grad=True)
    assert not autograd.has_backward_hooks(x)
    handle = x.register_hook(print)
    assert autograd.has_backward_hooks(x)
    handle.remove()
    assert not autograd.has_backward_hooks(x)


def test_hooks_of_modules():
    layer = torch.nn.Linear(1, 1)
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert [hook for table in modules.global_hooks() for hook in table.values()] == [print]
    assert not any(modules.global_hooks())
    layer.register_forward_pre_hook(print)
    layer.register_forward_hook(print)
    layer.register_full_backward_pre_hook(print)
    layer.register_full_backward_hook(print)
    assert [list(vars(layer)[name].values()) for name in modules.HOOKS] == [[print]] * 4


def test_a_callback_runs_when_backward_ends():
    x, seen = torch.ones((), requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda _: autograd.when_backward_ends(lambda: seen.append(float(x.grad))))
    y.backward()
    assert seen == [2]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_reads_a_weight_in_either_order():
    rows, weight, bias = torch.randn(5, 7), torch.randn(3, 7), torch.randn(3)
    for stored in weight, weight.T.contiguous().T:
        torch.testing.assert_close(
            tensors.onednn_linear(rows, stored, bias), rows @ weight.T + bias
        )
