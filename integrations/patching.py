"""Wraps a coroutine method in a class and in all of its subclasses, present and future."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

# Called as wrapper(original, self, *args, **kwargs).
Wrapper = Callable[..., Awaitable[Any]]


def wrap_method(cls: type, name: str, wrapper: Wrapper) -> None:
    original = inspect.getattr_static(cls, name, None)
    # Anything but a plain `async def` has callers that an `async def` would break.
    if not inspect.iscoroutinefunction(original) or getattr(original, "_wrapped_as", None) == (original, wrapper):
        return

    @functools.wraps(original)
    async def wrapped(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, *args, **kwargs)

    wrapped._wrapped_as = wrapped, wrapper  # type: ignore[attr-defined]  # A flag would be copied by someone else's `wraps`.
    setattr(cls, name, wrapped)


def wrap_family(base: type, **wrappers: Wrapper) -> None:
    """An override that calls `super()` enters its wrapper twice, and the wrapper has to allow for that."""

    def wrap_tree(cls: Any) -> None:
        for name, wrapper in wrappers.items():
            wrap_method(cls, name, wrapper)
        for subclass in cls.__subclasses__():
            wrap_tree(subclass)

    own_hook = vars(base).get("__init_subclass__")

    def wrap_new_subclass(cls: type, /, **kwargs: Any) -> None:
        parent: Any = super(base, cls)
        (own_hook.__get__(None, cls) if own_hook else parent.__init_subclass__)(**kwargs)
        wrap_tree(cls)

    wrap_tree(base)
    base.__init_subclass__ = classmethod(wrap_new_subclass)  # type: ignore[assignment]
