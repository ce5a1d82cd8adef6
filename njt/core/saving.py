"""The stored form of a batch, for `torch.save`, pickle and deepcopy.

It is a call of `njt.rebuild(version, state)`, where `state` is a dict:

    values         the buffer, gaps included, without the batch dim
    offsets        where each sequence starts in it; with two ragged dims, those of the first
    lengths        None, unless there are gaps
    dims           a tuple of the one or two ragged dims
    minor_offsets  None, or the offsets of the second ragged dim
    requires_grad, is_parameter
    attributes     a dict of what the user has set on the tensor; since format 2
    is_slice       True if a slice made the gaps, and otherwise absent. Any reader may ignore it

The indices are bytes, in little-endian int64, which have their data whenever and wherever the file
is read. In format 1 they are tensors.

Format 3 is that of a batch with two levels, and of no other, so that the readers of format 2 still
open all else. Its `values` are the inner batch, stored as above, and `offsets` group that.

Files outlive releases: a change needs a new version, and a migration in `njt.migrations`.
"""

import copy
import struct
from typing import Any

import torch
from torch import Tensor

from njt import migrations
from njt._torch.symbolic import is_traced
from njt._torch.tensors import is_parameter
from njt.core.autograd.link import standard_form
from njt.core.construction import nested_tensor_from_jagged
from njt.core.construction.trusted import from_values
from njt.core.rules import Op, rule
from njt.core.structure import validation
from njt.core.structure.grid import Grid
from njt.core.structure.layout import Gaps, Layout
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.core.two_level.construction import from_inner_batch
from njt.core.two_level.tensor import TwoLevelTensor

FORMAT_VERSION = 3
_ONE_LEVEL, _TWO_LEVELS = 2, 3  # the version in which each is written

_FIELDS: dict[str, Any] = {
    "values": Tensor,
    "offsets": Tensor | bytes,
    "lengths": Tensor | bytes | None,
    "dims": tuple,
    "minor_offsets": Tensor | bytes | None,
    "requires_grad": bool,
    "is_parameter": bool,
    "attributes": dict,
}
_INDICES = ("offsets", "lengths", "minor_offsets")
_NO_LENGTHS = (
    "this jagged tensor has gaps or two ragged dims, and its lengths are on the meta device. If it "
    "was saved from there, they are lost. Otherwise open it with njt.load_format_1"
)


def rebuild(version: int, state: dict[str, Any]) -> JaggedTensor:
    """Check the stored form of a batch, and build the batch from it.

    You do not call this yourself. Saved files name it, and `torch.load` calls it. Importing njt
    puts it on the list of functions that `torch.load` allows.

    Examples:
        >>> import io
        >>> file = io.BytesIO()
        >>> torch.save(njt.nested_tensor([[1, 2], [3]]), file)
        >>> torch.load(io.BytesIO(file.getvalue())).tolist()
        [[1, 2], [3]]
    """
    if type(version) is int and version > FORMAT_VERSION:
        raise RuntimeError(
            f"this jagged tensor was saved in format {version} by a newer njt; this one reads "
            f"up to format {FORMAT_VERSION}. Upgrade njt to load it"
        )
    if isinstance(state, dict):
        state = migrations.batch_state(version, state)
    try:
        if version not in (1, 2, 3) or not isinstance(state, dict):
            raise ValueError(f"it has the unknown format {version!r}")
        if version == _TWO_LEVELS:
            return _two_levels_from_state(state)
        x: Any = _from_state(state)
        x.requires_grad_(state["requires_grad"])
    except NotImplementedError:
        raise
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        reason = vars(error).get("_njt_reason", error)
        raise RuntimeError(f"this saved jagged tensor is damaged: {reason}") from error
    if state["is_parameter"]:
        x = torch.nn.Parameter(x, x.requires_grad)
    vars(x).update(state["attributes"])
    return x


rebuild.__module__ = "njt"
torch.serialization.add_safe_globals([rebuild])


def _from_state(state: dict[str, Any]) -> JaggedTensor:
    for name, kind in _FIELDS.items():
        if name not in state or not isinstance(state[name], kind):
            raise ValueError(f"its field {name!r} is missing or has the wrong type")
    if not all(isinstance(name, str) and _is_the_user_s(name) for name in state["attributes"]):
        raise ValueError("one of its attributes has a name that njt uses")
    values, dims = state["values"].detach(), state["dims"]
    offsets, lengths, minor_offsets = (_from_bytes(state[name]) for name in _INDICES)
    if offsets.is_meta and (lengths is not None or minor_offsets is not None):
        raise NotImplementedError(_NO_LENGTHS)
    if minor_offsets is None:
        (dim,) = dims
        x = nested_tensor_from_jagged(values, offsets, lengths, dim)
        if state.get("is_slice") is True and x._layout.gaps is not None:
            gaps = Gaps(x._layout.ragged, offsets=x._layout.gaps.offsets, from_slice=True)
            return from_values(values, x._layout.with_gaps(gaps))
        return x
    major_dim, minor_dim = dims
    if not 0 < major_dim < minor_dim <= values.ndim + 1:
        raise ValueError(f"its ragged dims {dims} do not fit values of shape {list(values.shape)}")
    grid = Grid(_axis(offsets, values), _axis(minor_offsets, values))
    in_floats = (grid.major.host_lengths.double() * grid.minor.host_lengths).sum()  # no overflow
    if not grid.total == in_floats == values.shape[major_dim - 1]:
        raise ValueError(f"its lengths do not fit values of shape {list(values.shape)}")
    return from_values(values.unsqueeze(minor_dim - 1), Layout.of_grid(grid, *dims))


