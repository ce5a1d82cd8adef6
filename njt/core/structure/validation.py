"""Turns a user's offsets and lengths into a structure that the rest of njt can trust."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from njt._torch import dynamo
from njt._torch.autograd import version_of
from njt._torch.functorch import outside_transforms
from njt._torch.symbolic import is_traced
from njt.core.structure.checks import after_checks, first_failure
from njt.core.structure.derived import make_cacheable
from njt.core.structure.layout import Gaps
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, read_size, require
from njt.kernels.common.streams import is_capturing

# Meta offsets that a batch gave out -> their version and structure. Offsets with data are read
# each time, since a collective or a graph's replay refills a tensor and leaves its version alone.
_validated = WeakIdKeyDictionary()


def as_indices(name: str, indices: Any) -> Tensor:
    """A 1-D tensor, list or array of integers, as int64. May share memory with `indices`."""
    if not isinstance(indices, Tensor):
        indices = torch.as_tensor(indices, dtype=None if len(indices) else torch.int64)
    if indices.is_floating_point() or indices.is_complex() or indices.dtype is torch.bool:
        raise TypeError(f"{name} must be integers, got {indices.dtype}")
    if indices.ndim != 1:
        raise ValueError(f"{name} must be 1-D, got shape {list(indices.shape)}")
    return make_cacheable(indices.long())


def require_each(holds: Tensor, requirement: str, describe: Callable[[int], str]) -> None:
    """Raise a ValueError about the first False in `holds`. A device or graph checks it itself."""
    if (at := first_failure(holds, requirement)) is not None:
        raise ValueError(f"{requirement}, but {describe(*at)}")


def readable(indices: Tensor) -> Tensor:
    """`indices` on the CPU, where errors can say what is wrong, unless they have no data yet."""
    has_no_data = is_traced(indices) or indices.is_meta or is_capturing(indices.device)
    return indices if has_no_data else indices.cpu()


def structure(
    offsets: Any,
    lengths: Any,
    buffer_rows: Size,
    device: torch.device,
    min_length: int | None = None,
    max_length: int | None = None,
) -> tuple[Ragged, Gaps | None]:
    """The structure of sequences in a buffer of `buffer_rows` rows on `device`."""
    if offsets is None and lengths is None:
        raise ValueError("give offsets, lengths or both")
    reusable = lengths is None and isinstance(offsets, Tensor) and offsets.is_meta
    ragged = _recall(offsets, buffer_rows, device) if reusable else None
    gaps = None
    if ragged is None:
        # A caller who knows the longest length is spared the read-back.
        on_device = max_length is not None and (offsets is None or lengths is None)
        ragged, gaps = _validate(offsets, lengths, buffer_rows, on_device, max_length)
        ragged = ragged.to(device)
        if gaps is not None:
            gaps = Gaps(ragged, offsets=gaps.offsets)
        elif reusable:
            remember(offsets, ragged)
    if max_length is not None and not (ragged.is_on_host and ragged.max_length <= max_length):
        requirement = f"no sequence may be longer than max_seqlen={_shown(max_length)}"
        ragged.require(lambda lengths: lengths <= max_length, requirement, ValueError)
    if min_length is not None:
        requirement = f"no sequence may be shorter than min_seqlen={_shown(min_length)}"
        ragged.require(lambda lengths: lengths >= min_length, requirement, ValueError)
    return ragged, gaps


def _shown(size: Size) -> object:
    return size if isinstance(size, int) else "..."


def remember(offsets: Tensor, ragged: Ragged) -> None:
    if offsets.is_meta and not ragged.traced:
        _validated[offsets] = version_of(offsets), ragged


def _recall(offsets: Tensor, buffer_rows: Size, device: torch.device) -> Ragged | None:
    version, ragged = _validated.get(offsets, (None, None))
    if ragged is None or offsets.is_inference() or version != version_of(offsets):
        return None
    if ragged.total != buffer_rows or not device == offsets.device == ragged.offsets.device:
        return None
    return ragged


def _validate(
    offsets: Any, lengths: Any, buffer_rows: Size, on_device: bool, max_length: int | None
) -> tuple[Ragged, Gaps | None]:
    def prepared(name: str, indices: Any) -> Tensor:
        indices = as_indices(name, indices)
        return indices if on_device else readable(indices)

    if lengths is not None:
        lengths = prepared("lengths", lengths)
        check_lengths(lengths, buffer_rows, "the values")
    if offsets is None:
        offsets, lengths = F.pad(lengths.cumsum(0), (1, 0)), None
    else:
        # A copy, because the caller may change theirs.
        offsets = prepared("offsets", offsets).clone(memory_format=torch.contiguous_format)
    if is_traced(offsets) and torch.compiler.is_exporting():
        _leave_the_count_open(offsets.shape[0] - 1)
    if lengths is None and _plainly_spans(offsets, buffer_rows):
        return Ragged(offsets, buffer_rows), None
    _check_offsets(offsets, buffer_rows)

    if lengths is not None:
        _check_overlap(offsets, lengths)
    elif is_traced(offsets) or not offsets.is_cpu:
        # Unread offsets cannot tell how many rows are real, so all must be.
        spans = (offsets[:1] == 0) & (offsets[-1:] == buffer_rows)
        require_each(spans, "offsets must span the values here; for gaps, give lengths too", str)
        bound = max_length if isinstance(max_length, int) else None
        return Ragged(after_checks(offsets), buffer_rows, max_length_bound=bound), None
    else:
        lengths = offsets.diff()
    total = read_size(lengths.sum())
    require(total <= buffer_rows, lambda: "the lengths overlap")
    if isinstance(total, int) and total == buffer_rows:
        return Ragged(offsets, buffer_rows), None
    ragged = Ragged.from_lengths(after_checks(lengths), total)
    return ragged, Gaps(ragged, offsets=offsets)


def _leave_the_count_open(count: Size) -> None:
    """Export takes a dynamic size for 2 or more while it traces, and then lets it be 0 or 1.

    It does not do so for the count, which is one less than a size, and would refuse a batch of one.
    """
    if isinstance(count, torch.SymInt) and (count.node.hint or 0) >= 2:
        for fact in (count != 0, count != 1, count >= 1, count > 1, count >= 2):
            dynamo.assume(fact)


def _plainly_spans(offsets: Tensor, buffer_rows: Size) -> bool:
    """The usual case, in few steps: readable offsets that rise from 0 to `buffer_rows`."""
    if is_traced(offsets) or not offsets.is_cpu or offsets.shape[0] == 0:
        return False
    with outside_transforms():
        offsets = make_cacheable(offsets)
        if offsets.shape[0] > 1024:
            rise = bool((offsets[1:] >= offsets[:-1]).all())
            return rise and int(offsets[0]) == 0 and int(offsets[-1]) == buffer_rows
        listed = offsets.tolist()
    return listed[0] == 0 and listed[-1] == buffer_rows and listed == sorted(listed)


def check_lengths(lengths: Tensor, most: Size, container: str) -> None:
    require_each(
        lengths >= 0,
        "lengths must not be negative",
        lambda at: f"lengths[{at}] is {int(lengths[at])}",
    )
    require_each(
        lengths <= most,
        f"lengths must fit {container}",
        lambda at: f"lengths[{at}] is {int(lengths[at])} and there is room for {most}",
    )


def _check_offsets(offsets: Tensor, buffer_rows: Size) -> None:
    if isinstance(offsets.shape[0], int) and offsets.shape[0] == 0:
        raise ValueError("offsets must not be empty: an empty batch has the offsets [0]")

    def value(at: int) -> str:
        return f"offsets[{at}] is {int(offsets[at])}"

    require_each(offsets >= 0, "offsets must not be negative", value)
    require_each(
        offsets[1:] >= offsets[:-1],
        "offsets must not decrease",
        lambda at: f"{value(at + 1)} and {value(at)}",
    )
    require_each(
        offsets <= buffer_rows,
        "offsets must not pass the end of the values",
        lambda at: f"{value(at)} and there are {buffer_rows} rows",
    )


def _check_overlap(offsets: Tensor, lengths: Tensor) -> None:
    counts = offsets.shape[0], lengths.shape[0]
    if isinstance(counts[0] - counts[1], int) and counts[0] != counts[1] + 1:
        raise ValueError(f"{counts[1]} lengths need {counts[1] + 1} offsets, got {counts[0]}")
    require_each(
        lengths <= offsets.diff(),
        "a sequence must end before the next offset",
        lambda at: (
            f"sequence {at} starts at {int(offsets[at])} with length {int(lengths[at])}, and "
            f"offsets[{at + 1}] is {int(offsets[at + 1])}"
        ),
    )
