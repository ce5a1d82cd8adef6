import abc
import collections
import contextlib
import contextvars
import copy
import cProfile
import dataclasses
import enum
import functools
import gc
import itertools
import os
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import njt
from tests.support import dense_models
from tests.support.alone import alone, gradients_of


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_compiled_as_alone(compiled, function, sequences, leaves=()):
    outputs = list(compiled(njt.nested_tensor(sequences)).unbind())
    got = [*outputs, *gradients_of(outputs, leaves)]
    assert_close(got, alone(function, sequences, leaves), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: dense_models.StoredMask(fused=True),
        dense_models.Sinusoidal,
        dense_models.WindowAndSlopes,
    ],
)
def test_twenty_batches_compile_at_most_twice(build):
    model, counter, sizes = build(), CompileCounterWithBackend("aot_eager"), random.Random(0)
    compiled = torch.compile(njt.vectorize(model), fullgraph=True, backend=counter)
    for _ in range(20):
        ids = [torch.randint(50, (sizes.randint(2, 20),)) for _ in range(sizes.randint(2, 6))]
        assert_compiled_as_alone(compiled, model, ids, list(model.parameters()))
    assert counter.frame_count <= 2


def test_a_graph_follows_what_the_function_holds():
    layer, table, factor = nn.Linear(4, 4), torch.randn(9, 4), 2

    def forward(x):
        y = layer(x + table[: x.shape[1]]) * factor
        return {"y": -y if layer.training else y, "nothing": None}

    vectorized = njt.vectorize(forward)
    compiled = torch.compile(
        lambda x: vectorized(x.sin())["y"], fullgraph=True, backend="aot_eager"
    )
    sequences = [torch.randn(n, 4) for n in (3, 5)]
    for step in range(5):
        assert_compiled_as_alone(compiled, lambda x: forward(x.sin())["y"], sequences, [layer.bias])
        table, factor = table + (step == 0), factor + (step == 1)
        layer = layer.eval() if step == 2 else nn.Linear(4, 4) if step == 3 else layer


def test_a_branch_on_the_length_is_asserted():
    forward = njt.vectorize(lambda x: x * 2 if x.shape[1] > 1 else x)
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    assert compiled(njt.nested_tensor([torch.ones(2), torch.ones(3)])).sum() == 10
    with pytest.raises(RuntimeError, match="compiled for `T > 1` being True"):
        compiled(njt.nested_tensor([torch.ones(1), torch.ones(4)]))


def test_a_function_that_keeps_count_is_refused():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = 0

        def forward(self, x):
            self.steps += 1
            return x * self.steps

    model = Counting()
    with pytest.raises(Exception, match="assigns to 'steps'"):
        torch.compile(njt.vectorize(model), fullgraph=True, backend="aot_eager")(
            njt.nested_tensor([[1.0]])
        )
    assert model.steps == 0


def test_compiled_layers_inside_are_right():
    model = dense_models.StoredMask()
    model.qkv.compile(backend="aot_eager")
    add = torch.compile(lambda x: x + torch.arange(x.shape[1])[:, None], backend="aot_eager")
    ids = [torch.randint(50, (n,)) for n in (3, 5)]
    assert_compiled_as_alone(njt.vectorize(lambda x: add(model(x))), lambda x: add(model(x)), ids)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers.append(nn.Linear(4, 4)),
        lambda model: setattr(model, "activation", torch.cos),
        lambda model: model.layers[0].register_forward_hook(lambda *call: -call[2]),
    ],
)
def test_a_graph_follows_new_layers_functions_and_hooks(change):
    class Model(nn.Module):
        def forward(self, x):
            return self.activation(self.layers(x)) / x.shape[1]

    model, sequences = Model(), [torch.randn(n, 4) for n in (3, 5)]
    model.layers, model.activation = nn.Sequential(nn.Linear(4, 4)), torch.sin
    compiled = torch.compile(njt.vectorize(model), fullgraph=True, backend="aot_eager")
    assert_compiled_as_alone(compiled, model, sequences)
    change(model)
    assert_compiled_as_alone(compiled, model, sequences)


