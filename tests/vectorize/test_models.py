import copy
import gc
import io
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import njt
from njt.core.structure.grid import Grid
from tests.support import dense_models
from tests.support.alone import LENGTH_SETS, alone, assert_as_alone, gradients_of, together

LENGTHS = LENGTH_SETS[0]


def random_ids(lengths=LENGTHS):
    return [torch.randint(dense_models.VOCAB, (n,)) for n in lengths]


@pytest.mark.parametrize("build", dense_models.MODELS)
def test_a_dense_model_gives_what_each_sequence_gives_alone(build):
    torch.manual_seed(0)
    model = build()
    for lengths in LENGTH_SETS:
        assert_as_alone(model, random_ids(lengths), list(model.parameters()))
    with torch.inference_mode():
        assert_as_alone(model.eval(), random_ids())


@pytest.mark.parametrize(
    "build",
    [
        lambda: dense_models.StoredMask(fused=True),
        dense_models.Sinusoidal,
        dense_models.WindowAndSlopes,
    ],
)
def test_masks_take_linear_memory(build):
    with mock.patch.object(Grid, "__init__", side_effect=AssertionError("quadratic memory")):
        assert_as_alone(build(), random_ids())


def test_a_step_after_a_prompt_reads_each_sequence_s_cache():
    model = dense_models.RotaryWithCache()

    def prompt_then_one_token(ids):
        keys, values = (torch.zeros(8, 32, 4, 4) for _ in range(2))
        model.step(ids, 0, keys, values)
        return model.step(ids[:, -1:], ids.shape[1], keys, values)

    assert_as_alone(prompt_then_one_token, random_ids())


def test_time_first_layers():
    layer, rnn = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), nn.LSTM(4, 4)
    table = torch.randn(12, 1, 4)

    def forward(x):
        x = x.permute(1, 0, 2)
        mask = nn.Transformer.generate_square_subsequent_mask(x.size(0))
        y, (last, _) = rnn(layer(x + table[: x.size(0)], mask))
        return (y + last).transpose(0, 1)

    leaves = [*layer.parameters(), *rnn.parameters()]
    assert_as_alone(forward, [torch.randn(n, 4) for n in LENGTHS], leaves)


def third_party(name):
    if name == "x_transformers":
        import x_transformers as xt

        layers = xt.Decoder(dim=16, depth=1, heads=2, rotary_pos_emb=True)
        return xt.TransformerWrapper(num_tokens=50, max_seq_len=16, attn_layers=layers)
    from einops import rearrange

    def attend(x):
        q, k, v = rearrange(x, "b n (three h d) -> three (b h) n d", three=3, h=2)
        return rearrange((q @ k.mT).softmax(-1) @ v, "(b h) n d -> b n (h d)", h=2)

    layers = nn.Sequential(nn.Embedding(50, 12))
    layers.register_forward_hook(lambda module, inputs, x: attend(x))
    return layers


@pytest.mark.parametrize("name", ["x_transformers", "einops"])
def test_third_party_models(name):
    model = third_party(name)
    for lengths in LENGTH_SETS[::3]:
        assert_as_alone(model, random_ids(lengths), list(model.parameters()))


def test_a_sparse_matrix_multiplies_flattened_tokens():
    values = torch.randn(3, requires_grad=True)

    def forward(x):
        matrix = torch.sparse_coo_tensor(
            [[0, 1, 4], [3, 0, 2]], values, (5, 4), check_invariants=True
        )
        return torch.sparse.mm(matrix, x.reshape(-1, 4).t()).t().reshape(*x.shape[:2], 5)

    sequences = [torch.randn(n, 4, requires_grad=True) for n in LENGTHS]
    assert_as_alone(forward, sequences, [values, *sequences])


def unsqueezed(rows, is_dropped):
    return (rows * rows.sum(-1).unsqueeze(-1)).unsqueeze(-1).squeeze(-1)


def filled_in_place(rows, is_dropped):
    rows.masked_fill_(is_dropped.unsqueeze(-1), 0.0)
    return rows


