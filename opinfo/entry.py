"""An entry of the database."""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import torch

from .batches import STANDARD, Batch, Layout
from .sample import Sample
from .variants import Variant, adapted, discover

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
WIDE_FLOATS = FLOATS[:2]
INTEGERS = (torch.int64, torch.int32, torch.uint8, torch.bool)
REALS = (*FLOATS, *INTEGERS)
EVERY_DTYPE = (*REALS, torch.complex128)
COMPLEX = (torch.complex128, torch.float64)
INEXACT = (*FLOATS, torch.complex128)
SUMMABLE = (*WIDE_FLOATS, torch.int64)
# For ops that only move data, where one dtype of each kind says it all.
EACH_KIND = (torch.float64, torch.bfloat16, torch.int64, torch.bool)

Generator = Callable[[Batch], Iterable[Sample]]


@dataclass(frozen=True)
class Mark:
    """Applies where `pattern` is found in "<spelling> <sample name>".

    Only for a limit that the design intends, or a fault of dense PyTorch.
    """

    reason: str
    pattern: str = ""
    modes: tuple[str, ...] = ()  # all of them by default

    def __post_init__(self) -> None:
        if not self.reason:
            raise ValueError("a skip or an expected failure needs a reason")

    def applies(self, mode: str, label: str) -> bool:
        return (not self.modes or mode in self.modes) and bool(re.search(self.pattern, label))


class Skip(Mark):
    """The sample does not run."""


class ExpectedFailure(Mark):
    """The sample runs, and it is a failure if it passes."""


SEVERAL_VIEWS = Skip(
    "AOTAutograd refuses several dense views of one tensor as results, beside a subclass input",
    modes=("compile", "inductor"),
)
FIXED_SHAPE = ExpectedFailure("a jagged tensor cannot change its shape in place", r"^\S+_ ")


@dataclass(eq=False)
class Op:
    """An op, its samples and the names that it covers.

    `names` holds the op's name, then its aliases and operators. Every function, method, in-place,
    `out=` and aten form of each is found by name. The first form, or `call` if given, must suit
    every sample in the first dtype. Other forms and dtypes run wherever dense PyTorch takes them.
    With both `title` and `call`, no forms are looked up, and the name is the rule that it reaches.
    """

    names: str
    generate: Generator
    _: KW_ONLY
    call: Callable[..., Any] | None = None
    extra: dict[str, Callable[..., Any]] = field(default_factory=dict)  # forms by rule name
    aten: dict[str, Callable[..., Any]] = field(default_factory=dict)  # see `variants.adapted`
    title: str = ""  # for an entry that is a use of several ops; `names` may then be empty
    dtypes: Sequence[torch.dtype] = EACH_KIND
    layouts: Sequence[Layout] = STANDARD
    domain: tuple[Any, Any] = (None, None)
    differentiable: bool = True
    mutates: bool = False  # `call` writes to an operand
    per_sequence: bool = False  # njt loops over the sequences, so `njt.strict()` is left off
    is_cpu_only: bool = False  # as the dense op is
    requires_out: bool = False  # otherwise `out=` may be refused, but never be wrong
    # For results that are random or undefined: judges all the elements, in place of a reference.
    holds: Callable[[torch.Tensor], Any] | None = None
    marks: Sequence[Mark] = ()
    note: str = ""  # for docs/ops.md
    family: str = ""  # the module in `families/` that lists it, such as "nn.conv"

    @property
    def name(self) -> str:
        return self.title or self.names.split()[0]

    @property
    def folder(self) -> str:
        """The first part of the family's name, such as "nn"."""
        return self.family.partition(".")[0]

    @property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode())

    @cached_property
    def variants(self) -> list[Variant]:
        def custom(name: str, call: Callable[..., Any], spelling: str) -> Variant:
            in_place = name.endswith("_") and not name.endswith("__")
            return Variant(name, "custom", spelling, call, mutates=self.mutates or in_place)

        names = [] if self.call and self.title else self.names.split()
        found = [variant for name in names for variant in discover(name)]
        if self.mutates:
            found = [replace(variant, mutates=True) for variant in found]
        if self.call:
            found.insert(0, custom("".join(self.names.split()[:1]), self.call, self.name))
        found += [adapted(name, adapter) for name, adapter in self.aten.items()]
        return found + [custom(name, call, f"{name}*") for name, call in self.extra.items()]

    @property
    def is_refused(self) -> bool:
        """The op has a rule only to explain why it cannot work."""
        return all(sample.error is not None for sample in self.samples())

    def samples(self, dtype: torch.dtype | None = None) -> list[Sample]:
        """Every layout in the first dtype, and one or two layouts in each of the others."""
        dtype, layouts = dtype or self.dtypes[0], list(self.layouts)
        if position := (*self.dtypes, dtype).index(dtype):
            # One layout from each half: the first half holds the ones with most data.
            half = (len(layouts) + 1) // 2
            layouts = layouts[(self.seed + position) % half :: half]
        return _generate(self, dtype, tuple(layouts))

    def samples_in_every_layout(self, dtype: torch.dtype) -> list[Sample]:
        return _generate(self, dtype, tuple(self.layouts))

    def samples_with_lengths(self, lengths: tuple[int, ...]) -> list[Sample]:
        """In the first two layouts."""
        layouts = [replace(layout, lengths=lengths) for layout in self.layouts[:2]]
        return _generate(self, self.dtypes[0], tuple(layouts))


@lru_cache(maxsize=16)
def _generate(op: Op, dtype: torch.dtype, layouts: tuple[Layout, ...]) -> list[Sample]:
    samples, seen = [], Counter[str]()
    with torch.random.fork_rng(devices=[]):
        for layout in layouts:
            torch.default_generator.manual_seed(op.seed + zlib.crc32(layout.name.encode()))
            for sample in op.generate(Batch(layout, dtype, op.domain)):
                name = f"[{layout.name}] {sample.describe()}"
                seen[name] += 1
                suffix = f" #{seen[name]}" if seen[name] > 1 else ""
                samples.append(replace(sample, name=name + suffix))
    return samples
