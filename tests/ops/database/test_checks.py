"""The database is complete, and its checks fail when they should."""

import re
from dataclasses import replace

import pytest
import torch

import njt
from njt.core.rules import rule_names
from opinfo import OPS, docs
from opinfo.batches import GAPPED, PACKED, SOME_EMPTY, Batch
from opinfo.entry import ExpectedFailure, Op, Skip
from opinfo.modes import covered_names, run_op
from opinfo.operands import Binding
from opinfo.sample import call

# Rules that compute nothing from a batch's elements, so there is no dense result to compare with.
AUTOGRAD_STATE = """backward grad _grad grad_dtype grad_fn is_leaf output_nr requires_grad detach_
    requires_grad_ retain_grad retains_grad register_hook register_post_accumulate_grad_hook
    _backward_hooks _post_accumulate_grad_hooks _base _is_view _version"""
MEMORY = """data_ptr storage_offset stride untyped_storage _typed_storage is_contiguous
    sym_is_contiguous"""
PROTOCOLS = """__dir__ _cdata _has_compatible_shallow_copy_type _is_zerotensor _nested_tensor_size
    new_empty_strided"""
NEED_AN_ACCELERATOR = "cuda xpu pin_memory _pin_memory record_stream"
ON_LISTS = r"_foreach_|_fused_(?!rms)|_amp_"  # tests/ops/test_foreach.py has these
NOT_OPS = set(f"{AUTOGRAD_STATE} {MEMORY} {PROTOCOLS} {NEED_AN_ACCELERATOR} enter_graph".split())
# tests/integrations/test_tensor_parallel.py has these.
NEED_RANKS = r"all_gather|all_reduce|broadcast$|reduce_scatter|wait_tensor|_wrap_t|embedding_dense"


def test_every_rule_has_an_entry():
    assert rule_names() >= NOT_OPS
    wanted = {
        name for name in rule_names() - NOT_OPS if not re.match(f"{ON_LISTS}|{NEED_RANKS}", name)
    }
    for op in OPS:
        if any(variant.name in wanted for variant in op.variants):
            wanted -= covered_names(op)
    assert not wanted, f"add these to a table in opinfo/families/: {sorted(wanted)}"


def test_the_ops_page_is_up_to_date():
    assert docs.PAGE.read_text() == docs.render(), "run `python -m opinfo.docs`"


def test_entries_have_distinct_names():
    names = [op.name for op in OPS]
    assert sorted(names) == sorted(set(names))


def test_samples_are_seeded_and_leave_the_global_generator_alone():
    op = next(op for op in OPS if op.name == "add")
    state = torch.get_rng_state()
    first, second = replace(op).samples(), replace(op).samples()
    assert torch.equal(torch.get_rng_state(), state)
    assert [sample.name for sample in first] == [sample.name for sample in second]
    assert first[0] is not second[0]
    assert torch.equal(first[0].args[0].rows, second[0].args[0].rows)


@pytest.mark.parametrize("side", ["bind_dense", "bind_jagged"])
def test_copies_of_a_sample_keep_requires_grad_and_share_nothing(side):
    b = Batch(PACKED, torch.float64, (None, None))
    sample = call(b.jagged(), b.dense((6,)), b.dense((6,), grad=False), b.ids(3))
    first, second = (getattr(sample, side)(Binding(grad=True)).operands for _ in range(2))
    for copy in (first, second):
        assert [bound.leaves[0].requires_grad for bound in copy] == [True, True, False, False]
        assert all(bound.leaves[0].is_leaf for bound in copy)
    assert all(x.leaves[0].data_ptr() != y.leaves[0].data_ptr() for x, y in zip(first, second))
    first[1].value.sum().backward()
    assert first[1].leaves[0].grad is not None
    assert second[1].leaves[0].grad is None


