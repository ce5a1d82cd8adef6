"""The tensor subclass, and the two entry points by which PyTorch's calls reach the rules."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from njt._torch import dynamo
from njt._torch.autograd import any_requires_grad
from njt._torch.dispatch import (
    NESTED_KEYS,
    OpOverload,
    OpOverloadPacket,
    as_if_called_from_python,
    is_python_composite,
    make_wrapper_subclass,
    refuse_data_pointer,
    run_composite,
)
from njt._torch.functorch import functorch_is_active, inside_torch_func_grad
from njt._torch.symbolic import is_traced
from njt.core import rules
from njt.core.autograd.own_results import own_results
from njt.core.autograd.versions import Versions
from njt.core.bases import DenseBase, ScopedBase, TwoLevelBase
from njt.core.compile.inner_tensors import InnerTensors
from njt.core.compile.source import own_method
from njt.core.errors import explain
from njt.core.rules import RULES
from njt.core.scope import open_scopes, scope_for_a_batch, thread, waiting_scopes
from njt.core.structure import validation
from njt.core.structure.layout import MOST_PLANS, Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, wrap_dim

# C++ sees the sizes (B, total, ...), so a derivative formula that reads sizes would be wrong:
# that of `mean` by a factor of B. These ops, and the pointwise ones, have formulas that do not.
_SIZE_BLIND = frozenset(
    """
    detach alias clone _to_copy copy_ zero_ fill_ zeros_like ones_like empty_like full_like
    new_empty_strided is_same_size _nested_tensor_size equal
""".split()
)
# Besides the properties and autograd's interface: what autograd and the compiler do to any tensor.
_ON_SEQUENCE_FIRST = frozenset(
    """
    transpose multi_head_attention_forward detach alias clone contiguous is_contiguous copy_
    zeros_like ones_like empty_like new_empty_strided stride storage_offset numel data_ptr
    is_floating_point is_complex element_size is_same_size add add_ ctc_loss lstm gru rnn_tanh
    rnn_relu
