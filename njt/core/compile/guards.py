"""Refuses the changes in place that a compiled graph would get wrong."""

from torch import Tensor

from njt._torch import dynamo
from njt._torch.autograd import version_of, was_changed_through_a_view
from njt._torch.symbolic import is_traced
from njt.core.tensor import JaggedTensor


def _jagged_inputs() -> list[JaggedTensor]:
    return [x for x in dynamo.frame_inputs() if isinstance(x, JaggedTensor)]


def _is_same_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def refuse_tracked_change_to_an_input(data: Tensor) -> None:
    """Refuses a change after which AOTAutograd miscounts its saved tensors.

    Dynamo breaks the graph at this error.
    """
    if dynamo.backend_needs_saved_tensors_counted() and any(
        _is_same_memory(x._inner_data, data) for x in _jagged_inputs()
    ):
        raise NotImplementedError(
            "this backend cannot compile a change in place to a jagged input that requires grad. "
            "Use the out-of-place op, clone() the input first, or leave out fullgraph=True"
        )


def refuse_tracked_changes_through_dense_views() -> None:
    """Refuses such changes through dense views too. njt sees them too late to break the graph."""
    if dynamo.backend_needs_saved_tensors_counted() and any(
        was_changed_through_a_view(x._data) for x in _jagged_inputs()
    ):
        raise RuntimeError(
            "this backend cannot compile a change in place to a jagged input that requires grad, "
            "made through a dense view such as values() or x[i]. Use the out-of-place op, or "
            "clone() the input first"
        )


def changes_a_shared_input() -> bool:
    """AOTAutograd would not carry a change from one input to another that shares its memory."""
    inputs = dynamo.frame_inputs()
    for x in _jagged_inputs():
        sharing = [t for t in inputs if is_traced(t) and _is_same_memory(t, x._inner_data)]
        if len(sharing) > 1 and any(
            version_of(t) > dynamo.first_version(t, t is sharing[0]) for t in sharing
        ):
            return True
    return False
