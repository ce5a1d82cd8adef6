"""The backends of attention. Each is a module, apart from the three in `own`."""

from collections.abc import Iterator
from typing import Protocol

from njt.attention.call import Call
from njt.attention.facts import CallFacts, Environment
from njt.kernels.attention.ops import Results


class Backend(Protocol):
    def unsupported_reasons(self, facts: CallFacts, environment: Environment) -> Iterator[str]:
        """Yields each reason why it cannot run the call."""

    def reads_gaps(self, call: Call) -> bool:
        """Whether it reads keys with gaps in place."""

    def run(self, call: Call) -> Results:
        """Gives the output, and the lse and max scores if they are wanted."""
