"""A run folder's copy at a URI holds a whole checkpoint at every moment.

An object store cannot rename a folder, so a checkpoint's manifest stands for it: that file is the
last to arrive and the first to go.
"""

from pathlib import Path, PurePosixPath

from playfield.learners.core.checkpoint import MANIFEST
from playfield.replay.common.errors import InputError
from playfield.replay.common.stores import LocalStore, UriStore, copy


class Mirror:
    """A mirror copies a run's folder to a URI, and back."""

    def __init__(self, folder: Path, uri: str) -> None:
        self._folder = LocalStore(folder.absolute())
        self._there = UriStore(uri)
        self._sent: dict[str, tuple[int, int]] = {}

    def _versions(self) -> dict[str, tuple[int, int]]:
        root, sizes = self._folder.root, self._folder.sizes()
        return {name: (size, (root / name).stat().st_mtime_ns) for name, size in sizes.items()}

    def fetch(self, unwanted: tuple[str, ...] = ()) -> None:
        """Copy the run into an empty folder, but for the names that start like the `unwanted`."""
        files = [PurePosixPath(name) for name in self._there.sizes()]
        if PurePosixPath("config.yaml") not in files:
            raise InputError(f"{self._there.uri} is not a run folder: it has no config.yaml")
        whole = {file.parent for file in files if file.name == MANIFEST}
        cut = {file for file in files if _in_checkpoint(file) and file.parent not in whole}
        wanted = (file for file in files if file not in cut and not _is_unwanted(file, unwanted))
        copy(self._there, self._folder, map(str, wanted))
        # What a killed run left half sent is deleted by the next update.
        self._sent = dict.fromkeys(map(str, cut), (0, 0)) | self._versions()

    def update(self) -> None:
        """Send the files that have changed, and then delete those that are gone."""
        now = self._versions()
        stale = self._sent.keys() - now.keys()
        changed = [name for name, version in now.items() if self._sent.get(name) != version]
        # best.json names a checkpoint, so it follows them.
        for name in sorted(changed, key=lambda n: (n.endswith("best.json"), n.endswith(MANIFEST))):
            copy(self._folder, self._there, [name])
            self._sent[name] = now[name]
        for name in sorted(stale, key=lambda n: not n.endswith(MANIFEST)):
            self._there.delete(name)
            del self._sent[name]


def _is_unwanted(file: PurePosixPath, unwanted: tuple[str, ...]) -> bool:
    """The user's own source files may have any name."""
    return file.parts[0] != "code" and any(part.startswith(unwanted) for part in file.parts)


def _in_checkpoint(file: PurePosixPath) -> bool:
    return file.parent.parent.name == "checkpoints"
