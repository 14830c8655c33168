"""A report's figures and tables go to a folder beside its page, where a user's files may be too."""

import hashlib
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from playfield.replay.common.errors import InputError
from playfield.replay.common.files import write_atomically

_LEDGER = ".written.json"


class OutputFolder:
    """The folder keeps the hashes of what a report wrote, and only such files are ever replaced."""

    def __init__(self, page: Path) -> None:
        self.path = page.with_name(f"{page.stem}-files")
        self._ledger = self.path / _LEDGER
        self._hashes: dict[str, list[str]] = {}
        with suppress(OSError, AttributeError, TypeError, ValueError):
            saved = json.loads(self._ledger.read_bytes())
            self._hashes = {name: list(hashes) for name, hashes in saved.items()}

    def check(self, names: Collection[str] = ()) -> None:
        """Refuse if an earlier report's file was edited, or if one of `names` is the user's."""
        if not self.path.is_dir() and (self.path.exists() or self.path.is_symlink()):
            raise InputError(f"{self.path} is not a folder; move it, or choose another --out")
        for file in self._files():
            if (file.name in self._hashes or file.name in names) and not self._is_ours(file):
                raise InputError(
                    f"{file} is not as a report wrote it, and would be lost; "
                    "rename it, or choose another --out"
                )

    def write(self, files: Mapping[str, bytes]) -> list[Path]:
        """Write the files, and delete those of an earlier report that this one does not have."""
        self.check(files)
        self.path.mkdir(exist_ok=True)
        new = {name: [_hash(data)] for name, data in files.items()}
        # If this is stopped half way, the next report must know both the old files and the new.
        self._record({n: self._hashes.get(n, []) + new.get(n, []) for n in {*self._hashes, *new}})
        for name, data in files.items():
            write_atomically(self.path / name, data)
        for file in self._files():
            if file.name not in files and self._is_ours(file):
                file.unlink()
        self._record(new)
        return [self.path / name for name in files]

    def _files(self) -> list[Path]:
        return sorted(self.path.iterdir()) if self.path.is_dir() else []

    def _is_ours(self, file: Path) -> bool:
        hashes = self._hashes.get(file.name)
        return hashes is not None and file.is_file() and _hash(file.read_bytes()) in hashes

    def _record(self, hashes: dict[str, list[str]]) -> None:
        write_atomically(self._ledger, json.dumps(hashes, sort_keys=True).encode())
        self._hashes = hashes


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
