"""Files and folders that are whole or absent, however their writer ends."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from playfield.replay.common.errors import InputError


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(partial, path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a failed write names no file
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with whole_file(path) as file:
        file.write(data)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` unless there is an error."""
    path = path.resolve()
    # An empty folder that is there already may be a mount point, and cannot be replaced.
    home = path if path.exists() else path.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", home) as private:
        (partial := Path(private, path.name)).mkdir()
        yield partial
        if home != path:
            return rename(partial, path)
        for entry in sorted(partial.iterdir(), key=Path.is_file):  # a header comes last
            rename(entry, path / entry.name)


def rename(source: Path, target: Path) -> None:
    source.replace(target)
    # The new name survives a power cut only once its folder is synced.
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def check_unused(path: Path, advice: str = "choose another folder") -> None:
    """Refuse a place for a new folder unless it is free, or an empty folder."""
    existing = next(each for each in (path, *path.parents) if each.exists())
    if existing == path and not _is_empty_folder(existing):
        raise InputError(f"{path} is already in use; {advice}")
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"cannot make {path}: {existing} is not a writable folder")


def _is_empty_folder(path: Path) -> bool:
    """A run that could not start leaves only its lock."""
    return path.is_dir() and all(entry.name == ".lock" for entry in path.iterdir())


def check_output_file(name: str, path: Path | None, suffix: str, kind: str) -> None:
    if path and (path.suffix.lower() != suffix or path.is_dir() or not path.parent.is_dir()):
        raise InputError(f"{name} = {path}: should be {kind} file in a folder that exists")
