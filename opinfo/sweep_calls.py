"""The calls that the sweep makes: PyTorch's dense `op_db`, and its public names."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .sweep_judge import Call, Cut

Source = dict[str, Callable[[], Iterator[Call]]]  # the calls of each name

_SAMPLES_DRAWN, _SAMPLES_KEPT, _MOST_ELEMENTS = 60, 10, 5000
_UNINITIALISED = re.compile(r"empty|resize|\.new$")

# Which of several equal integers these pick is not defined.
_BREAK_TIES = ("topk", "kthvalue")

# These change global state, touch files or devices, or take code and not data.
_NOT_CALLED = re.compile(
    r"""torch\.(
        set_.* | use_deterministic_algorithms | manual_seed | seed | fork | wait | init_num_threads
        | autocast_.* | clear_autocast_cache | prepare_multiprocessing_environment
        | save | load | from_file | import_ir_module.* | parse_.* | read_vitals | get_device_module
        | compile | cond | while_loop | vmap | classproperty | thread_safe_generator
    ) | Tensor\.(
        share_memory_ | __class__ | __init.* | __new__ | __subclasshook__ | __(set|del|get)attr.*
        | __[gs]etstate__ | __torch_.*
    )""",
    re.VERBOSE,
)
# These describe the storage or the object, which differ by design. They must only not crash.
_OF_THE_STORAGE = re.compile(
    r"""(torch|Tensor|F)\.(
        size | stride | is_contiguous | (const_)?data_ptr | (untyped_)?storage | storage_type
        | values | to_padded_tensor | typename | register_.*hook | is_same_size | has_torch_f.*
        | __(repr|str|format|hash|dir|sizeof|reduce|reduce_ex)__
    )""",
    re.VERBOSE,
)


def from_op_db() -> Source:
    from torch.testing._internal.common_methods_invocations import op_db  # slow to import

    return {op.full_name: functools.partial(_calls_of_entry, op) for op in op_db}


def _calls_of_entry(op: Any) -> Iterator[Call]:
    supported = op.supported_dtypes("cpu")
    inexact = [dtype for dtype in (torch.float64, torch.complex128) if dtype in supported]
    # The op hides its random numbers from the judge when it seeds them itself.
    names = getattr(getattr(op.op, "__code__", None), "co_names", ())
    fixed = "wrapper_set_seed" not in names and not _UNINITIALISED.search(op.name)
    exact = [dtype for dtype in (torch.int32, torch.bool) if dtype in supported]
    exact = [] if op.name in _BREAK_TIES else exact
    for dtype, kept in [*zip(inexact, [_SAMPLES_KEPT]), *zip(exact, [1, 1])]:
        torch.default_generator.manual_seed(0)
        # Not `op.sample_inputs`, which spends most of its time seeding every kind of device.
        drawn = itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), _SAMPLES_DRAWN)
        samples = [(at, sample) for at, sample in enumerate(drawn) if _dims_to_cut(sample.input)]
        for at, sample in samples[:: max(len(samples) // kept, 1)][:kept]:
            for dim in _dims_to_cut(sample.input):
                cut = functools.partial(_cut_like, _first(sample.input), dim)
                args = tuple(map(cut, (sample.input, *sample.args)))
                kwargs = {key: cut(value) for key, value in sample.kwargs.items()}
                label = f"{dtype} sample {at}, ragged dim {dim}"
                # Dense batch norm does not check the sizes of its statistics, and would crash.
                has_rows = "batch_norm" not in op.name
                yield Call(_as_designed(op.name, op.op), args, kwargs, label, fixed, has_rows)


def _as_designed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A jagged result of `masked_select`, or source of `masked_scatter`, keeps sequences apart."""
    if name.endswith("masked_select"):
        return lambda *args: function(*args).flatten()
    if name == "masked_scatter":
        return lambda x, mask, source: function(x, mask, torch.arange(_MOST_ELEMENTS).to(source))
    return function


