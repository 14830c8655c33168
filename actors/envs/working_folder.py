"""The working directory of envs, which some change to find their simulator's files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_moved_to: dict[str, str] = {}  # from our folder to the one that the envs last chose


@contextmanager
def envs_own_folder() -> Iterator[None]:
    """Around an env's code. It stays where it went, and the run's paths keep their meaning."""
    ours = os.getcwd()
    if ours in _moved_to:
        os.chdir(_moved_to.pop(ours))
    try:
        yield
    finally:
        if (theirs := os.getcwd()) != ours:
            _moved_to[ours] = theirs
            os.chdir(ours)
