"""`njt.compress` and `njt.group_by`, whose results have lengths that depend on data."""

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of, packed_values, to_packed, wrap
from njt.core.compile.graph_op import graph_op
from njt.core.construction.trusted import from_rows
from njt.core.errors import public
from njt.core.structure.checks import first_failure
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import require
from njt.core.structure.validation import readable
from njt.core.tensor import JaggedTensor
from njt.ops.common.indexing.coordinates import look_up
from njt.ops.common.indexing.selection import selected_rows

_KEY_RANGE = "each key must be at least 0 and less than groups"


@public
def compress(x: Tensor, mask: Tensor) -> JaggedTensor:
    """Keep the tokens of `x` where the jagged `(B, j)` mask is True, with their feature dims.

    The ragged dim of `x` may stand anywhere. The result is a copy that gradients flow through.

    Examples:
        >>> ids = njt.nested_tensor([[7, 0, 9], [0, 5]])
        >>> njt.compress(ids, ids != 0).tolist()
        [[7, 9], [5]]
    """
    if not isinstance(x, JaggedTensor) or not isinstance(mask, JaggedTensor):
        raise TypeError("x and mask must be jagged; for a dense batch, use njt.from_padded")
    return _compress(x, mask)


def _keep_tokens(x: JaggedTensor, mask: JaggedTensor) -> JaggedTensor:
    layout = x._layout
    if mask.dtype is not torch.bool:
        raise TypeError(f"mask must be boolean, got {mask.dtype}")
    if layout.grid is not None or layout.sequence_first:
        raise RuntimeError("x must have the batch dim first, and one ragged dim")
    if mask.ndim != 2 or mask._layout.sequence_first or mask.device != x.device:
        raise RuntimeError(f"mask must have the shape (B, j), on {x.device}")
    layout.ragged.require_same(mask._layout.ragged)
    rows, ragged = selected_rows(packed_values(mask).squeeze(0), layout.ragged)
    rows = rows if layout.gaps is None else look_up(layout.gaps.rows, rows)
    return wrap(buffer_of(x).index_select(layout.dim, rows), Layout(ragged, layout.dim))


@public
def group_by(values: Tensor, keys: Tensor, groups: int) -> tuple[JaggedTensor, Tensor]:
    """Sort entries into groups by their keys, and return a batch with one sequence for each group.

    Sequence `g` holds the entries whose key is `g`, in their original order.

    Args:
        values: A dense `(N, ...)` tensor, or a jagged `(B, j, ...)` one. Its first dims are those
            of `keys`, or have size 1: `tokens[:, None]` with `(N, k)` keys puts each token in `k`
            groups.
        keys: Integers from 0 to `groups - 1`. They are jagged if `values` is.
        groups: The number of sequences in the result. Some may be empty.

    Returns:
        The batch, and indices that undo the grouping. `batch.values()[indices]` puts the entries
            back in their places. The indices also work for any other batch with the same lengths.

    Examples:
        >>> batch, indices = njt.group_by(torch.tensor([10, 20, 30]), torch.tensor([1, 0, 1]), 2)
        >>> batch.tolist()
        [[20], [10, 30]]
        >>> batch.values()[indices]
        tensor([10, 20, 30])
    """
    if not isinstance(values, Tensor) or not isinstance(keys, Tensor):
        raise TypeError("values and keys must be tensors")
    batch, indices = _group_by(values, keys, groups)
    return batch, indices


def _sort_into_groups(values: Tensor, keys: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    if keys.is_floating_point() or keys.is_complex():
        raise TypeError(f"keys must be integers, got {keys.dtype}")
    if isinstance(groups, (bool, float)) or not isinstance(groups, (int, torch.SymInt)):
        raise TypeError(f"groups must be an int, got {groups!r}")
    require(groups >= 0, lambda: f"groups must not be negative, got {groups}")
    values, keys, layout = _packed_alike(values, keys)
    leading = values.shape[: keys.ndim]
    for size, wanted in zip(leading, keys.shape):
        fits = (size == wanted) | (size == 1)
        require(fits, lambda: "the first dims of values must be those of keys, or have size 1")
    keys = keys.long()
    flat, is_valid = keys.flatten(), (keys >= 0) & (keys < groups)
    # Bad keys are counted in a spare group, so that one read serves the check too.
    counted = keys.where(is_valid, groups).flatten()
    counts = readable(flat.new_zeros(groups + 1).scatter_add(0, counted, torch.ones_like(flat)))
    if first_failure(counts.narrow(0, groups, 1) == 0, _KEY_RANGE) is not None:
        raise IndexError(_describe_bad_key(keys, is_valid, layout))
    places = torch.arange(flat.shape[0], device=flat.device)
    order = (flat * flat.shape[0] + places).argsort()  # an exported sort need not be stable
    entries = values.flatten(0, keys.ndim - 1)
    sources = torch.arange(entries.shape[0], device=flat.device).view(leading).expand(keys.shape)
    rows = entries.index_select(0, look_up(sources.flatten(), order))
    indices = torch.zeros_like(order).scatter(0, order, places).view(keys.shape)
    batch = from_rows(
        rows, Ragged.from_lengths(counts.narrow(0, 0, groups), flat.shape[0]).to(flat.device)
    )
    return batch, indices if layout is None else wrap(indices, layout)


def _packed_alike(values: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Layout | None]:
    if not 0 < keys.ndim <= values.ndim or keys.device != values.device:
        raise RuntimeError(f"keys must have from 1 to {values.ndim} dims, on {values.device}")
    if not isinstance(values, JaggedTensor) and not isinstance(keys, JaggedTensor):
        return values, keys, None
    for operand in (values, keys):
        own = operand._layout if isinstance(operand, JaggedTensor) else None
        if own is None or own.dims != (1,) or own.sequence_first:
            raise RuntimeError("values and keys must both be dense, or both ragged in dim 1 alone")
    (data, layout), (numbers, key_layout) = to_packed(values), to_packed(keys)  # type: ignore[arg-type]
    layout.require_same(key_layout)
    return data, numbers, key_layout


def _describe_bad_key(keys: Tensor, is_valid: Tensor, layout: Layout | None) -> str:
    at = is_valid.logical_not().nonzero()[0].tolist()
    place = list(at)
    if layout is not None:
        place[:2] = int(layout.ragged.ids[at[1]]), int(layout.ragged.positions[at[1]])
    whose = "" if layout is None else f", in sequence {place[0]},"
    return f"{_KEY_RANGE}, but keys{place}{whose} is {int(keys[tuple(at)])}"


_compress = graph_op("jagged_compress(Tensor x, Tensor mask) -> Tensor", _keep_tokens)
_group_by = graph_op(
    "jagged_group_by(Tensor values, Tensor keys, SymInt groups) -> Tensor[]",
    lambda *args: list(_sort_into_groups(*args)),
)
