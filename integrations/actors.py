"""Adds behaviour to a Ray actor class that somebody else made."""

from typing import Any

import ray


def extend_actor(actor_class: Any, mixin: type) -> Any:
    """The same actor class with `mixin` on top.

    Patching the class here would not do: the actor's process imports it afresh. It imports `mixin` too.
    """
    base = actor_class.__ray_actor_class__  # An actor class cannot be subclassed, but what it was made from can.
    if issubclass(base, mixin):
        return actor_class
    extended = type(base.__name__, (mixin, base), {"__module__": mixin.__module__})
    options = actor_class._default_options
    return ray.remote(**options)(extended) if options else ray.remote(extended)
