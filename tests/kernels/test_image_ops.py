"""The kernel ops behind batches of images, as ops: tracing, derivatives, vmap and export."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import njt
from njt.kernels.common import native
from njt.kernels.define import DEFINITIONS
from njt.kernels.images import image_conv, image_max_pool
from njt.kernels.norms import segment_group_norm
from njt.kernels.runs import gather_runs
from tests.kernels.segment_cases import BACKENDS
from tests.kernels.test_decompositions import foreign_ops
from tests.kernels.test_segment_tracing import Recorder

SHAPES = torch.tensor([[3, 4, 2, 4], [1, 2, 1, 2], [4, 1, 2, 1]])
WINDOW, CELLS, WINDOWS = [3, 2, 1, 1, 3, 1, 1, 1], 18, 12
OFFSETS = torch.tensor([0, 12, 14, 18])
RUNS = torch.tensor([[0, 3, 1], [2, 4, 0], [5, 0, 0], [17, 1, 2]])


def on_images(dense):
    def run(values, *others):
        parts = values.split(OFFSETS.diff().tolist())
        images = [part.T.unflatten(1, sides[:2]) for part, sides in zip(parts, SHAPES.tolist())]
        return torch.cat([dense(image[None], *others)[0].flatten(1).T for image in images])

    return run


def lines(values, mode):
    pieces = [(values[first : first + n].T, (at, 4 - n - at)) for first, n, at in RUNS.tolist()]
    return torch.stack([F.pad(t, pad, mode if t.numel() else "constant").T for t, pad in pieces])


# Each has the kernel, its definition, and the shapes of the arguments after the values.
CASES = {
    "conv": (
        lambda x, w, b: image_conv(x, w, b, SHAPES, WINDOW, WINDOWS, False),
        on_images(lambda x, w, b: F.conv2d(x, w, b, (2, 1), 1)),
        [(3, 4, 3, 3), (3,)],
    ),
    "max_pool": (
        lambda x: image_max_pool(x, SHAPES, WINDOW, WINDOWS),
        on_images(lambda x: F.max_pool2d(x, 3, (2, 1), 1)),
        [],
    ),
    "group_norm": (
        lambda x, w, b: segment_group_norm(x, w, b, OFFSETS, 2, 1e-5),
        on_images(lambda x, w, b: F.group_norm(x, 2, w, b)),
        [(4,), (4,)],
    ),
    "runs": (lambda x: gather_runs(x, RUNS, 4), lambda x: lines(x, "constant"), []),
    "clamped runs": (lambda x: gather_runs(x, RUNS, 4, True), lambda x: lines(x, "replicate"), []),
}
every_case = pytest.mark.parametrize(("kernel", "dense", "shapes"), CASES.values(), ids=CASES)


def leaves(shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(CELLS, 4), *shapes]]


def derivatives(function, inputs, order):
    results = [function(*inputs)]
    for remaining in reversed(range(order)):
        loss = sum(result.sin().sum() for result in results)
        results = torch.autograd.grad(loss, inputs, create_graph=remaining > 0)
    return results


@every_case
def test_values_and_two_derivatives(kernel, dense, shapes):
    for order in range(3):
        inputs = leaves(shapes, torch.float64)
        assert_close(derivatives(kernel, inputs, order), derivatives(dense, inputs, order))
    inputs = leaves(shapes)
    for backend in BACKENDS:
        with native.use(backend):
            assert_close(kernel(*inputs), dense(*inputs))
            seed = torch.randn_like(dense(*inputs))
            assert_close(*(torch.autograd.grad(f(*inputs), inputs, seed) for f in (kernel, dense)))


@every_case
def test_vmap(kernel, dense, shapes):
    values, *others = leaves(shapes)
    stacked = torch.stack([values, values.cos()])
    wanted = torch.stack([dense(each, *others) for each in stacked])
    assert_close(torch.vmap(lambda each: kernel(each, *others))(stacked), wanted)


@pytest.mark.parametrize("name", ["conv", "max_pool", "group_norm", "clamped runs"])
def test_decompositions_are_core(name):
    kernel, dense, shapes = CASES[name]
    inputs = [leaf.detach() for leaf in leaves(shapes)]

    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return kernel(*inputs)

    program = torch.export.export(Module(), tuple(inputs))
    program = program.run_decompositions(njt.decomposition_table())
    assert not foreign_ops(program)
    assert_close(program.module()(*inputs), dense(*inputs))


def test_every_op_passes_opcheck():
    with Recorder() as recorder:
        for kernel, _, shapes in CASES.values():
            derivatives(kernel, leaves(shapes), 1)
    words = ("image_", "_runs", "group_norm")
    assert set(recorder.calls) == {op for op in DEFINITIONS if any(w in op.name() for w in words)}
    for op, args in recorder.calls.items():
        args = [arg.detach() if torch.is_tensor(arg) else arg for arg in args]
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
