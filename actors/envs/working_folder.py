"""Envs keep a working directory of their own, since some change it to find their files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_moved_to: dict[str, str] = {}  # from our folder to the one that the envs last chose


@contextmanager
def envs_own_folder() -> Iterator[None]:
    """Run an env's code in the folder that it last chose, and return to ours afterwards."""
    ours = os.getcwd()
    if ours in _moved_to:
        os.chdir(_moved_to.pop(ours))
    try:
        yield
    finally:
        theirs = os.getcwd()
        if theirs != ours:
            _moved_to[ours] = theirs
            os.chdir(ours)
