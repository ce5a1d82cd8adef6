"""The levels of `torch.vmap`."""

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.overrides import TorchFunctionMode

from njt._torch import vmap
from njt._torch.functorch import below_transforms


def test_vmap_asks_its_argument_for_the_size():
    answers = []

    class Watched(torch.Tensor):
        def size(self, dim):
            answers.append(vmap.vmap_is_asking_for_a_size())
            return 2

    x = torch.ones(2).as_subclass(Watched)
    x.size(0)
    torch.vmap(lambda element: element)(x)
    assert answers == [False, True]


def test_levels_can_be_taken_off_and_put_on():
    x = torch.randn(2, 3, 4)

    def doubled(row):
        levels, (whole, own) = vmap.transform_levels(), vmap.without_levels(row)
        assert list(levels.values()) == [4, 2] and own == list(zip(levels, (2, 0)))
        with below_transforms():
            result = whole.permute(2, 0, 1) * 2
        return vmap.with_levels(result, list(levels))

    assert torch.equal(torch.vmap(torch.vmap(doubled), 2)(x), x.permute(2, 0, 1) * 2)


def test_a_mode_sees_the_indexing_of_mask_functions_as_one_call():
    seen, table = [], torch.randn(3)

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, op, types, args=(), kwargs=None):
            seen.append(vmap.as_plain_indexing(op, args))
            return op(*args, **(kwargs or {}))

    with Recorder(), TransformGetItemToIndex():
        torch.vmap(lambda at: table[at])(torch.arange(3))
    assert any(op is torch.Tensor.__getitem__ and args[0] is table for op, args in seen)
