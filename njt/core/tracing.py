"""How `torch.compile` takes a jagged tensor apart into dense ones, and puts it together again."""

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from njt import _torch_subclass as private
from njt._torch import is_traced
from njt.core.grid import Grid
from njt.core.layout import Gaps, Layout
from njt.core.nested_int import EXPORT_RECIPE, is_ragged_size
from njt.core.ragged import Ragged
from njt.core.rules import RULES, run_method
from njt.core.sizes import Size


@functools.cache
def source_hash() -> str:
    """Goes into the key of each cached graph, since the graph has njt's rules traced into it."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class _inner:
    """One of the dense tensors that the compiler sees. Made when first asked for, then kept."""

    def __init__(self, make: Callable[[Any], Tensor]) -> None:
        self.make = make

    def __get__(self, x: Any, owner: type | None = None) -> Any:
        if x is None:
            return self
        tensor = vars(x)[self.make.__name__] = self.make(x)
        return tensor


def _alias(tensor: Tensor, dynamic_dim: int = 0, structure: object = None) -> Tensor:
    """An alias for one jagged tensor alone, dynamic from the first compile.

    The key of a cached graph ignores which inner tensors are the same object, so a graph traced on
    shared offsets would be reused, without its checks, for unequal ones.
    """
    if is_traced(tensor):
        return tensor
    with private.outside_transforms():
        alias: Any = tensor.detach()
    for attribute in private.DYNAMIC_DIMS_ATTRIBUTES:
        setattr(alias, attribute, {dynamic_dim})
    alias._njt_structure = structure  # so that a result with these offsets shares what they cache
    return alias


class Traceable(Tensor):
    """The compiler's protocol for subclasses."""

    _data: Tensor
    _layout: Layout

    @_inner
    def _inner_data(self) -> Tensor:
        if self._layout.ragged.traced and self._data.requires_grad and private.aot_is_tracing():
            private.apply_pending_changes(self._data)  # torch 2.14 needs the strides they leave
            # AOTAutograd would count a tensor that two results view as one more result, and go
            # wrong. It leaves the pieces of a split alone. Dim 0 has size 1, so this is all of it.
            return self._data.detach().split(1)[0]
        return _alias(self._data, self._layout.dim)

    @_inner
    def _inner_offsets(self) -> Tensor:
        return _alias(self._layout.ragged.offsets, structure=self._layout.ragged)

    @_inner
    def _inner_rows(self: Any) -> Tensor:
        return _alias(self._layout.gaps.rows)

    @_inner
    def _inner_gap_offsets(self: Any) -> Tensor:
        return _alias(self._layout.gaps.offsets)

    @_inner
    def _inner_minor_offsets(self: Any) -> Tensor:
        return _alias(self._layout.grid.minor.offsets, structure=self._layout.grid.minor)

    @_inner
    def _inner_major_ruler(self: Any) -> Tensor:
        return _alias(self._layout.grid.rulers[0])

    @_inner
    def _inner_minor_ruler(self: Any) -> Tensor:
        return _alias(self._layout.grid.rulers[1])

    def _forget_inner_tensors(self) -> None:
        """AOTAutograd may replace a gradient's inner data by a copy, which a change outdates."""
        if not self._layout.ragged.traced:
            vars(self).pop("_inner_data", None)

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        if torch.compiler.is_exporting() and (
            not self._layout.ragged.traced or private.export_is_taking_a_result()
        ):
            raise RuntimeError(EXPORT_RECIPE)
        layout, names = self._layout, ["_inner_data", "_inner_offsets"]
        if layout.grid is not None:
            names += ["_inner_minor_offsets", "_inner_major_ruler", "_inner_minor_ruler"]
        if layout.gaps is not None:
            names.append("_inner_rows")
            if layout.gaps.offsets is not None:
                names.append("_inner_gap_offsets")
        if not layout.ragged.traced:
            run_method("refresh", self)
        elif type(layout.ragged.count) is int and layout.ragged.count == 1:
            # Torch 2.14 compares the shape with the data's, and cannot guard on a size made inside.
            private.assume(layout.ragged.size != self._data.shape[layout.dim])
        return names, (layout.dim, layout.minor_dim, layout.sequence_first, len(names))

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], form: tuple, sizes: Any, _: Any) -> Tensor:
        dim, minor_dim, sequence_first, _ = form
        data, rows = inner["_inner_data"], inner.get("_inner_rows")
        if sequence_first:
            sizes = (sizes[1], sizes[0], *sizes[2:])
        total = data.shape[dim] if rows is None else rows.shape[0]
        grid = gaps = None
        if minor_dim:
            rulers = inner["_inner_major_ruler"], inner["_inner_minor_ruler"]
            major_total, minor_total = (ruler.shape[0] for ruler in rulers)
            ragged = _ragged(inner["_inner_offsets"], major_total, sizes[0], sizes[dim])
            minor = _ragged(inner["_inner_minor_offsets"], minor_total, sizes[0], sizes[minor_dim])
            grid = Grid(ragged, minor, total, rulers)
        else:
            ragged = _ragged(inner["_inner_offsets"], total, sizes[0], sizes[dim])
        if rows is not None:
            gaps = Gaps(ragged, offsets=inner.get("_inner_gap_offsets"), rows=rows)
        layout = Layout(ragged, dim, gaps, grid, minor_dim, sequence_first)
        x = run_method("from_graph", data, layout)
        if ragged.traced:
            _refuse_changes_to_shared_inputs()
            for axis in range(1, data.ndim):
                if axis not in layout.dims:
                    private.check(sizes[axis] == data.shape[axis])
            vars(x).update(inner)
        return x

    def __coerce_tangent_metadata__(self) -> Tensor:
        """A backward graph takes each gradient in one form, whatever the form of the result."""
        return run_method("standard_form", self)

    def __coerce_same_metadata_as_tangent__(self, form: tuple, kind: type | None = None) -> Any:
        standard = run_method("standard_form", self)
        return standard if kind is None and standard.__tensor_flatten__()[1] == form else None

    def _stable_hash_for_caching(self) -> str:
        names, form = self.__tensor_flatten__()
        parts = [
            (part.shape, part.stride(), part.storage_offset(), part.dtype, part.device)
            for part in (getattr(self, name) for name in names)
        ]
        return repr((source_hash(), form, private.any_requires_grad(self), self.shape, parts))


