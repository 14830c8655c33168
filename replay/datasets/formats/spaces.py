"""Nested Gymnasium spaces and their values, taken apart by key."""

from collections.abc import Callable
from functools import reduce
from operator import getitem
from typing import Any

from gymnasium import spaces

Space = spaces.Space[Any]
Actions = spaces.Discrete[Any]
Keys = tuple[Any, ...]  # the way to one array of a nested observation


def leaves(space: Space, keys: Keys = ()) -> dict[Keys, Space]:
    """Return the spaces that hold no others, in the order in which Gymnasium flattens them."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {keys: space}
    inner = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    found: dict[Keys, Space] = {}
    for key, each in inner:
        found |= leaves(each, (*keys, key))
    return found


def pick(value: Any, keys: Keys) -> Any:
    """Return the part of a nested value that these keys lead to."""
    return reduce(getitem, keys, value)


def map_leaves(space: Space, value: Any, change: Callable[[Space, Any], Any]) -> Any:
    """Return a value of `space` in which `change` has replaced each leaf."""
    if isinstance(space, spaces.Dict):
        return {key: map_leaves(each, value[key], change) for key, each in space.items()}
    if isinstance(space, spaces.Tuple):
        pairs = zip(space.spaces, value, strict=True)
        return tuple(map_leaves(each, own, change) for each, own in pairs)
    return change(space, value)


def name_of(keys: Keys) -> str:
    """Return the name of the view that these keys lead to."""
    return "/".join(map(str, keys)) or "obs"
