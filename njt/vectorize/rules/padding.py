"""`F.pad` by widths that are in tensors, and by a length in the modes that copy elements."""

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.kernels.common.dtypes import autocast_to_float32
from njt.vectorize.call import Argument, Call, Declined, rule, run
from njt.vectorize.rules.factories import as_number
from njt.vectorize.state import current
from njt.vectorize.values.length import Disagreement, Number, is_literally
from njt.vectorize.values.per_sequence import axis_of, has_length

_AUTOCAST_NAMES = {"reflect": "reflection", "replicate": "replication"}


@rule("pad", first=True)
def _by_tensors(call: Call) -> Argument:
    """Codecs keep their strides in buffers, so their widths are tensors of one element."""
    widths = call.argument(1, "pad")
    tensors = [x for x in widths if isinstance(x, Tensor)]
    if not tensors or any(axis_of(x) or x.dtype is not torch.int64 for x in tensors):
        raise Declined
    widths = [x.item() if type(x) is Tensor else as_number(x) for x in widths]
    if any(isinstance(x, Tensor) for x in widths):
        raise Declined
    mode, value = call.argument(2, "mode", "constant"), call.argument(3, "value")
    return run(F.pad, call.args[0], widths, mode, value)


@rule("pad")
def _with_copies(call: Call) -> Argument:
    x, widths, mode = call.args[0], call.argument(1, "pad"), call.argument(2, "mode", "constant")
    if mode not in (*_AUTOCAST_NAMES, "circular") or not has_length(widths):
        raise Declined
    count, axis = len(widths) // 2, axis_of(x)
    if call.argument(3, "value") or len(widths) not in (2, 4, 6) or x.ndim - count not in (1, 2):
        raise Declined
    if axis is not None and axis.dim >= x.ndim - count:
        raise Declined
    with current():  # type: ignore[attr-defined]
        if mode in _AUTOCAST_NAMES:
            x = autocast_to_float32(f"{_AUTOCAST_NAMES[mode]}_pad{count}d", x)
        padded = x
        for dim, before, after in zip((-1, -2, -3), widths[::2], widths[1::2]):
            if not (is_literally(before, 0) and is_literally(after, 0)):
                sources = _sources(mode, x.shape[dim], before, after, x.device)
                padded = padded.index_select(dim, sources)
        return padded


def _sources(mode: str, size: Number, before: Number, after: Number, where: torch.device) -> Tensor:
    """Dense code for the element that each one copies. PyTorch's own errors need a loop."""
    try:
        fits = size > 0 and size + before + after > 0
        if mode == "reflect":
            fits = fits and before < size and after < size
        elif mode == "circular":
            fits = fits and 0 <= before <= size and 0 <= after <= size
    except Disagreement:
        fits = False
    if not fits:
        raise Declined
    places = torch.arange(size + before + after, device=where) - before
    if mode == "circular":
        return places % size
    beyond = (places.abs() if mode == "reflect" else places.clamp(min=0)) - (size - 1)
    return (-beyond.abs() if mode == "reflect" else beyond.clamp(max=0)) + (size - 1)