@pytest.mark.parametrize("expert", [unsqueezed, filled_in_place])
def test_routed_rows_keep_their_origins(expert):
    def forward(x, way_back=torch.argsort):
        tokens = x.flatten(0, 1)
        choice, order = (tokens[:, 0] > 0).long().sort(stable=True)
        return expert(tokens[order], choice == 0)[way_back(order)].view(x.shape)

    torch.manual_seed(0)
    sequences = [torch.randn(n, 4, requires_grad=True) for n in LENGTHS]
    assert_as_alone(forward, sequences, sequences)
    with pytest.raises(RuntimeError):
        together(lambda x: forward(x, way_back=lambda order: order), sequences)


# Training


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("has_one_inside", [False, True])
def test_a_checkpoint_may_lie_around_the_call(has_one_inside, split):
    layer, table = nn.Linear(4, 4), torch.randn(12, 4, requires_grad=True)

    def block(x, scale, places):
        return layer(x * scale * places).sin() * (2 if split and x.shape[1] > 4 else 1)

    def forward(x, scale):
        given = x / x.shape[1], scale[:, None].cos(), table[: x.shape[1]].cos()
        return checkpoint(block, *given, use_reentrant=False) if has_one_inside else block(*given)

    def whole(x):
        y = njt.vectorize(forward, split=split, batched="scale")(x.cos(), x.sum(1))
        return y * x.amax(1, keepdim=True)

    sequences = [torch.randn(n, 4, requires_grad=True) for n in LENGTHS]
    leaves = [*sequences, table, *layer.parameters()]
    outputs = checkpoint(whole, njt.as_nested_tensor(sequences), use_reentrant=False).unbind()
    assert_close([*outputs, *gradients_of(outputs, leaves)], alone(whole, sequences, leaves))


def test_a_checkpoint_may_lie_around_an_inner_call_that_splits():
    inner = njt.vectorize(lambda x: x.sin() * (2 if x.shape[1] > 4 else 1), split=True)
    sequences = [torch.randn(n, 4, requires_grad=True) for n in LENGTHS]
    assert_as_alone(lambda x: checkpoint(inner, x, use_reentrant=False), sequences, sequences)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_again_in_the_scope(reentrant):
    table, layer = torch.randn(12, 4, requires_grad=True), nn.Linear(4, 4)

    def block(x, places):
        T = x.shape[1]
        q = (layer(x) * places + table[:T] / T)[:, None]
        return F.scaled_dot_product_attention(q, q, q, torch.ones(T, T).tril().bool())[:, 0]

    def forward(x):
        return checkpoint(block, x.sin(), table[: x.shape[1]].cos(), use_reentrant=reentrant)

    sequences = [torch.randn(n, 4, requires_grad=True) for n in LENGTHS]
    leaves, found = [table, *layer.parameters(), *sequences], []
    batched = njt.vectorize(forward)(njt.as_nested_tensor(sequences)).unbind()
    for outputs in batched, [forward(sequence[None])[0] for sequence in sequences]:
        sum(y.square().sum() for y in outputs).backward()
        found.append([leaf.grad.clone() for leaf in leaves])
        for leaf in leaves:
            leaf.grad = None
    assert_close(*found, rtol=1e-4, atol=1e-4)


def test_a_loss_inside_is_the_mean_over_all_tokens():
    model, ids = dense_models.StoredMask(), random_ids()

    def loss_of(ids):
        logits = model(ids[:, :-1])
        return F.cross_entropy(logits.view(-1, logits.size(-1)), ids[:, 1:].reshape(-1))

    wanted = sum(loss_of(s[None]) * (len(s) - 1) for s in ids) / (sum(LENGTHS) - len(ids))
    assert_close(njt.vectorize(loss_of)(njt.nested_tensor(ids)), wanted)


def test_autocast_gives_the_dense_dtypes():
    model, ids = dense_models.StoredMask(fused=True), random_ids()
    with torch.autocast("cpu"):
        assert_close(together(model, ids), alone(model, ids), rtol=0, atol=2**-5)


