"""A .wad, a .pk3, a folder or a patch is read here, since the engine would skip a broken one."""

import io
import lzma
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from playfield.replay.common.errors import InputError

MAX_FOLDER_ENTRIES = 100_000
MAX_UNPACKED_BYTES = 500_000_000  # of one entry of a .pk3
MAX_NESTING = 3
# The engine also opens 7-Zip, Quake, Build and Blood archives, which are not looked into here.
_OTHER_ARCHIVES = (b"7z\xbc\xaf\x27\x1c", b"PACK", b"KenSilverman", b"RFF\x1a")
UNREAD = "?" * 9  # stands for their lumps, and is too long to be the name of one
# A file that is no archive is loaded as one lump, which has an effect only under a known name.
_LOOSE_LUMPS = re.compile(
    r".+\.lmp|(decorate|dehacked|z?mapinfo|language|sndinfo|textures|animdefs|sbarinfo|cvarinfo"
    r"|keyconf|gameinfo|loadacs|decaldef|lockdefs|terrain)(\.txt)?",
    re.IGNORECASE,
)
_PATCH_SECTION = re.compile(
    rb"^\s*((thing|sound|frame|sprite|ammo|weapon|pointer|cheat|misc|text)\s+\d|include\s"
    rb"|\[(strings|pars|codeptr|music)\])",
    re.IGNORECASE | re.MULTILINE,
)
_DAMAGE = (struct.error, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeError)


class Lump(NamedTuple):
    """A lump is one named piece of a game. It can be read until the next one is asked for."""

    name: str
    read: Callable[[], bytes]


@contextmanager
def reading(path: Path, cfg: Path) -> Iterator[None]:
    """Turn a failure to read this file into one line."""
    try:
        yield
    except _DAMAGE as error:
        reason = "it is not a whole .wad or .pk3"
        raise InputError(f"cannot read {path}, which {cfg} names: {reason}") from error
    except (OSError, ValueError, RuntimeError) as error:  # the last is an encrypted .pk3
        reason = getattr(error, "strerror", None) or str(error)
        raise InputError(f"cannot read {path}, which {cfg} names: {reason}") from error


def lumps(path: Path) -> Iterator[Lump]:
    """Yield the lumps that the engine would load from this path, in nested archives too."""
    if path.is_dir():
        yield from _folder_lumps(path)
    else:
        with _open(path) as file:
            yield from _file_lumps(file, path.name, depth=0)


def check_patch(path: Path) -> None:
    """Raise ValueError unless this is a DeHackEd or BEX patch that the engine would apply."""
    with _open(path) as file:
        text = file.read(MAX_UNPACKED_BYTES)
    if header := re.match(rb"Patch File for DeHackEd v(.)", text):
        lower = text.lower()
        if header[1] >= b"3" and b"doom version" in lower and b"patch format" in lower:
            return
    elif _PATCH_SECTION.search(text) and not text.startswith((b"IWAD", b"PWAD", b"PK\3\4")):
        return
    raise ValueError("it is not a DeHackEd patch of version 3 or a BEX patch")


def _open(path: Path) -> IO[bytes]:
    if path.exists() and not path.is_file():  # opening a pipe would wait for ever
        raise ValueError("it is not a file")
    return path.open("rb")


def _file_lumps(file: IO[bytes], name: str, depth: int) -> Iterator[Lump]:
    start = file.read(12)
    file.seek(0)
    if start.startswith((b"IWAD", b"PWAD")):
        yield from _wad_lumps(file)
    elif start.startswith(_OTHER_ARCHIVES) or depth > MAX_NESTING:
        yield Lump(UNREAD, file.read)
    elif start.startswith(b"PK\3\4"):
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                yield from _entry_lumps(entry.filename, partial(_unpack, archive, entry), depth)
    elif depth > 0 or (len(start) > 0 and _LOOSE_LUMPS.fullmatch(name)):
        yield Lump(PurePosixPath(name).stem.upper(), file.read)
    else:
        raise struct.error("no header")


def _wad_lumps(file: IO[bytes]) -> Iterator[Lump]:
    def read(start: int, size: int) -> bytes:
        file.seek(start)
        return file.read(size)

    count, directory = struct.unpack("<4xII", file.read(12))
    length = file.seek(0, os.SEEK_END)
    if directory + 16 * count > length:
        raise struct.error("no directory")
    for start, size, name in struct.iter_unpack("<II8s", read(directory, 16 * count)):
        if size and start + size > length:
            raise struct.error("a lump is cut short")
        is_compressed = name[0] >= 0x80
        label = UNREAD if is_compressed else name.partition(b"\0")[0].decode("latin-1").upper()
        yield Lump(label, partial(read, start, size))


def _unpack(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    if entry.file_size > MAX_UNPACKED_BYTES:
        raise ValueError(f"{entry.filename!r} in it is over {MAX_UNPACKED_BYTES:,} bytes")
    with archive.open(entry) as file:
        return file.read(entry.file_size)


def _entry_lumps(name: str, read: Callable[[], bytes], depth: int) -> Iterator[Lump]:
    path = PurePosixPath(name.replace("\\", "/").upper())
    yield Lump(path.name.rpartition(".")[0] or path.name, read)
    # The engine loads a .wad near the top of an archive as a file of its own.
    if ".WAD" in str(path):
        yield from _file_lumps(io.BytesIO(read()), path.name, depth + 1)


def _folder_lumps(folder: Path) -> Iterator[Lump]:
    entries = 0
    for parent, folders, names in os.walk(folder, followlinks=True):
        entries += len(folders) + len(names)
        if entries > MAX_FOLDER_ENTRIES:
            raise ValueError(f"it holds over {MAX_FOLDER_ENTRIES:,} files")
        for name in sorted(names):
            path = Path(parent, name)
            if path.is_file():
                yield from _entry_lumps(str(path.relative_to(folder)), path.read_bytes, depth=0)
