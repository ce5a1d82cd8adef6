"""The stored form of a batch, for `torch.save`, pickle and deepcopy.

Version 1 is a call of `njt.rebuild(1, state)`, where `state` is a dict:

    values         as `values()` gives them
    offsets        as `offsets()` gives them; with two ragged dims, those of the first
    lengths        None, unless there are gaps
    dims           a tuple of the one or two ragged dims
    minor_offsets  None, or the offsets of the second ragged dim
    requires_grad, is_parameter

Files outlive releases: a change needs a new version, and a migration in `rebuild`.
"""

import copy
import sys
from typing import Any

import torch
from torch import Tensor

from njt._torch.tensors import is_parameter
from njt.core.autograd import standard_form
from njt.core.construction import from_values, nested_tensor_from_jagged
from njt.core.structure import nested_int, validation
from njt.core.structure.grid import Grid
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor

FORMAT_VERSION = 1

_FIELDS: dict[str, Any] = {
    "values": Tensor,
    "offsets": Tensor,
    "lengths": Tensor | None,
    "dims": tuple,
    "minor_offsets": Tensor | None,
    "requires_grad": bool,
    "is_parameter": bool,
}


def rebuild(version: int, state: dict[str, Any]) -> JaggedTensor:
    """Make a batch from its stored form, after checking it. Saved files name this function."""
    if type(version) is int and version > FORMAT_VERSION:
        raise RuntimeError(
            f"this jagged tensor was saved in format {version} by a newer njt; this one reads "
            f"up to format {FORMAT_VERSION}. Upgrade njt to load it"
        )
    try:
        if version != 1 or not isinstance(state, dict):
            raise ValueError(f"it has the unknown format {version!r}")
        x: Any = _from_state(state)
        x.requires_grad_(state["requires_grad"])
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        reason = vars(error).get("_njt_reason", error)
        raise RuntimeError(f"this saved jagged tensor is damaged: {reason}") from error
    return torch.nn.Parameter(x, x.requires_grad) if state["is_parameter"] else x  # type: ignore[return-value]


rebuild.__module__ = "njt"
torch.serialization.add_safe_globals([rebuild])

# Where format 1 has the classes of a pickled shape.
sys.modules["njt.core.nested_int"] = nested_int
sys.modules["njt.core.ragged"] = sys.modules[Ragged.__module__]


def _from_state(state: dict[str, Any]) -> JaggedTensor:
    for name, kind in _FIELDS.items():
        if name not in state or not isinstance(state[name], kind):
            raise ValueError(f"its field {name!r} is missing or has the wrong type")
    values, dims = state["values"].detach(), state["dims"]
    if state["minor_offsets"] is None:
        (dim,) = dims
        return nested_tensor_from_jagged(values, state["offsets"], state["lengths"], dim)
    major_dim, minor_dim = dims
    if not 0 < major_dim < minor_dim <= values.ndim + 1:
        raise ValueError(f"its ragged dims {dims} do not fit values of shape {list(values.shape)}")
    grid = Grid(_axis(state["offsets"], values), _axis(state["minor_offsets"], values))
    in_floats = (grid.major.host_lengths.double() * grid.minor.host_lengths).sum()  # no overflow
    if not grid.total == in_floats == values.shape[major_dim - 1]:
        raise ValueError(f"its lengths do not fit values of shape {list(values.shape)}")
    return from_values(values.unsqueeze(minor_dim - 1), Layout.of_grid(grid, *dims))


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
    return {
        "values": plain.values().detach(),
        "offsets": (layout.ragged if layout.gaps is None else layout.gaps).offsets.clone(),
        "lengths": None if layout.gaps is None else layout.ragged.lengths.clone(),
        "dims": layout.dims,
        "minor_offsets": None if layout.grid is None else layout.grid.minor.offsets.clone(),
        "requires_grad": x.requires_grad,
        "is_parameter": is_parameter(x),
    }


def reduce_for_pickle(x: JaggedTensor) -> Any:
    return rebuild, (FORMAT_VERSION, _state(x))


def deep_copy(x: JaggedTensor, memo: dict) -> JaggedTensor:
    if not x.is_leaf:
        raise RuntimeError("only a leaf can be deep-copied, as with dense tensors: detach() it")
    result: Any = from_values(copy.deepcopy(x._data.detach(), memo).squeeze(0), x._layout)
    result.requires_grad_(x.requires_grad)
    if is_parameter(x):
        return torch.nn.Parameter(result, x.requires_grad)  # type: ignore[return-value]
    if x.grad is not None:
        result.grad = copy.deepcopy(x.grad, memo)
    return result
