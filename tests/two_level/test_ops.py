"""Ops on two levels give what the dense op gives on each inner sequence alone, or raise."""

import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import njt
from tests.support import assert_same, assert_sequences
from tests.two_level.documents import (
    FULL,
    STORAGES,
    WITH_EMPTY,
    assert_documents,
    batch_of,
    documents,
    leaves_of,
    on_each_sequence,
)

LINEAR, NORM, TABLE = (
    nn.Linear(4, 6).double(),
    nn.LayerNorm(4).double(),
    nn.Embedding(2, 3).double(),
)
PARAMETERS = [*LINEAR.parameters(), *NORM.parameters(), *TABLE.parameters()]


def attention(x):
    heads = x.view(*x.shape[:3], 2, 2).transpose(2, 3)
    out = F.scaled_dot_product_attention(heads, heads.sin(), heads, is_causal=True)
    return out.permute(0, 1, 3, 2, 4).reshape(x.shape)


def assigned(x):
    y = x.clone()
    y[:, :, 1:, 0] = 0
    y[..., 1] = x[..., 2] * 2
    y[:, :, :, 2:] += NORM.weight[:2]
    y[y > 1] = 1
    return y


def first_assigned(x):
    y = x.clone()
    y[:, :, 0] = x.sum(2)
    return y


CALLS = {
    "pointwise": lambda x: 2 - F.gelu(x) * torch.sin(x) / (1 + x**2) + 2.0 * -x,
    "dense first": lambda x: NORM.weight * x + torch.maximum(NORM.bias, x) - torch.max(x, x * 2),
    "NumPy first": lambda x: np.float64(2) * x,
    "masks": lambda x: torch.where((x > 0) & ~(x > 1), x, 0.5).masked_fill(x < -1, 3),
    "keywords": lambda x: torch.add(input=x, other=x.sum(axis=2, keepdims=True), alpha=2),
    "in place": lambda x: F.relu(x.clone().mul_(x).sub_(1), inplace=True),
    "casts": lambda x: torch.ones_like(x) + (x * 9).long().type_as(x) + x.to(x).contiguous(),
    "embedding": lambda x: TABLE((x > 0).long()) + TABLE.weight[(x > 1).long(), ...],
    "linear": lambda x: LINEAR(x) + x @ LINEAR.weight.T,
    "norms": lambda x: NORM(x) + F.rms_norm(x, [4]) + F.normalize(x, dim=-1),
    "softmax": lambda x: x.softmax(2) + F.log_softmax(x, dim=-2) + nn.Softmax(3)(x),
    "sum": lambda x: x.sum(2) + x.sum((2, 3))[..., None] + x.count_nonzero(2),
    "sum of features": lambda x: x.sum(-1) + torch.linalg.vector_norm(x, 1, 3),
    "scans": lambda x: x.cumsum(2).flip(2, 3).roll(1, 3) + x.sort(2).values + x.argsort(),
    "attention": attention,
    "scores": lambda x: (x @ x.mT).tril().softmax(-1) @ x,
    "join": lambda x: torch.cat([x, torch.stack(x.chunk(2, -1), 3).flatten(3)], 2),
    "unbind": lambda x: x.unflatten(3, (2, 2)).unbind(3)[1].unsqueeze(2).squeeze(2),
    "slices": lambda x: F.pad(x[:, :, 1::2, None, [3, 0]], (0, 0, 0, 0, 1, 2)),
    "gather": lambda x: x.gather(2, x.argsort(2)).index_select(3, torch.tensor([2, 2])),
    "loss": lambda x: F.mse_loss(x, x.cos(), reduction="none"),
    "assignment": assigned,
    "checkpoint": lambda x: checkpoint(LINEAR, x, use_reentrant=False),
}
NEED_ELEMENTS = {
    "moments": lambda x: (x - x.mean(2, keepdim=True)) / x.std(2, keepdim=True),
    "extrema": lambda x: (
        x.amax(2) + x.max(2).values + x.argmin(2) + torch.aminmax(x.detach(), dim=2).min
    ),
    "others": lambda x: x.logsumexp(2) + x.prod(2) + x.norm(2, 2) + x.median(2).values,
    "topk": lambda x: x.topk(2, 2).values,
    "first": lambda x: x[:, :, 0] + x.select(2, -1),
    "first assigned": first_assigned,
}