""".split()
)
_WITH_OWN_RULES = TwoLevelBase, ScopedBase, DenseBase
_NO_STRIDES = [(0,) * ndim for ndim in range(65)]


class JaggedTensor(InnerTensors):
    """A batch of sequences of different lengths. PyTorch's ops work on each sequence alone.

    Build one with `njt.nested_tensor` or another constructor. It is a `torch.Tensor`, and these
    methods of `Tensor` have a meaning of their own:

    - `values()` gives the sequences end to end, as a dense view without the batch dim. It holds
      any gaps that you built the batch with, but not the tokens that a slice left out. Two ragged
      dims become one, at the place of the first.
    - `unbind()` and iteration give each sequence as a dense view, and `tolist()` as a list.
    - `numel()` counts the real elements. `stride()` gives 0, then the strides of `values()`.

    Examples:
        >>> x = njt.nested_tensor([[1.0, 2.0, 3.0], [10.0]])
        >>> (x - x.mean(1, keepdim=True)).tolist()
        [[-1.0, 0.0, 1.0], [0.0]]
        >>> x.values()
        tensor([ 1.,  2.,  3., 10.])
    """

    _data: Tensor  # see njt.core.structure.layout; rules read it through `buffer_of`
    _layout: Layout

    # The state of njt.core.autograd.link and njt.core.views.mutation
    _link: Any = None
    _views: list[weakref.ref[JaggedTensor]] | None = None
    _is_untracked_view = False
    _is_a_view = False
    _view_count = 0  # of those taken once there were many
    _changes = 0
    _changes_through_others = 0
    _copied_view: Any = None
    _catch_up: Callable[[JaggedTensor], None] | None = None  # to call before its data is read
    _exported_copies: list[JaggedTensor] | None = None  # shared with its views
    _versions: Versions | None = None  # once a dense tensor shares its memory

    def __new__(cls, *args: Any, **kwargs: Any) -> JaggedTensor:
        raise TypeError("build a JaggedTensor with njt.nested_tensor or another constructor")

    @classmethod
    def __torch_function__(
        cls, called: Any, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if len(types) > 1 and any(issubclass(kind, _WITH_OWN_RULES) for kind in types):
            return NotImplemented  # these have their own rules
        if waiting_scopes and thread.waiting is not None and scope_for_a_batch() is not None:
            return called(*args, **(kwargs or {}))
        try:
            entry = RULES.get(called) or rules.find(called)
            if entry is None:
                return _without_rule(called, args, kwargs or {})
            if kwargs:
                result = rules.run_with_keywords(called, *entry, args, kwargs)
            else:
                result = entry[0](entry[1], *args)
            if type(result) is JaggedTensor and (
                result._views is None
                or (args and result._views is getattr(args[0], "_views", None))
            ):
                return result  # the usual cases: no view, or one of the first argument
            result = own_results(result, (*args, kwargs))
            copied = getattr(args[0], "_copied_view", None) if args else None
            return result if copied is None else copied.with_dense_views(result, args[0])
        except Exception as error:
            explain(error, called, args, kwargs)
            raise

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, called: Any, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        """Reached from C++, or with torch functions disabled. Autograd has seen the call."""
        if open_scopes and thread.active is not None:
            thread.active.note_an_op_from_cpp(args)
        obstacle = _obstacle_to_cpp_autograd(called, args)
        if obstacle is not None:
            error = NotImplementedError(obstacle)
            explain(error, called, args, kwargs)
            raise error
        with as_if_called_from_python():
            result = cls.__torch_function__(called, types, args, kwargs)
        if not called.is_view:
            return result
        # C++ goes on to record a view, and refuses a tensor that is recorded as one already.
        if isinstance(result, (tuple, list)):
            return [_unrecorded(view) for view in result]
        return _unrecorded(result)

    # Sizes

    def size(self, dim: int | None = None) -> Any:
        if (open_scopes or waiting_scopes) and (scope := scope_for_a_batch()) is not None:
            return scope.size_of(self, dim)
        layout = self._layout
        sizes: list[Size] = list(self._data.shape)
        sizes[0] = layout.ragged.count
        if dim is not None:
            dim = wrap_dim(dim, len(sizes))
            return layout.ragged_at(dim).size if dim in layout.dims else sizes[dim]
        for ragged_dim in layout.dims:
            sizes[ragged_dim] = layout.ragged_at(ragged_dim).size
        if layout.grid is not None and layout.grid.traced:
            # AOTAutograd makes a tensor of this shape where it is too late to count the cells.
            sizes[layout.dim].grid = layout.grid
        return torch.Size(sizes)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        if open_scopes or waiting_scopes or (layout := self._layout).ragged.traced:
            return self.size()
        stored = self._data.shape
        try:
            return layout.plans[stored]
        except (KeyError, TypeError):
            shape = self.size()
            # The size that the compiler gets is a plain SymInt, which never equals a number.
            is_eager = not (is_traced(self._data) or dynamo.is_compiling())
            if is_eager and len(layout.plans) < MOST_PLANS:
                layout.plans[stored] = shape
            return shape

    def dim(self) -> int:
        return self._data.ndim

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return self._data.ndim

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._data.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._data.device

    @property
    def is_nested(self) -> bool:  # type: ignore[override]
        """False: Dynamo and `nn.MultiheadAttention` refuse any other class that says True."""
        return False

    # The structure. Each result is the caller's own: changing it does not change the batch.

    @own_method
    def offsets(self) -> Tensor:
        """The start of each sequence in `values()`, followed by the end of the last, as int64.

        Examples:
            >>> njt.nested_tensor([[7, 8, 9], [5]]).offsets()
            tensor([0, 3, 4])
        """
        layout = self._layout
        if layout.gaps is not None and layout.gaps.are_the_user_s:
            assert layout.gaps.offsets is not None
            return layout.gaps.offsets.clone()
        offsets = layout.blocks.offsets.clone()
        validation.remember(offsets, layout.blocks)
        return offsets

    @own_method
    def lengths(self, dim: int | None = None) -> Tensor:
        """The length of each sequence, as int64. With two ragged dims, `dim` says which.

        Examples:
            >>> njt.nested_tensor([[7, 8, 9], [5]]).lengths()
            tensor([3, 1])
        """
        return self._ragged_at(dim).lengths.clone()

    @own_method
    def max_length(self, dim: int | None = None) -> int:
        """The longest length, or 0 for an empty batch.

        Examples:
            >>> njt.nested_tensor([[7, 8, 9], [5]]).max_length()
            3
        """
        return self._ragged_at(dim).max_length

    @own_method
    def positions(self, dim: int | None = None) -> JaggedTensor:
        """A `(B, j)` batch that counts from 0 along each sequence.

        Examples:
            >>> njt.nested_tensor([[7, 8, 9], [5]]).positions().tolist()
            [[0, 1, 2], [0]]
        """
        ragged = self._ragged_at(dim)
        return make_wrapper(ragged.positions.unsqueeze(0).clone(), Layout(ragged, 1))

    @own_method
    def padding_mask(self, dim: int | None = None) -> Tensor:
        """A dense `(B, max_length)` mask that is True on real elements.

        Examples:
            >>> njt.nested_tensor([[7, 8, 9], [5]]).padding_mask().tolist()
            [[True, True, True], [True, False, False]]
        """
        ragged = self._ragged_at(dim)
        return torch.arange(ragged.max_length, device=self.device) < ragged.lengths.unsqueeze(1)

    def _ragged_at(self, dim: int | None) -> Ragged:
        layout = self._layout
        if dim is None and layout.grid is not None:
            raise RuntimeError(
                f"dims {sorted(layout.dims)} are both ragged: say which one is meant"
            )
        dim = layout.dim if dim is None else wrap_dim(dim, self.ndim)
        if dim not in layout.dims:
            raise RuntimeError(f"dim {dim} of {list(self.shape)} is not ragged")
        return layout.ragged_at(dim)

    # Conversions

    def to_padded_tensor(self, padding: Any = 0, output_size: Any = None) -> Tensor:
        """A dense copy, padded to the longest sequence or to `output_size`.

        Examples:
            >>> njt.nested_tensor([[7, 8, 9], [5]]).to_padded_tensor(-1).tolist()
            [[7, 8, 9], [5, -1, -1]]
        """
        return self.__torch_function__(Tensor.to_padded_tensor, (), (self, padding, output_size))

    @own_method
    def packed(self) -> tuple[Tensor, Tensor]:
        """The values and the offsets, without gaps. Use them to hand a batch to another library.

        The values are a view if there are no gaps, and otherwise a copy. Gradients flow through.

        Examples:
            >>> njt.nested_tensor([[7, 8, 9], [5, 6]])[:, 1:].packed()
            (tensor([8, 9, 6]), tensor([0, 2, 3]))
        """
        return rules.run_method(JaggedTensor.packed, self)

    @own_method
    def to_torch(self) -> Tensor:
        """Convert the batch to a `torch.nested` tensor. Gradients flow through.

        The result is a view, unless the batch is a slice such as `x[:, 1:]`, which is copied.

        Examples:
            >>> njt.nested_tensor([[7, 8, 9], [5]]).to_torch().is_nested
            True
        """
        return rules.run_method(JaggedTensor.to_torch, self)

    @own_method
    def to_arrow(self, *, copy: bool = True) -> Any:
        """Copy the batch into a `pyarrow` large-list array.

        Dim 1 must be the only ragged dim, and Arrow has no bfloat16 or complex type. `copy=False`
        shares the values, and raises unless they are contiguous numbers on the CPU.

        Examples:
            >>> njt.nested_tensor([[7, 8, 9], [5]]).to_arrow().to_pylist()
            [[7, 8, 9], [5]]
        """
        return rules.run_method(JaggedTensor.to_arrow, self, copy)

    def __repr__(self) -> str:  # type: ignore[override]
        return rules.run_method(JaggedTensor.__repr__, self)

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return rules.run_method(JaggedTensor.__reduce_ex__, self)

    def __deepcopy__(self, memo: dict) -> JaggedTensor:
        return rules.run_method(JaggedTensor.__deepcopy__, self, memo)

    # The compiler's protocol for subclasses

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        return rules.run_method(JaggedTensor.__tensor_flatten__, self)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], metadata: tuple, sizes: Sequence[Size], strides: Sequence[Size]
    ) -> JaggedTensor:
        return rules.run_method(JaggedTensor.__tensor_unflatten__, inner, metadata, sizes)

    def __coerce_tangent_metadata__(self) -> JaggedTensor:
        return rules.run_method(JaggedTensor.__coerce_tangent_metadata__, self)

    def __coerce_same_metadata_as_tangent__(
        self, metadata: tuple, kind: type | None = None
    ) -> JaggedTensor | None:
        standard = self.__coerce_tangent_metadata__()
        return standard if kind is None and standard.__tensor_flatten__()[1] == metadata else None

    def _stable_hash_for_caching(self) -> str:
        return rules.run_method(JaggedTensor._stable_hash_for_caching, self)


class SequenceFirst(JaggedTensor):
    """The `(j, B, ...)` form of a batch, which exists so that stock `nn.MultiheadAttention` runs.

    That module swaps the first two dims on the way in and on the way out. Every rule counts on the
    batch dim coming first, so this class accepts little else.
    """

    def size(self, dim: int | None = None) -> Any:
        count, length, *features = super().size()
        sizes = torch.Size([length, count, *features])
        return sizes if dim is None else sizes[wrap_dim(dim, len(sizes))]

    @classmethod
    def __torch_function__(
        cls, called: Any, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        entry = RULES.get(called) or rules.find(called)
        if entry is None or not _serves_sequence_first(*entry, args):
            error = RuntimeError(
                "the batch dim must come first: x.transpose(0, 1) can only be swapped back, or "
                "given to nn.MultiheadAttention. Build modules with batch_first=True"
            )
            explain(error, called, args, kwargs)
            raise error
        return super().__torch_function__(called, types, args, kwargs)


def _serves_sequence_first(function: rules.Rule, op: rules.Op, args: tuple) -> bool:
    name = rules.name_of(op)
    if name in ("add", "add_", "copy_"):
        return all(isinstance(arg, SequenceFirst) for arg in args if isinstance(arg, Tensor))
    return name in _ON_SEQUENCE_FIRST or function in rules.SEQUENCE_FIRST_RULES


def _obstacle_to_cpp_autograd(called: Any, args: tuple) -> str | None:
    if inside_torch_func_grad() and not functorch_is_active():
        return "torch.func cannot take a jagged tensor: pass packed(), and build the batch inside"
    if (
        torch.is_grad_enabled()
        and any_requires_grad(*args)
        and torch.Tag.pointwise not in called.tags
        and called.overloadpacket.__name__ not in _SIZE_BLIND
    ):
        return "njt cannot differentiate this op while torch functions are disabled"
    return None


def _unrecorded(view: Tensor) -> Tensor:
    return view if isinstance(view, JaggedTensor) else torch.ops.aten.alias(view)


def _without_rule(called: Any, args: tuple, kwargs: dict) -> Any:
    """Deny a call, unless Python code defines it by other ops. Such code sees the true shapes."""
    if isinstance(called, OpOverloadPacket) and called.overloads() == ["default"]:
        called = called.default
    if isinstance(called, OpOverload) and is_python_composite(called):
        return run_composite(called, *args, **kwargs)
    raise rules.deny()


def make_wrapper(data: Tensor, layout: Layout) -> JaggedTensor:
    """A jagged tensor around `data`, with no `grad_fn` of its own."""
    sizes = [*data.shape]
    sizes[0] = layout.ragged.count
    if not layout.is_plain:
        # Autograd compares these sizes with a gradient's, so they must not depend on the storage.
        sizes[max(layout.dims)] = 1
        sizes[min(layout.dims)] = layout.total
    x = make_wrapper_subclass(
        SequenceFirst if layout.sequence_first else JaggedTensor, sizes, _NO_STRIDES[len(sizes)],
        None, None, data.dtype, torch.strided, data.device, False, False, None, False, False,
        NESTED_KEYS, 0,
    )  # fmt: skip
    refuse_data_pointer(x)  # it is null, and `torch.to_dlpack` would hand it out
    x.__dict__ = {"_data": data, "_layout": layout}
    return x
