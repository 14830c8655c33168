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
    """Yield a hidden file to write, which becomes `path` unless there is an error."""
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
    """Write a file so that a reader sees either all of it or what was there before."""
    with whole_file(path) as file:
        file.write(data)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, which becomes `path` unless there is an error."""
    path = path.resolve()
    # An empty folder that is there already may be a mount point, and cannot be replaced.
    home = path if path.exists() else path.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", home) as private:
        partial = Path(private, path.name)
        partial.mkdir()
        yield partial
        if home == path:
            for entry in sorted(partial.iterdir(), key=Path.is_file):  # a header comes last
                rename(entry, path / entry.name)
        else:
            rename(partial, path)


def rename(source: Path, target: Path) -> None:
    """Move `source` over `target`, in a way that survives a power cut."""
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
    """Return whether it is empty but for the lock of a run that could not start."""
    return path.is_dir() and all(entry.name == ".lock" for entry in path.iterdir())


def check_output_file(name: str, path: Path | None, suffix: str, kind: str) -> None:
    """Refuse the setting `name` unless it is unset, or a `suffix` file in an existing folder."""
    if path is None:
        return
    if path.suffix.lower() != suffix or path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{name} = {path}: should be {kind} file in a folder that exists")