class Scaled(nn.Module):
    """`factor` reads a number or a tensor off the module."""

    default = 2.0

    def __init__(self, factor, **attributes):
        super().__init__()
        self.factor = factor
        vars(self).update(attributes)

    @property
    def doubled(self):
        return 2 * self.scale

    def from_a_global(self):
        return helper()

    def forward(self, x):
        return x * self.factor(self) / x.shape[1]


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: object


class Reversal(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -Reversal.strength


Mode = enum.Enum("Mode", "FIRST SECOND")
Pair = collections.namedtuple("Pair", "first second")
SCALE, TABLE, VARIABLE = 2.0, torch.ones(4), contextvars.ContextVar("scale", default=2.0)
settings = types.ModuleType("settings")
settings.scale, settings.table = 2.0, torch.ones(4)
this = sys.modules[__name__]


def helper(offset=1.0, *, factor=1.0):
    return (SCALE * TABLE + offset) * factor


def imported_inside(_):
    from settings import scale

    return scale


def chain_of(depth, scale):
    return types.SimpleNamespace(next=chain_of(depth - 1, scale)) if depth else Slotted(scale)


def threes():
    return torch.full((4,), 3.0)


# What the module reads, what it holds as `held` at first, and what it holds afterwards.
REPLACED = {
    "tuple": (lambda m: m.held[1], (1, 2), (1, 3)),
    "type of number": (lambda m: isinstance(m.held, int) + 1, 1, 1.0),
    "enum": (lambda m: m.held.value, Mode.FIRST, Mode.SECOND),
    "numpy float": (lambda m: m.held, np.exp(0.1), np.exp(0.9)),
    "set": (lambda m: 1 + ("a" in m.held), {"b"}, {"a"}),
    "longer list": (lambda m: sum(m.held), [1], [1, 2]),
    "tuple as a key": (lambda m: m.held[0, 1], {(0, 1): 2}, {(0, 1): 3}),
    "none": (lambda m: 2 if m.held is None else m.held, None, threes()),
    "shape": (lambda m: len(m.held), torch.ones(2), torch.ones(3)),
    "partial": (lambda m: m.held(2), functools.partial(pow, 2), functools.partial(pow, 3)),
}
# These tensors are inputs, so the graph stays.
REPLACED_TENSORS = {
    "list": (lambda m: m.held[0], [torch.ones(4)], [threes()]),
    "tuple": (lambda m: m.held[1][0], (1, (torch.ones(4),)), (1, (threes(),))),
    "named tuple": (lambda m: m.held.second, Pair(1, torch.ones(4)), Pair(1, threes())),
    "dict": (lambda m: m.held["a"], {"a": torch.ones(4)}, {"a": threes()}),
}
# What the module reads, its attributes, and a change, which may use pytest's `monkeypatch`.
CHANGED = {
    "class attribute": (lambda m: m.default, {}, lambda m, p: p.setattr(Scaled, "default", 3)),
    "shadowed": (lambda m: m.default, {}, lambda m, p: setattr(m, "default", 3)),
    "new attribute": (lambda m: getattr(m, "new", 1), {}, lambda m, p: setattr(m, "new", 3)),
    "deleted": (lambda m: 1 + hasattr(m, "old"), {"old": 1}, lambda m, p: delattr(m, "old")),
    "property": (lambda m: m.doubled, {"scale": 1}, lambda m, p: setattr(m, "scale", 3)),
    "computed name": (
        lambda m: getattr(m, f"scale_{len(m.kind)}"),
        {"kind": "ab", "scale_2": 1},
        lambda m, p: setattr(m, "scale_2", 3),
    ),
    "method": (
        lambda m: m.from_a_global(),
        {},
        lambda m, p: p.setattr(Scaled, "from_a_global", lambda _: 7),
    ),
    "class": (
        lambda m: m.inner.default,
        {"inner": Scaled(None)},
        lambda m, p: setattr(m.inner, "__class__", type("Other", (Scaled,), {"default": 5})),
    ),
    "forward": (lambda m: 1, {}, lambda m, p: setattr(m, "forward", torch.sin)),
    "global": (Scaled.from_a_global, {}, lambda m, p: p.setattr(this, "SCALE", 3)),
    "global tensor": (Scaled.from_a_global, {}, lambda m, p: p.setattr(this, "TABLE", threes())),
    "default": (Scaled.from_a_global, {}, lambda m, p: p.setattr(helper, "__defaults__", (5,))),
    "keyword default": (
        Scaled.from_a_global,
        {},
        lambda m, p: p.setitem(helper.__kwdefaults__, "factor", 5),
    ),
    "python module": (lambda m: settings.scale, {}, lambda m, p: p.setattr(settings, "scale", 3)),
    "its tensor": (
        lambda m: settings.table,
        {},
        lambda m, p: p.setattr(settings, "table", threes()),
    ),
    "late import": (imported_inside, {}, lambda m, p: p.setattr(settings, "scale", 3)),
    "patched torch": (
        lambda m: nn.functional.softplus(TABLE),
        {},
        lambda m, p: p.setattr(nn.functional, "softplus", torch.cos),
    ),
    "deep slot": (
        lambda m: m.held.next.next.next.scale,
        {"held": chain_of(3, torch.ones(4))},
        lambda m, p: setattr(m.held.next.next.next, "scale", 3),
    ),
    "array": (lambda m: float(m.held[0]), {"held": np.ones(2)}, lambda m, p: m.held.fill(3)),
    "deque": (
        lambda m: m.held[-1],
        {"held": collections.deque([1])},
        lambda m, p: m.held.append(3),
    ),
    "order": (
        lambda m: next(iter(m.held.values())),
        {"held": collections.OrderedDict(a=1, b=2)},
        lambda m, p: m.held.move_to_end("a"),
    ),
    "user dict": (
        lambda m: m.held["a"],
        {"held": collections.UserDict(a=1)},
        lambda m, p: m.held.update(a=3),
    ),
    "thread's own": (
        lambda m: getattr(m.held, "scale", 1),
        {"held": threading.local()},
        lambda m, p: setattr(m.held, "scale", 3),
    ),
    "learning rate": (
        lambda m: m.held.param_groups[0]["lr"],
        {"held": torch.optim.SGD([torch.ones(1)], lr=1.0)},
        lambda m, p: m.held.param_groups[0].update(lr=3.0),
    ),
    "context variable": (lambda m: VARIABLE.get(), {}, lambda m, p: VARIABLE.set(3)),
    "environment": (
        lambda m: int(os.getenv("NJT_TEST_SCALE", "1")),
        {},
        lambda m, p: p.setenv("NJT_TEST_SCALE", "3"),
    ),
}


def compiled_whole(function):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(njt.vectorize(function), fullgraph=True, backend=counter), counter


def some_sequences():
    return [torch.randn(n, 4) for n in (3, 5)]


def count_compiles_around(change, model):
    (compiled, counter), sequences = compiled_whole(model), some_sequences()
    assert_compiled_as_alone(compiled, model, sequences)
    change()
    for _ in range(2):
        assert_compiled_as_alone(compiled, model, sequences)
    return counter.frame_count


@pytest.mark.parametrize("kind", REPLACED)
def test_a_graph_follows_a_replaced_value(kind):
    factor, first, second = REPLACED[kind]
    model = Scaled(factor, held=first)
    assert count_compiles_around(lambda: setattr(model, "held", second), model) == 2


@pytest.mark.parametrize("kind", REPLACED_TENSORS)
def test_a_graph_takes_replaced_tensors_as_inputs(kind):
    factor, first, second = REPLACED_TENSORS[kind]
    model = Scaled(factor, held=first)
    assert count_compiles_around(lambda: setattr(model, "held", second), model) == 1


@pytest.mark.parametrize("kind", CHANGED)
def test_a_graph_follows_a_change(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", settings)
    factor, attributes, change = CHANGED[kind]
    model = Scaled(factor, **attributes)
    assert count_compiles_around(lambda: change(model, monkeypatch), model) <= 2


def test_equal_values_and_unread_attributes_keep_the_graph():
    model = Scaled(lambda m: m.held[0], held=[1.5], steps_done=0)
    equal = {"held": [float("1.5")], "steps_done": 1, "best_loss": torch.ones(())}
    assert count_compiles_around(lambda: vars(model).update(equal), model) == 1


def test_a_subclass_hook_of_another_package_is_not_followed():
    asked = []

    class Interface(abc.ABC):  # noqa: B024
        pass

    class Other(Interface):  # the check reaches it, but no attribute does
        @classmethod
        def __subclasshook__(cls, subclass):
            asked.append(subclass)
            return NotImplemented

    model = Scaled(lambda m: 2 if isinstance(m, Interface) else 3)
    assert_compiled_as_alone(compiled_whole(model)[0], model, some_sequences())
    assert asked


def test_a_graph_follows_a_hook_on_all_modules():
    with contextlib.ExitStack() as hooks:
        register = nn.modules.module.register_module_forward_hook
        model = nn.Linear(4, 4)
        compiled, sequences = compiled_whole(model)[0], some_sequences()
        assert_compiled_as_alone(compiled, model, sequences)
        hooks.enter_context(
            register(lambda module, _, y: -y if module.__dict__ is vars(model) else y)
        )
        assert_compiled_as_alone(compiled, model, sequences)


def test_a_graph_follows_what_a_backward_reads(monkeypatch):
    layer, sequences = nn.Linear(4, 4), some_sequences()

    def forward(x):
        return Reversal.apply(layer.bias) * x

    compiled = compiled_whole(forward)[0]
    for strength in 1.0, 3.0:
        monkeypatch.setattr(Reversal, "strength", strength)
        assert_compiled_as_alone(compiled, forward, sequences, [layer.bias])


def test_a_graph_follows_frozen_and_converted_parameters():
    model, sequences = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), some_sequences()
    model[1].weight = model[0].weight
    compiled = compiled_whole(model.requires_grad_(False))[0]
    assert not compiled(njt.nested_tensor(sequences)).requires_grad
    assert_compiled_as_alone(compiled, model.requires_grad_(), sequences, [model[0].weight])
    model[1].weight = nn.Parameter(torch.randn(4, 4))
    assert_compiled_as_alone(compiled, model, sequences, list(model.parameters()))


def test_two_calls_share_a_graph():
    first, second = Scaled(Scaled.from_a_global), nn.Linear(4, 4)
    calls = njt.vectorize(first), njt.vectorize(second)
    compiled = torch.compile(lambda x: calls[1](calls[0](x)), fullgraph=True, backend="aot_eager")
    assert_compiled_as_alone(compiled, lambda x: second(first(x)), some_sequences(), [second.bias])


@pytest.mark.parametrize("place", ["attribute", "list", "global", "nonlocal"])
def test_a_change_earlier_in_the_compiled_code_is_seen(place, monkeypatch):
    monkeypatch.setattr(this, "SCALE", 2.0)
    enclosed = 1
    model = Scaled(lambda m: m.scale * m.held[0] * SCALE * enclosed, scale=1, held=[1])
    vectorized = njt.vectorize(model)

    def step(x):
        global SCALE
        nonlocal enclosed
        if place == "attribute":
            model.scale = 3
        elif place == "list":
            model.held[0] = 3
        elif place == "global":
            SCALE = 3
        else:
            enclosed = 3
        return vectorized(x)

    assert_compiled_as_alone(torch.compile(step, backend="aot_eager"), model, some_sequences())


def cached_table():
    table = functools.cache(lambda: torch.arange(4.0))
    return lambda m: table()


def counter_in_a_cell():
    count = 0

    def factor(_):
        nonlocal count
        count += 1
        return count

    return factor


def tagged():
    tensor = torch.ones(4)
    tensor.strength = 3
    return tensor


# Each makes a module, anew, that a graph cannot stand for.
UNGUARDABLE = {
    "calls Random.random": lambda: Scaled(lambda m: random.random()),
    "uses a Random,": lambda: Scaled(lambda m: random.randint(1, 99)),
    "uses a RandomState": lambda: Scaled(lambda m: np.random.rand()),
    "uses a Generator": lambda: Scaled(lambda m: m.rng.random(), rng=np.random.default_rng(0)),
    "uses a count": lambda: Scaled(lambda m: next(m.steps), steps=itertools.count(1)),
    "uses a partial": lambda: Scaled(lambda m: m.draw(), draw=functools.partial(random.random)),
    "calls time": lambda: Scaled(lambda m: 1 + (time.time() < 0)),
    "calls print": lambda: Scaled(lambda m: print("step") or 1),
    "calls manual_seed": lambda: Scaled(lambda m: torch.manual_seed(0) and torch.rand(4)),
    "changes a list": lambda: Scaled(lambda m: m.seen.append(1) or len(m.seen), seen=[]),
    "changes a dict": lambda: Scaled(lambda m: m.memo.setdefault(0, torch.ones(4)), memo={}),
    "changes a NumPy array": lambda: Scaled(lambda m: float(m.n.__iadd__(1)[0]), n=np.ones(1)),
    "assigns to 'last'": lambda: Scaled(lambda m: setattr(m, "last", torch.ones(4)) or m.last),
    "assigns to a nonlocal": lambda: Scaled(counter_in_a_cell()),
    "keeps a tensor in the cache": lambda: Scaled(cached_table()),
    "reads the attribute 'strength'": lambda: Scaled(
        lambda m: getattr(m.held, "strength", 1), held=tagged()
    ),
}


@pytest.mark.parametrize("reason", UNGUARDABLE)
def test_what_cannot_be_guarded_runs_eagerly_or_is_refused(reason, capsys):
    def three_calls(call):
        random.seed(0), np.random.seed(0)
        return [list(call(batch).unbind()) for _ in range(3)], capsys.readouterr().out

    batch, model = njt.nested_tensor(some_sequences()), UNGUARDABLE[reason]()
    with pytest.raises(RuntimeError, match=f"cannot compile a function that {reason}"):
        compiled_whole(model)[0](batch)
    torch.compiler.reset()
    got, printed = three_calls(torch.compile(njt.vectorize(model), backend="aot_eager"))
    expected, expected_print = three_calls(njt.vectorize(UNGUARDABLE[reason]()))
    assert_close(got, expected)
    assert printed == expected_print


def test_hooks_collect_real_activations_and_gradients():
    layer, seen, sequences = nn.Linear(4, 4), [], some_sequences()
    expected = torch.stack([layer(x).mean(0) for x in sequences])
    compiled = torch.compile(njt.vectorize(nn.Sequential(layer)), backend="aot_eager")
    compiled(njt.nested_tensor(sequences))
    with layer.register_forward_hook(lambda _, __, y: seen.append(y.mean(1))):
        compiled(njt.nested_tensor(sequences))
    assert_close(seen, [expected])

    def forward(x):
        scale = layer.bias * 2
        scale.register_hook(seen.append)
        return x * scale

    seen.clear()
    torch.compile(njt.vectorize(forward), backend="aot_eager")(
        njt.nested_tensor(sequences)
    ).sum().backward()
    assert_close(seen, [torch.cat(sequences).sum(0)])


@pytest.mark.parametrize("name", ["grad", "strength"])
def test_a_new_attribute_of_a_tensor_is_seen(name):
    model = Scaled(lambda m: 1 + (m.held.grad is None), held=torch.ones(4))
    if name == "strength":
        model.factor = lambda m: 1 + hasattr(m.held, "strength")
    compiled, sequences = torch.compile(njt.vectorize(model), backend="aot_eager"), some_sequences()
    assert_compiled_as_alone(compiled, model, sequences)
    setattr(model.held, name, threes())
    assert_compiled_as_alone(compiled, model, sequences)


def test_a_break_leaves_other_functions_compiled():
    batch, counter = njt.nested_tensor(some_sequences()), CompileCounterWithBackend("aot_eager")
    for factor in (lambda m: random.random(), lambda m: 2):
        torch.compile(njt.vectorize(Scaled(factor)), backend=counter)(batch)
    assert counter.frame_count == 1


def test_any_result_can_be_returned_after_a_break():
    compiled = torch.compile(njt.vectorize(lambda x: Slotted(x * 2)), backend="aot_eager")
    assert compiled(njt.nested_tensor([[1.0], [2.0, 3.0]])).scale.tolist() == [[2], [4, 6]]


@pytest.mark.parametrize("drop", ["model", "graph"])
def test_nothing_outlives_the_model_or_its_graph(drop):
    model = njt.vectorize(nn.Sequential(nn.Linear(4, 4)))
    torch.compile(model, fullgraph=True, backend="aot_eager")(njt.nested_tensor(some_sequences()))
    layer = weakref.ref(model[0])
    if drop == "model":
        del model
    else:
        del model[0]
        torch.compiler.reset()
    for _ in range(3):
        gc.collect()
    assert layer() is None


def test_a_profiler_keeps_running():
    def after():
        pass

    with cProfile.Profile() as profiler:
        compiled_whole(torch.sin)[0](njt.nested_tensor(some_sequences()))
        after()
    assert after.__code__ in [entry.code for entry in profiler.getstats()]


def test_stock_layers_compile_whole_under_a_checkpoint():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    compiled = compiled_whole(lambda x: checkpoint(layer, x, use_reentrant=False))[0]
    assert_compiled_as_alone(compiled, layer, some_sequences(), list(layer.parameters()))


@pytest.mark.parametrize("effect", ["append", "item"])
def test_a_custom_backward_keeps_its_side_effects(effect):
    seen, bias = [None], nn.Parameter(torch.ones(4))

    def append(ctx, gradient):
        seen.append(gradient)
        return gradient

    def item(ctx, gradient):
        seen[0] = gradient
        return gradient

    spy = type("Spy", (Reversal,), {"backward": staticmethod(locals()[effect])})
    compiled = torch.compile(njt.vectorize(lambda x: x * spy.apply(bias)), backend="aot_eager")
    sequences = some_sequences()
    compiled(njt.nested_tensor(sequences)).sum().backward()
    assert_close(seen[-1], torch.cat(sequences).sum(0))


@pytest.mark.parametrize("name", ["Bert", "Llama"])
def test_a_model_that_installs_its_own_hooks_compiles_whole(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(vocab_size=20, num_hidden_layers=1, **sizes)
    stock, ids = transformers.AutoModel.from_config(config).eval(), [[1, 2, 3], [4, 5]]
    model, counter = njt.hf.unpad(copy.deepcopy(stock)), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    expected = [stock(torch.tensor([x]), output_hidden_states=True).hidden_states for x in ids]
    for run in compiled, compiled, model:
        got = run(njt.nested_tensor(ids), output_hidden_states=True).hidden_states
        assert_close([x.unbind() for x in got], [[x[0] for x in each] for each in zip(*expected)])
    assert counter.frame_count == 1


def test_a_graph_follows_lora_adapters():
    peft = pytest.importorskip("peft")

    def config():
        return peft.LoraConfig(target_modules=["0"], r=2, init_lora_weights=False)

    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), config())
    model.add_adapter("other", config())
    (compiled, counter), sequences = compiled_whole(model), some_sequences()
    changes = model.merge_adapter, model.unmerge_adapter, lambda: model.set_adapter("other")
    for change in lambda: None, *changes:
        change()
        trained = [x for x in model.parameters() if x.requires_grad and change != changes[0]]
        assert_compiled_as_alone(compiled, model, sequences, trained)
    counts = []
    for _ in range(3):
        with model.disable_adapter():
            assert_compiled_as_alone(compiled, model, sequences)
        assert_compiled_as_alone(compiled, model, sequences, trained)
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1]


def test_the_garbage_collector_s_callbacks_are_not_the_function_s():
    def allocating(x):
        lists = [[] for _ in range(3000)]  # enough to start a collection
        return x * len(lists)

    def callback(*_):
        time.perf_counter()

    gc.callbacks.append(callback)
    try:
        x = njt.nested_tensor([[1.0], [2.0, 3.0]])
        compiled = torch.compile(njt.vectorize(allocating), fullgraph=True, backend="aot_eager")
        assert compiled(x).tolist() == [[3000], [6000, 9000]]
    finally:
        gc.callbacks.remove(callback)