def entry(dense, jagged, **fields):
    """An op that does one thing to plain tensors, and another to jagged ones."""

    def op(x):
        return jagged(x) if isinstance(x, njt.JaggedTensor) else dense(x)

    fields = {"title": "probe", "dtypes": [torch.float64], "layouts": [GAPPED], **fields}
    return Op("", lambda b: [call(b.jagged())], call=op, **fields)


def statuses(op, mode="forward"):
    return [outcome.status for outcome in run_op(op, mode)]


def overwrite_gaps(x):
    x.values().nan_to_num_()
    return x.sin()


class Leak(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.zeros_like(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize(
    ("mode", "fault"),
    [
        ("forward", lambda x: x.sin() + 1e-6),
        ("forward", lambda x: x.sin().float()),
        ("forward", lambda x: x.sin().transpose(1, 2)),
        ("forward", lambda x: (x.sin(), x)),
        ("forward", overwrite_gaps),
        ("backward", lambda x: x.sin().detach()),
        ("backward", lambda x: x.sin() + (x - x.detach()) * 1e-6),
        ("backward", lambda x: x.sin() + Leak.apply(x.values()[0, 0])),  # row 0 is a gap
        ("double_backward", lambda x: x.sin() + (x - x.detach()) ** 2),
    ],
)
def test_a_faulty_op_is_judged_wrong(mode, fault):
    assert statuses(entry(torch.sin, torch.sin), mode) == ["passed"]
    assert statuses(entry(torch.sin, fault), mode) == ["wrong"]


def test_a_sample_that_dense_pytorch_refuses_is_a_failure():
    assert statuses(entry(lambda x: x.view(-1, 5, 11), torch.sin)) == ["bad sample"]


def test_a_skipped_sample_does_not_run():
    calls = []
    op = entry(calls.append, calls.append, marks=[Skip("a reason", "gapped")])
    assert statuses(op) == ["skipped"]
    assert not calls


def test_marks_apply_only_to_their_samples_and_modes():
    marks = [Skip("a reason", r"\[packed\]", modes=("forward",))]
    op = entry(torch.sin, torch.sin, layouts=[PACKED, GAPPED], marks=marks)
    assert statuses(op) == ["skipped", "passed"]
    assert statuses(op, "backward") == ["passed", "passed"]


def test_an_expected_failure_that_passes_fails():
    marks = [ExpectedFailure("a reason")]
    assert statuses(entry(torch.sin, torch.cos, marks=marks)) == ["expected failure"]
    (outcome,) = run_op(entry(torch.sin, torch.sin, marks=marks), "forward")
    assert outcome.failed


def test_a_mark_needs_a_reason():
    with pytest.raises(ValueError, match="needs a reason"):
        Skip("")


def in_bfloat16(x):
    return x.to(torch.bfloat16) if isinstance(x, njt.JaggedTensor) else x.float()


def as_a_view(x):
    return (x * 2)[..., :] if isinstance(x, njt.JaggedTensor) else x * 2


def as_a_copy(x):
    return x.clone() if isinstance(x, njt.JaggedTensor) else x[:]


def without_tangent(x):
    return x.detach() * 2 if isinstance(x, njt.JaggedTensor) else x * 2


def through_nan(x):
    if not isinstance(x, njt.JaggedTensor):
        return x * 1
    return x * (x.sum(1, True) * 0 + x.lengths()[:, None, None]).sqrt().clamp(max=1)


def through_padding(x):
    return njt.from_padded(x.to_padded_tensor(), x.lengths()) if hasattr(x, "lengths") else x * 1


@pytest.mark.parametrize(
    ("mode", "fault"),
    [
        ("autocast", in_bfloat16),
        ("hook", as_a_view),
        ("write", as_a_copy),
        ("forward_mode", without_tangent),
        ("anomaly", through_nan),
        ("memory", through_padding),
    ],
)
def test_each_mode_catches_its_kind_of_fault(mode, fault):
    layouts = [PACKED, SOME_EMPTY]
    op = Op("", lambda b: [call(b.jagged())], title="faulty", call=fault, layouts=layouts)
    assert any(outcome.failed for outcome in run_op(op, mode))
