"""The attention of a packed call, which alone knows where the sequences lie."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from njt.attention.backends import Backend
from njt.attention.call import Call
from njt.attention.choice import backend_for, simplified
from njt.attention.repeated import Attend, attend_once, repeater, rows_first
from njt.core.structure.ragged import Ragged
from njt.hf import attention
from njt.hf.attention import Window
from njt.hf.models import Arguments, Model, Output
from njt.kernels.attention.options import Options
from njt.kernels.common.dtypes import autocast_operand

_CAUSAL, _FULL = Window(-1, 0), Window(-1, -1)


class PackedAttention:
    """Takes the model's requests for masks and attention during one call."""

    def __init__(self, ragged: Ragged, masks: Sequence[Window | None], own: str) -> None:
        self.ragged, self.masks, self.own = ragged, iter(masks), own
        self._known: dict[tuple, Attend] = {}
        self.backends: dict[tuple, Backend] = {}  # that have run and checked such operands

    def mask(self, options: Arguments) -> Window | None:
        return next(self.masks)

    def window_of(self, module: nn.Module, mask: object, options: Arguments) -> Window:
        if isinstance(mask, Window):
            return mask
        # A tensor has been proven to hide nothing.
        return _CAUSAL if mask is None and attention.is_causal(module, options, self.own) else _FULL

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: object, options: Arguments
    ) -> Tensor:
        window = self.window_of(module, mask, options)
        k, v = self.keys_for(k, v, window)
        if torch.is_autocast_enabled(self.ragged.device.type):
            q, k, v = map(autocast_operand, (q, k, v))
        get, sinks = options.get, attention.sinks_in(options)
        scale, softcap, dropout = get("scaling"), get("softcap") or 0.0, get("dropout", 0.0)
        operands = [(x.shape, x.dtype, x.requires_grad, x.is_cpu, type(x)) for x in (q, k, v)]
        key = window.left, window.right, scale, softcap, dropout, *operands, torch.is_grad_enabled()
        if sinks is None and (attend := self._known.get(key)) is not None:
            return attend(q, k, v)
        scores = Options(scale, window.left, window.right, False, softcap, dropout)
        scores.check()
        rows = rows_first(q), rows_first(k), rows_first(v)
        call = self.placed(Call(*rows, self.ragged, self.ragged, scores, sinks=sinks))
        call = simplified(_without_an_idle_window(call))
        if sinks is not None:
            return attend_once(call, backend_for(call))
        if (backend := self.backends.get(checked := (key, call.options))) is not None:
            self._known[key] = repeater(call, backend)
            return self._known[key](q, k, v)
        backend = backend_for(call)
        result = attend_once(call, backend)
        self._known[key], self.backends[checked] = repeater(call, backend), backend
        return result

    def run_inner(self, backbone: Model, arguments: Arguments) -> Output:
        return backbone.njt_stock_forward(**arguments)

    def keys_for(self, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        """The tensors that hold all the keys and values which the queries see."""
        return k, v

    def placed(self, call: Call) -> Call:
        """The call, with the places of each sequence's keys in those tensors."""
        return call

    def afresh(self) -> "PackedAttention":
        """For a layer that a checkpoint runs twice: both runs must save the same tensors."""
        return PackedAttention(self.ragged, (), self.own)


def _without_an_idle_window(call: Call) -> Call:
    """Drops a window that hides no key, so that more kernels can run the call."""
    options, longest = call.options, call.keys.max_length
    left, right = (-1 if n and n >= longest - 1 else n for n in (options.left, options.right))
    return call._replace(options=options._replace(left=left, right=right))
