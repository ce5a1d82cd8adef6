"""One launch of two gloo ranks runs this file as a script. Each test reports one of its checks."""

import copy
import json
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import njt

# For each step, each rank's lengths.
STEPS = [((3, 0, 7), (12, 2)), ((1, 4), (2, 5, 3, 6))]
VOCABULARY, WIDTH = 11, 256  # each block's weights fill a 1 MiB bucket of DDP
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (2, WIDTH // 2)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + attended.transpose(1, 2).flatten(2)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.Sequential(*layers).double()

    def forward(self, ids):
        return self.layers(ids)


def assert_single_process_gradients(model, prepare):
    """Trains on each rank's own batch, with the loss weighted as docs/distributed.md shows."""
    alone = copy.deepcopy(model)
    parallel = prepare(model)
    for step in STEPS:
        ranks = [[torch.randint(VOCABULARY, (n,)) for n in lengths] for lengths in step]
        everything = [ids for sequences in ranks for ids in sequences]
        logits = torch.cat([alone(ids[None])[0] for ids in everything])
        F.cross_entropy(logits, torch.cat(everything)).backward()

        ids = njt.nested_tensor(ranks[dist.get_rank()])
        tokens = ids.lengths().sum()
        dist.all_reduce(tokens)
        total = F.cross_entropy(parallel(ids).flatten(0, 1), ids.flatten(0, 1), reduction="sum")
        (total * dist.get_world_size() / tokens).backward()
        for got, expected in zip(model.parameters(), alone.parameters(), strict=True):
            whole = got.grad.full_tensor() if hasattr(got.grad, "full_tensor") else got.grad
            assert_close(whole, expected.grad)


@check
def ddp_gives_the_single_process_gradients():
    assert_single_process_gradients(LanguageModel(), DistributedDataParallel)


@check
def ddp_finds_unused_parameters_behind_a_jagged_output():
    assert_single_process_gradients(
        LanguageModel(), lambda model: DistributedDataParallel(model, find_unused_parameters=True)
    )


@check
def compiled_ddp_gives_the_single_process_gradients():
    def prepare(model):
        # With several buckets PyTorch would split the graph, as it does that of any large model.
        return torch.compile(DistributedDataParallel(model, bucket_cap_mb=1), backend="aot_eager")

    assert_single_process_gradients(LanguageModel(), prepare)


@check
def fsdp_gives_the_single_process_gradients():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def prepare(model):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for layer in model.layers:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    assert_single_process_gradients(LanguageModel(), prepare)


def sequences_of_ranks(step, **options):
    return [
        [torch.randn(n, 3, dtype=torch.float64, **options) for n in lengths] for lengths in step
    ]


@check
def all_gather_joins_the_batches_and_sums_the_gradients():
    def loss(sequences, rank):
        return sum((s * (at + rank + 1)).sin().sum() for at, s in enumerate(sequences))

    def derivatives(loss, leaves):
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    for step in STEPS:
        ranks, rank = sequences_of_ranks(step, requires_grad=True), dist.get_rank()
        everything = ranks[0] + ranks[1]
        gathered = njt.distributed.all_gather(njt.as_nested_tensor(ranks[rank])).unbind()
        assert_close(gathered, everything)
        own = slice(len(ranks[0]), None) if rank else slice(len(ranks[0]))
        expected = derivatives(loss(everything, 0) + loss(everything, 1), everything)
        assert_close(derivatives(loss(gathered, rank), ranks[rank]), [g[own] for g in expected])


@check
def all_gather_takes_gaps_any_dtype_and_a_later_ragged_dim():
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.complex64):
        buffers, lengths = torch.randint(2, (2, 3, 6)).to(dtype), [[1, 2], [2, 0]]
        rank = dist.get_rank()
        x = njt.nested_tensor_from_jagged(buffers[rank], [1, 3, 6], lengths[rank], jagged_dim=2)
        expected = [b[:, s : s + n] for b, ns in zip(buffers, lengths) for s, n in zip((1, 3), ns)]
        assert_close(njt.distributed.all_gather(x).unbind(), expected)


@check
def a_rank_with_an_empty_batch_takes_part_in_backward():
    values = torch.randn(5, 2, requires_grad=True)
    if dist.get_rank() == 0:
        x = njt.nested_tensor_from_jagged(torch.empty(0, 2), [0])
    else:
        x = njt.nested_tensor_from_jagged(values, [0, 1, 5])
    gathered = njt.distributed.all_gather(x)
    assert_close(gathered.unbind(), values.split([1, 4]))
    gathered.sum().backward()
    assert_close(values.grad, torch.full((5, 2), 2.0) if dist.get_rank() else None)


@check
def all_gather_works_in_a_compiled_function():
    ranks = sequences_of_ranks(STEPS[0])
    pool = torch.compile(lambda x: njt.distributed.all_gather(x * 2).sum(1), backend="aot_eager")
    expected = torch.stack([2 * s.sum(0) for s in ranks[0] + ranks[1]])
    assert_close(pool(njt.nested_tensor(ranks[dist.get_rank()])), expected)


@check
def all_gather_keeps_to_its_group():
    group, x = dist.new_group([1]), njt.nested_tensor([[1, 2], [3]])
    if dist.get_rank() == 1:
        assert njt.distributed.all_gather(x, group).tolist() == [[1, 2], [3]]
    else:
        with pytest.raises(ValueError, match="not in the group"):
            njt.distributed.all_gather(x, group)


@check
def batches_that_do_not_fit_raise_on_every_rank():
    x = njt.nested_tensor([torch.ones(2, 3 + dist.get_rank())])
    with pytest.raises(ValueError, match=r"all_gather.*\(B, j, 3\), but rank 1 .*\(B, j, 4\)"):
        njt.distributed.all_gather(x)
    with pytest.raises(TypeError, match="rank 1 gave something other"):
        njt.distributed.all_gather(x.values() if dist.get_rank() else x)


@check
def the_sampler_finds_its_rank():
    batches = [None, None]
    dist.all_gather_object(batches, list(njt.data.TokenBatchSampler([3, 1, 4, 1, 5, 2, 6], 7)))
    assert len(batches[0]) == len(batches[1])
    assert sorted(index for rank in batches for batch in rank for index in batch) == [*range(7)]


@pytest.fixture(scope="module")
def failures(torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(__file__, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", [function.__name__ for function in CHECKS])
def test_on_two_ranks(failures, name):
    for rank, by_name in enumerate(failures):
        assert by_name[name] is None, f"on rank {rank}: {by_name[name]}"


def run_checks(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    failures = {}
    for function in CHECKS:
        torch.manual_seed(0)
        try:
            failures[function.__name__] = function()
        except (Exception, pytest.fail.Exception):
            failures[function.__name__] = traceback.format_exc()
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_checks(Path(sys.argv[1]))
    os._exit(0)  # a thread of gloo that outlives the interpreter can abort the process
