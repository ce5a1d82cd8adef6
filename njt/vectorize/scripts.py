"""A scripted function runs unseen, and reads 0 or a total for a length. It is refused later."""

from collections.abc import Iterable

from njt._torch.autograd import in_backward
from njt._torch.torchscript import forget_last_graph, last_graph, size_reads


class ScriptWatch:
    """Follows the scripted calls that the user's code makes in one scope."""

    def __init__(self) -> None:
        self.seen: object = None
        self.met_a_last_length = False  # an op from C++ had an operand whose last dim is one

    def note_operands(self, last_dims_are_regular: Iterable[bool]) -> None:
        if not (in_backward() or all(last_dims_are_regular)):
            self.met_a_last_length = True

    def overlook(self) -> None:
        """What has run until now had ordinary tensors."""
        if last_graph() is not self.seen:
            self.seen, self.met_a_last_length = forget_last_graph(), False

    def check(self) -> None:
        graph = last_graph()
        if graph is self.seen or graph is None:
            return
        has_last_length = self.met_a_last_length
        self.overlook()
        for dim, source in size_reads(graph):
            if dim != -1 or has_last_length:
                raise NotImplementedError(
                    "njt.vectorize cannot give a length or the batch size to TorchScript, and this "
                    "size may be one. Call the function without torch.jit.script, or pass "
                    f"split=True:\n{source}"
                )
