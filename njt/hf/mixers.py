"""Recurrent layers, whose convolution and scan run on the packed tokens of all sequences.

A layer runs a copy of its own stock `forward`, in which the names of those functions mean their
packed forms. So transformers is left as it is. A scope, or a proof, follows all other calls.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType

import torch
from torch import Tensor, nn

from njt._torch.functorch import functorch_is_active, outside_transforms
from njt.core.autograd.link import packed_values_as, wrap
from njt.core.scope import thread
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.hf import attention, linear_layers, packed_forms
from njt.hf.models import Arguments, Model, Output, is_a_model
from njt.hf.packed_attention import PackedAttention
from njt.hf.packed_forms import FORMS, PackedForm
from njt.vectorize import Tokenwise, outside_the_scope

_LIBRARIES, _MODELS = ("transformers.", "kernels."), "transformers.models."
# Without their CUDA package, which takes no jagged batch, these decline and the layer goes on.
_FUSED_LAYERS = ("mamba_inner_fn", "mamba2_split_conv1d_scan_combined")
_OF_DOCUMENTS = ("cu_seqlens", "seq_idx")
_CACHED_FUNCTION = type(functools.cache(len))
_PLAIN = (bool, int, float, str, type(None))


def _free_variables(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def _home(function: object) -> str:
    """The module that defines a function. `functools.wraps` cannot disguise it."""
    return function.__globals__.get("__name__", "") if type(function) is FunctionType else ""


def _stock_function(value: Output) -> FunctionType | None:
    """None unless it is from transformers or from `kernels`, which may hold it in a module."""
    if isinstance(value, nn.Module) and _home(type(value).forward).startswith("kernels."):
        cell = _free_variables(type(value).forward).get("func")  # type: ignore[arg-type]
        value = None if cell is None or "forward" in vars(value) else cell.cell_contents
    elif type(value) is _CACHED_FUNCTION:
        value = value.__wrapped__
    return value if _home(value).startswith(_LIBRARIES) else None


def _undecorated(value: object) -> FunctionType | None:
    """A function of a model's file, if only those libraries have decorated it."""
    function = _stock_function(value)
    if function is not None and "__wrapped__" in vars(function):
        return _undecorated(vars(function)["__wrapped__"])
    return function if _home(function).startswith(_MODELS) else None


def _global_names(code: CodeType) -> Iterator[str]:
    """With the names of attributes, which do no harm."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _global_names(constant)


def _callees(function: FunctionType) -> dict[str, object]:
    """What it names of its file's functions, or of what has been put in their place."""
    found = {name: function.__globals__.get(name) for name in _global_names(function.__code__)}
    return {name: x for name, x in found.items() if callable(x) and not isinstance(x, type)}


def _reachable(function: FunctionType, found: dict[str, object]) -> dict[str, object]:
    for name, callee in _callees(function).items():
        if name not in found:
            found[name] = callee
            if (inner := _undecorated(callee)) is not None:
                _reachable(inner, found)
    return found


def is_a_mixer(module: nn.Module) -> bool:
    return _mixes(type(module))


def _mixes(kind: type[nn.Module]) -> bool:
    function = _undecorated(kind.forward)
    return function is not None and not FORMS.keys().isdisjoint(_reachable(function, {}))


def has_some(model: Model) -> bool:
    parts = (x for x in model.modules() if hasattr(type(x), "njt_stock_forward"))
    return any(_mixes(part.njt_options.parent) for part in parts if not is_a_model(part))


def _packed_sequences() -> Ragged | None:
    """Those of a model that runs on plain packed tensors. Its proof has seen the same calls."""
    server = attention.serving.server
    return server.ragged if type(server) is PackedAttention else None


def forward(module: Model, args: tuple, kwargs: Arguments) -> Output:
    if torch.compiler.is_compiling() or "njt_stock_forward" in vars(module):
        return module.njt_stock_forward(*args, **kwargs)
    if thread.active is None and _packed_sequences() is None:
        return module.njt_stock_forward(*args, **kwargs)
    # Copied for each call, so that it follows whatever is patched later.
    return _with_packed_forms(module.njt_options.parent.forward, ())(module, *args, **kwargs)


