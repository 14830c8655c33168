"""Errors that reach the user as one line. They live in the lowest layer so all can raise them."""

import difflib
import traceback
from collections.abc import Iterable


class PlayfieldError(Exception):
    """The run cannot go on; the message names the cause."""

    exit_code = 1


class InputError(PlayfieldError):
    """The user asked for something impossible."""

    exit_code = 2


class WorkerLostError(PlayfieldError):
    """A worker's process is gone or silent, as opposed to its code raising."""


def describe(error: BaseException) -> str:
    """Our own errors as they are; any other with its type and where it was raised."""
    if isinstance(error, PlayfieldError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not in `known`, with the nearest valid spelling."""
    spellings = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0)[0]
    return InputError(f"unknown {kind} {name!r}; the nearest is {spellings[nearest]!r}")
