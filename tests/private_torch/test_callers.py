import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import njt
from njt._torch import autograd, callers, checkpoints, source


class WeightReader(torch.Tensor):
    @classmethod
    def __torch_function__(cls, op, types, args=(), kwargs=None):
        return callers.weight_of_l1_loss()


@pytest.mark.parametrize("weight", [None, torch.ones(2)])
def test_the_weight_of_l1_loss_is_found_through_a_mode(weight):
    x = torch.ones(2).as_subclass(WeightReader)
    with torch.device("cpu"):
        assert F.l1_loss(x, x, weight=weight) is weight


def test_einops_is_seen_asking():
    assert eval("ask()", {"__name__": "einops._backends", "ask": callers.einops_is_asking})
    assert not callers.einops_is_asking()


def test_accelerate_is_seen_asking_for_batches():
    loaders, seen = pytest.importorskip("accelerate.data_loader"), []

    class Batches:
        batch_size = None

        def __iter__(self):
            seen.append(callers.accelerate_is_sharding())
            return iter([[0], [1]])

    list(Batches())
    next(iter(loaders.BatchSamplerShard(Batches(), 2, even_batches=False)))
    assert seen == [False, True]


def test_autograd_is_seen_looking_for_tensors():
    seen = set()

    class Probe:
        @property
        def __class__(self):
            seeker = callers.looking_for_tensors(sys._getframe(1))
            seen.add(seeker)
            if seeker is None:
                callers.if_a_function_is_asking(sys._getframe(1), lambda: seen.add("function"))
            return Probe

    class First(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x

    module = torch.nn.Identity()
    module.register_full_backward_hook(print)
    for call, name in [
        (First.apply, "function"),
        (module, "hooks"),
        (lambda x: checkpoint(id, x, use_reentrant=False), "checkpoint"),
    ]:
        seen.clear()
        call(Probe())
        assert seen - {None} == {name}
    assert callers.is_outside_torch_and_njt(sys._getframe())


def test_a_frame_that_this_torch_lacks_raises():
    module = "torch.utils.checkpoint"
    assert "unpack_hook" in {code.co_name for code in source.code_in(module)}
    assert source.function_named(module, "gone unpack_hook", "frame") == "unpack_hook"
    for names, variables in [("gone", ""), ("unpack_hook", "frame gone")]:
        with pytest.raises(RuntimeError, match=r"does not find .*gone"):
            source.function_named(module, names, variables)


def test_checkpoints_are_seen_running():
    seen, x = [], torch.ones((), requires_grad=True)

    class Checked:
        @property
        def __class__(self):
            if callers.looking_for_tensors(sys._getframe(1)):
                checkpoints.check_before_recomputing(lambda: seen.append("checked"))
            return Checked

    def probe(x, _):
        seen.append((list(checkpoints.running_forward()), list(checkpoints.recomputing())))
        return x.sin()

    checkpoint(probe, x, Checked(), use_reentrant=False).backward()
    ([first], none), *checks, (not_first, [(again, args)]) = seen
    assert first is again and none == not_first == [] and set(checks) == {"checked"}
    assert any(arg is x for arg in args)


def test_the_user_s_line_and_instruction():
    assert "callers.users_line()" in callers.users_line()
    number = type("Number", (), {"__neg__": staticmethod(callers.users_instruction)})()
    assert -number == "UNARY_NEGATIVE"


def test_a_check_of_a_broadcast_is_told_from_other_code():
    assert not callers.is_checking_a_broadcast()
    x = njt.nested_tensor([torch.ones(1), torch.ones(3)])
    density = njt.vectorize(lambda x: torch.distributions.Normal(x, 1.0).log_prob(x))(x)
    assert density.lengths().tolist() == [1, 3]


def test_the_backward_of_a_running_forward_can_be_replaced():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert callers.context_of_the_running_forward() is ctx
            autograd.replace_backward(ctx, lambda ctx, backward, g: backward(ctx, g) + 1)
            return x * 2

        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    x = torch.ones(3, requires_grad=True)
    y = Twice.apply(x)
    assert not autograd.is_njt_s(y.grad_fn)
    assert list(autograd.expected_shape(y.grad_fn, 0)) == [3]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [3, 3, 3]
    assert callers.context_of_the_running_forward() is None


def test_a_running_backward_is_not_taken_for_a_forward_without_a_context():
    seen = []

    class Inner(torch.autograd.Function):
        @staticmethod
        def forward(x):
            seen.append(callers.context_of_the_running_forward())
            return x.clone()

        setup_context = staticmethod(lambda ctx, inputs, output: None)

    class Outer(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: Inner.apply(gradient))

    Outer.apply(torch.ones((), requires_grad=True)).backward()
    assert seen == [None]


def test_accelerate_is_seen_gathering():
    operations = pytest.importorskip("accelerate.utils.operations")
    assert operations.gather.__module__ == operations.__name__
    assert eval("ask()", {"__name__": operations.__name__, "ask": callers.accelerate_is_gathering})
    assert not callers.accelerate_is_gathering()


def test_a_place_is_one_instruction_of_one_frame():
    first, second = callers.users_place(), callers.users_place()
    assert first[:2] == second[:2] and first != second

    def further_out():
        return callers.places_further_out()

    frame = sys._getframe()
    assert (id(frame), id(frame.f_code)) in {place[:2] for place in further_out()}
