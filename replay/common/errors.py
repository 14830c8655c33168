"""Errors that reach the user as one line. They live in the lowest layer so all can raise them."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from playfield.replay.common.text import without_secrets


class PlayfieldError(Exception):
    """The run cannot go on; the message names the cause."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))  # Ray keeps a worker's errors in its own logs


class InputError(PlayfieldError):
    """The user asked for something impossible."""

    exit_code = 2


class MisfitError(InputError):
    """What a checkpoint holds does not fit the settings that it was opened with."""


class DiskError(PlayfieldError):
    """A checkpoint could not be written. A later attempt may work."""


class LearnerError(PlayfieldError):
    """The learner itself has failed, so its state is not worth saving."""


class WorkerLostError(PlayfieldError):
    """A worker's process is gone or silent, as opposed to its code raising."""


def describe(error: BaseException) -> str:
    """Our own errors as they are; that of a file with its name; any other with its type and where
    it was raised."""
    if isinstance(error, PlayfieldError):
        return str(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"


@contextmanager
def fitting() -> Iterator[None]:
    """Around the loading of saved weights, which fails if they are another network's."""
    try:
        yield
    except (RuntimeError, KeyError) as error:
        detail = str(error).strip().rpartition("\n")[2].strip()[:200]
        raise MisfitError(f"its settings and env do not fit its weights ({detail})") from error


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not in `known`, with the nearest valid spelling."""
    spellings = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0)[0]
    return InputError(f"unknown {kind} {name!r}; the nearest is {spellings[nearest]!r}")
