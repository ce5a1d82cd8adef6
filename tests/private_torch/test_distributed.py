import inspect
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._redistribute import redistribute_local_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.overrides import TorchFunctionMode

from njt._torch import distributed


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    store = dist.FileStore(str(tmp_path_factory.mktemp("group") / "store"), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def answers(question, run):
    """What `question` gives in each torch function that `run` calls, as if njt had asked."""
    seen = {}
    source = "def ask(self, op, types, args=(), kwargs=None):\n"
    source += "    seen.setdefault(op.__name__, question())\n    return op(*args, **(kwargs or {}))"
    exec(source, names := {"__name__": "njt.probe", "seen": seen, "question": question})
    with type("Probe", (TorchFunctionMode,), {"__torch_function__": names["ask"]})():
        run()
    return seen


def test_from_local_is_seen_in_its_view_as(mesh):
    def run():
        DTensor.from_local(torch.ones(2, 3), mesh, [Shard(-1)])

    assert answers(distributed.dims_to_be_sharded, run).items() >= {"ones": None}.items()
    assert answers(distributed.dims_to_be_sharded, run)["view_as"] == [1]
    for question in distributed.dtensor_is_calling, distributed.is_below_autograd:
        assert answers(question, run).items() >= {"ones": False, "view_as": True}.items()


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@pytest.mark.parametrize("is_local", [False, True])
def test_a_style_says_whether_its_result_is_local(mesh, style, is_local):
    layer = parallelize_module(torch.nn.Linear(3, 3), mesh, style(use_local_output=is_local))
    question, x = distributed.dtensor_will_be_handed_out, torch.ones(2, 3)
    assert answers(question, lambda: layer(x))["view_as"] is not is_local
    assert answers(question, lambda: DTensor.from_local(x, mesh))["view_as"]


def test_a_redistribution_names_its_target():
    """One rank moves nothing. tests/integrations/test_tensor_parallel.py sees it on two."""
    assert "target_spec" in inspect.signature(redistribute_local_tensor).parameters


def test_the_local_tensor_and_the_nodes(mesh):
    local = torch.ones(2, requires_grad=True)
    x = DTensor.from_local(local, mesh)
    assert distributed.local_tensor_of(x).data_ptr() == local.data_ptr()
    assert distributed.local_tensor_of(local) is local
    assert distributed.is_dtensor_node(x.grad_fn)
    assert distributed.is_dtensor_node(x.to_local().grad_fn)
    assert not distributed.is_dtensor_node(local.sin().grad_fn)


def test_functional_collectives(mesh):
    x = torch.tensor([1, -2])
    assert distributed.largest_of_all_ranks(x, mesh.get_group().group_name).equal(x)
    assert distributed.wait(x).equal(x)


def test_a_collective_is_seen_about_to_write(mesh):
    class Asked(torch.Tensor):
        @classmethod
        def __torch_function__(cls, called, types, args=(), kwargs=None):
            seen.add(distributed.collective_about_to_write(called, args[0]))
            return super().__torch_function__(called, types, args, kwargs)

    x, seen = torch.zeros(2).as_subclass(Asked), set()
    dist.scatter(torch.zeros(2), [x])
    assert seen == {None}
    dist.gather(torch.zeros(2), [x])
    assert seen == {None, "gather"}
