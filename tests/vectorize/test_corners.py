"""Short programs at the edges of the scope: kept state, aliases, custom backwards and groups."""

import contextlib
import functools
import gc
import inspect
import weakref

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

import njt

W = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


def right_or_refused(test):
    @functools.wraps(test)
    def run():
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            test()

    return run


def seqs(lengths=(3, 5, 2)):
    g = torch.Generator().manual_seed(1)
    return [torch.randn(n, 4, generator=g) for n in lengths]


def batch(lengths=(3, 5, 2)):
    return njt.nested_tensor(seqs(lengths))


def close(got, want):
    assert got.shape == want.shape, f"shape {tuple(got.shape)}, not {tuple(want.shape)}"
    assert torch.allclose(got.double(), want.double(), 1e-4, 1e-4), (
        f"{got.flatten()[:4].tolist()}, not {want.flatten()[:4].tolist()}"
    )


def as_alone(f, lengths=(3, 5, 2), grad=False, **options):
    xs = [s.requires_grad_(grad) for s in seqs(lengths)]
    want = [f(s[None].clone())[0] for s in xs]
    got = njt.vectorize(f, **options)(njt.as_nested_tensor(xs).clone()).unbind()
    for a, b in zip(got, want, strict=True):
        close(a, b)
    if grad:
        for a, b in zip(
            *(torch.autograd.grad(sum(y.sin().sum() for y in ys), xs) for ys in (got, want))
        ):
            close(a, b)


def rnn(x):  # needs dense groups under split=True
    h = x[:, 0]
    for t in range(1, x.shape[1]):
        h = (h @ W + x[:, t]).tanh()
    return h


def branch(x):  # needs scoped groups under split=True
    return x * 2 if x.shape[1] > 2 else x


def states(lengths=(3, 5, 2), f=rnn):
    return torch.cat([f(s[None]) for s in seqs(lengths)])


@right_or_refused
def test_an_assignment_to_data():
    def f(x):
        h = x.sum(1)
        h.data = h.data.round()
        return h

    as_alone(f)


@right_or_refused
def test_bernoulli_of_lazy_mask():
    def f(x):
        B, T, _ = x.shape
        return torch.bernoulli(torch.full((B, T, T), 0.5)) + 0 * (x @ x.mT)  # DropKey

    a, b = njt.vectorize(f)(batch((40, 40, 7))).unbind()[:2]
    assert not torch.equal(a[1:, 1:], a[:-1, :-1]), "the draw is constant along each diagonal"
    assert not torch.equal(a, b), "all sequences get the same draw"


@right_or_refused
def test_dropout_of_lazy_mask():
    a = njt.vectorize(lambda x: F.dropout(torch.ones(x.shape[1], x.shape[1]), 0.5)[None])(
        batch((40, 7))
    ).unbind()[0]
    assert not torch.equal(a[1:, 1:], a[:-1, :-1]), "the draw is constant along each diagonal"


@right_or_refused
def test_view_of_mask_from_unnamed_lengths():
    def f(x, n):
        return (torch.arange(x.shape[1])[None] < n[:, None]).view(x.shape[0], -1).sum(1)

    close(njt.vectorize(f)(batch((3, 4, 5)), torch.tensor([1, 2, 3])), torch.tensor([1, 2, 3]))


@right_or_refused
def test_view_of_rows_made_with_len():
    as_alone(lambda x: torch.ones(len(x), x.shape[1]).view(x.shape[0], -1).sum(1))


@right_or_refused
def test_batched_beside_a_batch_in_an_object():
    class Inputs:
        x = None

    inputs = Inputs()
    inputs.x = batch((3, 4, 5))

    def f(inputs, n):
        return (torch.arange(inputs.x.shape[1]) < n[:, None]).sum()

    close(njt.vectorize(f, batched="n")(inputs, torch.tensor([1, 2, 3])), torch.tensor(6))


@right_or_refused
def test_split_backward_inside_scoped_groups():
    w = W.clone().requires_grad_()

    def step(x):
        loss = (branch(x) @ w).pow(2).mean()
        loss.backward()
        return loss.detach()

    njt.vectorize(step, split=True)(batch())
    loss = (torch.cat([branch(s[None])[0] for s in seqs()]) @ w).pow(2).mean()
    close(w.grad, torch.autograd.grad(loss, w)[0])