@pytest.mark.parametrize("name", [*CALLS, *NEED_ELEMENTS])
def test_an_op_on_the_inner_dims(name):
    fn = (CALLS | NEED_ELEMENTS)[name]
    for lengths in [FULL, WITH_EMPTY] if name in CALLS else [FULL]:
        docs = documents(lengths)
        expected = on_each_sequence(fn, docs)
        for storage in STORAGES:
            with njt.strict():
                result = fn(batch_of(docs, storage))
            assert_documents(result, expected, leaves_of(docs) + PARAMETERS)


@pytest.mark.parametrize(
    "name",
    "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge".split(),
)
def test_operators(name):
    docs = [[torch.tensor([3, 1]), torch.tensor([2])], [], [torch.tensor([4, 1, 2])]]
    docs = [[part.double() for part in doc] for doc in docs] if name == "truediv" else docs
    op, two = getattr(operator, name), torch.tensor([2])
    in_place = getattr(operator, f"i{name.rstrip('_')}", op)

    def changed(x):
        y = x.clone()
        in_place(y, two)
        return y

    for fn in (lambda x: op(x, 2), lambda x: op(2, x), lambda x: op(two, x), changed):
        assert_documents(fn(njt.nested_tensor(docs)), on_each_sequence(fn, docs))


def test_operands_for_each_document_and_each_sequence():
    # As many sequences as documents, so that no size tells them apart.
    docs = documents([[2, 3], [], [1]])
    each_document = torch.randn(3, 1, 1, 4, dtype=torch.float64, requires_grad=True)
    rows = [torch.randn(len(doc), 1, 4, dtype=torch.float64, requires_grad=True) for doc in docs]
    result = njt.as_nested_tensor(rows) * (batch_of(docs) + each_document) + each_document[0]
    expected = [
        [row * (part + own[0]) + each_document[0, 0] for part, row in zip(doc, its_rows)]
        for doc, own, its_rows in zip(docs, each_document, rows)
    ]
    assert_documents(result, expected, [*leaves_of(docs), each_document, *rows])


@pytest.mark.parametrize("storage", STORAGES)
def test_whole_documents(storage):
    docs = documents(WITH_EMPTY)
    x, leaves = batch_of(docs, storage), leaves_of(docs)
    joined = [torch.cat([leaves[0][:0], *doc]) for doc in docs]
    everything = torch.cat(joined)
    assert_sequences(x.flatten(1, 2), joined, leaves)
    assert_sequences(x.flatten(1), [part.flatten() for part in joined], leaves)
    assert_sequences(x.flatten(0, 1), leaves, leaves)
    assert_sequences(x.sum((1, 2)), [part.sum(0) for part in joined], leaves)
    assert_sequences(x.mT.sum((3, 1), True), [part.sum(0).view(1, 4, 1) for part in joined], leaves)
    pairs = [
        (x.flatten(0, 2), everything),
        (x.mean(), everything.mean()),
        (x.var(False), everything.var(False)),
        (x.amax((0, 1, 2), keepdim=True), everything.amax(0).view(1, 1, 1, 4)),
        (x.argmax(keepdim=True), everything.argmax().view(1, 1, 1, 1)),
        (x[x > 0], everything[everything > 0]),
        (F.l1_loss(x, x * 3), F.l1_loss(everything, everything * 3)),
    ]
    assert_same(pairs, leaves)
    assert x.numel() == everything.numel()


