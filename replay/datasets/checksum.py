"""Checksums inside a Parquet file that cover every byte of it.

Parquet's own cover only the data of its pages. Here the footer's metadata holds two CRC-32s: one of
all that lies before the footer, and one of the footer itself. Other readers ignore them.
"""

import io
import os
import re
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from typing_extensions import override

KEY = "playfield.checksums"
BLANK = "body=00000000 footer=00000000"  # what a writer stores, for `Sealer` to fill in
# The key, the two bytes that give its value's type and length, and the value.
_STORED = re.compile(re.escape(KEY.encode()) + rb"\x18\x1dbody=(.{8}) footer=(.{8})", re.DOTALL)
_MAGIC = b"PAR1"
_TRAILER_BYTES = 8  # the footer's length, and the magic
_PIECE_BYTES = 1 << 20


class Sealer(io.RawIOBase):
    """The sealer passes a Parquet writer's bytes on to a file, and fills in their checksums."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._crc = 0
        self._held: bytearray | None = None

    @override
    def writable(self) -> bool:
        return True

    @override
    def write(self, data: Any) -> int:
        if self._held is None:
            self._crc = zlib.crc32(data, self._crc)
            self._file.write(data)
        else:
            self._held += data
        return len(data)

    def hold(self) -> None:
        """Keep back all that follows. Call this before the writer closes."""
        self._held = bytearray()

    def seal(self) -> None:
        """Write what was kept back. Call this after the writer has closed."""
        assert self._held is not None
        start = len(self._held) - _footer_size(bytes(self._held[-_TRAILER_BYTES:]))
        body, footer = self._held[:start], self._held[start:]
        stored = _STORED.search(bytes(footer))
        assert stored is not None
        footer[slice(*stored.span(1))] = _digits(zlib.crc32(body, self._crc))
        footer[slice(*stored.span(2))] = _footer_digits(bytes(footer), stored)
        self._file.write(body + footer)


def read_footer(path: Path) -> bytes:
    """Return the end of the file, from the start of its footer. Raise ValueError if that has a
    checksum and does not match it."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _TRAILER_BYTES, 0))
        trailer = file.read()
        if not trailer.endswith(_MAGIC) or _footer_size(trailer) > size:
            raise ValueError("it does not end as a Parquet file does")
        file.seek(size - _footer_size(trailer))
        footer = file.read()
    stored = _STORED.search(footer)
    if stored and stored[2] != _footer_digits(footer, stored):
        raise ValueError("its footer does not match its checksum")
    return footer


def is_sealed(footer: bytes) -> bool:
    """Return whether this footer holds checksums."""
    return _STORED.search(footer) is not None


def check_body(path: Path, footer: bytes) -> None:
    """Raise ValueError unless all before this sealed footer is as it was written."""
    stored = _STORED.search(footer)
    assert stored is not None
    size = path.stat().st_size - len(footer)
    crc = 0
    with path.open("rb") as file:
        for start in range(0, size, _PIECE_BYTES):
            crc = zlib.crc32(file.read(min(_PIECE_BYTES, size - start)), crc)
    if stored[1] != _digits(crc):
        raise ValueError("its rows do not match their checksum")


def _footer_size(trailer: bytes) -> int:
    return int.from_bytes(trailer[:4], "little") + _TRAILER_BYTES


def _footer_digits(footer: bytes, stored: re.Match[bytes]) -> bytes:
    """Return the checksum of the footer without the place that holds that checksum."""
    return _digits(zlib.crc32(footer[: stored.start(2)] + footer[stored.end(2) :]))


def _digits(crc: int) -> bytes:
    return b"%08x" % crc