def _with_packed_forms(value: Output, callers: tuple[object, ...]) -> Callable[..., Output]:
    """A copy of a stock function and of its decorators. Any other function is left as it is."""
    function = _stock_function(value)
    if function is None or _undecorated(function) is None or function in callers:
        return value
    names, cells, callers = function.__globals__, function.__closure__, (*callers, function)
    if (inner := vars(function).get("__wrapped__")) is not None:
        replaced = CellType(_with_packed_forms(inner, callers))
        cells = cells and tuple(replaced if x.cell_contents is inner else x for x in cells)
    else:
        names = names | {
            name: _in_place_of(name, x, callers) for name, x in _callees(function).items()
        }
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _in_place_of(name: str, callee: Output, callers: tuple[object, ...]) -> Callable[..., Output]:
    if name in FORMS:
        return functools.partial(_call, name, callee)
    if name in _FUSED_LAYERS:
        return _undecorated(callee) or callee
    return _with_packed_forms(callee, callers)


def _call(name: str, stock: Callable[..., Output], /, *args: object, **kwargs: object) -> Output:
    form, function = FORMS[name], _undecorated(stock)
    result: Tensor | None
    if (ragged := _packed_sequences()) is not None:
        assert function is not None
        with linear_layers.left_alone():
            result = packed_forms.run_packed(form, ragged, _arguments_of(function, args, kwargs))
    elif function is None or (result := _in_a_scope(name, function, args, kwargs)) is None:
        return stock(*args, **kwargs)
    return (result, None) if form.returns_a_state else result


def _in_a_scope(name: str, function: FunctionType, args: tuple, kwargs: Arguments) -> Tensor | None:
    """None if the stock function must run."""
    scope, form = thread.active, FORMS[name]
    is_usual = scope is not None and not (scope.leak or scope.totals_in or scope.is_reordered)
    if not is_usual or any(kwargs.get(key) is not None for key in _OF_DOCUMENTS):
        return None
    with outside_the_scope():
        arguments = _arguments_of(function, args, kwargs)
        ragged = _lengths_in(form, arguments)
        if ragged is None or not _computes_the_same(name, function, arguments):
            return None
        if isinstance(scope, Tokenwise):
            if not ragged.equals(scope.ragged):
                return None
            scope.has_scanned = True
        for key, dim in form.token_dims.items():
            if arguments.get(key) is not None:
                arguments[key] = packed_values_as(arguments[key], Layout(ragged, dim))
        result = packed_forms.run_packed(form, ragged, arguments)
        return wrap(result, Layout(ragged, form.result_dim))


def _arguments_of(function: FunctionType, args: tuple, kwargs: Arguments) -> Arguments:
    """Those that it names, with their defaults. Its `**kwargs` are there for other kernels."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return {name: x for name, x in bound.arguments.items() if name != "kwargs"}


def _lengths_in(form: PackedForm, arguments: Arguments) -> Ragged | None:
    """None unless the packed form can take these arguments."""
    raggeds = []
    for name, x in arguments.items():
        if x is None or x is False:
            continue
        if name in form.token_dims:
            if type(x) is not JaggedTensor or x._layout.dims != (form.token_dims[name],):
                return None
            raggeds.append(x._layout.ragged)
        elif name not in (*packed_forms.parameters_of(form), *form.ignored) or (
            type(x) not in (Tensor, nn.Parameter) and not _is_plain(x)
        ):
            return None
    if not raggeds or functorch_is_active():
        return None
    first = raggeds[0]
    is_known = all(each.can_be_read and each.device.type != "meta" for each in raggeds)
    return first if is_known and first.total and all(map(first.equals, raggeds)) else None


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, (tuple, list)) else [value]
    return all(type(item) in _PLAIN for item in items)


def _computes_the_same(name: str, function: FunctionType, arguments: Arguments) -> bool:
    """Whether all of `function` is stock, and this release of it agrees with the packed form."""
    helpers = tuple(map(_stock_function, _reachable(function, {}).values()))
    if None in helpers:
        return False

    def kind_of(x: object) -> object:
        if type(x) is JaggedTensor:
            dim, sizes = x._layout.dims[0], x._data.shape
            return torch.Size([*sizes[:dim], 1, *sizes[dim + 1 :]])
        return x.shape if isinstance(x, Tensor) else tuple(x) if type(x) is list else x

    kinds = tuple((key, kind_of(x)) for key, x in arguments.items())
    return _agrees(name, function, tuple(x.__code__ for x in (function, *helpers) if x), kinds)


@functools.lru_cache(maxsize=64)
def _agrees(
    name: str,
    function: FunctionType,
    codes: tuple[CodeType, ...],
    kinds: tuple[tuple[str, object], ...],
) -> bool:
    """With other `codes`, the answer is found again."""
    with outside_transforms():
        return packed_forms.agrees(FORMS[name], function, dict(kinds))
