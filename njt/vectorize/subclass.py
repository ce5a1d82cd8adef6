"""Changes how a module is called by giving it a subclass, so that copies and replicas follow."""

from typing import Any


def subclass_in_disguise(parent: Any, members: dict[str, Any]) -> type:
    """It has its parent's names, since libraries tell models apart by those."""
    names = {name: getattr(parent, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(parent)(parent.__name__, (parent,), members | names)
