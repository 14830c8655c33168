"""Zip and tar files, unpacked for as long as an import needs them."""

import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from playfield.replay.common.errors import InputError

MAX_BYTES = 200 * 10**9  # unpacked, of one archive
MAX_FILES = 30_000_000
# A zip with a password, or with a method that Python lacks, raises a RuntimeError.
_ERRORS = OSError, EOFError, RuntimeError, zlib.error, tarfile.TarError, zipfile.BadZipFile


@contextmanager
def unpacked(
    source: Path, scratch: Path, wanted: Callable[[PurePosixPath], bool]
) -> Iterator[Path]:
    """Yield a folder as it is, or one in `scratch` with an archive's wanted files.

    Only plain files are made, so no link can lead a later entry out of it.
    """
    if source.is_dir():
        yield source
        return
    with tempfile.TemporaryDirectory(prefix=".unpacked-", dir=scratch) as folder:
        try:
            _unpack(source, Path(folder), wanted)
        except _ERRORS as error:
            reason = "it is no zip or tar file" if "method gz" in str(error) else error
            raise InputError(f"cannot unpack {source}: {reason}") from error
        yield Path(folder)


def _unpack(source: Path, folder: Path, wanted: Callable[[PurePosixPath], bool]) -> None:
    total = 0
    files = 0
    for name, size, open_entry in _entries(source):
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"{source} has an entry that leads out of its folder: {name!r}")
        if not wanted(path):
            continue
        total += size
        files += 1
        if total > MAX_BYTES or files > MAX_FILES:
            raise InputError(f"{source} holds over {MAX_BYTES / 1e9:g} GB or {MAX_FILES:,} files")
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        entry = open_entry()
        assert entry is not None
        with entry, (folder / path).open("wb") as file:
            shutil.copyfileobj(entry, file)


def _entries(source: Path) -> Iterator[tuple[str, int, Callable[[], IO[bytes] | None]]]:
    """Yield each plain file's name and size, and a function that opens it."""
    if source.suffix.lower() == ".zip":
        with zipfile.ZipFile(source) as zipped:
            for info in zipped.infolist():
                if not info.is_dir():
                    yield info.filename, info.file_size, partial(zipped.open, info)
        return
    with tarfile.open(source) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # there may be millions
            if member.isfile():
                yield member.name, member.size, partial(tar.extractfile, member)
        # A damaged header passes for the end, but the checksum after it does not.
        while tar.fileobj and tar.fileobj.read(1 << 20):
            pass