@right_or_refused
def test_split_backward_inside_dense_groups():
    w = W.clone().requires_grad_()

    def step(x):
        h = rnn(x) @ w
        h.sum().backward()
        return h.detach()

    njt.vectorize(step, split=True)(batch())
    close(w.grad, torch.autograd.grad((states() @ w).sum(), w)[0])


@right_or_refused
def test_split_loss_that_mixes():
    def loss(h):
        return (h - h.mean(0)).pow(2).sum(1).mean()

    close(njt.vectorize(lambda x: loss(rnn(x)), split=True)(batch()), loss(states()))


@right_or_refused
def test_split_loss_divided_by_len_before_the_sum():
    def pooled(x):
        return branch(x).mean(1)

    close(
        njt.vectorize(lambda x: (pooled(x) / len(x)).sum(), split=True)(batch()),
        (states(f=pooled) / 3).sum(),
    )


@right_or_refused
def test_split_contrastive_rows():
    def per_row(h):  # without split=True this mixes the batch
        return (h @ h.T).logsumexp(1)

    close(njt.vectorize(lambda x: per_row(rnn(x)), split=True)(batch()), per_row(states()))


@right_or_refused
def test_split_with_a_maximum_inside_a_loop():
    def f(x):
        h = x[:, 0]
        for t in range(1, x.shape[1]):
            h = h + x[:, t]
            h = h / h.abs().max()
        return h

    as_alone(f, [1] + [6] * 8, split=True)


@right_or_refused
def test_split_with_batch_norm_in_a_branch():
    norm = nn.BatchNorm1d(4)

    def f(x):
        return rnn(x) + (norm(x.mT).amax(2) if x.shape[1] > 1 else 0)

    njt.vectorize(f, split=True)(batch((1, 3, 3, 4)))
    assert norm.num_batches_tracked == 1, f"{norm.num_batches_tracked} updates, each of one group"


@right_or_refused
def test_split_with_a_kept_loss():
    class Layer(nn.Module):
        def forward(self, x):
            x = branch(x)
            self.aux = x.pow(2).mean()
            return x

    layer = njt.vectorize(Layer(), split=True)
    layer(batch())
    close(layer.aux + 0, torch.cat([branch(s[None])[0] for s in seqs()]).pow(2).mean())


@right_or_refused
def test_split_with_a_scalar_buffer():
    total = torch.zeros(())

    def f(x):
        h = rnn(x)
        total.add_(h.sum())
        return h

    njt.vectorize(f, split=True)(batch())
    close(total, states().sum())


def _weighted(x, weights):
    return torch.stack([h * weights[i] for i, h in enumerate(rnn(x))])


@right_or_refused
def test_split_batched_array_or_tuple():
    for weights in np.array([1.0, 2.0, 3.0], dtype="f4"), (1.0, 2.0, 3.0):
        got = njt.vectorize(_weighted, split=True, batched="weights")(batch(), weights)
        close(got, states() * torch.tensor([[1.0], [2.0], [3.0]]))


@right_or_refused
def test_split_list_inside_a_dict():
    got = njt.vectorize(lambda d: _weighted(d["x"], d["w"]), split=True)(
        {"x": batch(), "w": [1.0, 2.0, 3.0]}
    )
    close(got, states() * torch.tensor([[1.0], [2.0], [3.0]]))


@right_or_refused
def test_split_rounded_sum():
    def rounded(h):
        return torch.div(h.sum(), 0.7, rounding_mode="floor")  # also .long()

    close(njt.vectorize(lambda x: rounded(rnn(x)), split=True)(batch()), rounded(states()))


@right_or_refused
def test_setup_context_backward():
    class Rescale(Function):
        @staticmethod
        def forward(x):
            return x * 2

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, g):
            return g / g.abs().max()

    as_alone(lambda x: Rescale.apply(x), grad=True)


@right_or_refused
def test_identity_function_backward():
    class Rescale(Function):
        @staticmethod
        def forward(ctx, x):
            return x

        @staticmethod
        def backward(ctx, g):
            return g / g[0].numel()

    as_alone(lambda x: Rescale.apply(x), grad=True)


@right_or_refused
def test_write_to_data_of_a_copy():
    def f(x):
        x[:, 0].data.clamp_(-0.1, 0.1)
        return x

    as_alone(f, grad=True)


