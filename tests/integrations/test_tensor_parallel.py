"""Tensor parallelism, collectives and accelerate, against one process with dense PyTorch.

One launch of two gloo ranks runs this file as a script. Each test reports one of its checks.
"""

import contextlib
import copy
import functools
import json
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import njt
from njt._torch.versions import TORCH_VERSION

BATCHES = [(5, 0, 2, 7), (3,), (1, 1), (2, 4)]
CHECKS = []
IS_OLD = TORCH_VERSION < (2, 13)


def check(function):
    CHECKS.append(function)
    return function


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,))


def refused_if(condition, reason):
    return (
        pytest.raises(NotImplementedError, match=reason) if condition else contextlib.nullcontext()
    )


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def features(lengths, width=4):
    return [torch.randn(n, width, dtype=torch.float64, requires_grad=True) for n in lengths]


def assert_same_gradients(model, alone, **close):
    expected = dict(alone.named_parameters())
    for name, parameter in model.named_parameters():
        assert_close(whole(parameter.grad), expected[name].grad, msg=name.__add__, **close)
    model.zero_grad()
    alone.zero_grad()


def assert_as_alone(model, plan, inputs=features, around=lambda model: model, batches=BATCHES):
    alone = copy.deepcopy(model.double())
    run = around(parallelize_module(model, mesh(), plan))
    for lengths in batches:
        xs = inputs(lengths)
        expected = [alone(x[None])[0] for x in xs]
        sum(y.sin().sum() for y in expected).backward()
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in xs]
        got = run(njt.as_nested_tensor(leaves))
        assert_close(got.unbind(), expected)
        got.sin().sum().backward()
        assert_close([x.grad for x in leaves], [x.grad for x in xs])
        assert_same_gradients(model, alone)
        has_linear = any(isinstance(layer, nn.Linear) for layer in model.modules())
        for mode in torch.no_grad, torch.inference_mode:
            is_refused = IS_OLD and has_linear and mode is torch.inference_mode
            with mode(), refused_if(is_refused, "Use torch.no_grad"):
                assert_close(run(njt.nested_tensor(leaves)).unbind(), expected)


def mlp(bias=True):
    return nn.Sequential(nn.Linear(4, 6, bias), nn.GELU(), nn.Linear(6, 4, bias))


def column_then_row(**options):
    return {"0": ColwiseParallel(**options), "2": RowwiseParallel()}


def under_vectorize(model):
    return njt.vectorize(lambda x: model(x))


def random_ids(lengths):
    return [torch.randint(3, 11, (n,)) for n in lengths]


@check
def columns_then_rows():
    for around in (lambda model: model), under_vectorize:
        assert_as_alone(mlp(), column_then_row(), around=around)
        assert_as_alone(mlp(bias=False), column_then_row(), around=around)
    assert_as_alone(mlp(), column_then_row(use_local_output=False), around=under_vectorize)


@check
def no_dtensor_shows_the_total_as_a_length():
    x = njt.nested_tensor(features((3, 2)))
    rows = {"0": ColwiseParallel(), "2": RowwiseParallel(use_local_output=False)}
    for plan in column_then_row(use_local_output=False), rows:
        with pytest.raises(NotImplementedError, match="total of the lengths"):
            parallelize_module(mlp().double(), mesh(), plan)(x)
    with pytest.raises(NotImplementedError, match="total of the lengths"):
        DTensor.from_local(x, mesh())


