"""Between the caller's batch, padded or jagged, and the `(1, total)` one that the model sees."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd import packed_values_as, wrap
from njt.core.structure import validation
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor


class PackedBatch:
    """Where the tokens of one call came from.

    Attributes:
        ragged: The lengths.
        starts: Each sequence's first column in the padded batch; zeros for a jagged one.
        width: The padded length, or None for a jagged batch.
        inputs: The packed arguments of the base model.
        pooled_rows: For a head that reads one token of each sequence, those tokens.
    """

    def __init__(self, ragged: Ragged, starts: Tensor, width: int | None) -> None:
        self.ragged, self.offsets, self.starts, self.width = ragged, ragged.offsets, starts, width
        self.inputs: dict[str, Any] = {}
        self.pooled_rows: Tensor | None = None
        if width is not None:
            row_starts = torch.arange(ragged.count, device=starts.device) * width
            self._places = ragged.rows_from(row_starts + starts)

    @classmethod
    def of(cls, tokens: Tensor, mask: Any) -> "PackedBatch":
        """`tokens` are the ids or the embeddings."""
        if not isinstance(tokens, JaggedTensor):
            return cls._of_padded(tokens, mask)
        ragged = tokens._layout.ragged
        batch = cls(ragged, torch.zeros_like(ragged.lengths), None)
        if mask is not None and not batch.pack("attention_mask", mask).all():
            raise ValueError("with jagged inputs, attention_mask must be None or all ones")
        return batch

    @classmethod
    def _of_padded(cls, tokens: Tensor, mask: Any) -> "PackedBatch":
        if isinstance(mask, JaggedTensor) or getattr(mask, "shape", None) != tokens.shape[:2]:
            raise ValueError(
                f"attention_mask must have the shape of the tokens, {list(tokens.shape[:2])}, got "
                f"{list(getattr(mask, 'shape', []))}. To get a cache, pass use_cache=True"
            )
        mask = mask.cpu()
        real = mask != 0
        lengths, starts = real.sum(1), (real.cumsum(1) == 0).sum(1)
        columns = torch.arange(mask.shape[1], device="cpu") - starts.unsqueeze(1)
        validation.require_each(
            (mask == ((columns >= 0) & (columns < lengths.unsqueeze(1)))).all(1),
            "each row of attention_mask must be one run of ones among zeros",
            lambda at: f"that of sequence {at} is not",
        )
        ragged = Ragged.from_lengths(lengths).to(tokens.device)
        return cls(ragged, starts.to(tokens.device), mask.shape[1])

    def pack(self, name: str, values: Tensor) -> Tensor:
        """An argument with a value for each token, as `(1, total, ...)`."""
        if isinstance(values, JaggedTensor) != (self.width is None):
            raise TypeError(f"{name} must be jagged if and only if the tokens are")
        if isinstance(values, JaggedTensor):
            ragged = self.ragged.to(values.device)
            try:
                return packed_values_as(values, Layout(ragged, 1))
            except RuntimeError as error:
                raise ValueError(f"{name} must have the lengths of the tokens: {error}") from None
        count = self.ragged.count
        if values.shape[:2] not in ((count, self.width), (1, self.width)):
            raise ValueError(
                f"{name} must have the shape {[count, self.width]}, got {list(values.shape)}"
            )
        rows = values.expand(count, *values.shape[1:]).flatten(0, 1)
        return rows.index_select(0, self._places.to(values.device)).unsqueeze(0)

    def unpack(self, packed: Tensor, fill: float = 0.0) -> Tensor:
        """A `(1, total, ...)` result, in the form that the tokens came in."""
        if self.width is None:
            return wrap(packed.view_as(packed), Layout(self.ragged.to(packed.device), 1))
        rows = packed.new_full((self.ragged.count * self.width, *packed.shape[2:]), fill)
        rows.index_copy_(0, self._places.to(packed.device), packed.squeeze(0))
        return rows.unflatten(0, (self.ragged.count, self.width))

    def tail(self, size: int) -> tuple["PackedBatch", Tensor]:
        """The batch that `[:, -size:]` leaves, and the packed rows that it keeps."""
        lengths = self.ragged.lengths
        width = None if self.width is None else min(size, self.width)
        first_column = lengths - size if self.width is None else max(self.width - size, 0)
        dropped = (first_column - self.starts).clamp(min=0).minimum(lengths)
        ragged = Ragged.from_lengths(lengths - dropped)
        starts = self.starts if width is None else self.starts + dropped - first_column
        return PackedBatch(ragged, starts, width), ragged.rows_from(self.ragged.starts + dropped)