def _two_levels_from_state(state: dict[str, Any]) -> Any:
    inner, offsets = state.get("values"), state.get("offsets")
    if not (isinstance(inner, JaggedTensor) and isinstance(offsets, (Tensor, bytes))):
        raise ValueError("its field 'values' or 'offsets' is missing or has the wrong type")
    x = from_inner_batch(inner, _from_bytes(offsets), None)
    if x.values() is not inner:
        raise ValueError(f"its offsets do not span its {len(inner)} sequences")
    return x


def _axis(offsets: Tensor, values: Tensor) -> Ragged:
    offsets = validation.as_indices("offsets", offsets)
    ragged, gaps = validation.structure(offsets, None, int(offsets[-1]), values.device)
    if gaps is not None:
        raise ValueError("its offsets do not start at 0")
    return ragged


def _state(x: JaggedTensor) -> dict[str, Any]:
    if x._layout.sequence_first:
        raise RuntimeError("cannot save a batch whose batch dim is not first")
    plain: Any = x.detach()
    gaps = x._layout.gaps
    if gaps is None or gaps.offsets is None:
        plain = standard_form(plain)
    layout = plain._layout
    ragged, gaps, grid = layout.ragged, layout.gaps, layout.grid
    # With no sequences the offsets say all, and the default `torch.load` refuses empty bytes.
    has_lengths = gaps is not None and (ragged.traced or ragged.count > 0)
    dropped_dims = (0, *layout.dims[1:])
    return {
        "values": plain._data.squeeze(dropped_dims).detach(),
        "offsets": _as_bytes(_offsets(ragged) if gaps is None else gaps.offsets),
        "lengths": _as_bytes(_offsets(ragged).diff()) if has_lengths else None,
        "dims": layout.dims,
        "minor_offsets": None if grid is None else _as_bytes(_offsets(grid.minor)),
        "requires_grad": x.requires_grad,
        "is_parameter": is_parameter(x),
        "attributes": _attributes(x),
    } | ({"is_slice": True} if gaps is not None and gaps.from_slice else {})


def _offsets(ragged: Ragged) -> Tensor:
    return ragged.host_offsets if ragged.is_on_host else ragged.offsets


def _as_bytes(indices: Tensor) -> bytes | Tensor:
    if indices.is_meta or is_traced(indices):  # Inductor pickles its inputs for a cache key
        return indices
    return struct.pack(f"<{len(indices)}q", *indices.tolist())


def _from_bytes(indices: Any) -> Any:
    if not isinstance(indices, bytes):
        return indices
    if len(indices) % 8:
        raise ValueError("its indices are cut short")
    numbers = struct.unpack(f"<{len(indices) // 8}q", indices)
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def _attributes(x: JaggedTensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if _is_the_user_s(name)}


def _is_the_user_s(name: str) -> bool:
    """Whether the user set this attribute.

    njt's own are declared on the class, apart from these.
    """
    return name not in ("_data", "_layout", "_is_param") and not hasattr(JaggedTensor, name)


@rule("JaggedTensor.__reduce_ex__")
def _reduce(op: Op, x: JaggedTensor) -> Any:
    return rebuild, (_ONE_LEVEL, _state(x))


@rule("TwoLevelTensor.__reduce_ex__")
def _reduce_two_levels(op: Op, x: TwoLevelTensor) -> Any:
    offsets = _as_bytes(_offsets(x._outer._layout.ragged))
    return rebuild, (_TWO_LEVELS, {"values": x._inner, "offsets": offsets})


@rule("JaggedTensor.__deepcopy__")
def _deep_copy(op: Op, x: JaggedTensor, memo: dict) -> JaggedTensor:
    if not x.is_leaf:
        raise RuntimeError("only a leaf can be deep-copied, as with dense tensors: detach() it")
    result: Any = from_values(copy.deepcopy(x._data.detach(), memo).squeeze(0), x._layout)
    result.requires_grad_(x.requires_grad)
    if is_parameter(x):
        return torch.nn.Parameter(result, x.requires_grad)  # type: ignore[return-value]
    vars(result).update(copy.deepcopy(_attributes(x), memo))
    if x.grad is not None:
        result.grad = copy.deepcopy(x.grad, memo)
    return result
