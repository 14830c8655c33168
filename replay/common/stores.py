"""A store is a folder that may be anywhere: on this disk, at a pyarrow URI, or behind a worker.

Everything else reads local files, so a folder that is elsewhere is copied, in bounded pieces.
"""

import atexit
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from typing_extensions import override

from playfield.replay.common.errors import InputError, PlayfieldError, WorkerLostError
from playfield.replay.common.files import check_unused, rename, whole_file, whole_folder
from playfield.replay.common.handle import Future, Handle, Result, Worker
from playfield.replay.common.text import has_unescaped_password

PIECE_BYTES = 8 << 20


class Store(Protocol):
    """A store reads and writes the files of one folder, by their relative names."""

    def sizes(self) -> dict[str, int]:
        """Return the size of each file at any depth. Hidden ones are unfinished, and left out."""

    def read(self, name: str) -> Iterator[bytes]:
        """Yield a file's bytes, in pieces."""

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        """Write a file, which appears only when it is whole."""


@dataclass(frozen=True)
class LocalStore(Worker, Store):
    """This is a folder on this disk. As a worker, it serves a `WorkerStore` in single pieces."""

    root: Path

    @override
    def sizes(self) -> dict[str, int]:
        names = (path.relative_to(self.root).as_posix() for path in self.root.rglob("[!.]*"))
        files = (name for name in names if _visible(name) and (self.root / name).is_file())
        return {name: (self.root / name).stat().st_size for name in files}

    @override
    def read(self, name: str) -> Iterator[bytes]:
        return _pieces(lambda start: self.read_piece(name, start))

    @override
    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        with _naming(self.root / name):
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            with whole_file(self.root / name) as file:
                file.writelines(pieces)

    def read_piece(self, name: str, start: int) -> bytes:
        """Return the piece of a file from byte `start`, which is empty at its end."""
        with (self.root / name).open("rb") as file:
            file.seek(start)
            return file.read(PIECE_BYTES)

    def write_piece(self, name: str, piece: bytes) -> None:
        """Append a piece to an unfinished file. An empty piece finishes it."""
        path = self.root / name
        partial = path.with_name(f".{path.name}.partial")
        with _naming(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with _naming(path), partial.open("ab") as file:
            file.write(piece)
            if not piece:
                os.fsync(file.fileno())
                rename(partial, path)


@dataclass(frozen=True)
class WorkerStore(Store):
    """This is a folder on another machine, which a worker there reads and writes."""

    worker: Handle[LocalStore]

    @override
    def sizes(self) -> dict[str, int]:
        return _answer(self.worker.call(LocalStore.sizes))

    @override
    def read(self, name: str) -> Iterator[bytes]:
        return _pieces(lambda start: _answer(self.worker.call(LocalStore.read_piece, name, start)))

    @override
    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        for piece in chain(filter(None, pieces), [b""]):
            _answer(self.worker.call(LocalStore.write_piece, name, piece))


def _answer(call: Future[Result]) -> Result:
    try:
        return call.result()
    except WorkerLostError as error:  # replacing the caller would not help
        raise PlayfieldError(str(error)) from error


@dataclass(frozen=True)
class UriStore(Store):
    """This is a folder at a URI that pyarrow can open."""

    uri: str

    def _at(self, name: str = "") -> tuple[Any, str]:
        system, root = _file_system(self.uri)
        return system, f"{root}/{name}".rstrip("/")

    @override
    def sizes(self) -> dict[str, int]:
        from pyarrow.fs import FileSelector

        system, root = self._at()
        with _naming(self.uri):
            found = system.get_file_info(FileSelector(root, allow_not_found=True, recursive=True))
        files = {each.path[len(root) + 1 :]: each.size for each in found if each.is_file}
        return {name: size for name, size in files.items() if _visible(name)}

    @override
    def read(self, name: str) -> Iterator[bytes]:
        system, path = self._at(name)
        with _naming(f"{self.uri}/{name}"), system.open_input_stream(path, None) as file:
            yield from _pieces(lambda _: file.read(PIECE_BYTES))

    @override
    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        # Even an object store would publish half of a file, if its writer raised.
        system, path = self._at(name)
        folder, _, own = path.rpartition("/")
        partial = f"{folder}/.{own}.partial"
        with _naming(f"{self.uri}/{name}"):
            if system.type_name not in ("s3", "gcs", "abfs"):  # which have no folders
                system.create_dir(folder)
            with system.open_output_stream(partial, None) as file:
                for piece in pieces:
                    file.write(piece)
            system.move(partial, path)

    def delete(self, name: str) -> None:
        """Delete one file."""
        system, path = self._at(name)
        with _naming(f"{self.uri}/{name}"):
            system.delete_file(path)


def is_uri(place: str | Path) -> bool:
    """Tell whether a place is a URI, and not a path."""
    return bool(re.match(r"[A-Za-z][\w+.-]*:/", str(place)))  # with a slash too few, it is no path


def store_at(place: str) -> Store:
    """Return the store at a path or a URI."""
    return UriStore(place) if is_uri(place) else LocalStore(Path(place).absolute())


def check_place(place: str, advice: str) -> None:
    """Refuse a path or a URI for a new folder, unless it is free."""
    if not is_uri(place):
        check_unused(Path(place), advice)
    elif UriStore(place).sizes():
        raise InputError(f"{place} is already in use; {advice}")


def copy(source: Store, target: Store, names: Iterable[str]) -> None:
    """Copy these files from one store to another."""
    for name in names:
        target.write(name, source.read(name))


def scratch_folder() -> Path:
    """Make a temporary folder, which is removed when this process ends."""
    folder = tempfile.mkdtemp(prefix="playfield-copy-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@cache
def _download(uri: str) -> Path:
    store = UriStore(uri)
    names = store.sizes()
    if not names:
        raise InputError(f"there is nothing at {uri}")
    folder = scratch_folder()
    copy(store, LocalStore(folder), names)
    return folder


def local_path(place: str) -> Path:
    """Return the folder itself, or a copy of what is at a URI."""
    return _download(place) if is_uri(place) else Path(place)


@contextmanager
def new_folder(place: str) -> Iterator[Path]:
    """Yield a folder to fill, which then appears at `place`. At a URI the top files come last."""
    if not is_uri(place):
        with whole_folder(Path(place)) as folder:
            yield folder
        return
    with tempfile.TemporaryDirectory(prefix="playfield-copy-") as name:
        yield Path(name)
        made = LocalStore(Path(name))
        copy(made, UriStore(place), sorted(made.sizes(), key=lambda file: "/" not in file))


@dataclass(frozen=True)
class DatasetRef:
    """This refers to a folder on the driver's machine, for a worker that may have another disk."""

    path: Path
    sizes: dict[str, int]
    store: Store
    grows: bool = False  # a run's own, which it offers again and again

    def local_path(self) -> Path:
        """Return the folder itself if it is here, or else this machine's copy, which later runs
        reuse."""
        if self.sizes.items() <= LocalStore(self.path).sizes().items():
            return self.path
        # No two parts of datasets have the same name, so the names tell copies apart. One that
        # grows is known by its header and its first part.
        files = sorted(self.sizes.items())
        identity = (files[:2], "grows") if self.grows else files
        key = hashlib.sha256(repr(identity).encode()).hexdigest()
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(home, "playfield", "datasets", key[:20])
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # against other learners on this machine
            here = LocalStore(folder)
            copy(self.store, here, self.sizes.keys() - here.sizes().keys())
        return folder


def _visible(name: str) -> bool:
    """Tell whether no part of a name is hidden. That also rules out `..`, by which a name in an
    object store could lead out of a copy."""
    parts = PurePosixPath(name).parts
    return bool(parts) and not any(part.startswith((".", "/")) for part in parts)


def _pieces(read: Callable[[int], bytes]) -> Iterator[bytes]:
    start = 0
    while piece := read(start):
        yield piece
        start += len(piece)


@cache
def _file_system(uri: str) -> tuple[Any, str]:
    from pyarrow import ArrowException
    from pyarrow.fs import FileSystem

    if has_unescaped_password(uri):
        raise InputError(f"cannot open {uri}: write / ? # @ in its password as %2F %3F %23 %40")
    try:
        system, root = FileSystem.from_uri(uri)
    except (ArrowException, OSError) as error:
        raise InputError(f"cannot open {uri}: {error}") from None  # which may hold a password
    return system, root.rstrip("/")


@contextmanager
def _naming(place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PlayfieldError(f"cannot use {place}: {error}") from error
