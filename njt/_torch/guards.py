"""Guards for a function that Dynamo records as one node, and so does not look into."""

from collections.abc import Callable

from njt._torch.dynamo import _dynamo_output

# The tracer's own packages. Nothing that they run depends on the traced function's state.
TRACER_PACKAGES = ("torch._subclasses", "torch.fx.experimental", "torch._library")
# These act on a generator or a file, or run Python in the backward pass, where nothing watches it.
IMPURE_FUNCTIONS = {
    "torch.random": ("manual_seed", "seed", "initial_seed", "set_rng_state"),
    "torch._tensor": ("register_hook", "backward"),
    "torch.utils.hooks": ("setup_input_hook", "setup_output_hook"),
    "torch.serialization": ("save", "load"),
}
# The modules whose frames `torch.compiler.disable` puts between a function and its caller.
WRAPPER_MODULES = ("torch._compile", "torch._dynamo.eval_frame")
# What those modules keep on a function that they wrap.
WRAPPER_CACHE = "__dynamo_disable"
# Where `nn.Module.__getattr__` looks.
MODULE_MEMBERS = ("_modules", "_parameters", "_buffers")


def add_guard(holds: Callable[[], bool], description: str) -> None:
    """Make the graph that Dynamo is tracing depend on `holds`. It runs before inputs are read."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import Guard

    def create(builder: GuardBuilder, guard: Guard) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    install_guard(Guard(GlobalStateSource(), create))  # type: ignore[arg-type]


def graph_lifetime() -> object:
    """An object that dies with the code that Dynamo is compiling. Its guards can live for ever."""

    def token() -> None:
        pass

    _dynamo_output().cleanups.append(token)
    return token


def deferred_changes() -> tuple[set[int], set[str]]:
    """The ids of the objects, and the names, that traced code has changed.

    Dynamo makes these changes only after the graph has run.
    """
    from torch._dynamo.variables.base import AttributeMutationExisting
    from torch._dynamo.variables.misc import CellVariable

    effects = _dynamo_output().side_effects
    ids = {key for key, variable in effects.id_to_variable.items() if effects.is_modified(variable)}
    names: set[str] = set()
    for variable, attributes in effects.store_attr_mutations.items():
        if isinstance(variable.mutation_type, AttributeMutationExisting):
            is_cell = isinstance(variable, CellVariable)
            names |= {str(variable.local_name)} if is_cell else set(attributes)
    return ids, names
