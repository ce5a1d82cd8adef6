"""PyTorch's varlen FlashAttention."""

from collections.abc import Iterator

from njt.attention.backends import _cuda
from njt.attention.call import Call
from njt.attention.facts import CallFacts, Environment, current_environment
from njt.kernels.attention.ops import Results

_PAGE_STEP = 256
_LITTLE_SHARED_MEMORY = {(8, 6), (8, 7), (8, 9), (12, 0), (12, 1)}


def unsupported_reasons(facts: CallFacts, environment: Environment) -> Iterator[str]:
    yield from _cuda.unsupported_reasons(facts, environment, (8, 0), (12, 1))
    if facts.dtype not in _cuda.HALF:
        yield f"it takes float16 and bfloat16, not {facts.dtype}"
    size = _cuda.head_size("flash", facts)
    if size > 256:
        yield f"it takes heads of at most 256, not {size}"
    elif (
        facts.trains
        and environment.capability in _LITTLE_SHARED_MEMORY
        and size > 192
        and (size <= 224 or facts.dropout)
    ):
        yield f"on this GPU it cannot train heads of {size}"
    if not facts.fits_bottom_right:
        yield "it aligns masks bottom-right, and queries and keys may differ in length"
    if not facts.positive_scale:
        yield "it scales after it masks, which needs a positive scale"
    if facts.drops_all:
        yield "it takes a dropout_p below 1"
    if facts.many_tiny and "math" in environment.enabled:
        yield "its backward allocates 128 rows for each of these many tiny sequences"
    replacement = environment.flash_implementation
    if replacement is not None and facts.dropout:
        yield f"{replacement} has no dropout"
    early_fa4 = replacement == "FA4" and environment.torch_version < (2, 12)
    if early_fa4 and facts.windowed and facts.trains:
        yield "in this version of torch, FA4 has no backward for a window"


def reads_gaps(call: Call) -> bool:
    return (call.page_table is None or _reads_pages(call)) and _cuda.reads_gaps("flash", call)


def _reads_pages(call: Call) -> bool:
    """With a table, the built-in kernel ignores dropout. Its lse there has not been checked."""
    environment, options = current_environment(call.q.device), call.options
    if environment.torch_version < (2, 13) or environment.flash_implementation is not None:
        return False
    if options.dropout_p or options.want_lse or call.sinks is not None:
        return False
    # A sequence with no keys may name no page at all.
    return not call.keys.may_have_empty and call.page_size % _PAGE_STEP == 0


def run(call: Call) -> Results:
    return _cuda.run("flash", call)
