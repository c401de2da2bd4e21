"""Replaces an attribute for a while, where another library offers no hook."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def attribute_replaced(owner: object, name: str, stand_in: object) -> Iterator[None]:
    """Every thread sees the stand-in. The attribute must exist, so that one which a library has renamed is an error."""
    was_own = name in _own(owner)
    # Taken from the owner's own dictionary, a static or class method keeps its wrapper.
    original = _own(owner)[name] if was_own else getattr(owner, name)
    setattr(owner, name, stand_in)
    hides_inherited = not was_own and name in _own(owner)
    try:
        yield
    finally:
        if hides_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def _own(owner: object) -> dict[str, object]:
    return getattr(owner, "__dict__", {})
