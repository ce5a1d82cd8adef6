"""A scope that proves that code treats each token alone, or else stops it.

Such code gives the same results on a plain `(1, total, ...)` tensor, with no scope at all. Each
tensor here is of one of these kinds:

- *Tokens* have one ragged dim, with the batch's own lengths. Only calls that leave that dim alone
  may take them.
- *Shared* tensors are the same for all sequences, although they may have been expanded by B.
- *Totals* come from flattened tokens, as on the way to experts. The scope computes them on all the
  packed tokens at once, just as the plain run does.
- All others, such as `arange(T)`, would differ in the plain run. They must never meet tokens.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator

from torch import Tensor

from njt._torch.callers import users_line
from njt._torch.modules import global_hooks
from njt.core.scope import thread
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.ops.common.dim_arguments import DIM_ARGUMENTS, REDUCTIONS
from njt.vectorize.call import CONVERSIONS, FACTORIES, RESHAPES, Argument, Call, Op, is_all
from njt.vectorize.containers import leaves
from njt.vectorize.rules.questions import QUESTIONS
from njt.vectorize.rules.tables import LAST_DIMS, LIKES, works_along
from njt.vectorize.scope import Scope
from njt.vectorize.values.base import ScopedTensor, changes_to, constant_in, memory_of
from njt.vectorize.values.batch_total import BatchTotal
from njt.vectorize.values.count import is_count
from njt.vectorize.values.lazy_mask import LazyMask
from njt.vectorize.values.length import Length, Number, ScopedSize, is_literally, length_of
from njt.vectorize.values.per_sequence import axis_of, differs, is_regular, is_tokens, sizes_for_one

_OF_THE_FORM = frozenset(
    """
    shape size dim ndim ndimension numel nelement dtype device layout is_floating_point is_complex
    is_cuda is_cpu is_meta is_nested is_sparse is_contiguous requires_grad element_size
    grad_fn is_leaf
    """.split()
)
_MOVE_DIMS = frozenset(
    "transpose permute movedim swapaxes t T mT unsqueeze expand expand_as broadcast_to".split()
)
_RESHAPES = RESHAPES | {"view_as", "reshape_as"}
_PRODUCTS = frozenset("matmul __matmul__ __rmatmul__ bmm mm addmm".split())
_MAKE = (FACTORIES | set(LIKES.split())) - {"rand", "randn"}
_ON_EACH_ELEMENT = frozenset("dropout fill_ zero_ requires_grad_".split())
_TAKE_INDICES = {"embedding": (0, "input"), "cross_entropy": (1, "target")}


class Unproven(Exception):
    """The code may depend on a token's position, or on other tokens. The message says where."""


