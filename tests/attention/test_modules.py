"""Stock attention modules with batch_first=True, against the same module on each sequence."""

import pytest
import torch
from torch import nn

import njt
from tests.attention import dense
from tests.attention.test_varlen import OpLog

Q_LENGTHS, K_LENGTHS = [5, 1, 11, 3], [2, 6, 9, 3]
WIDTH = 8
jagged = njt.as_nested_tensor
causal_mask = nn.Transformer.generate_square_subsequent_mask


def randomised(module):
    for parameter in module.double().parameters():
        nn.init.normal_(parameter, std=0.4)
    return module


def attention_module(**options):
    return randomised(nn.MultiheadAttention(WIDTH, 2, batch_first=True, **options))


def check(module, got, want, *inputs):
    """`got` is a pair of batches, and `want` has that pair for each sequence as a batch of one."""
    assert (got[1] is None) == (want[0][1] is None)
    results = range(1 if got[1] is None else 2)
    leaves = [*module.parameters(), *(t for tensors in inputs for t in tensors)]
    dense.assert_matches(
        [part for index in results for part in got[index].unbind()],
        [row[index][0] for index in results for row in want],
        leaves if torch.is_grad_enabled() else [],
    )


CALLS = [
    {"need_weights": False},
    {"need_weights": True},
    {"need_weights": True, "average_attn_weights": False},
]
CONSTRUCTORS = [
    {},
    {"bias": False},
    {"add_bias_kv": True},
    {"add_zero_attn": True},
    {"add_bias_kv": True, "add_zero_attn": True},
]


@pytest.mark.parametrize("call", CALLS, ids=str)
@pytest.mark.parametrize("constructor", CONSTRUCTORS, ids=str)
def test_self_attention(call, constructor):
    module, xs = attention_module(**constructor), dense.sequences(Q_LENGTHS, WIDTH)
    x = jagged(xs)
    check(module, module(x, x, x, **call), [module(*[t[None]] * 3, **call) for t in xs], xs)


@pytest.mark.parametrize("call", CALLS[:2], ids=str)
@pytest.mark.parametrize("widths", [(WIDTH, WIDTH), (3, 5)], ids=str)
def test_cross_attention(call, widths):
    module = attention_module(kdim=widths[0], vdim=widths[1])
    qs, ks, vs = map(dense.sequences, (Q_LENGTHS, K_LENGTHS, K_LENGTHS), (WIDTH, *widths))
    want = [module(*(t[None] for t in row), **call) for row in zip(qs, ks, vs)]
    check(module, module(jagged(qs), jagged(ks), jagged(vs), **call), want, qs, ks, vs)


@pytest.mark.parametrize("call", CALLS, ids=str)
@pytest.mark.parametrize("constructor", [{}, {"add_bias_kv": True}], ids=str)
def test_dense_queries_and_dense_memory(call, constructor):
    module, xs = attention_module(**constructor), dense.sequences(Q_LENGTHS, WIDTH)
    x, y = jagged(xs), torch.randn(4, 3, WIDTH, dtype=torch.float64, requires_grad=True)
    want = [module(b[None], a[None], a[None], **call) for a, b in zip(xs, y)]
    check(module, module(y, x, x, **call), want, xs, [y])
    padding = torch.tensor([[False, True, False]] * 2 + [[False, False, True]] * 2)
    want = [module(a[None], b[None], b[None], m[None], **call) for a, b, m in zip(xs, y, padding)]
    check(module, module(x, y, y, padding, **call), want, xs, [y])


@pytest.mark.parametrize("call", CALLS[:2], ids=str)
@pytest.mark.parametrize("constructor", [CONSTRUCTORS[0], CONSTRUCTORS[-1]], ids=str)
@pytest.mark.parametrize("padding", [None, "bool", "additive"])
@pytest.mark.parametrize("causal", [None, "hint", "hint and mask"])
@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_key_padding_and_causal_masks(call, constructor, padding, causal):
    module, xs = attention_module(**constructor), dense.sequences(Q_LENGTHS, WIDTH)
    masks = [torch.arange(n) % 3 == 1 for n in Q_LENGTHS]
    if padding == "additive":
        masks = [torch.randn(len(m), dtype=torch.float64).masked_fill(m, -torch.inf) for m in masks]
    call = call | {"is_causal": bool(causal)}
    want = [
        module(
            *[t[None]] * 3,
            m[None] if padding else None,
            attn_mask=causal_mask(len(t), dtype=t.dtype) if causal else None,
            **call,
        )
        for t, m in zip(xs, masks)
    ]
    x, square = jagged(xs), causal_mask(11) if causal == "hint and mask" else None
    got = module(x, x, x, jagged(masks) if padding else None, attn_mask=square, **call)
    check(module, got, want, xs)


