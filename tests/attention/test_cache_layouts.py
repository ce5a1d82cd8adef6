"""A step of decoding costs what its real keys do, however the pool or the cache is laid out."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import njt
from njt._torch.versions import TORCH_VERSION
from tests.attention import dense
from tests.attention.test_cuda_routes import pretend
from tests.attention.test_varlen import OpLog, backend  # noqa: F401
from tests.kernels.test_attention_ops import allocations

HEADS, SIZE = 2, 8
# The order of the dims in memory: page or sequence, row, head, feature, keys or values, layer.
IN_PLACE = [
    "KLPRHD",
    "KLPHRD",
    "LPKRHD",
    "LPKHRD",
    "LPRKHD",
    "PLKHRD",
    "PRLKHD",
    "KLHPRD",
    "KLPHDR",
]
ROWS_FIRST = "KLRPHD"
TABLE = torch.tensor([[3, 1], [3, 0], [-1, 99], [2, -1]])


def stored(order, pages, rows, dtype=torch.float64):
    """The keys and values of one layer as (pages, rows, H, D), which hold NaN."""
    sizes = {"P": pages, "R": rows, "H": HEADS, "D": SIZE, "K": 2, "L": 2}
    memory = torch.full([sizes[dim] for dim in order], torch.nan, dtype=dtype)
    return memory.permute([order.index(dim) for dim in "LKPRHD"])[1].unbind()


class Step:
    """One query for each sequence, with only the real keys filled in."""

    def __init__(self, k, v, places):
        self.k, self.v, self.places = k, v, places
        self.q = torch.randn(len(places), 2 * HEADS, 1, SIZE, dtype=k.dtype)
        for place in places:
            k[place], v[place] = torch.randn_like(k[place]), torch.randn_like(v[place])

    def check(self, dtype=None, leaves=(), **options):
        dtype, got = dtype or self.q.dtype, self(**options)
        own = (
            [x[place].transpose(0, 1).to(dtype) for x in (self.k, self.v)] for place in self.places
        )
        want = [dense.varlen(q.to(dtype), k, v, 0)[0] for q, (k, v) in zip(self.q, own)]
        assert got.dtype is dtype
        dense.assert_matches(got.unbind(), want, leaves, dtype)

    def allocated(self):
        return sum(allocations(self))


class Paged(Step):
    def __init__(self, k, v):
        size = k.shape[1]
        self.lengths = [size + 2, 2 * size, 0, 1]
        rows = map(torch.arange, self.lengths)
        super().__init__(k, v, [(t[r // size], r % size) for t, r in zip(TABLE, rows)])

    @classmethod
    def of(cls, order, room, dtype=torch.float64):
        return cls(*stored(order, room, 4, dtype))

    def __call__(self, attend=njt.varlen_attention):
        lengths = torch.tensor(self.lengths)
        return attend(self.q, self.k, self.v, page_table=TABLE, key_lengths=lengths)


class Cached(Step):
    lengths = (3, 4, 1)

    @classmethod
    def of(cls, order, room, dtype=torch.float64):
        places = [(b, slice(n)) for b, n in enumerate(cls.lengths)]
        return cls(*stored(order, len(places), room, dtype), places)

    def __call__(self, attend=njt.varlen_attention):
        k, v = (njt.narrow(x.transpose(1, 2), 2, 0, self.lengths) for x in (self.k, self.v))
        return attend(self.q, k, v)


def assert_room_is_free(make, dtype=None):
    small, large = make(4), make(400)
    large.check(dtype)
    small()
    assert large.allocated() <= small.allocated()


CASES = [(Paged, order) for order in [*IN_PLACE, ROWS_FIRST]]
CASES += [(Cached, order) for order in IN_PLACE]
each_layout = pytest.mark.parametrize(("kind", "order"), CASES)


@each_layout
@pytest.mark.parametrize("autocast", [False, True])
def test_room_costs_nothing(backend, kind, order, autocast):  # noqa: F811
    with torch.autocast("cpu", enabled=autocast):
        dtype = torch.bfloat16 if autocast else None
        assert_room_is_free(lambda room: kind.of(order, room, torch.float32), dtype)


@each_layout
@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_room_costs_nothing_on_the_cuda_routes(monkeypatch, kind, order, kernel):
    monkeypatch.setenv("NJT_TRITON", "0")
    with pretend(monkeypatch) as machine, machine.only(kernel):
        assert_room_is_free(lambda room: kind.of(order, room, torch.float16))


@pytest.mark.skipif(TORCH_VERSION < (2, 13), reason="flash takes no block_table")
@pytest.mark.parametrize("order", ["KLPHRD", "PLKRHD"])
def test_flash_reads_pages_that_lie_apart(monkeypatch, order):
    monkeypatch.setenv("NJT_TRITON", "0")
    step = Paged(*stored(order, 5, 256, torch.float16))
    step.q, step.places = step.q[:2], step.places[:2]
    pages = {"page_table": TABLE[:2], "key_lengths": step.lengths[:2]}
    with pretend(monkeypatch) as machine, machine.only("flash"):
        step.check(attend=lambda *qkv, **_: njt.varlen_attention(*qkv, **pages))
    assert "flash_forward_from_pages" in machine.log.calls


@pytest.mark.parametrize("kind", [Paged, Cached])
@pytest.mark.parametrize("order", IN_PLACE)
@pytest.mark.parametrize("around", [contextlib.nullcontext, torch.inference_mode, "autocast"])
def test_keys_that_need_no_cast_are_read_in_place(kind, order, around):
    with torch.autocast("cpu") if around == "autocast" else around():
        step = kind.of(order, 6, torch.bfloat16)
        with OpLog() as log:
            step()
    ((_, k, v, *_),) = log.arguments_of(torch.ops.njt.attention)
    assert (k.data_ptr(), v.data_ptr()) == (step.k.data_ptr(), step.v.data_ptr())


def test_keys_and_values_may_be_laid_out_differently():
    assert_room_is_free(lambda n: Paged(stored("KLPHRD", n, 4)[0], stored("KLPRHD", n, 4)[1]))


@pytest.mark.parametrize("kind", [Paged, Cached])
def test_a_gradient_of_the_queries_alone_costs_no_room(kind):
    def allocated(room):
        step = kind.of("KLPHRD", room)
        step.check(leaves=[step.q.requires_grad_()])
        return sum(allocations(lambda: step().sum().backward()))

    assert allocated(400) <= allocated(4)


@pytest.mark.parametrize("order", ["KLPHRD", "LPKRHD", ROWS_FIRST])
def test_pools_of_any_layout_get_gradients(order):
    step = Paged.of(order, 5)
    step.k, step.v = (x.detach().requires_grad_() for x in (step.k, step.v))
    step.check(leaves=[step.k, step.v])


def test_a_heads_first_pool_compiles():
    compiled = torch.compile(njt.varlen_attention, backend="aot_eager", fullgraph=True)
    Paged.of("KLPHRD", 5).check(attend=compiled)


@pytest.mark.parametrize(
    "parts",
    [
        lambda x: (x, x[:, :1]),  # fewer heads of values than of keys
        lambda x: (x.unflatten(1, (2, 2)).transpose(1, 2),) * 2,  # heads that do not merge
    ],
)
def test_heads_that_need_a_copy_cost_no_room(parts):
    def allocated(room):
        cache = torch.randn(2, 4, room, SIZE, dtype=torch.float64)
        k, v = parts(njt.narrow(cache, 2, 0, [3, 2]))
        q = torch.randn(*k.shape[:-2], 1, SIZE, dtype=torch.float64)
        want = map(F.scaled_dot_product_attention, q, k.unbind(), v.unbind())
        dense.assert_matches(njt.varlen_attention(q, k, v).unbind(), [*want])
        return sum(allocations(lambda: njt.varlen_attention(q, k, v)))

    assert allocated(400) <= allocated(4)


def test_one_head_with_different_starts_costs_no_room():
    def allocated(room):
        cache, q = torch.randn(2, room, 2, SIZE).double(), torch.randn(2, 1, SIZE).double()
        k, v = (njt.narrow(cache[:, :, i], 1, i, [3, 2]) for i in range(2))
        want = map(F.scaled_dot_product_attention, q, k.unbind(), v.unbind())
        dense.assert_matches(njt.varlen_attention(q, k, v).unbind(), [*want])
        return sum(allocations(lambda: njt.varlen_attention(q, k, v)))

    assert allocated(400) <= allocated(4)