@pytest.mark.parametrize("storage", STORAGES)
def test_picking(storage):
    docs = documents()
    x, leaves = batch_of(docs, storage), leaves_of(docs)
    for at in (0, 1, -1, np.int64(2), torch.tensor(3)):
        assert_sequences(x[at], docs[at], leaves)
    for piece in (slice(1, None), slice(None, None, 2), slice(2, 2), slice(1, 2)):
        assert_documents(x[piece], docs[piece], leaves)
        assert_documents(x[:, piece], [doc[piece] for doc in docs], leaves)
    order = [3, 1, 3, 0]
    for picked in (x[order], x[torch.tensor(order)], x.index_select(0, torch.tensor(order))):
        assert_documents(picked, [docs[at] for at in order], leaves)
    assert_documents(x[x.lengths(1) > 1], [docs[0], docs[3]], leaves)
    assert_documents(torch.cat([x[2:], x]), docs[2:] + docs, leaves)
    assert_sequences(x[2:, -1, 1:], [doc[-1][1:] for doc in docs[2:]], leaves)
    assert_sequences(x[[3, 0], [2, 1]], [docs[3][2], docs[0][1]], leaves)
    assert_sequences(x[x.lengths(2) > 2], [part for part in leaves if len(part) > 2], leaves)
    assert_same([(x[3, 1, [4, 0]], docs[3][1][[4, 0]])], [docs[3][1]])


@pytest.mark.parametrize("storage", STORAGES)
def test_a_change_to_a_view_reaches_the_batch(storage):
    docs = documents()
    x, expected = batch_of(docs, storage), [[part.clone() for part in doc] for doc in docs]
    flat = x.flatten(1, 2)
    x[3].mul_(2)
    x[::3, 1:].add_(1)
    x[2:, 0] = 5
    x[0, 0, 1] = 7
    flat.mul_(3)
    for part in expected[3]:
        part.mul_(2)
    for part in (*expected[0][1:], *expected[3][1:]):
        part.add_(1)
    for doc in expected[2:]:
        doc[0].fill_(5)
    expected[0][0][1] = 7
    assert_documents(x, [[part * 3 for part in doc] for doc in expected], leaves_of(docs))


def test_a_copy_that_stands_for_a_view_refuses_to_go_out_of_step():
    x = njt.nested_tensor([[[1, 2], [3]], [[4]]])
    first = x[:, :, 0]
    with pytest.raises(RuntimeError, match="would not reach its base"):
        first.zero_()
    x += 1
    with pytest.raises(RuntimeError, match="Take the view again"):
        first.sum()


def test_padding_and_the_structure():
    docs = documents(WITH_EMPTY)
    x = batch_of(docs, "gaps")
    expected, mask = torch.full((5, 4, 6, 4), -1.0).double(), torch.zeros(5, 3, 3, dtype=torch.bool)
    for b, doc in enumerate(docs):
        for s, part in enumerate(doc):
            expected[b, s, : len(part)], mask[b, s, : len(part)] = part, True
    pairs = [(x.to_padded_tensor(-1, expected.shape), expected)]
    pairs.append((njt.to_padded_tensor(x.mT, -1), expected[:, :3, :3].mT))
    assert_same(pairs, leaves_of(docs))
    assert_close(x.padding_mask(2), mask)
    assert_close(x.padding_mask(1), torch.arange(3) < torch.tensor([0, 2, 1, 3, 0])[:, None])
    assert (x.lengths(1).tolist(), x.lengths(-2).tolist()) == ([0, 2, 1, 3, 0], WITH_EMPTY)
    assert (x.max_length(1), x[:3].max_length(2), x.offsets().tolist()) == (
        3,
        2,
        [0, 0, 2, 3, 6, 6],
    )
    assert x.positions(1).tolist() == [list(range(len(doc))) for doc in docs]
    assert x.positions(2).tolist() == [[list(range(n)) for n in doc] for doc in WITH_EMPTY]
    peaks = [[p.amax(0) if len(p) else p.new_zeros(4) for p in doc] for doc in docs]
    assert_documents(njt.reduce(x, "amax", empty=0), peaks, leaves_of(docs))


