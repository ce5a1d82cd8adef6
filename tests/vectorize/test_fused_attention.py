"""Attention reaches a fused kernel where it can, and is right wherever it cannot."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import njt
from njt.core.structure.grid import Grid
from tests.support.alone import assert_as_alone

LENGTHS = (5, 1, 9, 3)


def batch(lengths=LENGTHS, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(n, 24, dtype=dtype, requires_grad=True) for n in lengths]


def heads(x):
    B, T, _ = x.shape
    return x.view(B, T, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)


def causal(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()


def no_pairs():
    return mock.patch.object(Grid, "__init__", side_effect=AssertionError("quadratic memory"))


@pytest.mark.parametrize(
    "seen",
    [
        lambda ones: ones.view(ones.shape[0], -1)[:, None, None, :].bool(),
        lambda ones: ~(ones == 0).unsqueeze(1).unsqueeze(2),
        lambda ones: (1.0 - ones.to(torch.float64))[:, None, None] * -1e9 == 0,
    ],
)
def test_a_padding_mask_of_ones_keeps_a_causal_mask_lazy(seen):
    def attention(x):
        mask = causal(x) & seen(torch.ones(x.shape[:2], dtype=torch.int64))
        return F.scaled_dot_product_attention(*heads(x), mask)

    with no_pairs():
        assert_as_alone(attention, batch())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_mask_that_changes_through_its_base_is_no_longer_constant(mode):
    def attention(x):
        ones = torch.ones(x.shape[:2], dtype=torch.bool)
        view = ones[:, None, None, :]
        ones[:, 1::2] = False
        return F.scaled_dot_product_attention(*heads(x), causal(x) & view)

    with mode():
        assert_as_alone(attention, [x.detach() for x in batch()])


def scores_of(x):
    q, k, v = heads(x)
    return q @ k.mT / 2, v


def merged(out):
    return out.transpose(1, 2).flatten(2)


def distances(x):
    places = torch.arange(x.shape[1])
    return places[:, None] - places


SLOPES = torch.tensor([0.5, 0.125])[:, None, None]
LEAST = torch.finfo(torch.float32).min

BANDS = {
    "plain": lambda s, x: s,
    "filled": lambda s, x: s.masked_fill(~causal(x), -torch.inf),
    "filled in place": lambda s, x: s.mul_(3).masked_fill_(~causal(x), -1e9),
    "where": lambda s, x: torch.where(causal(x), s, torch.tensor(LEAST)),
    "added": lambda s, x: torch.max(s + ~causal(x) * LEAST, torch.tensor(LEAST)),
    "window": lambda s, x: s.masked_fill(distances(x).abs() > 2, -torch.inf),
    "alibi": lambda s, x: (s - SLOPES * distances(x)).masked_fill(~causal(x), -torch.inf),
    "alibi by key": lambda s, x: (s + SLOPES * torch.arange(x.shape[1])).where(causal(x), LEAST),
    "no padding": lambda s, x: s.masked_fill(
        (torch.ones(x.shape[:2]) == 0)[:, None, None].expand_as(s), LEAST
    ),
    "no padding found": lambda s, x: s.masked_fill(x[:, None, None, :, 0] > 99, LEAST),
    "in double": lambda s, x: s.double(),
}
OTHERS = {
    "no visible key": lambda s, x: s.masked_fill(distances(x) <= 0, LEAST),
    "all keys hidden": lambda s, x: (s + (x[:, None, None, :, 0].detach() * 0 + LEAST)).where(
        causal(x), LEAST
    ),
    "soft mask": lambda s, x: s.masked_fill(~causal(x), -2.0),
    "scaled mask": lambda s, x: s.masked_fill(~causal(x), -1e9) * 1e-9,
    "negated": lambda s, x: s * -1,
    "reciprocal": lambda s, x: 1 / (s * s + 1),
    "learned": lambda s, x: s + x[:, None, None, :, 0],
    "padding": lambda s, x: s.masked_fill(x[:, None, None, :, 0] > 0, -1e9),
    "transposed": lambda s, x: s.mT,
    "softmax twice": lambda s, x: s.softmax(-1),
    "rounded": lambda s, x: s.detach().bfloat16().float(),
}


def attention_with(change):
    def attention(x):
        scores, v = scores_of(x)
        return merged(F.dropout(change(scores, x).softmax(-1).to(v.dtype), 0.5, False) @ v)

    return attention


@pytest.mark.parametrize("lengths", [LENGTHS, (2, 2), (1,), (0, 4)])
@pytest.mark.parametrize("name", BANDS)
def test_attention_by_hand_holds_no_scores(name, lengths):
    sequences = batch(lengths)
    with no_pairs():
        assert_as_alone(attention_with(BANDS[name]), sequences, sequences)


@pytest.mark.parametrize("name", OTHERS)
def test_other_scores_are_filled_in(name):
    sequences = batch()
    assert_as_alone(attention_with(OTHERS[name]), sequences, sequences)


def test_heads_may_be_folded_into_the_batch():
    def attention(x):
        (B, T, _), (q, k, v) = x.shape, (each.flatten(0, 1) for each in heads(x))
        alibi = (SLOPES * torch.arange(T)).expand(B, 2, 1, T).reshape(B * 2, 1, T)
        scores = alibi.baddbmm(q, k.mT, alpha=0.5).view(B, 2, T, -1) + ~causal(x) * LEAST
        return merged(torch.bmm(scores.softmax(-1).view(B * 2, T, T), v).view(B, 2, T, 4))

    sequences = batch()
    with no_pairs():
        assert_as_alone(attention, sequences, sequences)


def test_the_products_may_be_einsums():
    def attention(x):
        q, k, v = heads(x)
        scores = torch.einsum("b h i d, b h j d -> b h i j", q, k).masked_fill(~causal(x), LEAST)
        return merged(torch.einsum("...ij,...jd->...id", scores.softmax(-1), v))

    sequences = batch()
    with no_pairs():
        assert_as_alone(attention, sequences, sequences)


def test_queries_and_keys_may_differ_in_length():
    def attention(x):
        q, k, v = heads(x)
        return merged((q[:, :, 1:] @ k.mT).softmax(-1) @ v)

    sequences = batch()
    with no_pairs():
        assert_as_alone(attention, sequences, sequences)


def changed_operands(x):
    q, k, v = (each.clone() for each in heads(x))
    mask = ~causal(x)
    scores = (q @ k.mT).masked_fill(mask, -1e9)
    q.zero_(), k.add_(1), mask.fill_(False)
    return scores.softmax(-1) @ v + scores.exp().sum(-1, keepdim=True)


def changed_scores(x):
    scores, v = scores_of(x)
    weights = scores.softmax(-1)
    scores[..., 0] = 7
    return weights @ v + scores @ v


def changed_view(x):
    scores, v = scores_of(x)
    scores.view(-1, *scores.shape[-2:]).masked_fill_(~causal(x), -1e9)
    return scores.softmax(-1) @ v


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("function", [changed_operands, changed_scores, changed_view])
def test_changes_in_place_act_in_their_order(function, mode):
    with mode():
        assert_as_alone(function, batch())


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def weights_used_afterwards(x):
    scores, v = scores_of(x)
    weights = scores.softmax(-1)
    return weights @ v + weights.square().sum(-1, keepdim=True)


def first_read_without_gradients(x):
    scores, v = scores_of(x)
    with torch.no_grad():
        largest = scores.amax(-1, keepdim=True)
    return (scores - largest).exp() @ v


def through_a_function(x):
    scores, v = scores_of(x)
    return Doubled.apply(scores).softmax(-1) @ v


def through_a_function_after_a_change(x):
    scores, v = scores_of(x)
    scores += x[:, None, None, :, 0]
    return Doubled.apply(scores).softmax(-1) @ v


def with_a_hook(x):
    scores, v = scores_of(x)
    scores.register_hook(lambda gradient: gradient * 2)
    return scores.softmax(-1) @ v


def into_a_checkpoint(x):
    return checkpoint(lambda s, v: s.softmax(-1) @ v, *scores_of(x), use_reentrant=False)


def out_of_a_checkpoint(x):
    scores, v = checkpoint(scores_of, x, use_reentrant=False)
    return scores.softmax(-1) @ v


@pytest.mark.parametrize(
    "function",
    [
        weights_used_afterwards,
        first_read_without_gradients,
        through_a_function,
        through_a_function_after_a_change,
        with_a_hook,
        into_a_checkpoint,
        out_of_a_checkpoint,
    ],
)
def test_gradients_reach_scores_that_were_put_off(function):
    sequences = batch()
    assert_as_alone(function, sequences, sequences)


@pytest.mark.parametrize("uses_weights", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_return_the_weights(reentrant, uses_weights):
    def layer(x):
        scores, v = scores_of(x)
        weights = scores.softmax(-1)
        return weights @ v, weights

    def model(x):
        out, weights = checkpoint(layer, x, use_reentrant=reentrant)
        return out * weights.square().sum(-1, keepdim=True) if uses_weights else out

    ours, theirs = batch(), batch()
    njt.vectorize(model)(njt.as_nested_tensor(ours)).values().square().sum().backward()
    for x in theirs:
        model(x[None]).square().sum().backward()
    assert_close([x.grad for x in ours], [x.grad for x in theirs])


def with_weights(x, p=0.0):
    scores, v = scores_of(x)
    weights = F.dropout(scores.masked_fill(~causal(x), -1e9).softmax(-1), p)
    return weights @ v, weights, v


def test_weights_that_are_returned_or_kept_are_filled_in():
    kept, sequences = [], batch()
    njt.vectorize(lambda x: kept.append(with_weights(x)[1]))(njt.as_nested_tensor(sequences))
    returned = njt.vectorize(with_weights)(njt.as_nested_tensor(sequences))[1]
    expected = [with_weights(x[None])[1][0] for x in sequences]
    assert_close([list(returned.unbind()), list(kept[0].unbind())], [expected, expected])


def test_weights_that_a_module_kept_can_be_copied_and_saved():
    kept, x = [], njt.as_nested_tensor(batch()).detach()
    njt.vectorize(lambda x: kept.extend(with_weights(x)[1] for _ in "ab"))(x)
    copies = copy.deepcopy(kept[0]), pickle.loads(pickle.dumps(kept[1]))
    expected = njt.vectorize(with_weights)(x)[1].unbind()
    assert_close([each.unbind() for each in copies], [expected, expected])


def test_returned_weights_are_those_that_the_kernel_s_dropout_kept():
    x = njt.as_nested_tensor(batch((5, 1, 40)))
    with no_pairs():
        njt.vectorize(lambda x: with_weights(x, 0.4)[0])(x)
    out, weights, v = njt.vectorize(with_weights)(x, 0.4)
    assert_close(out.unbind(), (weights @ v).unbind())
    whole = njt.vectorize(with_weights)(x)[1][2]
    is_kept = weights[2] > 0
    assert_close(weights[2], whole * is_kept / 0.6)
    assert 0.5 < is_kept.sum() / (whole > 0).sum() < 0.7


def test_the_gradient_of_weights_that_a_kernel_went_around_is_refused():
    def gradient():
        out, weights, _ = njt.vectorize(with_weights)(njt.as_nested_tensor(batch()))
        weights.retain_grad()
        out.values().sum().backward()
        return weights.grad

    with pytest.raises(RuntimeError, match="its weights get no gradient"):
        gradient()
    with sdpa_kernel(SDPBackend.MATH):
        assert gradient() is not None


def test_autocast_gives_the_dtypes_of_dense_code():
    sequences = batch()
    with torch.autocast("cpu", torch.bfloat16):
        out, weights, _ = njt.vectorize(with_weights)(njt.as_nested_tensor(sequences))
        expected = with_weights(sequences[0][None])
    assert_close(weights[0], expected[1][0])
    assert out.dtype is expected[0].dtype
    assert (out[0] - expected[0][0]).abs().max() < 4 * torch.finfo(out.dtype).eps
