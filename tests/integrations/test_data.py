import collections
import dataclasses
import functools
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

import njt
from njt.data import TokenBatchSampler, collate

Pair = collections.namedtuple("Pair", "tokens label")


@dataclasses.dataclass(frozen=True)
class Clip:
    frames: torch.Tensor
    name: str


@dataclasses.dataclass
class Review:
    ids: list
    stars: float
    scale: dataclasses.InitVar[int]
    count: int = dataclasses.field(init=False)

    def __post_init__(self, scale):
        self.stars /= scale
        self.count, self.first = len(self.ids), self.ids[0]

    @functools.cached_property
    def doubled(self):
        return self.stars * 2


@dataclasses.dataclass(slots=True)
class Slotted:
    clip: Clip


def assert_batch(batch, sequences):
    assert isinstance(batch, njt.JaggedTensor)
    assert_close(list(batch.unbind()), list(sequences), rtol=0, atol=0)


def test_integrations_are_reachable_but_not_imported_with_njt():
    code = """
import sys, njt
assert not {"njt.data", "njt.distributed", "njt.hf"} & set(sys.modules)
njt.data.collate, njt.distributed.all_gather, njt.hf.unpad, njt.from_arrow
assert not {"transformers", "pyarrow"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(njt.__file__).parents[1])


@pytest.mark.parametrize("lengths", [(3, 0, 2), (0, 4), (2, 2), (1,)])
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda t: t, id="tensor"),
        pytest.param(torch.Tensor.numpy, id="array"),
        pytest.param(lambda t: t.flip(0).numpy()[::-1], id="reversed array"),
        pytest.param(torch.Tensor.tolist, id="list"),
        pytest.param(list, id="list of tensors"),
    ],
)
def test_sequences_become_jagged_whatever_their_lengths(lengths, convert):
    sequences = [torch.arange(2 * n).view(n, 2) + n for n in lengths]
    assert_batch(collate([convert(sequence) for sequence in sequences]), sequences)


def ragged_dims(x):
    return [dim for dim, size in enumerate(x.shape) if not isinstance(size, int)]


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
@pytest.mark.parametrize(
    ("shapes", "dims"),
    [([(3, 2, 4), (3, 5, 1)], [2, 3]), ([(2, 3), (2, 0), (2, 5)], [2]), ([(2, 3), (4, 3)], [1])],
    ids=["images", "edges", "rows"],
)
def test_the_dims_that_differ_or_are_named_are_ragged(convert, shapes, dims):
    parts = [torch.randint(9, shape) for shape in shapes]
    for chosen, options in ((parts, {}), (parts[:1] * 2, {"jagged_dims": {"x": dims}})):
        batch = collate([{"x": convert(part)} for part in chosen], **options)["x"]
        assert ragged_dims(batch) == dims
        assert_batch(batch, chosen)


def test_a_graph_without_edges_takes_the_form_of_the_others():
    edges, none = torch.tensor([[0, 1, 2], [1, 2, 0]]), torch.empty(2, 0, dtype=torch.int64)
    batch = collate([torch.tensor([]), edges, torch.empty(2, 0)], jagged_dims=2)
    assert_batch(batch, [none, edges, none])
    assert_batch(collate([[[], []]], jagged_dims=2), [none])


@pytest.mark.parametrize(
    "convert",
    [
        lambda doc: doc,
        lambda doc: [torch.tensor(part, dtype=torch.int64) for part in doc],
        lambda doc: njt.nested_tensor(doc, dtype=torch.int64),
    ],
)
def test_documents_get_two_levels(convert):
    for docs, dims in (([[[], [1, 2]], [], [[3]]], None), ([[[1, 2]]], (1, 2)), ([[]], (1, 2))):
        batch = pickle.loads(pickle.dumps(collate([*map(convert, docs)], jagged_dims=dims)))
        assert isinstance(batch, njt.TwoLevelTensor)
        assert (batch.tolist(), batch.dtype) == (docs, torch.int64)
    assert collate([[[], ["a"]], []]) == [[[], ["a"]], []]


def test_records_are_joined_field_by_field():
    tokens = [torch.tensor([1, 2, 3]), torch.tensor([4])]
    frames = [torch.ones(2, 5), torch.zeros(0, 5)]
    samples = [
        {"pair": Pair(t.tolist(), n), "clip": Clip(f, "a"), "rest": (np.float32(n), ["x"] * n)}
        for n, (t, f) in enumerate(zip(tokens, frames))
    ]
    batch = collate(samples)
    assert_batch(batch["pair"].tokens, tokens)
    assert_close(batch["pair"].label, torch.tensor([0, 1]))
    assert_batch(batch["clip"].frames, frames)
    assert batch["clip"].name == ["a", "a"]
    assert_close(batch["rest"][0], torch.tensor([0.0, 1.0]))
    assert batch["rest"][1] == [[], ["x"]]


def test_a_dataclass_is_not_initialised_again():
    samples = [Review([7, 8, 9], 5.0, 10), Review([4], 2.5, 10)]
    assert samples[0].doubled == 1
    for batch in (collate(samples), pickle.loads(pickle.dumps(collate(samples)))):
        assert isinstance(batch, Review) and list(vars(batch)) == list(vars(samples[1]))
        assert batch.ids.tolist() == [[7, 8, 9], [4]]
        assert (batch.stars.tolist(), batch.doubled.tolist()) == ([0.5, 0.25], [1, 0.5])
        assert (batch.count.tolist(), batch.first.tolist()) == ([3, 1], [7, 4])


@pytest.mark.parametrize("dtype", ["int64", "Int64", "int64[pyarrow]", "object", "category"])
def test_a_pandas_series_is_a_sequence(dtype):
    table = pd.DataFrame({"user": [1, 0, 1, 1], "item": pd.Series([5, 6, 7, 8], dtype=dtype)})
    histories = [items for _, items in table.groupby("user")["item"]] + [table["item"][:0]]
    batch = collate([{"items": items} for items in histories])["items"]
    assert (batch.tolist(), batch.dtype) == ([[6], [5, 7, 8], []], torch.int64)


def test_a_pandas_row_is_a_record_and_a_column_is_samples():
    table = pd.DataFrame({"ids": [[1, 2], [3]], "label": [0, 1], "name": ["a", "b"]}, [7, 5])
    batch = collate([table.iloc[1], table.iloc[0]])
    assert (batch["ids"].tolist(), batch["label"].tolist()) == ([[3], [1, 2]], [1, 0])
    assert batch["name"] == ["b", "a"]
    assert collate(table["ids"]).tolist() == [[1, 2], [3]]


def test_named_fields_are_stacked_and_cast():
    samples = [({"box": [1, 2], "scores": []}, torch.full((3,), n), 0.1) for n in range(2)]
    dtypes = {"0.scores": torch.float16, 2: torch.float32}
    record, vectors, numbers = collate(samples, dense=["0.box", 1], dtypes=dtypes)
    assert_close(record["box"], torch.tensor([[1, 2], [1, 2]]))
    assert_batch(record["scores"], [torch.empty(0, dtype=torch.float16)] * 2)
    assert_close(vectors, torch.tensor([[0, 0, 0], [1, 1, 1]]))
    assert_close(numbers, torch.tensor([0.1, 0.1]))


def test_an_empty_sequence_does_not_decide_the_dtype():
    ids, nothing = torch.tensor([7]), torch.empty(0, dtype=torch.int64)
    assert_batch(collate([torch.tensor([]), ids]), [nothing, ids])
    assert_batch(collate([[], []]), [nothing, nothing])


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "no samples"),
        ([{"a": [1]}, {"b": [1]}], {}, "sample 1 has .*'b'"),
        ([{"a": [1]}, {"a": None}], {}, "field 'a', sample 0 is a sequence but sample 1 is not"),
        ([torch.ones(2, 3), torch.ones(2, 4)], {"dense": ""}, r"elements of shape \[4\]"),
        ([torch.ones(2, 3), torch.ones(2, 4)], {"jagged_dims": 1}, r"sequence 1 has \[2, 4\]"),
        ([torch.ones(1, 2, 3), torch.ones(2, 3, 4)], {}, "^njt.data.collate: the seq.* two dims"),
        ([{"a": [1]}], {"jagged_dims": {"a": 2}}, "field 'a', jagged_dim counts the batch dim"),
        ([{"a": [1]}], {"jagged_dims": {"b": 1}}, "no field 'b'"),
        ([{"a": 1}], {"jagged_dims": {"a": 1}}, "field 'a', .*not a sequence"),
        ([torch.ones(2), torch.ones(2).long()], {}, "sample 1 has torch.int64"),
        ([{"a": [1]}, {"a": [1, 2]}], {"dense": ["a"]}, "field 'a', .*sample 1 has length 2"),
        ([pd.Series([1]), pd.Series([None], dtype="Int64")], {}, "sample 1 has a missing value"),
        ([{"a": [1]}], {"dense": ["b"]}, "no field 'b'"),
    ],
)
def test_samples_that_do_not_fit_together_are_named(samples, options, message):
    with pytest.raises(ValueError, match=message):
        collate(samples, **options)


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*pin_memory")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_deliver_the_batches(start_method):
    lengths = [3, 0, 2, 2, 5, 0]
    samples = [{"x": torch.arange(n) + n, "box": [n, n]} for n in lengths]
    sampler = TokenBatchSampler(lengths, 5, max_sequences=2, seed=1)
    loader = DataLoader(
        samples,
        batch_sampler=sampler,
        collate_fn=functools.partial(collate, dense=["box"]),
        num_workers=1,
        multiprocessing_context=start_method,
        pin_memory=True,
        timeout=120,
    )
    for batch, indices in zip(loader, sampler, strict=True):
        assert_batch(batch["x"], [samples[i]["x"] for i in indices])
        assert batch["box"].tolist() == [samples[i]["box"] for i in indices]
        assert batch["x"].is_pinned() == torch.cuda.is_available()


@pytest.mark.parametrize(
    ("sample", "field"),
    [
        (lambda x: {"x": x}, lambda batch: batch["x"]),
        (lambda x: Clip(x, "a"), lambda batch: batch.frames),
        (lambda x: (Slotted(Clip(x, "a")),), lambda batch: batch[0].clip.frames),
    ],
)
def test_the_loader_pins_the_values(sample, field):
    class PinByCopying(TorchDispatchMode):
        """Stands in for an accelerator."""

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is not torch.ops.aten._pin_memory.default:
                return op(*args, **(kwargs or {}))
            self.pinned = args[0].clone()
            return self.pinned

    sequences = [torch.ones(2), torch.zeros(3)]
    batch = pickle.loads(pickle.dumps(collate([*map(sample, sequences)])))  # as from a worker
    with PinByCopying() as mode:
        pinned = pin_memory(batch)
    assert_batch(field(pinned), sequences)
    assert field(pinned).values().data_ptr() == mode.pinned.data_ptr()


def skewed_lengths(count):
    noise = torch.randn(count, generator=torch.Generator().manual_seed(count))
    return (20 * noise.exp()).long().clamp(max=128).tolist()


def all_ranks(lengths, max_tokens, world_size, **options):
    return [
        list(TokenBatchSampler(lengths, max_tokens, rank=rank, world_size=world_size, **options))
        for rank in range(world_size)
    ]


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
@pytest.mark.parametrize("max_sequences", [None, 5])
def test_ranks_share_each_sequence_once_in_equally_many_steps(world_size, max_sequences):
    for count in (0, 8, 41, 42, 43, 300):
        lengths = skewed_lengths(count)
        ranks = all_ranks(lengths, 256, world_size, max_sequences=max_sequences)
        batches = [batch for rank in ranks for batch in rank]
        assert len({len(rank) for rank in ranks}) == 1
        assert sorted(index for batch in batches for index in batch) == list(range(count))
        assert all(0 < len(batch) <= (max_sequences or count) for batch in batches)
        assert all(sum(lengths[i] for i in batch) <= 256 for batch in batches)


def test_batches_are_nearly_full_and_even_across_ranks():
    lengths = skewed_lengths(4000)
    ranks = all_ranks(lengths, 1024, 4)
    tokens = torch.tensor([[sum(lengths[i] for i in batch) for batch in rank] for rank in ranks])
    assert tokens[:, :-1].min() > 1024 - 128
    assert (tokens.amax(0) - tokens.amin(0))[:-1].max() <= 8
    assert tokens.sum(1).max() < 1.01 * tokens.sum(1).min()


def test_the_order_depends_on_the_seed_and_epoch_alone():
    def order(seed, epoch):
        sampler = TokenBatchSampler(np.array(skewed_lengths(50)), 200, seed=seed)
        list(sampler)
        sampler.set_epoch(epoch)
        assert len(sampler) == len(list(sampler))
        return str(list(sampler))

    state = torch.get_rng_state()
    assert order(0, 1) == order(0, 1)
    assert len({order(0, 0), order(0, 1), order(1, 0)}) == 3
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore:.*repeats", "ignore:.*over max_tokens")
@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        (skewed_lengths(300), {}),
        (skewed_lengths(300), {"max_sequences": 5}),
        ([0, 50, 64, 78, 200] * 12, {"too_long": "alone"}),
        ([43, 43, 42, 64, 64] * 2, {}),  # which few orders pack as tightly as the best
    ],
)
def test_every_epoch_has_as_many_steps_as_the_first(lengths, options, world_size):
    for seed in range(6):
        options = options | {"seed": seed, "world_size": world_size}
        sampler = TokenBatchSampler(lengths, 128, shard=False, **options)
        count = len(sampler)
        for epoch in range(1, 6):
            sampler.set_epoch(epoch)
            batches = list(sampler)
            assert len(batches) == len(sampler) == count
            assert sorted(i for batch in batches for i in batch) == list(range(len(lengths)))
            assert all(0 < len(batch) <= options.get("max_sequences", 128) for batch in batches)
            assert all(sum(lengths[i] for i in b) <= 128 for b in batches if len(b) > 1)
        resumed = TokenBatchSampler(lengths, 128, rank=world_size - 1, **options)
        resumed.set_epoch(5)
        assert list(resumed) == batches[world_size - 1 :: world_size]


@pytest.mark.parametrize("kind", [torch.tensor, lambda n: torch.tensor([n]), np.int64, float])
def test_a_seed_or_an_epoch_counts_by_its_value(kind):
    samplers = [TokenBatchSampler(skewed_lengths(50), 200, seed=seed) for seed in (7, kind(7))]
    samplers[0].set_epoch(2)
    samplers[1].set_epoch(kind(2))
    assert list(samplers[0]) == list(samplers[1])


@pytest.mark.parametrize("value", ["7", None, float("nan"), torch.tensor([1, 2])])
def test_any_other_seed_or_epoch_is_refused(value):
    with pytest.raises(TypeError, match="seed must be a number"):
        TokenBatchSampler([1], 4, seed=value)
    sampler = TokenBatchSampler([1], 4)
    with pytest.raises(TypeError, match="epoch must be a number"):
        sampler.set_epoch(value)
    assert sampler.epoch == 0


def test_without_shuffling_the_order_is_kept():
    assert list(TokenBatchSampler([2, 3, 0, 4, 1, 5], 5, shuffle=False)) == [[0, 1, 2], [3, 4], [5]]


def test_a_sequence_over_the_budget_is_reported():
    lengths = [2, 9, 0, 3]
    with pytest.raises(ValueError, match="sequence 1 with length 9"):
        TokenBatchSampler(lengths, 5)
    for too_long, batches in (("alone", [[0], [1], [2, 3]]), ("skip", [[0, 2, 3]])):
        with pytest.warns(UserWarning, match="sequence 1 with length 9"):
            sampler = TokenBatchSampler(lengths, 5, shuffle=False, too_long=too_long)
        assert (list(sampler), sampler.over_budget) == (batches, [1])


def test_too_few_sequences_are_repeated_with_a_warning():
    with pytest.warns(UserWarning, match="repeats 1 of them"):
        ranks = all_ranks([4, 4, 4], 5, 2, shuffle=False)
    assert [len(rank) for rank in ranks] == [2, 2]
    assert sorted(batch for rank in ranks for batch in rank) == [[0], [0], [1], [2]]


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([1, -1], {}, r"lengths\[1\] is -1"),
        ([1.5], {}, "must be integers"),
        ([1], {"max_sequences": 0}, "max_sequences must be at least 1"),
        ([1], {"world_size": 2}, "rank must be from 0 to 1, got None"),
        ([1], {"rank": 1}, "rank must be from 0 to 0, got 1"),
        ([1], {"too_long": "drop"}, "too_long must be"),
    ],
)
def test_bad_sampler_arguments_are_refused(lengths, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TokenBatchSampler(lengths, 4, **options)


@pytest.mark.parametrize("shard", [True, False])
def test_the_sampler_reads_the_ranks_when_it_is_iterated(shard):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    lengths = [3, 9, 1, 4, 7, 2, 8, 5, 6]
    early = TokenBatchSampler(lengths, 12, shard=shard)
    fixed = TokenBatchSampler(lengths, 12, world_size=1)
    alone = list(early)
    want = list(TokenBatchSampler(lengths, 12, rank=1, world_size=3, shard=shard))
    torch.distributed.init_process_group("fake", rank=1, world_size=3, store=FakeStore())
    try:
        assert (len(early), list(early), early.world_size) == (len(want), want, 3)
        assert list(fixed) == alone
    finally:
        torch.distributed.destroy_process_group()
    assert list(pickle.loads(pickle.dumps(early))) == want