def _is_same_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def refuse_tracked_change_to_an_input(data: Tensor) -> None:
    """AOTAutograd then miscounts the saved tensors. Dynamo breaks the graph at this error."""
    if private.backend_needs_saved_tensors_counted() and any(
        isinstance(x, Traceable) and _is_same_memory(x._inner_data, data)
        for x in private.dynamo_inputs()
    ):
        raise NotImplementedError(
            "this backend cannot compile a change in place to a jagged input that requires grad. "
            "Use the out-of-place op, clone() the input first, or leave out fullgraph=True"
        )


def refuse_tracked_changes_through_dense_views() -> None:
    """The same fault. njt does not see these changes, so it is too late to break the graph."""
    if private.backend_needs_saved_tensors_counted() and any(
        isinstance(x, Traceable) and private.was_changed_through_a_view(x._data)
        for x in private.dynamo_inputs()
    ):
        raise RuntimeError(
            "this backend cannot compile a change in place to a jagged input that requires grad, "
            "made through a dense view such as values() or x[i]. Use the out-of-place op, or "
            "clone() the input first"
        )


def _refuse_changes_to_shared_inputs() -> None:
    """AOTAutograd would not carry a change from one input to another that shares its memory."""
    notes = private.trace_notes()
    if notes.get("checked inputs"):
        return
    notes["checked inputs"] = True
    inputs = private.dynamo_inputs()
    for x in (x for x in inputs if isinstance(x, Traceable)):
        sharing = [t for t in inputs if is_traced(t) and _is_same_memory(t, x._inner_data)]
        if len(sharing) > 1 and any(
            private.version(t) > private.first_version(t, t is sharing[0]) for t in sharing
        ):
            raise RuntimeError(
                "a compiled function cannot modify an input that is an alias of a jagged input: "
                "pass one of them and take the view inside, or pass a clone()"
            )


def _ragged(offsets: Tensor, total: Size, count: Size, size: Size) -> Ragged:
    if is_traced(offsets):
        private.check(count == offsets.shape[0] - 1)
        if is_ragged_size(size) and hasattr(size.node, "expr"):
            private.bind_nested_int(offsets, size)
        return Ragged(offsets, total, from_outside=True)
    known = getattr(offsets, "_njt_structure", None)
    return Ragged(offsets, total) if known is None else known


# The batch size is dynamic from the first compile too. Dynamo sets these, to no effect.
for _attribute in private.DYNAMIC_DIMS_ATTRIBUTES:
    setattr(
        Traceable,
        _attribute,
        property(lambda x: {int(x._layout.sequence_first)}, lambda x, dims: None),
    )


_library = torch.library.Library("njt", "FRAGMENT")
_graph_functions: dict[str, Callable[..., Any]] = {}


def graph_op(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, made into one call that Dynamo records without looking inside.

    Dynamo cannot follow njt's internals, but AOTAutograd then traces straight through them. Every
    public function that touches those must reach them this way. Pass arguments by position.
    """
    name = schema[: schema.index("(")]
    _library.define(schema.replace(") ->", ", str source_hash) ->"))
    _library.impl(name, lambda *args: function(*args[:-1]), "CompositeImplicitAutograd")
    op = getattr(torch.ops.njt, name).default
    _graph_functions[name] = function
    RULES[op] = lambda _, *args: function(*args[:-1]), op

    def call(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not _is_exporting():
                return op(*args, _constant_source_hash())
            _allow_in_graph(name)  # an exported program would keep the op, and its jagged result
        return function(*args)

    return call


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # traced, this is always true on torch 2.11


def _constant_source_hash() -> str:
    return source_hash()


def _allow_in_graph(name: str) -> bool:
    torch.compiler.allow_in_graph(_graph_functions[name])
    return True


# Dynamo runs these while it traces.
private.assume_constant_result(_is_exporting)
private.assume_constant_result(_constant_source_hash)
private.assume_constant_result(_allow_in_graph)


def hide_from_dynamo(*packages: str) -> None:
    """When a user's frame falls back to eager, Dynamo would go on to compile njt's own frames."""
    spaces: list[Any] = [
        vars(module) for name, module in list(sys.modules.items()) if name.startswith(packages)
    ]
    spaces += [
        vars(member)
        for space in spaces
        for member in space.values()
        if isinstance(member, type) and member.__module__ == space["__name__"]
    ]
    members = [member for space in spaces for member in space.values()]
    members += [member.fget for member in members if type(member) is property]
    members += [
        member.__func__ for member in members if type(member) in (classmethod, staticmethod)
    ]
    functions: list[Any] = [member for member in members if type(member) is FunctionType]
    functions += [function.__wrapped__ for function in functions if "__wrapped__" in vars(function)]
    root = str(Path(__file__).parent.parent)
    codes = {function.__code__ for function in functions if type(function) is FunctionType}
    private.skip_frames(code for code in codes if code.co_filename.startswith(root))