@check
def other_layouts_of_the_features():
    for around in (lambda model: model), under_vectorize:
        plan = {"0": ColwiseParallel(output_layouts=Replicate())}
        assert_as_alone(mlp(), plan, around=around)
        assert_as_alone(mlp(), {"2": RowwiseParallel(input_layouts=Replicate())}, around=around)
        plan = {"0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(2))}
        assert_as_alone(mlp(), plan | {"2": RowwiseParallel()}, around=around)
        uneven = nn.Sequential(nn.Linear(4, 5))
        assert_as_alone(uneven, {"0": ColwiseParallel(output_layouts=Replicate())}, around=around)


@check
def embeddings():
    styles = RowwiseParallel(input_layouts=Replicate()), ColwiseParallel(output_layouts=Replicate())
    for style in styles:
        for around in (lambda model: model), under_vectorize:
            assert_as_alone(nn.Sequential(nn.Embedding(11, 4)), {"0": style}, random_ids, around)


@check
def slices_and_further_dims():
    def heads(lengths):
        return [torch.randn(n, 3, 4, dtype=torch.float64, requires_grad=True) for n in lengths]

    def with_gaps(model):
        return lambda x: model(torch.cat([x, x[:, :1]], 1)[:, :-1])

    def heads_first(model):
        return lambda x: model(x.transpose(1, 2)).transpose(1, 2)

    for around in with_gaps, heads_first:
        assert_as_alone(mlp(), column_then_row(), heads, around, [(3, 1, 4)])


class Attention(nn.Module):
    """Dense code, which needs the length as a number."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(4, 4) for _ in range(4))

    def attend(self, x):
        count, length, _ = x.shape
        layers = self.q, self.k, self.v
        q, k, v = (f(x).view(count, length, -1, 2).transpose(1, 2) for f in layers)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(attended.transpose(1, 2).reshape(count, length, -1)) / length

    def forward(self, x):
        return x + checkpoint(self.attend, x, use_reentrant=False)


@check
def attention_with_sharded_heads_under_a_checkpoint():
    plan = {name: ColwiseParallel() for name in "qkv"} | {"out": RowwiseParallel()}
    assert_as_alone(Attention(), plan, around=njt.vectorize, batches=[(5, 1, 2), (3,)])


@check
def autocast():
    model, xs = mlp(), [torch.randn(n, 4) for n in (5, 2)]
    alone = copy.deepcopy(model)
    parallelize_module(model, mesh(), column_then_row())
    with torch.autocast("cpu"):
        got, expected = model(njt.nested_tensor(xs)).values(), alone(torch.cat(xs))
    assert_close(got, expected, atol=0.02, rtol=0.02)
    (got.sum() + expected.sum()).backward()
    assert_same_gradients(model, alone, atol=0.05, rtol=0.05)


@check
def sharding_the_sequences_is_refused():
    plans = [
        {"1": SequenceParallel()},
        {"0": ColwiseParallel(input_layouts=Shard(1))},
        {"0": ColwiseParallel(input_layouts=Shard(0))},
        {"0": ColwiseParallel(output_layouts=Shard(1))},
        {"0": ColwiseParallel(), "2": RowwiseParallel(output_layouts=Shard(1))},
    ]
    for plan in plans:
        for lengths in (4, 2), (3, 4), (2, 2), (4,):
            model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 4)).double()
            model[1] = model[1] if "1" in plan else nn.GELU()
            parallelize_module(model, mesh(), plan)
            for run in model, under_vectorize(model):
                with pytest.raises(NotImplementedError, match="cannot shard the batch dim or a"):
                    run(njt.nested_tensor(features(lengths)))


@check
def vectorize_refuses_what_it_cannot_follow():
    plan, x = column_then_row(use_local_output=False), njt.nested_tensor(features((3, 2)))
    model = parallelize_module(mlp().double(), mesh(), plan)
    for dense in (lambda x: model[0](x).shape[1]), (lambda x: model[0](x).mean(0)):
        with pytest.raises(NotImplementedError, match="use_local_output=True"):
            njt.vectorize(dense)(x)
    with pytest.raises(NotImplementedError, match="pooled or flattened"):
        njt.vectorize(lambda x: model(x.mean(1)))(x)
    with pytest.raises(NotImplementedError, match="only all_reduce and broadcast"):
        njt.vectorize(lambda x: dist.all_gather([x.clone(), x.clone()], x))(x)


@check
def ranks_with_other_lengths_all_raise():
    model = parallelize_module(mlp().double(), mesh(), column_then_row())
    collectives = [dist.all_reduce, model]
    collectives += [] if IS_OLD else [functools.partial(dist.broadcast, src=0)]
    for by_rank in ((3, 2), (2, 3)), ((3, 2), (3, 1)), ((3, 2), (3, 2, 0)):
        x = njt.nested_tensor(features(by_rank[dist.get_rank()]))
        for run in *collectives, *map(under_vectorize, collectives):
            with pytest.raises(RuntimeError, match="same lengths"):
                run(x)


@check
def collectives_in_place():
    rank, base = dist.get_rank(), njt.nested_tensor([[1.0, 2, 3], [4], [5, 6]])
    x = base * (rank + 1)
    dist.all_reduce(x[:, 1:], async_op=True).wait()
    assert x.tolist() == [[1 + rank, 6, 9], [4 + 4 * rank], [5 + 5 * rank, 18]]
    with refused_if(IS_OLD, "dist.broadcast cannot write"):
        dist.broadcast(x, src=1)
        assert x.tolist() == [[2, 6, 9], [8], [10, 18]]
    with refused_if(IS_OLD, "only all_reduce"):
        received = njt.vectorize(lambda x: (y := x.sum(1) + rank, dist.broadcast(y, src=1))[0])(
            base
        )
        assert received.tolist() == [7, 5, 12]

    def dense(x):
        pooled = x.sum(1) * (rank + 1)
        dist.all_reduce(pooled)
        return pooled

    assert njt.vectorize(dense)(base).tolist() == [18, 12, 33]
    if IS_OLD:  # where the scope does not see the collective, which would read a null pointer
        send = njt.vectorize(lambda x: dist.send(x.sum((0, 1)), 1 - dist.get_rank()))
        with pytest.raises(NotImplementedError, match="only all_reduce"):
            send(njt.nested_tensor(features((3, 2))))


@check
def vectorize_sees_what_a_collective_writes():
    rank = dist.get_rank()

    def first_token(x):
        x = x * (rank + 1)
        dist.all_reduce(x[:, 0], async_op=True).wait()
        return x

    def received_fill(x):
        fills = [torch.zeros(()), torch.zeros(())]
        if rank:
            dist.recv(fills[0], 0)
        else:
            dist.send(torch.tensor(2.0), 1)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return x + torch.where(future, fills[0], fills[1]).to(x.dtype) @ x

    xs = features((3, 1, 4))
    for dense in first_token, received_fill:
        expected = [dense(x.detach()[None])[0] for x in xs]
        assert_close(njt.vectorize(dense)(njt.nested_tensor(xs)).unbind(), expected)


@check
def all_gather_fills_only_buffers_that_fit():
    ranks = [njt.nested_tensor([[1, 2], [3]]), njt.nested_tensor([[4], [5, 6]])]
    x, buffers = ranks[dist.get_rank()], [torch.empty_like(each) for each in ranks]
    dist.all_gather(buffers, x)
    assert [each.tolist() for each in buffers] == [each.tolist() for each in ranks]
    with pytest.raises(RuntimeError, match="lengths of its rank"):
        dist.all_gather([torch.empty_like(x), torch.empty_like(x)], x)
    with pytest.raises(NotImplementedError, match="reduce_" if IS_OLD else "no rule"):
        dist.reduce(x, 0)


def sharded_and_alone(name, **options):
    import transformers

    sizes = {"vocab_size": 12, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    sizes |= {"pad_token_id": 0, "eos_token_id": None, "initializer_range": 0.3}
    kind = getattr(transformers, name)
    alone = kind(kind.config_class(**sizes | options))
    with tempfile.TemporaryDirectory() as folder:
        alone.config.save_pretrained(folder)
        torch.save(alone.state_dict(), Path(folder, "pytorch_model.bin"))
        plan = transformers.distributed.DistributedConfig(tp_size=2)
        model = kind.from_pretrained(folder, distributed_config=plan)
        alone = kind.from_pretrained(folder)
    assert any(isinstance(parameter, DTensor) for parameter in model.parameters())
    return model.train(), alone.train()


def padded(ids, side="right"):
    rows = nn.utils.rnn.pad_sequence(ids, True, 0, side)
    return {"input_ids": rows, "attention_mask": (rows != 0).long()}


def assert_trains_as_alone(model, alone):
    ids, close = random_ids((5, 2, 7)), {"rtol": 1e-4, "atol": 1e-4}
    batch, jagged = padded(ids), njt.nested_tensor(ids)
    real = batch["attention_mask"].bool()
    batch["labels"] = batch["input_ids"].masked_fill(~real, -100)
    for inputs in batch, {"input_ids": jagged, "labels": jagged}:
        expected = alone(**batch)
        with njt.strict():
            got = model(**inputs)
            with torch.no_grad():
                inferred = model(**inputs)
        for output in got, inferred:
            logits = output.logits[real] if inputs is batch else output.logits.values()
            assert_close([logits, output.loss], [expected.logits[real], expected.loss], **close)
        got.loss.backward()
        expected.loss.backward()
        assert_same_gradients(model, alone, **close)


@check
def the_tp_plan_of_transformers():
    model, alone = sharded_and_alone("LlamaForCausalLM")
    assert_trains_as_alone(njt.hf.unpad(model), alone)
    model.gradient_checkpointing_enable()
    assert_trains_as_alone(model, alone)
    prompts = padded(random_ids((5, 2)), "left") | {"max_new_tokens": 3, "do_sample": False}
    explanation = njt.hf.explain(model, **padded(random_ids((5, 2))))
    assert explanation.tokens == 7 and "sharded" in explanation.reason
    assert_close(model.eval().generate(**prompts), alone.eval().generate(**prompts))
    with pytest.raises(RuntimeError, match="same lengths"):
        model(njt.nested_tensor(random_ids((2, 3) if dist.get_rank() else (3, 2))))

    njt.hf.restore(model)
    batch = padded(random_ids((5, 2)))
    assert_close(model(**batch).logits, alone(**batch).logits)
    with pytest.raises(NotImplementedError, match=r"njt\.hf\.unpad for the tp_plan"):
        model.model.layers[0].mlp(njt.nested_tensor([torch.ones(n, 16) for n in (3, 2)]))


@check
def the_tp_plan_with_experts():
    shared = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4}
    for name, options in (
        ("MixtralForCausalLM", {"num_local_experts": 4}),
        ("Qwen3MoeForCausalLM", {"moe_intermediate_size": 8, "num_experts": 4}),
        ("Qwen2MoeForCausalLM", shared),
    ):
        model, alone = sharded_and_alone(name, num_experts_per_tok=2, **options)
        assert_trains_as_alone(njt.hf.unpad(model), alone)


@check
def pytorch_s_styles_in_an_unpadded_model():
    _, alone = sharded_and_alone("LlamaForCausalLM")
    model = njt.hf.unpad(copy.deepcopy(alone))
    model(**padded(random_ids((5, 2))))  # which proves the model for plain packed tensors
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    parallelize_module(model.model.layers[0], mesh(), plan)
    parallelize_module(model.lm_head, mesh(), ColwiseParallel(output_layouts=Replicate()))
    assert_trains_as_alone(model, alone)


@functools.cache
def accelerator():
    from accelerate import Accelerator

    return Accelerator(cpu=True)


@check
def accelerate_gathers_any_lengths():
    from accelerate import PartialState

    ranks = [[[1, 2, 3], []], [[4], [5, 6], [7]]]
    mine = {"ids": njt.nested_tensor(ranks[dist.get_rank()]), "rank": torch.tensor(dist.get_rank())}
    gather = accelerator().gather
    for backend in "gloo", "nccl":  # for any but gloo, it gathers into one flat buffer
        with mock.patch.dict(vars(PartialState()), backend=backend):
            gathered = gather(mine)
        assert gathered["ids"].tolist() == ranks[0] + ranks[1]
        assert gathered["rank"].tolist() == [0, 1]
    with pytest.raises((TypeError, RuntimeError), match="ragged dim"):
        accelerator().pad_across_processes(mine["ids"], dim=1)


SAMPLES = [{"ids": list(range(at, at + n)), "at": at} for at, n in enumerate((3, 1, 4, 0, 5, 2, 6))]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


@check
def accelerate_deals_out_batches_and_gathers_each_sample_once():
    from accelerate.data_loader import prepare_data_loader

    for data, dispatch in (Stream(), True), (SAMPLES, True), (SAMPLES, False):
        loader = DataLoader(data, 2, collate_fn=njt.data.collate)
        loader = prepare_data_loader(loader, put_on_device=True, dispatch_batches=dispatch)
        if IS_OLD and dispatch:  # which broadcasts each batch
            continue
        seen = []
        for batch in loader:
            assert batch["ids"].tolist() == [SAMPLES[at]["ids"] for at in batch["at"]]
            seen += accelerator().gather_for_metrics(batch["ids"]).tolist()
        assert seen == [sample["ids"] for sample in SAMPLES]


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
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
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