def test_threads_have_scopes_of_their_own():
    model = dense_models.Sinusoidal()
    batches = [random_ids(lengths) for lengths in LENGTH_SETS * 3]
    with ThreadPoolExecutor(4) as threads:
        got = list(threads.map(lambda ids: together(model, ids), batches))
    assert_close(got, [alone(model, ids) for ids in batches], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("split", [False, True])
def test_calls_nest(split):
    inner = njt.vectorize(lambda x: x.sum(1) / x.shape[1], split=split)
    assert_as_alone(
        lambda x: x * inner(x[:, 1:])[:, None] * x.shape[1], [torch.randn(n) for n in LENGTHS]
    )


def test_njt_s_own_functions_work_inside():
    x = njt.nested_tensor([torch.ones(n) for n in LENGTHS])
    got = njt.vectorize(lambda x: njt.to_padded_tensor(x * x.shape[1], 0.0)[:, 0])(x)
    assert got.tolist() == list(LENGTHS)


def test_ddp_gives_the_gradients_of_one_process(tmp_path):
    from torch import distributed as dist

    model, ids = dense_models.StoredMask(), random_ids()
    wanted = torch.autograd.grad(sum(model(s[None]).sum() for s in ids), list(model.parameters()))
    with mock.patch.dict(
        "os.environ", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
    ):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(njt.vectorize(model))(
            njt.nested_tensor(ids)
        ).sum().backward()
    finally:
        dist.destroy_process_group()
    assert_close([p.grad for p in model.parameters()], list(wanted), rtol=1e-4, atol=1e-4)


# The module


def test_the_module_shares_all_state_and_leaves_the_original_alone():
    model = dense_models.StoredMask()
    vectorized, ids = njt.vectorize(model), random_ids()
    assert isinstance(vectorized, dense_models.StoredMask) and vectorized.block == model.block
    assert list(vectorized.state_dict()) == list(model.state_dict())
    assert not vectorized.double().eval().training and not model.training
    assert_close(vectorized(ids[0][None]), model(ids[0][None]))
    assert_close(vectorized.forward(njt.nested_tensor(ids))[1], model(ids[1][None])[0])
    with pytest.raises(Exception, match="not a number"):
        model(njt.nested_tensor(ids))


@pytest.mark.parametrize("how", ["deepcopy", "save", "replicate"])
def test_a_copy_is_vectorized_and_has_its_own_weights(how):
    model, ids = njt.vectorize(dense_models.StoredMask()), random_ids()
    wanted = model(ids[0][None])[0]
    if how == "save":
        torch.save(model, file := io.BytesIO())
        copied = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        copied = copy.deepcopy(model) if how == "deepcopy" else model._replicate_for_data_parallel()
    model.head = nn.Identity()
    assert_close(copied(njt.nested_tensor(ids))[0], wanted)


def test_nothing_waits_for_the_cycle_collector():
    model, seen = njt.vectorize(dense_models.WindowAndSlopes()), []
    model.qkv.register_forward_hook(lambda *call: seen.append(weakref.ref(call[2]._data)))
    gc.disable()
    try:
        model(njt.nested_tensor(random_ids())).sum().backward()
        seen.append(weakref.ref(model.qkv.weight))
        del model
        assert [reference() for reference in seen] == [None] * 3
    finally:
        gc.enable()


class Caching(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit, self.table = limit, torch.arange(limit).float()

    def forward(self, x):
        if x.shape[1] > self.limit:
            self.limit, self.table = x.shape[1], torch.arange(x.shape[1]).float()
        return x + self.table[: x.shape[1]]


def test_a_value_that_a_module_keeps_never_serves_another_batch():
    first, second = ([torch.randn(n) for n in lengths] for lengths in ((5, 9, 4), (3, 8, 2)))
    warm, cold = Caching(16), Caching(1)
    for sequences in first, second:
        assert_as_alone(warm, sequences)
    assert_close(together(cold, first), alone(Caching(1), first))
    with pytest.raises(RuntimeError, match="another call"):
        together(cold, second)
    with pytest.raises(RuntimeError, match="for sequence 1"):
        together(Caching(6), first)
