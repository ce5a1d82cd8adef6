"""Between the caller's batch, padded or jagged, and the jagged one that the model sees."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import as_view, packed_values_as, to_packed, wrap
from njt.core.structure import validation
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.kernels.common.streams import upload


class Rows:
    """Where the tokens of one call lie in the caller's batch.

    Attributes:
        ragged: The real tokens of each row.
        sequences: The same, or the documents that those rows hold.
        width: The padded length, or None for a jagged batch.
        is_real: For a padded batch, its mask on the host.
        starts: If some row has padding on the left, each one's first real column, on the host.
    """

    def __init__(self, tokens: Tensor, mask: Any, mask_name: str = "attention_mask") -> None:
        self.width, self.device = None, tokens.device
        self.starts: Tensor | None = None
        if isinstance(tokens, JaggedTensor):
            self.ragged = self.sequences = tokens._layout.ragged
            if mask is not None and not self.pack(mask_name, mask).all():
                raise ValueError(f"with jagged inputs, {mask_name} must be None or all ones")
            return
        count, self.width = tokens.shape[:2]
        if mask is None:
            mask = torch.ones(count, self.width, dtype=torch.bool, device="cpu")
        if isinstance(mask, JaggedTensor) or mask.shape != (count, self.width):
            raise ValueError(
                f"{mask_name} must have the shape of the tokens, {[count, self.width]}, got "
                f"{list(mask.shape)}. To get a cache, pass use_cache=True"
            )
        mask = mask.cpu()
        self.is_real = mask.bool()
        lengths, columns = self.is_real.sum(1, True), torch.arange(self.width, device="cpu")
        if not torch.equal(mask, (columns < lengths).to(mask.dtype)):
            self.starts = (self.is_real.cumsum(1) == 0).sum(1)
            columns = columns - self.starts.unsqueeze(1)
            validation.require_each(
                (mask == ((columns >= 0) & (columns < lengths))).all(1),
                f"each row of {mask_name} must be one run of ones among zeros",
                lambda at: f"that of sequence {at} is not",
            )
        places = self.is_real.flatten().nonzero().flatten()
        ragged = Ragged.from_lengths(lengths.flatten(), len(places))
        self.ragged = self.sequences = ragged.to(self.device)
        self._places = upload(places, self.device)

    @property
    def has_padding(self) -> bool:
        return self.width is not None and self.ragged.total < self.ragged.count * self.width

    def cut_at(self, firsts: Tensor) -> None:
        """Documents begin at these packed tokens too."""
        offsets = torch.cat([firsts, self.ragged.host_offsets]).unique()
        if len(offsets) > len(self.ragged.host_offsets.unique()):
            self.sequences = Ragged.from_lengths(offsets.diff()).to(self.device)

    def pack(self, name: str, values: Tensor) -> JaggedTensor:
        """An argument with a value for each token."""
        layout = Layout(self.sequences.to(values.device), 1)
        if isinstance(values, JaggedTensor) != (self.width is None):
            raise TypeError(f"{name} must be jagged if and only if the tokens are")
        if isinstance(values, JaggedTensor):
            try:
                data = packed_values_as(values, Layout(self.ragged.to(values.device), 1))
            except RuntimeError as error:
                raise ValueError(f"{name} must have the lengths of the tokens: {error}") from None
            return as_view(wrap(data.view_as(data), layout))
        count = self.ragged.count
        if values.shape[:2] not in ((count, self.width), (1, self.width)):
            raise ValueError(
                f"{name} must have the shape {[count, self.width]}, got {list(values.shape)}"
            )
        rows = values.expand(count, *values.shape[1:]).flatten(0, 1)
        return wrap(rows.index_select(0, self._places.to(values.device)).unsqueeze(0), layout)

    def unpack(self, x: JaggedTensor, fill: float = 0.0) -> Tensor:
        """A result, in the form that the tokens came in."""
        if self.width is None and self.sequences is self.ragged:
            return x
        data = packed_values_as(x, Layout(self.sequences.to(x.device), 1))
        if self.width is None:
            return wrap(data.view_as(data), Layout(self.ragged.to(x.device), 1))
        return _padded(data.squeeze(0), self._places, self.ragged.count, self.width, fill)

    def to_slots(self, values: Tensor) -> Tensor:
        """From a row for each token to a row for each slot of the padded batch."""
        assert self.width is not None
        plain = values.as_subclass(Tensor)
        return _padded(plain, self._places, self.ragged.count, self.width, 0).flatten(0, 1)

    def unpack_last(self, x: JaggedTensor, size: int) -> Tensor:
        """`x` has each sequence's last tokens, and the caller wants the last `size` columns."""
        assert self.width is not None
        data, layout = to_packed(x)
        kept, width = layout.ragged.to(torch.device("cpu")), min(size, self.width)
        first = self.ragged.host_lengths - kept.lengths - (self.width - width)
        first = first if self.starts is None else first + self.starts
        columns = kept.rows_from(first)
        shown = (columns >= 0).nonzero().flatten()
        places = (kept.ids * width + columns)[shown]
        values = data[0].index_select(0, upload(shown, x.device))
        return _padded(values, places, kept.count, width, 0.0)


def _padded(values: Tensor, places: Tensor, count: Any, width: int, fill: float) -> Tensor:
    rows = values.new_full((count * width, *values.shape[1:]), fill)
    return rows.index_copy_(0, upload(places, values.device), values).unflatten(0, (count, width))