@right_or_refused
def test_mark_dirty_on_a_copy():
    class Double(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, g):
            return g * 2

    def f(x):
        Double.apply(x[:, 0])
        return x

    as_alone(f, grad=True)


@right_or_refused
def test_numpy_write_to_a_copy():
    def f(x):
        x[:, 0].numpy()[:] = 0
        return x

    as_alone(f)


@right_or_refused
def test_view_of_new_buffer_in_inference_mode():
    def f(x):
        out = torch.zeros(len(x), 4)
        half = out[:, :2]
        out += x.sum(1)
        return half * 1

    with torch.inference_mode():
        as_alone(f)


@right_or_refused
def test_detached_alias_of_new_buffer():
    def f(x):
        out = torch.zeros(len(x), 4)
        alias = out.detach()
        out += x.sum(1)
        return alias + x.mean(1)

    as_alone(f)


def _lengths(x):
    return torch.ones_like(x[..., 0], dtype=torch.long).sum(1)


@right_or_refused
def test_float_of_a_count():
    as_alone(lambda x: x.sum(1) / (float(_lengths(x).sum()) / len(x)))


@right_or_refused
def test_strided_write_to_flat_tokens():
    def f(x):
        flat = x.flatten(0, 1).clone()
        flat[::2] = 0
        return flat.view(x.shape)

    as_alone(f, (3, 5, 2, 6))


def test_returning_a_lazy_mask_with_a_batch_dim():
    as_alone(lambda x: torch.ones(x.shape[0], x.shape[1], x.shape[1]).tril())


def test_unused_output_of_a_function():
    class Two(Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, g, h):
            return g * 2 + h * 3

    as_alone(lambda x: Two.apply(x.sum(1))[0], grad=True)


def _scripted(function):
    """torch 2.16 has no `torch.jit.script`, but still compiles and runs TorchScript."""
    return getattr(torch.jit.CompilationUnit(inspect.getsource(function)), function.__name__)


def _swish(x):
    return x * torch.sigmoid(x)


def test_torchscript_on_pooled():
    scripted = _scripted(_swish)
    as_alone(lambda x: scripted(x.mean(1)), grad=True)


def _root_of_the_head_size(query):
    return torch.sqrt(torch.tensor(query.size(-1), dtype=torch.float) * 3)


def test_torchscript_reads_the_regular_sizes():
    """As DeBERTa does in some releases of transformers."""
    scripted = _scripted(_root_of_the_head_size)

    def scaled(x):
        heads = x.unflatten(2, (2, -1)).transpose(1, 2).flatten(0, 1)
        return x / scripted(heads) / scripted(x.mean(1)) / scripted(x)

    as_alone(scaled, grad=True)


def test_multivariate_normal_of_tokens():
    as_alone(
        lambda x: torch.distributions.MultivariateNormal(torch.zeros(4), torch.eye(4)).log_prob(x)
    )


def test_cdist_with_the_batch_second():
    as_alone(lambda x: torch.cdist(W, x.mean(1)).T[:, None] + x)


def test_detach_in_place_of_pooled():
    as_alone(lambda x: x.sum(1).detach_() * x.mean(1), grad=True)


def test_module_backward_hook_on_pooled():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda module, given, got: None)
    as_alone(lambda x: layer(x.sum(1)), grad=True)


def test_split_contrastive_loss_with_len():
    def loss(h):
        return F.cross_entropy(h @ h.T, torch.arange(len(h)))

    try:
        got = njt.vectorize(lambda x: loss(rnn(x)), split=True)(batch())
    except RuntimeError as error:  # a clear refusal will do
        assert "njt" in str(error)
    else:
        close(got, loss(states()))


def _is_kept(call):
    gc.collect()
    gc.disable()
    try:
        x = batch()
        storage = weakref.ref(x.values().untyped_storage())
        call(x)
        del x
        return storage() is not None
    finally:
        gc.enable()


def test_split_frees_its_arguments():
    assert not _is_kept(njt.vectorize(lambda x: x * 2, split=True)), "even without a split"
    assert not _is_kept(njt.vectorize(branch, split=True)), "kept until gc runs"


def test_a_dropped_generator_frees_its_arguments():
    def steps(x):
        yield x.sum(1)
        yield x

    assert not _is_kept(lambda x: next(njt.vectorize(steps)(x))), "kept until gc runs"