class Tokenwise(Scope):
    """Attributes:
    least, most: The code takes the same branches for all lengths from the one to the other.
    has_reduced: Whether it has taken more of a whole sequence than its first token.
    has_scanned: Whether the caller has run a recurrence for it, which it must also do when packed.
    calls: Each call that it has allowed, with the result.
    indices: What each embedding looked up, and the targets of each cross entropy.
    """

    def __init__(self, ragged: Ragged, state: Iterable[Tensor], *, insists: bool) -> None:
        """The code must not change the tensors of `state`. Unless it `insists`, it only watches."""
        super().__init__()
        self.ragged, self.insists = ragged, insists
        self.least, self.most = 1.0, math.inf
        self.has_reduced = self.has_scanned = False
        self.calls: list[tuple[Call, Argument]] = []
        self.indices: list[list[int]] = []
        self.objection: str | None = None  # kept here too, since the code may catch the error
        self._state = set(map(memory_of, state))
        self._expanded: dict[int, Tensor] = {}
        self._known_truths: dict[int, tuple[Tensor, int]] = {}
        self._is_unwatched = False

    def __torch_function__(
        self, op: Op, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Argument:
        if thread.active is not self or self._is_unwatched:
            return super().__torch_function__(op, types, args, kwargs)
        call = Call(op, args, kwargs or {})
        with self.reopened():
            if call.name in _TAKE_INDICES:
                self._note_indices(call.argument(*_TAKE_INDICES[call.name]))
            if self.insists:
                self._check_before(call)
        with self.unwatched():
            result = super().__torch_function__(op, types, args, kwargs)
        if self.insists and call.name not in _OF_THE_FORM:
            with self.reopened():
                self._check_after(call, leaves([result]))
            self.calls.append((call, result))
        return result

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """For code that the caller judges by other means."""
        outer, self._is_unwatched = self._is_unwatched, True
        try:
            yield
        finally:
            self._is_unwatched = outer

    def _refuse(self, what: str) -> None:
        if self.insists:
            self.objection = self.objection or what + users_line()
            raise Unproven(self.objection)

    def note_a_question(self, size: ScopedSize, other: Number) -> None:
        if thread.active is not self or self._is_unwatched:
            return
        if other is None or type(size) is not Length or size.base is None or size.scale < 0:
            return self._refuse("it uses the length as a number")
        if type(other) is Length and size.has_base_of(other) and size.scale == other.scale:
            return None
        if type(other) not in (int, float):
            return self._refuse("it compares lengths")
        threshold = (other - size.shift) / size.scale
        if threshold < self.ragged.min_length:
            self.least = max(self.least, math.floor(threshold) + 1)
        elif threshold > self.ragged.total:
            self.most = min(self.most, math.ceil(threshold) - 1)
        else:
            self._refuse("it branches on the length")

    def call_njt(self, function: Op, args: tuple, kwargs: dict) -> Argument:
        self._refuse(f"it calls njt's {function.__name__}")
        return super().call_njt(function, args, kwargs)

    def token_dim(self, x: Argument) -> int | None:
        """The dim that has the tokens, or None if `x` holds no tokens."""
        axis = axis_of(x)
        if axis is None or type(axis.outer) is Length:
            return None
        found = [(dim, n) for dim, n in enumerate(sizes_for_one(x)) if type(n) is Length]
        if len(found) != 1:
            return None
        dim, length = found[0]
        # On the way to several experts, a token has several rows, one after another.
        rows = self._rows_for_a_token(length) if dim == axis.dim == 0 else 1
        if dim == axis.dim and not is_literally(axis.outer, 1):
            return None
        return dim if rows and length.is_surely(length_of(self.ragged) * rows) else None

    def _rows_for_a_token(self, length: Length) -> int:
        return int(length.total) // int(self.ragged.total)

    def is_a_total(self, x: Argument) -> bool:
        return type(x) is BatchTotal and not differs(x.held)

    def _is_shared(self, x: Tensor) -> bool:
        return not isinstance(x, (JaggedTensor, ScopedTensor)) or id(x) in self._expanded

    def _note_indices(self, x: Tensor) -> None:
        held = x.held if isinstance(x, ScopedTensor) else x
        if isinstance(held, JaggedTensor):
            self.indices.append(held.values().flatten().tolist())

    def _check_before(self, call: Call) -> None:
        if call.is_in_place or "out" in call.kwargs:
            targets = leaves([call.kwargs.get("out", call.args[0])])
            if any(memory_of(x) in self._state for x in targets if isinstance(x, Tensor)):
                self._refuse("it changes its own state")
        if call.name in ("batch_norm", "instance_norm"):
            self._refuse(f"`{call.name}` mixes tokens")

    def _check_after(self, call: Call, results: list[Argument]) -> None:
        own = [x for x in call.tensors if not self._is_shared(x)]
        if call.name in ("to", "type_as") or call.name.startswith("new_"):  # they read a dtype
            own = [x for x in own if x is call.args[0] and not call.name.startswith("new_")]
        made = [x for x in results if isinstance(x, Tensor)]
        if call.is_in_place:
            made = [call.args[0]]
        has_totals = BatchTotal in map(type, (*own, *made))
        if LazyMask in map(type, made):
            self._refuse("it builds a mask of its own")
        elif has_totals:
            self._check_totals(call, own)
        elif call.name == "register_hook" and any(global_hooks()):
            return  # PyTorch's FLOP counter notes which module's backward runs
        elif self._asks_about_a_constant(call, made) or self._leaves_the_tokens_whole(call):
            return
        elif call.name in QUESTIONS and own and call.name not in _ON_EACH_ELEMENT:
            self._refuse(f"Python reads a tensor by `{call.name}`")
        elif any(self.token_dim(x) is not None for x in (*own, *made)):
            if call.name in REDUCTIONS and len(own) == 1 and not any(map(_has_a_length, made)):
                self.has_reduced = True  # harmless, for as long as the result meets no tokens
            elif not self._is_first_token(call) and not self._keeps_tokens_apart(call, own, made):
                self._refuse(f"`{call.name}` may depend on a token's position, or on other tokens")
        elif any(type(x) is JaggedTensor for x in made):
            self._refuse(f"`{call.name}` gives a batch of other lengths")
        elif call.is_in_place and own and self._is_shared(made[0]):
            self._refuse(f"`{call.name}` writes to a shared tensor")
        elif not own and not any(map(_follows_the_length, call.found)):
            keeps_values = call.name in _MOVE_DIMS | CONVERSIONS | {"__getitem__"}
            if keeps_values or (call.is_pointwise and not any(map(is_count, call.found))):
                self._expanded |= {id(x): x for x in made if is_regular(x)}

    def _asks_about_a_constant(self, call: Call, made: list[Tensor]) -> bool:
        """`if (mask == 1).all()`, which has the same outcome for any number of tokens."""
        if len(call.found) != 1 or not isinstance(x := call.found[0], Tensor):
            return False
        if call.name == "__bool__":
            return id(x) in self._known_truths and self._known_truths[id(x)][1] == changes_to(x)
        if call.name not in ("all", "any") or self.token_dim(x) is None or constant_in(x) is None:
            return False
        self._known_truths[id(made[0])] = made[0], changes_to(made[0])
        return True

    def _leaves_the_tokens_whole(self, call: Call) -> bool:
        """A cut at the end, whose empty rest is no tokens, or a `cat` of one part."""
        if call.name not in ("cat", "tensor_split") or len(call.tensors) != 1:
            return False
        x = call.tensors[0]
        if (dim := self.token_dim(x)) is None or type(x) is not JaggedTensor:
            return False
        if call.name == "cat":
            return works_along(call, dim, x.ndim)
        places, length = call.argument(1, "indices"), length_of(self.ragged)
        is_at_the_end = type(places) in (list, tuple) and len(places) == 1 and places[0] is length
        return is_at_the_end and call.argument(2, "dim", 0) in (dim, dim - x.ndim)

    def _check_totals(self, call: Call, own: list[Tensor]) -> None:
        for x in own:
            if not self.is_a_total(x) and not (is_tokens(x) and self.token_dim(x) is not None):
                self._refuse(f"`{call.name}` works across the batch")
        if any(type(x) is Length for x in call.found) and call.name not in _RESHAPES:
            self._refuse(f"`{call.name}` takes the length")

    def _is_first_token(self, call: Call) -> bool:
        """`x[:, 0]`, for a pooler. The caller must compute again what follows from it."""
        x, key = call.args[0], call.argument(1, "")
        if call.name != "__getitem__" or type(x) is not JaggedTensor or type(key) is not tuple:
            return False
        return len(key) > 1 and is_all(key[0]) and type(key[1]) is int and key[1] == 0

    def _keeps_tokens_apart(self, call: Call, own: list[Tensor], made: list[Tensor]) -> bool:
        name, dims = call.name, [self.token_dim(x) for x in own]
        if None in dims or any(self.token_dim(x) is None for x in made):
            return False
        if name in _MAKE:
            return not _follows_the_length(call.argument(2 if "new" in name else 1, "fill_value"))
        if name in _MOVE_DIMS:
            return True
        if name in _RESHAPES:
            return bool(own) and self._sizes_around(call.args[0]) == self._sizes_around(made[0])
        if any(map(_follows_the_length, call.found)) or any(map(is_count, call.found)):
            return False
        if call.is_pointwise or name in _ON_EACH_ELEMENT:
            return bool(own)
        if name in ("__getitem__", "__setitem__"):
            return self._is_a_plain_index(call, own)
        if name in _PRODUCTS:  # a result with one ragged dim has summed over no other
            return len(own) == 1 or all(dim < x.ndim - 2 for x, dim in zip(own, dims))  # type: ignore[operator]
        if name == "einsum":
            return self._keeps_the_token_letter(call, own)
        if name == "gather" and self._is_shared(call.args[0]):  # a lookup in a table
            return call.argument(1, "dim") != 0
        if name == "repeat":
            sizes, x = leaves(call.args[1:]), call.args[0]
            return all(sizes[dim - x.ndim] == 1 for dim in self._kept(x))
        if not own or own[0] is not call.tensors[0]:
            return False
        (x, dim), ndim = (own[0], dims[0]), own[0].ndim
        assert dim is not None
        if name in DIM_ARGUMENTS:
            return name == "stack" or not any(works_along(call, at, ndim) for at in self._kept(x))
        if name in ("layer_norm", "rms_norm", "pad"):
            count = len(leaves([call.argument(1, "pad" if name == "pad" else "normalized_shape")]))
            return len(own) == 1 and dim < ndim - (count // 2 if name == "pad" else count)
        last = LAST_DIMS.get(name, x.ndim)
        return len(own) == 1 and dim < ndim - last

    def _kept(self, x: Tensor) -> tuple[int, int]:
        """The dims that a call must leave alone."""
        return axis_of(x).dim, self.token_dim(x)  # type: ignore[union-attr, return-value]

    def _sizes_around(self, x: Tensor) -> tuple[int, int] | None:
        """How many elements come before the token dim, and after. A reshape must keep both."""
        dim, sizes = self.token_dim(x), sizes_for_one(x)
        if dim is None:
            return None
        return math.prod(sizes[:dim]), self._rows_for_a_token(sizes[dim]) * math.prod(
            sizes[dim + 1 :]
        )

    def _is_a_plain_index(self, call: Call, own: list[Tensor]) -> bool:
        x, key = call.args[:2]
        items = list(key) if type(key) is tuple else [key]
        if self._is_shared(x):  # a lookup in a table
            is_a_lookup = len(own) == 1 and items[0] is own[0] and own[0].dtype.itemsize > 1
            return call.name == "__getitem__" and is_a_lookup and id(x) not in self._expanded
        if any(isinstance(item, (Tensor, list, bool)) for item in items):
            return False
        items = [item for item in items if item is not None]
        at = next((at for at, item in enumerate(items) if item is ...), len(items))
        items[at : at + 1] = [slice(None)] * (x.ndim - len(items) + (at < len(items)))
        return all(_is_whole(items[dim]) for dim in self._kept(x))

    def _keeps_the_token_letter(self, call: Call, own: list[Tensor]) -> bool:
        equation = call.args[0]
        if type(equation) is not str or "." in equation or "->" not in equation:
            return False
        terms, result = equation.replace(" ", "").split("->")
        letters = {
            term[dim]
            for term, x in zip(terms.split(","), call.tensors)
            if (dim := self.token_dim(x)) is not None
        }
        return len(letters) == 1 and letters.pop() in result


def _follows_the_length(value: Argument) -> bool:
    return isinstance(value, ScopedSize)


def _is_whole(item: Argument) -> bool:
    return is_all(item) or (type(item) is slice and item == slice(0, None))


def _has_a_length(x: Tensor) -> bool:
    return Length in map(type, sizes_for_one(x))
