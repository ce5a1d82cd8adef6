import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import njt
from tests.support import Block, offsets_of, packed, sequences

EXAMPLE, OTHER = (2, 5, 3), (4, 1, 0, 6, 2)
DYNAMIC = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def on_a_batch(self, x):
        hidden = self.block(x)
        weights = (hidden - hidden.mean(1, keepdim=True)).softmax(1)
        return hidden.cumsum(1), F.normalize((weights * hidden).sum(1))

    def forward(self, values, offsets):
        hidden, pooled = self.on_a_batch(njt.nested_tensor_from_jagged(values, offsets))
        return hidden.values(), pooled


def inputs(lengths):
    return torch.cat(sequences(lengths)), offsets_of(lengths)


def expected(model, lengths):
    hidden, pooled = zip(*(model.on_a_batch(part[None]) for part in sequences(lengths)))
    return torch.cat(hidden, 1)[0], torch.cat(pooled)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


@pytest.mark.parametrize("strict", [False, True])
def test_values_and_offsets(strict):
    model = Pooled()
    program = torch.export.export(model, inputs(EXAMPLE), dynamic_shapes=DYNAMIC, strict=strict)
    module = saved_and_loaded(program).module()
    for lengths in (EXAMPLE, OTHER, (7,), (1,)):
        assert_close(module(*inputs(lengths)), expected(model, lengths))
    with pytest.raises((RuntimeError, ValueError), match="offsets"):
        module(inputs(EXAMPLE)[0], torch.tensor([0, 7, 2, 10]))


@pytest.mark.parametrize("strict", [False, True])
def test_decomposed_to_core_aten_it_runs_without_njt(strict, tmp_path):
    model = Pooled()
    program = torch.export.export(model, inputs(EXAMPLE), dynamic_shapes=DYNAMIC, strict=strict)
    core = program.run_decompositions(njt.decomposition_table())
    ops = {
        node.target
        for module in core.graph_module.modules()
        for node in module.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
    }
    # Export's own run-time checks have no core form.
    assert {
        op for op in ops if torch.Tag.core not in op.tags and "_assert" not in op.name()
    } == set()
    results = core.module()(*inputs(OTHER))
    assert_close(results, expected(model, OTHER))
    assert_close(core.module()(*inputs((7,))), expected(model, (7,)))
    assert [t.stride() for t in results] == [t.stride() for t in model(*inputs(OTHER))]

    torch.export.save(core, tmp_path / "program.pt2")
    torch.save((inputs(OTHER), expected(model, OTHER)), tmp_path / "case.pt")
    script = (
        "import sys, torch; inputs, expected = torch.load('case.pt');"
        "results = torch.export.load('program.pt2').module()(*inputs);"
        "torch.testing.assert_close(results, expected); assert 'njt' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("strict", [False, True])
def test_jagged_inputs_and_results_are_refused_with_the_recipe(strict):
    class Returns(nn.Module):
        def forward(self, values, offsets):
            return njt.nested_tensor_from_jagged(values, offsets).sin()

    for module, args in ((Block(), (packed(sequences(EXAMPLE)),)), (Returns(), inputs(EXAMPLE))):
        with pytest.raises(Exception, match=r"the two tensors of x\.packed\(\)"):
            torch.export.export(module, args, strict=strict)


NEW_LENGTHS = {
    "slice": lambda x: x[:, 1:],
    "cat": lambda x: torch.cat([x, x * 2], 1),
    "pad": lambda x: F.pad(x, (0, 0, 1, 2), value=1),
    "repeat": lambda x: x.repeat(1, 2, 1),
    "conv": lambda x: F.conv1d(x.mT, x.new_ones(2, 8, 2)).mT,
    "pool": lambda x: F.max_pool1d(x.mT, 2).mT,
    "scores": lambda x: (x @ x.mT).softmax(-1) @ x,
}


@pytest.mark.parametrize("change", NEW_LENGTHS.values(), ids=NEW_LENGTHS)
def test_a_batch_of_one_after_new_lengths(change):
    class Model(nn.Module):
        def forward(self, values, offsets):
            return change(njt.nested_tensor_from_jagged(values, offsets)).sum(1)

    program = torch.export.export(Model(), inputs(EXAMPLE), dynamic_shapes=DYNAMIC)
    for lengths in (7,), (4, 2):
        wanted = torch.cat([change(part[None]).sum(1) for part in sequences(lengths)])
        assert_close(program.module()(*inputs(lengths)), wanted)


class OnABatch(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values, offsets):
        return self.function(njt.nested_tensor_from_jagged(values, offsets))


def in_onnx(model, *example):
    onnxruntime = pytest.importorskip("onnxruntime")
    program = torch.export.export(model, example, dynamic_shapes=DYNAMIC)
    proto = torch.onnx.export(program.run_decompositions(njt.decomposition_table())).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString())

    def run(values, offsets):
        feed = {"values": values.numpy(), "offsets": torch.tensor(offsets).numpy()}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


@pytest.mark.parametrize(
    ("function", "dense"),
    [
        (lambda x: x.sum(1), lambda parts: torch.stack([part.sum(0) for part in parts])),
        (lambda x: x.sum(), lambda parts: torch.cat(parts).sum()),
        (lambda x: (x > 0).packed()[0], lambda parts: torch.cat(parts) > 0),
        (lambda x: x.to(torch.int8).values(), lambda parts: torch.cat(parts).to(torch.int8)),
        (lambda x: x.lengths(), lambda parts: torch.tensor([*map(len, parts)])),
    ],
)
def test_onnx_refuses_offsets_that_do_not_rise_from_zero_to_the_end(function, dense):
    values = torch.randn(9, 2)
    run = in_onnx(OnABatch(function).eval(), values, torch.tensor([0, 3, 5, 9]))
    assert_close(run(values, [0, 4, 9]), dense(values.split([4, 5])))
    for offsets in [3, 5, 9], [0, 5, 7], [0, 6, 4, 9]:
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(values, offsets)


@pytest.mark.parametrize(
    ("function", "offsets"), [(lambda x: x[:, 2], [0, 2, 9]), (lambda x: x.amax(1), [0, 0, 9])]
)
def test_onnx_refuses_a_sequence_that_the_dense_op_refuses(function, offsets):
    values = torch.randn(9, 2)
    run = in_onnx(OnABatch(function).eval(), values, torch.tensor([0, 3, 6, 9]))
    want = torch.cat([function(part[None]) for part in values.split([4, 5])])
    assert_close(run(values, [0, 4, 9]), want)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(values, offsets)


def test_a_write_through_a_view_stays_in_a_decomposed_program():
    def doubled(x):
        x = x.mT * 1
        x.values().mT.view(-1).mul_(2)
        return x.sum(2)

    values, offsets = torch.randn(9, 2), torch.tensor([0, 3, 5, 9])
    program = torch.export.export(OnABatch(doubled), (values, offsets), dynamic_shapes=DYNAMIC)
    got = program.run_decompositions(njt.decomposition_table()).module()(values, offsets)
    assert_close(got, torch.stack([2 * part.sum(0) for part in values.split([3, 2, 4])]))