@pytest.mark.parametrize("call", CALLS[:2], ids=str)
@pytest.mark.parametrize("constructor", [{}, {"add_zero_attn": True}], ids=str)
@pytest.mark.parametrize("boolean", [False, True])
def test_a_mask_with_two_ragged_dims(call, constructor, boolean):
    def mask_for(x):
        return x @ x.mT < 0 if boolean else x @ x.mT

    module, xs = attention_module(**constructor), dense.sequences(Q_LENGTHS, WIDTH)
    x = jagged(xs)
    want = [module(*[t[None]] * 3, attn_mask=mask_for(t), **call) for t in xs]
    check(module, module(x, x, x, attn_mask=mask_for(x), **call), want, xs)


def test_a_dense_mask_without_the_causal_hint_is_refused():
    x = jagged(dense.sequences(Q_LENGTHS, WIDTH))
    with pytest.raises(RuntimeError, match="is_causal=True"):
        attention_module()(x, x, x, attn_mask=causal_mask(11))


def window_mask(length):
    at = torch.arange(length)
    return (at > at[:, None]) | (at[:, None] - at > 1)


def jagged_mask(mask_for):
    return jagged([mask_for(n) for n in Q_LENGTHS], jagged_dim=(1, 2))


@pytest.mark.parametrize("compiled", [False, True])
def test_another_mask_beside_the_hint_is_refused_where_the_dense_module_reads_it(compiled):
    module, x = attention_module(), jagged(dense.sequences(Q_LENGTHS, WIDTH))

    def attend(mask, **options):
        return module(x, x, x, attn_mask=mask, is_causal=True, **options)[0]

    run = torch.compile(attend, backend="aot_eager") if compiled else attend
    window = torch.where(window_mask(11), -torch.inf, 0.0)
    for mask, options in (
        (window, {}),
        (window_mask(11), {"need_weights": False, "key_padding_mask": x[..., 0] > 9}),
        (causal_mask(11).requires_grad_(), {}),
    ):
        with pytest.raises(RuntimeError, match="it is another"):
            run(mask, **options)
    with torch.no_grad(), pytest.raises(RuntimeError, match="it is another"):
        run(window, need_weights=False)


def test_a_layer_in_inference_takes_only_a_causal_mask_beside_the_hint():
    layer = randomised(nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)).eval()
    xs = dense.sequences(Q_LENGTHS, WIDTH)
    with torch.no_grad():
        want = [(layer(x[None], causal_mask(len(x)).isinf(), is_causal=True), None) for x in xs]
        for mask in causal_mask(11), causal_mask(11).clamp(min=-1e9), jagged_mask(causal_mask):
            check(layer, (layer(jagged(xs), mask, is_causal=True), None), want)
        for mask in window_mask(11), jagged_mask(window_mask):
            with pytest.raises(RuntimeError, match="it is another"):
                layer(jagged(xs), mask, is_causal=True)


def test_the_hint_replaces_any_mask_where_it_does_in_the_dense_module():
    module, xs = attention_module(), dense.sequences(Q_LENGTHS, WIDTH)
    x, call = jagged(xs), {"is_causal": True, "need_weights": False}
    want = [module(*[t[None]] * 3, attn_mask=window_mask(len(t)), **call) for t in xs]
    check(module, module(x, x, x, attn_mask=window_mask(11), **call), want, xs)


def test_a_module_that_is_not_batch_first_is_refused():
    x = jagged(dense.sequences(Q_LENGTHS, WIDTH))
    with pytest.raises(RuntimeError, match="batch_first=True"):
        nn.MultiheadAttention(WIDTH, 2).double()(x, x, x)


def test_dropout_acts_on_the_returned_weights_and_only_in_training():
    module, xs = attention_module(dropout=0.5), dense.sequences([30, 4], WIDTH)
    x = jagged(xs)
    dropped = module(x, x, x, average_attn_weights=False)[1].unbind()[0]
    fused = module(x, x, x, need_weights=False)[0].unbind()[0]
    module.eval()
    want = [module(*[t[None]] * 3, average_attn_weights=False) for t in xs]
    torch.testing.assert_close(dropped, want[0][1][0] * 2 * (dropped != 0))
    assert 0.4 < (dropped == 0).double().mean() < 0.6
    assert not torch.allclose(fused, want[0][0][0])
    check(module, module(x, x, x, average_attn_weights=False), want, xs)


def test_self_attention_keeps_q_k_and_v_in_one_buffer():
    module, x = attention_module(), jagged(dense.sequences(Q_LENGTHS, WIDTH))
    with OpLog() as log:
        module(x, x, x, need_weights=False)
    assert len(log.arguments_of(torch.ops.njt.attention_qkvpacked)) == 1


@pytest.mark.parametrize("call", CALLS[:2], ids=str)
def test_autocast(call):
    module, xs = attention_module(add_bias_kv=True).float(), [torch.randn(n, WIDTH) for n in (4, 2)]
    x = jagged(xs)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = module(x, x, x, **call), [module(*[t[None]] * 3, **call) for t in xs]
    assert [t is None or t.dtype for t in got] == [t is None or t.dtype for t in want[0]]
    dense.assert_matches(got[0].unbind(), [row[0][0] for row in want], dtype=torch.bfloat16)


