"""Help, advice and a run's provenance name the command as the user types it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from playfield.replay.common.text import for_others, printable

_command = ContextVar("command", default="")


def program() -> list[str]:
    """Return the words that start Playfield's command line."""
    return ["python", sys.argv[0]] if Path(sys.argv[0]).name == "launch.py" else ["playfield"]


@contextmanager
def started_by(command: str) -> Iterator[None]:
    """Have the runs that start inside record this command, without its secrets."""
    token = _command.set(printable(for_others(command)))
    try:
        yield
    finally:
        _command.reset(token)


def present_command() -> str:
    """Return the command that a run would record now, which is empty outside `started_by`."""
    return _command.get()
