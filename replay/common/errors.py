"""Errors that reach the user as one line. They live in the lowest layer so all can raise them."""

import difflib
import site
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from playfield.replay.common.text import without_secrets

SOURCE_FOLDERS = ("actors", "cluster", "kernels", "learners", "replay")
_NEAR = 0.75  # the share of letters that a suggested spelling has in common with the given one
_MOST_LISTED = 12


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


class PluginError(InputError):
    """A user's own code has failed. The error that it raised is this one's cause."""


class DiskError(PlayfieldError):
    """A checkpoint could not be written. A later attempt may work."""


class LearnerError(PlayfieldError):
    """The learner itself has failed, so its state is not worth saving."""


class WorkerLostError(PlayfieldError):
    """A worker's process is gone or silent, as opposed to its code raising."""


def describe(error: BaseException) -> str:
    """Return one line about an error. One that is not ours comes with its type and its place,
    which is the last line of the user's own code if it passed through any."""
    if isinstance(error, PlayfieldError):
        return str(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError):  # whose message holds its place
        return text
    frames = traceback.extract_tb(error.__traceback__)
    ours = [n for n, frame in enumerate(frames) if _is_ours(frame.filename)]
    called = frames[ours[0] :] if ours else frames  # without the program that called us
    users = [
        frame
        for frame in called
        if not _is_ours(frame.filename) and not is_installed(frame.filename)
    ]
    place = (users or frames)[-1]
    if place.filename.startswith("<frozen"):  # a module was not found
        return text
    return f"{text} ({place.filename}, line {place.lineno})"


def is_installed(path: str | Path) -> bool:
    """Tell whether a file belongs to Python itself or to an installed package."""
    homes = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return str(path).startswith("<frozen") or any(map(Path(path).is_relative_to, homes))


def _is_ours(file: str) -> bool:
    root = Path(__file__).parents[2]
    return any(Path(file).is_relative_to(root / name) for name in ("launch.py", *SOURCE_FOLDERS))


@contextmanager
def fitting() -> Iterator[None]:
    """Name the cause if saved weights fail to load, as they do when they are another network's."""
    try:
        yield
    except (RuntimeError, KeyError) as error:
        detail = str(error).strip().rpartition("\n")[2].strip()[:200]
        raise MisfitError(
            f"its settings, code and env do not fit its weights ({detail})"
        ) from error


def unknown(kind: str, name: str, known: Iterable[str], lists: bool = True) -> InputError:
    """Return the error for a name that is not `known`. It suggests a spelling if one is near, and
    otherwise `lists` the choices if they are few."""
    spellings = {option.lower(): option for option in known}
    message = f"unknown {kind} {name!r}"
    near = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=_NEAR)
    if near:
        message += f"; the nearest is {spellings[near[0]]!r}"
    elif lists and 0 < len(spellings) <= _MOST_LISTED:
        message += f"; choose from {', '.join(spellings.values())}"
    return InputError(message)
