"""Attention reaches a fused kernel where it can, and is right wherever it cannot."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import njt
from njt.attention.backends import own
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
    "cancelled mask": lambda s, x: s.masked_fill(~causal(x), -1e9) + ~causal(x) * 1e9,
    "cancelled bias": lambda s, x: s - ~causal(x) * 1e9 + ~causal(x) * 1e9,
    "cancelled floor": lambda s, x: (
        s.masked_fill(~causal(x), -torch.inf).maximum(torch.tensor(-1e9)) + ~causal(x) * 1e9
    ),
    "negated": lambda s, x: s * -1,
    "reciprocal": lambda s, x: 1 / (s * s + 1),
    "learned": lambda s, x: s + x[:, None, None, :, 0],
    "learned pairs": lambda s, x: s + x[:, None, :, None, 0] * x[:, None, None, :, 1],
    "hidden pairs": lambda s, x: (s + (pairs_of(x) > -2) * LEAST).where(causal(x), LEAST),
    "scaled pairs": lambda s, x: (s + pairs_of(x)) * 3,
    "pairs twice": lambda s, x: s + pairs_of(x) + pairs_of(x).mT,
    "pairs in a window": lambda s, x: (s + pairs_of(x)).masked_fill(distances(x).abs() > 2, LEAST),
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


def pairs_of(x):
    """A bias for each head, query and key, which needs no gradient."""
    q, k, _ = heads(x.detach())
    return (q @ k.mT).sin()


def changed_afterwards(s, x):
    bias = pairs_of(x)
    s = s + bias
    bias.zero_()
    return s


PAIR_BIASES = {
    "added": lambda s, x: s + pairs_of(x),
    "subtracted in place": lambda s, x: s.sub_(pairs_of(x)),
    "one for all heads": lambda s, x: pairs_of(x)[:, :1] + s,
    "transposed": lambda s, x: s + pairs_of(x).mT,
    "by distance": lambda s, x: s + torch.linspace(-1, 1, 40).square()[distances(x) + 13],
    "then causal": lambda s, x: (s + pairs_of(x)).masked_fill(~causal(x), -torch.inf),
    "changed afterwards": changed_afterwards,
}


@pytest.mark.parametrize("name", PAIR_BIASES)
def test_a_bias_for_each_pair_goes_to_the_kernel(name):
    sequences = batch((5, 0, 9, 1))
    with mock.patch.object(own, "pair_attention", wraps=own.pair_attention) as kernel:
        assert_as_alone(attention_with(PAIR_BIASES[name]), sequences, sequences)
    assert kernel.called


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


def through_a_function_and_beside_it(x):
    scores, v = scores_of(x)
    return (Doubled.apply(scores) + scores.sin()) @ v


def through_a_function_after_a_change(x):
    scores, v = scores_of(x)
    scores += x[:, None, None, :, 0]
    return Doubled.apply(scores).softmax(-1) @ v


def with_a_hook(x):
    scores, v = scores_of(x)
    scores.register_hook(lambda gradient: gradient * 2)
    return scores.softmax(-1) @ v


def through_modules_with_backward_hooks(x):
    scores, v = scores_of(x)
    modules = nn.Sequential(nn.Identity(), nn.Softmax(-1))
    for module in modules, *modules:
        module.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 3,))
    return modules(scores) @ v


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
        through_a_function_and_beside_it,
        through_a_function_after_a_change,
        with_a_hook,
        through_modules_with_backward_hooks,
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


def with_scores(x):
    scores, v = scores_of(x)
    weights = scores.masked_fill(~causal(x), -1e9).softmax(-1)
    return weights @ v, weights, scores


def two_layers(x):
    out, weights, scores = with_scores(x)
    return with_scores(x + merged(out).repeat(1, 1, 3))[0], weights, scores


def in_a_checkpoint(x):
    return checkpoint(two_layers, x, use_reentrant=False)


def sines(*tensors):
    return sum(part.sin().sum() for x in tensors for part in x.unbind())


def assert_gradients_as_alone(gradients, function):
    """`gradients(x, *function(x))` gives tensors that have a row for each sequence."""
    x = njt.as_nested_tensor(batch())
    got = gradients(x, *njt.vectorize(function)(x))
    alone = [gradients(x, *function(x)) for x in (each[None] for each in batch())]
    expected = [[each[0] for each in parts] for parts in zip(*alone)]
    assert_close([list(each.unbind()) for each in got], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("function", [with_scores, two_layers, in_a_checkpoint])
@pytest.mark.parametrize("used", [1, 2, 3])
def test_autograd_grad_reaches_weights_that_a_kernel_went_around(used, function):
    def gradients(x, *results):
        return torch.autograd.grad(sines(*results[:used]), [x, *results[1:]])

    assert_gradients_as_alone(gradients, function)


@pytest.mark.parametrize("is_fused", [False, True])
def test_autograd_grad_reaches_weights_that_a_function_took(is_fused):
    def function(x):
        scores, v = scores_of(x)
        weights = scores.softmax(-1)
        out = weights @ v if is_fused else v
        return out + Doubled.apply(weights).square().sum(-1, keepdim=True), weights, scores

    assert_gradients_as_alone(lambda x, *ys: torch.autograd.grad(sines(*ys), ys[1:]), function)


def test_such_a_gradient_has_a_derivative():
    def gradients(x, out, weights, _):
        first = torch.autograd.grad(sines(out, weights), [x, weights], create_graph=True)
        return *first, *torch.autograd.grad(sines(*first), x)

    assert_gradients_as_alone(gradients, two_layers)


def test_autograd_grad_reaches_them_inside_the_call():
    def attribution(x):
        out, weights, scores = with_scores(x)
        found = torch.autograd.grad(out, [weights, scores], out.cos(), create_graph=True)
        return found[0] * weights + found[1]

    sequences = batch()
    assert_as_alone(attribution, sequences, sequences)


@pytest.mark.parametrize("function", [with_scores, two_layers, in_a_checkpoint])
def test_hooks_and_retain_grad_reach_them(function):
    def gradients(x, out, weights, scores):
        weights.register_hook(torch.tanh)
        for each in x, weights, scores:
            each.retain_grad()
        sines(out).backward(retain_graph=True)
        sines(out, out).backward()
        return x.grad, weights.grad, scores.grad

    assert_gradients_as_alone(gradients, function)


def hooked_and_used(x, out, weights):
    weights.register_hook(torch.tanh)
    return torch.autograd.grad(sines(out, weights), x)


def hooked_and_asked(x, out, weights):
    weights.register_hook(torch.tanh)
    return torch.autograd.grad(sines(out), weights)


def hooked_in_a_graph(x, out, weights):
    weights.register_hook(torch.tanh)
    return torch.autograd.grad(sines(out), x, create_graph=True)


def asked_of_a_penalty(x, out, weights):
    penalty = sines(*torch.autograd.grad(sines(out), x, create_graph=True))
    return torch.autograd.grad(penalty, weights)


def named_in_backward(x, out, weights):
    sines(out, weights).backward(inputs=[weights])
    return [weights.grad]


@pytest.mark.parametrize(
    "gradients",
    [hooked_and_used, hooked_and_asked, hooked_in_a_graph, asked_of_a_penalty, named_in_backward],
)
def test_a_gradient_that_would_miss_a_part_is_refused(gradients):
    def function(x):
        return with_scores(x)[:2]

    with pytest.raises(RuntimeError, match="fused kernel"):
        assert_gradients_as_alone(gradients, function)
    if gradients is not asked_of_a_penalty:  # that depends on what softmax saves for backward
        with sdpa_kernel(SDPBackend.MATH):
            assert_gradients_as_alone(gradients, function)


def of_a_penalty(x, out, *_):
    (first,) = torch.autograd.grad(sines(out), x, create_graph=True)
    return first, *torch.autograd.grad(sines(first, out), x)


def attending_twice(x):
    scores, v = scores_of(x)
    weights = scores.softmax(-1)
    return (weights @ (weights @ v),)


def with_folded_heads(x):
    q, k, v = (each.flatten(0, 1) for each in heads(x))
    return (((q @ k.mT).softmax(-1) @ v).view(x.shape[0], 2, -1, 4),)


def with_constant_scores(x):
    return (scores_of(x.detach())[0].softmax(-1) @ heads(x)[2],)


@pytest.mark.parametrize("name", BANDS)
def test_attention_by_hand_has_a_second_derivative(name):
    assert_gradients_as_alone(of_a_penalty, lambda x: [attention_with(BANDS[name])(x)])


@pytest.mark.parametrize(
    "function",
    [two_layers, in_a_checkpoint, attending_twice, with_folded_heads, with_constant_scores],
)
def test_other_forms_have_one_too(function):
    assert_gradients_as_alone(of_a_penalty, function)


def test_a_second_derivative_drops_the_weights_that_the_kernel_did():
    x = njt.as_nested_tensor(batch())
    out, weights, v = njt.vectorize(with_weights)(x, 0.4)
    got, expected = ([y.unbind() for y in of_a_penalty(x, y)] for y in (out, weights @ v))
    assert_close(got, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("p", [0.0, 0.4])
@pytest.mark.parametrize("runs_backward", [False, True])
def test_the_graph_lets_go_of_the_weights(runs_backward, p):
    out, weights, _ = njt.vectorize(with_weights)(njt.as_nested_tensor(batch()), p)
    kept = weakref.ref(weights)
    gc.disable()
    try:
        if runs_backward:
            sines(out).backward()
        else:
            del out
        del weights
        assert kept() is None
    finally:
        gc.enable()


def test_autocast_gives_the_dtypes_of_dense_code():
    sequences = batch()
    with torch.autocast("cpu", torch.bfloat16):
        out, weights, _ = njt.vectorize(with_weights)(njt.as_nested_tensor(sequences))
        expected = with_weights(sequences[0][None])
    assert_close(weights[0], expected[1][0])
    assert out.dtype is expected[0].dtype
    assert (out[0] - expected[0][0]).abs().max() < 4 * torch.finfo(out.dtype).eps
