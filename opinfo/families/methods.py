"""A batch's attributes, its structure, and what it cannot be turned into."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..batches import NONEMPTY, PACKED, WITH_PAIRS, Batch
from ..entry import EACH_KIND, SEVERAL_VIEWS, WIDE_FLOATS, Generator, Op, Skip
from ..operands import B, J, Sequences
from ..references import real_elements
from ..sample import Sample, call

# These say the same of a batch as of each of its sequences.
ATTRIBUTES = """dtype device layout itemsize get_device is_floating_point is_complex is_signed
    is_conj is_neg element_size is_pinned is_shared is_distributed dense_dim
    sparse_dim is_cpu is_cuda is_ipu is_maia is_meta is_mkldnn is_mps is_mtia is_quantized
    is_sparse is_sparse_csr is_vulkan is_xla is_xpu"""


def alone(b: Batch) -> list[Sample]:
    return [call(b.jagged())]


def is_(expected: Callable[[Sequences], Any]) -> Generator:
    return lambda b: [call(b.jagged()).gives(expected)]


def total(b: Batch) -> list[Sample]:
    return [call(b.jagged()).using(real_elements)]


def size(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), 0).gives(lambda x, dim: len(x))
    for dim in b.features:
        yield call(b.jagged(), dim - b.ndim)


def lengths(x: Sequences) -> torch.Tensor:
    return torch.tensor(x.lengths, dtype=torch.int64, device=x.first.device)


def positions(x: Sequences) -> Sequences:
    steps = [torch.arange(n, device=x.first.device) for n in x.lengths]
    return Sequences(steps, probe=torch.arange(5))


def padding_mask(x: Sequences) -> torch.Tensor:
    return torch.arange(max(x.lengths, default=0), device=x.first.device) < lengths(x)[:, None]


def cut_from_values(x: Any, dim: int) -> list[torch.Tensor]:
    """`values()`, `offsets()` and `lengths()` together describe the sequences."""
    spans = zip(x.offsets().tolist(), x.lengths().tolist())
    return [x.values().narrow(dim - 1, *span) for span in spans]


def with_ragged_dim(b: Batch) -> list[Sample]:
    return [call(b.jagged(), b.ragged).gives(lambda x, dim: x.parts)]


def only_element(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged((B, J), lengths=(0, 1))).using(real_elements)
    yield call(b.jagged((B, J), lengths=(1,)))
    yield call(b.jagged()).raises()


def refused(b: Batch) -> list[Sample]:
    return [call(b.jagged()).raises()]


def query(names: str, generate: Generator = alone, **fields: Any) -> Op:
    defaults = {"dtypes": EACH_KIND[::2], "differentiable": False}
    return Op(names, generate, **{**defaults, **fields})


def structure(name: str, expected: Callable[[Sequences], Any], **fields: Any) -> Op:
    return query(name, is_(expected), call=lambda x: getattr(x, name)(), **fields)


OPS = [
    *(query(name, layouts=WITH_PAIRS[-5:]) for name in ATTRIBUTES.split()),
    # Not through aten: the dispatch test turns inference mode on.
    query("is_inference", title="is_inference", call=lambda x: x.is_inference()),
    query("dim ndim ndimension", layouts=WITH_PAIRS),
    query("size sym_size", size, extra={"shape": lambda x, dim: x.shape[dim]}),
    query("__len__", is_(len)),
    query("numel nelement sym_numel", total),
    *(query(name, lambda b: [call(b.mask()).using(real_elements)])
      for name in ("_is_all_true", "_is_any_true")),
    query("nbytes", total),
    query("is_same_size", lambda b: [call(b.jagged(), b.other())]),
    query("result_type", lambda b: [call(b.jagged(), 2.5), call(b.jagged(), b.mask())]),
    query("tolist", is_(lambda x: [part.tolist() for part in x.parts])),
    query("data", layouts=WITH_PAIRS),
    query("share_memory_", layouts=NONEMPTY[:2], call=lambda x: x.clone().share_memory_()),
    query("item __bool__ __int__ __float__ __complex__ is_nonzero _local_scalar_dense",
          only_element, layouts=NONEMPTY[:5], note="of a batch with one element"),
    structure("lengths", lengths),
    structure("max_length", lambda x: max(x.lengths, default=0)),
    structure("positions", positions),
    structure("padding_mask", padding_mask),
    Op("values", with_ragged_dim, title="values", call=cut_from_values, dtypes=WIDE_FLOATS,
       marks=[SEVERAL_VIEWS]),
    query("offsets", with_ragged_dim, title="offsets", call=cut_from_values),
    Op("to_torch", is_(lambda x: x.parts), call=lambda x: x.to_torch().unbind(),
       dtypes=WIDE_FLOATS, layouts=NONEMPTY, differentiable=False,
       marks=[Skip("torch.nested cannot compile unbind with gaps", "gaps|margins", ("compile",))]),
    query("numpy __array__ __dlpack__", refused, layouts=[PACKED],
          note="refused, since an array cannot be ragged"),
    query("t T H", refused, layouts=[PACKED], note="refused, since the batch dim stays first"),
]  # fmt: skip
