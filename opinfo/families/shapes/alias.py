"""Views that keep the dims in place: `alias`, `conj`, `real`, `imag` and their kin."""

import torch

from opinfo.batches import STANDARD, STORAGES
from opinfo.common.calls import alone
from opinfo.common.pointwise import pointwise_ops
from opinfo.entry import COMPLEX, WIDE_FLOATS, Op
from opinfo.operands import B, J
from opinfo.sample import call

OPS = [
    *pointwise_ops("real, imag, conj", dtypes=COMPLEX, layouts=STANDARD),
    Op("_conj _neg_view", alone, dtypes=(torch.complex128,)),
    Op("alias", alone),
    Op("view_as_real", alone, dtypes=(torch.complex128,)),
    Op("view_as_complex", lambda b: [call(b.jagged((B, J, 3, 2)))], dtypes=WIDE_FLOATS,
       layouts=[layout for layout in STORAGES if not layout.storage.transposed]),
]  # fmt: skip
