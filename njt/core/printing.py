"""The `repr` of a batch: its shape, its lengths and its first and last sequences."""

import textwrap

import torch

from njt._torch import dynamo
from njt._torch.functorch import outside_transforms
from njt._torch.tensors import format_elements
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor
from njt.core.two_level.tensor import TwoLevelTensor

_EDGE_SEQUENCES = 3
_EDGE_LENGTHS = 6
_USUAL_DTYPES = (torch.int64, torch.bool)


@rule("JaggedTensor.__repr__")
def _describe(op: Op, x: JaggedTensor) -> str:
    layout = x._layout
    facts = [f"size={tuple(x.shape)}"]
    has_lengths = not layout.ragged.traced and (layout.ragged.is_on_host or not x.is_meta)
    if has_lengths and not dynamo.is_compiling():
        lengths = [_lengths(layout.ragged_at(dim).length_list()) for dim in sorted(layout.dims)]
        facts.append(f"lengths={' x '.join(lengths)}")
    facts += _unusual_facts(x)
    if (
        len(facts) > 1
        and facts[1].startswith("lengths")
        and not (x.is_meta or layout.sequence_first)
    ):
        facts.insert(0, _sequences(x))
    return f"JaggedTensor({', '.join(facts)})"


@rule("TwoLevelTensor.__repr__")
def _describe_two_levels(op: Op, x: TwoLevelTensor) -> str:
    facts = [f"size={tuple(x.shape)}", *_unusual_facts(x._inner)]
    if not (x._inner._layout.ragged.traced or x.is_meta or dynamo.is_compiling()):
        with outside_transforms(), torch.no_grad():
            plain = x.detach()
            shown = ["..." if at is None else _sequences(plain[at]) for at in _edges(len(x), 2)]
        facts.insert(0, _bracketed(shown))
    return f"TwoLevelTensor({', '.join(facts)})"


def _unusual_facts(x: JaggedTensor) -> list[str]:
    facts = []
    if x.dtype is not torch.get_default_dtype() and x.dtype not in _USUAL_DTYPES:
        facts.append(f"dtype={x.dtype}")
    if not x.is_cpu:
        facts.append(f"device='{x.device}'")
    if x.requires_grad:
        facts.append("requires_grad=True")
    return facts


def _edges(count: int, edge: int) -> list[int | None]:
    """The indices to show, with None for those left out."""
    if count <= 2 * edge:
        return list(range(count))
    return [*range(edge), None, *range(count - edge, count)]


def _lengths(lengths: list[int]) -> str:
    shown = (
        "..." if at is None else str(lengths[at]) for at in _edges(len(lengths), _EDGE_LENGTHS)
    )
    return f"[{', '.join(shown)}]"


def _sequences(x: JaggedTensor) -> str:
    with outside_transforms(), torch.no_grad():
        plain = x.detach()
        shown = [
            "..." if at is None else format_elements(plain.select(0, at))
            for at in _edges(len(x), _EDGE_SEQUENCES)
        ]
    return _bracketed(shown)


def _bracketed(shown: list[str]) -> str:
    return "[\n" + textwrap.indent(",\n".join(shown), "  ") + "\n]" if shown else "[]"
