"""A jagged tensor for PyTorch: variable-length batches with no padding and no masks."""

import importlib as _importlib
import typing as _typing

from njt import attention as attention
from njt import core as core
from njt import ops as ops
from njt._version import __version__ as __version__
from njt.arrow import from_arrow
from njt.attention import (
    AuxOutput,
    AuxRequest,
    explain_attention,
    flex_attention,
    varlen_attention,
    varlen_attention_qkvpacked,
)
from njt.check import check
from njt.core.compile.source import hide_from_dynamo as _hide_from_dynamo
from njt.core.construction import (
    as_nested_tensor,
    from_padded,
    from_torch,
    masked_select,
    narrow,
    nested_tensor,
    nested_tensor_from_jagged,
)
from njt.core.saving import rebuild
from njt.core.tensor import JaggedTensor
from njt.core.two_level.tensor import TwoLevelTensor
from njt.export import decomposition_table
from njt.migrations import keep_old_names as _keep_old_names
from njt.migrations import load_format_1
from njt.ops.common.fallback import PerformanceWarning, strict
from njt.ops.conversions import to_padded_tensor
from njt.ops.grouping import compress, group_by
from njt.ops.linear_scan import linear_scan
from njt.ops.map import map
from njt.ops.reductions import reduce
from njt.vectorize import vectorize

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "JaggedTensor",
    "PerformanceWarning",
    "TwoLevelTensor",
    "as_nested_tensor",
    "check",
    "compress",
    "decomposition_table",
    "explain_attention",
    "flex_attention",
    "from_arrow",
    "from_padded",
    "from_torch",
    "group_by",
    "linear_scan",
    "load_format_1",
    "map",
    "masked_select",
    "narrow",
    "nested_tensor",
    "nested_tensor_from_jagged",
    "rebuild",
    "reduce",
    "strict",
    "to_padded_tensor",
    "varlen_attention",
    "varlen_attention_qkvpacked",
    "vectorize",
]

_hide_from_dynamo("njt.core", "njt.ops")
_keep_old_names("njt.core", "njt.ops", "njt.vectorize")

if _typing.TYPE_CHECKING:
    from njt import data as data
    from njt import distributed as distributed
    from njt import hf as hf
else:

    def __getattr__(name: str) -> object:
        """The integrations are imported on first use."""
        if name in ("data", "distributed", "hf"):
            return _importlib.import_module(f"njt.{name}")
        raise AttributeError(f"module 'njt' has no attribute {name!r}")