def _first(argument: Any) -> Any:
    return argument[0] if isinstance(argument, (list, tuple)) and argument else argument


def _dims_to_cut(argument: Any) -> list[int]:
    x = _first(argument)
    if not torch.is_tensor(x) or x.layout is not torch.strided or x.ndim < 2:
        return []
    is_usable = len(x) > 1 and 0 < x.numel() <= _MOST_ELEMENTS
    return [dim for dim in range(1, x.ndim) if is_usable and x.shape[dim] > 1]


def _cut_like(first: Tensor, dim: int, argument: Any) -> Any:
    """Every tensor that has the batch size and the length of the first one is cut with it."""
    if type(argument) in (list, tuple):
        return type(argument)(_cut_like(first, dim, part) for part in argument)
    if not torch.is_tensor(argument) or argument.layout is not torch.strided:
        return argument
    sizes = (first.shape[0], first.shape[dim])
    if argument.ndim == first.ndim and (argument.shape[0], argument.shape[dim]) == sizes:
        return Cut(argument.detach(), dim)
    return argument.detach()


def _templates() -> dict[str, tuple]:
    """Argument lists. Jagged tensors are in lower case, and dense ones in upper case."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float64)

    operands = {
        "x": Cut(random(3, 5, 4), 1),
        "y": Cut(random(3, 5, 4), 1),
        "channels": Cut(random(3, 4, 5), 2),
        "scores": Cut(random(3, 5), 1),
        "mask": Cut(random(3, 5, 4) > 0.5, 1),
        "ids": Cut((random(3, 5) * 3).long().index_fill(1, torch.tensor(0), 2), 1),
        "index": Cut((random(3, 5, 4) * 3).long(), 1),
        "BATCH": random(3, 5, 4),
        "ROWS": random(3, 1, 4),
        "MATRIX": random(4, 4),
        "VECTOR": random(4),
        "PICKS": torch.tensor([2, 0]),
        "Tensor": Tensor,
        "float32": torch.float32,
    }
    lists = """
        x; scores; channels; ids; mask; x, 0; x, 1; x, -1; x, 2; x, 0.5; channels, 2; x, 0, 1
        x, 1, 2; x, 2, 1; x, (0, 1); x, (1, 2); x, (4,); x, float32; x, Tensor; x, y; x, mask
        ids, ids; x, ROWS; x, MATRIX; x, VECTOR; x, PICKS; ids, MATRIX; x, y, y; x, mask, 0.5
        mask, x, y; x, 0, PICKS; x, 1, PICKS; x, 1, index; x, 2, index, y; x, MATRIX, x; [x, y],
        [x, y], 1; BATCH, x; ROWS, x; MATRIX, x; VECTOR, x; MATRIX, ids; BATCH, 1, index; 2, x
    """
    texts = [text.strip() for text in re.split(r"[;\n]", lists.strip())]
    return {text: eval(f"({text.rstrip(',')},)", dict(operands)) for text in texts}


def from_public_names() -> Source:
    templates = _templates()

    def calls(name: str, function: Any) -> Iterator[Call]:
        if _OF_THE_STORAGE.fullmatch(name):
            function = functools.partial(_without_result, function)
        for text, args in templates.items():
            yield Call(
                _as_designed(name, function), args, {}, f"({text})", not _UNINITIALISED.search(name)
            )

    found = {
        f"{prefix}.{name}": getattr(owner, name)
        for prefix, owner in {"torch": torch, "Tensor": Tensor, "F": F}.items()
        for name in dir(owner)
        if not name.startswith("_") or (owner is Tensor and name.startswith("__"))
    }
    return {
        name: functools.partial(calls, name, function)
        for name, function in found.items()
        if callable(function)
        and (not isinstance(function, type) or function is Tensor)
        and getattr(function, "__module__", "") != "typing"
        and not _NOT_CALLED.fullmatch(name)
    }


def _without_result(function: Callable[..., Any], *args: Any) -> None:
    function(*args)