def test_autograd_s_interface():
    docs = documents()
    x, seen = njt.nested_tensor(docs, requires_grad=True), []
    cosines = [[part.detach().cos() for part in doc] for doc in docs]
    y = x.sin()
    y.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
    y.backward(torch.full_like(y, 0.5))
    assert x.is_leaf and isinstance(seen[0], njt.TwoLevelTensor)
    assert_documents(x.grad, cosines)
    x.grad = None
    (first,) = torch.autograd.grad(x.sin(), x, torch.ones_like(x), create_graph=True)
    assert_documents(first, cosines)
    first.sum().backward(inputs=[x])
    assert_documents(x.grad, [[-part.detach().sin() for part in doc] for doc in docs])


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, scale: x.sum() * scale)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x.softmax(1), "needs an inner dim"),
        (lambda x: x.cumsum(0), "needs an inner dim"),
        (lambda x: x.sum(1), "needs an inner dim"),
        (lambda x: x.sum((0, 2)), "needs an inner dim"),
        (lambda x: x.any(()), "needs an inner dim"),
        (lambda x: x.sum((0, 1)), "do not line up"),
        (lambda x: x.sum((1, 3)), "do not line up"),
        (lambda x: x.mT.flatten(1, 2), "do not line up"),
        (lambda x: F.normalize(x), "needs an inner dim"),
        (lambda x: x.roll(1), "needs an inner dim"),
        (lambda x: x.squeeze(), "needs an inner dim"),
        (lambda x: x.transpose(1, 2), "needs an inner dim"),
        (lambda x: x.permute(1, 0, 2, 3), "must stay in place"),
        (lambda x: x.view(3, -1, 4), "on its parts"),
        (lambda x: x.view(-1, 4), "must start with"),
        (lambda x: x[..., 0] @ torch.ones(3).double(), "after dim 1"),
        (lambda x: F.pad(x, (0, 0, 0, 0, 1, 1)), "can be padded"),
        (lambda x: x + torch.ones(3, 1, 4), "dim 1 is ragged"),
        (lambda x: x + torch.ones(2, 1, 1, 4), "size 1 or 3, got 2"),
        (lambda x: x + x.values(), "same number of dims"),
        (lambda x: x.values().unsqueeze(1) + x, "ragged in dim 1 alone"),
        (lambda x: x + x[..., 0], "two levels and 4 dims"),
        (lambda x: x + njt.nested_tensor_from_jagged(x.values(), [0, 1, 2, 3]), "lengths differ"),
        (lambda x: x.sum(2, True).add_(x), "must have two levels"),
        (lambda x: torch.add(x, 1, out=x), "no rule"),
        (
            lambda x: x.nonzero(),
            r"Tensor.nonzero\(two-level\[3, j\d+, j\d+, 4\]\): njt has no rule",
        ),
        (lambda x: F.batch_norm(x, None, None, training=True), "no rule"),
        (lambda x: torch.zeros(x.shape), "cannot make two levels"),
        (lambda x: x[None], "must stay first"),
        (lambda x: x[[0], :, [0]], "one dense index"),
        (lambda x: x[:, 0], "sequence 1"),
        (lambda x: x[:, :, 2:].amax(2), r"on its parts, Tensor.amax\(jagged.*sequence 0"),
        (lambda x: x.lengths(), "give dim"),
        (lambda x: np.asarray(x), "cannot be ragged"),
        (lambda x: Double.apply(x, NORM.weight), "would lose their gradients"),
    ],
)
def test_the_rest_is_refused(fn, message):
    x = batch_of(documents([[2, 3], [], [1]]))
    with pytest.raises((RuntimeError, IndexError, TypeError), match=message):
        fn(x)
