"""The bases of the two classes of batch, by which the modules below those classes know them."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

_Batch = TypeVar("_Batch", bound="JaggedBase")


class JaggedBase(Tensor):
    """Every instance is a `JaggedTensor`."""


class TwoLevelBase:
    """Every instance is a `TwoLevelTensor`."""

    __slots__ = ()

    @property
    def shape(self) -> torch.Size:
        raise NotImplementedError


class ScopedBase:
    """The base of the tensors and sizes that exist only inside `njt.vectorize`."""


class DenseBase(Tensor):
    """The base of the dense tensors that njt follows. It takes itself out of each call."""

    def _as_data_of(self, wrap: Callable[[Tensor], _Batch]) -> _Batch:
        """The batch that `wrap` makes of a plain alias, as a view of what this tensor views."""
        raise NotImplementedError
