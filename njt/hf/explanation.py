"""Says which route a call takes: to `explain`, or else by a warning if the padding stays."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator

from torch import Tensor

from njt.core.errors import warn_once
from njt.hf import models
from njt.hf.models import Arguments, Model
from njt.ops.common.fallback import PerformanceWarning, is_strict, noting_loops

_NO_PADDING = "there is no padding to skip"
_MEANINGS = {
    "packed": "runs on packed tokens, with njt only in attention",
    "vectorized": "runs under njt.vectorize",
    "grouped": "runs the stock code on each size of sample apart",
    "padded": "runs the stock code",
}


@dataclasses.dataclass
class Explanation:
    """What `njt.hf.explain` has seen. Print it, or read its fields.

    Attributes:
        steps: For each transformers model that was called: its name, its route, and why that is not
            a faster one.
        loops: The ops that ran once for each sequence.
        slots: How many the caller's batch has.
        tokens: How many of those were computed.
    """

    steps: list[tuple[str, str, str | None]] = dataclasses.field(default_factory=list)
    loops: list[str] = dataclasses.field(default_factory=list)
    slots: int = 0
    tokens: int = 0

    @property
    def route(self) -> str:
        """That of the innermost model: "packed", "vectorized", "grouped" or "padded"."""
        return self._main_step[1]

    @property
    def reason(self) -> str | None:
        return self._main_step[2]

    @property
    def _main_step(self) -> tuple[str, str, str | None]:
        """A decoder or a later step that had no padding does not hide a model that skipped some."""
        if not self.steps:
            return "", "padded", "no unpadded model was called"
        skipping = [step for step in self.steps if step[1] != "padded"]
        return skipping[-1] if skipping and self.steps[-1][2] == _NO_PADDING else self.steps[-1]

    def __str__(self) -> str:
        lines = [
            f"{name} {_MEANINGS[route]}" + (f", since {reason}" if reason else "")
            for name, route, reason in self.steps
        ]
        if self.loops:
            lines.append(f"These run once for each sequence: {', '.join(self.loops)}")
        saved = self.slots - self.tokens
        return "\n".join([*lines, f"{saved:,} of {self.slots:,} slots are skipped"])


class _Thread(threading.local):
    listener: Explanation | None = None
    settled = 0  # how many calls have skipped the padding of their text, or said why not


_thread = _Thread()


def listen_to(call: Callable[[], object]) -> Explanation:
    outer, _thread.listener = _thread.listener, Explanation()
    try:
        with noting_loops(_thread.listener.loops):
            call()
        return _thread.listener
    finally:
        _thread.listener = outer


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    outer, _thread.listener = _thread.listener, None
    try:
        yield
    finally:
        _thread.listener = outer


def is_wanted() -> bool:
    return _thread.listener is not None


def note(model: Model, route: str, reason: str | None = None) -> None:
    step = type(model).__name__, route, reason
    if _thread.listener is not None and step not in _thread.listener.steps:
        _thread.listener.steps.append(step)


def note_slots(slots: int, tokens: int) -> None:
    if _thread.listener is not None:
        _thread.listener.slots += slots
        _thread.listener.tokens += tokens


def note_the_stock_path(model: Model, arguments: Arguments, reason: str | None) -> None:
    """Reports that the padding stays. A model with another inside leaves that to the inner one."""
    note(model, "padded", reason or _NO_PADDING)
    if reason is None and _thread.listener is None:
        return
    has_tokens = models.tokens_in(arguments) is not None
    if not (models.passes_on_text(model) if has_tokens else models.backbone_of(model) is not None):
        _tell_of_text(model, arguments, reason)


def settled() -> int:
    return _thread.settled


def settle() -> None:
    _thread.settled += 1


def tell_unless_settled(model: Model, arguments: Arguments, reason: str, before: int) -> None:
    """After a call that was given padded text. A head may run the layers of its backbone itself."""
    has_padded_text = type(models.tokens_in(arguments)) is Tensor
    if _thread.settled == before and has_padded_text and _has_padding(arguments):
        _tell_of_text(model, arguments, reason)


def _tell_of_text(model: Model, arguments: Arguments, reason: str | None) -> None:
    tokens = models.tokens_in(arguments)
    if _thread.listener is not None:
        slots = tokens.shape[:2].numel() if isinstance(tokens, Tensor) else 0
        note_slots(slots, slots)
    if reason is not None and _has_padding(arguments):
        warn_of_padding(model, reason)


def _has_padding(arguments: Arguments) -> bool:
    tokens, mask = models.tokens_in(arguments), arguments.get("attention_mask")
    if not isinstance(mask, Tensor):
        return False
    if mask.ndim == 2:
        return not (mask if tokens is None else mask[:, -tokens.shape[1] :]).all()
    # Multiple choice has a mask of the shape of its ids. Any other is of pairs, and may hide some.
    return tokens is None or mask.shape != tokens.shape or not mask.all()


def warn_of_padding(model: Model, reason: str | None) -> None:
    settle()
    if _thread.listener is not None:
        return
    message = f"an unpadded {type(model).__name__} computes its padding, since {reason}"
    if is_strict():
        raise RuntimeError(f"{message}. njt.strict() forbids that")
    message = message.partition(" (")[0]  # with each call's details, it would come again and again
    warn_once(f"{message}. njt.hf.explain says more", PerformanceWarning)
