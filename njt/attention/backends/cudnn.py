"""cuDNN's varlen attention, for those who ask for it."""

from collections.abc import Iterator

from njt.attention.backends import _cuda
from njt.attention.call import Call
from njt.attention.facts import CUDNN_FLAG, CallFacts, Environment
from njt.kernels.attention.ops import Results


def unsupported_reasons(facts: CallFacts, environment: Environment) -> Iterator[str]:
    if not environment.cudnn_requested:
        yield f"{CUDNN_FLAG} is not 1"
        return
    yield from _cuda.unsupported_reasons(facts, environment, (9, 0), (10, 9))
    if facts.dtype not in _cuda.HALF:
        yield f"it takes float16 and bfloat16, not {facts.dtype}"
    if (size := _cuda.head_size("cudnn", facts)) > 128:
        yield f"it takes heads of at most 128, not {size}"
    if facts.trains and environment.torch_version < (2, 14, 1):
        yield "its backward overruns a buffer before torch 2.14.1"
    if facts.trains and environment.deterministic:
        yield "its backward is not deterministic"
    if facts.windowed or not facts.fits_top_left:
        yield "its only mask is the top-left causal one"
    if facts.dropout:
        yield "it rounds dropout_p to sixteenths"
    if facts.grouped:
        yield "it is not known to handle grouped-query heads"
    if facts.may_have_empty:
        yield "it is not known to handle empty sequences, which this batch may have"
    if facts.lse or facts.sinks:
        yield "the base of its lse is not documented"
    if not facts.positive_scale:
        yield "it is not known to handle a scale of 0 or less"
    if facts.too_many_elements:
        yield "it takes fewer than 2^31 elements"


def reads_gaps(call: Call) -> bool:
    return False


def run(call: Call) -> Results:
    if not call.queries.traced:
        return _cuda.run("cudnn", call)
    # Both of these can do all that cuDNN can, but for flash's corner of the causal mask.
    spare = "flash" if call.queries is call.keys or call.options.right < 0 else "efficient"
    return _cuda.run(f"cudnn or {spare}", call)
