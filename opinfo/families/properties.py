"""The attributes of a batch, and the methods that describe its structure."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from opinfo.batches import NONEMPTY, WITH_PAIRS, Batch
from opinfo.common.calls import giving
from opinfo.common.queries import cut_from_values, query_op, with_ragged_dim
from opinfo.entry import Op
from opinfo.operands import Sequences
from opinfo.references import real_elements
from opinfo.sample import Sample, call

# These say the same of a batch as of each of its sequences.
ATTRIBUTES = """dtype device layout itemsize get_device is_floating_point is_complex is_signed
    is_conj is_neg element_size is_pinned is_shared is_distributed dense_dim
    sparse_dim is_cpu is_cuda is_ipu is_maia is_meta is_mkldnn is_mps is_mtia is_quantized
    is_sparse is_sparse_csr is_vulkan is_xla is_xpu"""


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


def structure(name: str, expected: Callable[[Sequences], Any], **fields: Any) -> Op:
    return query_op(name, giving(expected), call=lambda x: getattr(x, name)(), **fields)


OPS = [
    *(query_op(name, layouts=WITH_PAIRS[-5:]) for name in ATTRIBUTES.split()),
    # Not through aten: the dispatch test turns inference mode on.
    query_op("is_inference", title="is_inference", call=lambda x: x.is_inference()),
    query_op("dim ndim ndimension", layouts=WITH_PAIRS),
    query_op("size sym_size", size, extra={"shape": lambda x, dim: x.shape[dim]}),
    query_op("__len__", giving(len)),
    query_op("numel nelement sym_numel", total),
    query_op("nbytes", total),
    query_op("is_same_size", lambda b: [call(b.jagged(), b.other())]),
    query_op("result_type", lambda b: [call(b.jagged(), 2.5), call(b.jagged(), b.mask())]),
    query_op("share_memory_", layouts=NONEMPTY[:2], call=lambda x: x.clone().share_memory_()),
    structure("lengths", lengths),
    structure("max_length", lambda x: max(x.lengths, default=0)),
    structure("positions", positions),
    structure("padding_mask", padding_mask),
    query_op("offsets", with_ragged_dim, title="offsets", call=cut_from_values),
]