def transformer(**options):
    return randomised(nn.Transformer(WIDTH, 2, 1, 1, 16, 0.0, batch_first=True, **options))


def check_transformer(model, run, source_lengths, target_lengths, square=False):
    sources, targets = (
        dense.sequences(source_lengths, WIDTH),
        dense.sequences(target_lengths, WIDTH),
    )
    want = [
        (model(s[None], t[None], tgt_mask=causal_mask(len(t), dtype=t.dtype)), None)
        for s, t in zip(sources, targets)
    ]
    mask = causal_mask(max(target_lengths)) if square else None
    got = run(jagged(sources), jagged(targets), tgt_mask=mask, tgt_is_causal=True)
    check(model, (got, None), want, sources, targets)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_transformer(norm_first, training):
    model = transformer(norm_first=norm_first).train(training)
    with torch.set_grad_enabled(training):
        check_transformer(model, model, K_LENGTHS, Q_LENGTHS, square=norm_first)


@pytest.mark.parametrize("training", [False, True])
def test_encoder_with_a_key_padding_mask(training):
    encoder, xs = transformer().encoder.train(training), dense.sequences(Q_LENGTHS, WIDTH)
    masks = [torch.arange(n) % 3 == 1 for n in Q_LENGTHS]
    with torch.set_grad_enabled(training):
        want = [(encoder(x[None], src_key_padding_mask=m[None]), None) for x, m in zip(xs, masks)]
        got = encoder(jagged(xs), src_key_padding_mask=jagged(masks))
        # Without gradients, the dense encoder's own fast path zeroes its output at padding.
        for mine, (theirs, _), mask in zip(got.unbind(), want, masks):
            dense.assert_close(mine[~mask], theirs[0, ~mask], torch.float64)


def test_an_empty_sequence_passes_through_an_encoder():
    encoder, xs = transformer().encoder, dense.sequences([3, 0, 4], WIDTH)
    want = [(encoder(x[None]) if len(x) else x[None], None) for x in xs]
    check(encoder, (encoder(jagged(xs)), None), want, xs)


@pytest.mark.parametrize("training", [False, True])
def test_compiled_transformer(training):
    model = transformer().train(training)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.set_grad_enabled(training):
        check_transformer(model, compiled, K_LENGTHS, Q_LENGTHS)
        with torch.compiler.set_stance("fail_on_recompile"):
            check_transformer(model, compiled, [7, 20, 2, 4], [3, 3, 15, 9])


def test_compiled_module_with_weights_and_extra_keys():
    module, xs = attention_module(**CONSTRUCTORS[-1]), dense.sequences(Q_LENGTHS, WIDTH)

    def attend(x):
        out, weights = module(x, x, x)
        return out, weights.square().sum(-1)

    got = torch.compile(attend, backend="aot_eager", fullgraph=True)(jagged(xs))
    check(module, got, [attend(x[None]) for x in xs], xs)


@pytest.mark.parametrize(
    ("norm_first", "calls"), [(False, [(False, False), (True, False)]), (True, [(True, True)])]
)
def test_a_compiled_encoder_layer_keeps_is_causal_on_its_inference_fast_path(norm_first, calls):
    options = {"activation": "gelu" if norm_first else "relu", "norm_first": norm_first}
    layer = randomised(nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True, **options)).eval()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    xs = dense.sequences(Q_LENGTHS, WIDTH)
    masks = [torch.arange(n) % 3 == 1 for n in Q_LENGTHS]
    for causal, padded in calls:
        want = []
        for x, mask in zip(xs, masks):
            square = causal_mask(len(x)).isinf() if causal else None
            want.append((layer(x[None], square, mask[None] if padded else None), None))
        with torch.no_grad():
            got = compiled(jagged(xs), None, jagged(masks) if padded else None, causal)
            check(layer, (got, None), want)


def test_a_compiled_module_gives_weights_on_its_inference_fast_path():
    module, xs = attention_module().eval(), dense.sequences(Q_LENGTHS, WIDTH)

    def attend(x, mask=None):
        out, weights = module(x, x, x, attn_mask=mask, is_causal=True, average_attn_weights=False)
        return out, weights.square().sum(-1)

    want = [attend(x[None], causal_mask(len(x), dtype=x.dtype)) for x in xs]
    with torch.no_grad():
        check(module, torch.compile(attend, backend="aot_eager", fullgraph=True)(jagged(xs)), want)


def test_compiled_module_with_one_dense_side():
    module, xs = attention_module(), dense.sequences(Q_LENGTHS, WIDTH)
    y = torch.randn(4, 3, WIDTH, dtype=torch.float64, requires_grad=True)

    def attend(x, y):
        pooled, weights = module(y, x, x)
        return module(x, pooled, pooled, need_weights=False)[0], weights

    got = torch.compile(attend, backend="aot_eager", fullgraph=True)(jagged(xs), y)
    check(module, got, [attend(a[None], b[None]) for a, b in zip(xs, y)], xs, [y])
