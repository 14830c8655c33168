"""A snapshot holds the source files of a run's plug-ins, and imports modules from them."""

import hashlib
import importlib
import importlib.util
import json
import re
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from playfield.replay.common import trust
from playfield.replay.common.errors import InputError
from playfield.replay.common.files import whole_folder
from playfield.replay.common.plugins.importer import SourceImporter, top_level
from playfield.replay.common.plugins.script import SCRIPT, NotWritableError, source_of_definitions
from playfield.replay.common.stores import LocalStore

SCRIPT_COPY = "__script__"  # the module that holds the definitions of a script or a notebook
CODE_PATTERN = "[0-9a-f]{24}"
ORIGINS_FILE = "origins.json"

_snapshots: dict[str, "Snapshot"] = {}
# What each of the user's files held when this process first used it.
_imported: dict[Path, bytes] = {}
# In a worker, the top-level modules that a snapshot serves under their own names.
_served: set[str] = set()


def find_snapshot(code: str | None) -> "Snapshot | None":
    """Return the snapshot with this hash, if this process has taken, opened or received it."""
    return _snapshots.get(code or "")


@dataclass(eq=False)
class Snapshot:
    """A snapshot holds the user's source files, as they were when a run began."""

    files: dict[str, bytes]  # by their paths below a folder of the import path
    origins: dict[str, str]  # that folder, for each top-level module
    objects: dict[str, Any] = field(default_factory=dict)  # plug-ins that were not imported
    script_names: list[str] = field(default_factory=list)  # of those that the files can stand for
    _importer: SourceImporter | None = None
    _modules: dict[str, ModuleType] = field(default_factory=dict)

    @cached_property
    def code(self) -> str:
        """Return the hash of the files, which is the run's `code` setting."""
        hashes = {name: hashlib.sha256(text).hexdigest() for name, text in self.files.items()}
        return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()[:24]

    def register(self) -> "Snapshot":
        """Make this snapshot known to this process, and return the one that it knows."""
        known = _snapshots.setdefault(self.code, self)
        known.objects.update(self.objects)
        return known

    def save(self, folder: Path) -> None:
        """Write the files into a sub-folder that is named after their hash."""
        trust.allow(f"code {self.code}", self.origins)
        if (folder / self.code).exists():
            return
        with whole_folder(folder / self.code) as new:
            for name, text in self.files.items():
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).write_bytes(text)
            (new / ORIGINS_FILE).write_text(json.dumps(self.origins))

    @classmethod
    def open(cls, folder: Path, code: str) -> None:
        """Register what `save` wrote, if it is there. Nothing is imported yet."""
        if not re.fullmatch(CODE_PATTERN, code):
            raise InputError(f"code = {code!r}: should be the hash that the run wrote")
        store = LocalStore(folder / code)
        if known := find_snapshot(code):
            known._forget_changed_script()
        if known or not store.root.is_dir():
            return
        try:
            files = {n: (store.root / n).read_bytes() for n in store.sizes() if n.endswith(".py")}
            origins = dict(json.loads((store.root / ORIGINS_FILE).read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"{store.root} is broken: {error}") from error
        # The hash does not cover these folders, so only those that this user saved are believed.
        own = {
            module: origin
            for module, origin in origins.items()
            if trust.is_allowed(f"code {code}", module, str(origin))
        }
        snapshot = cls(files, own)
        if snapshot.code != code:
            raise InputError(
                f"{store.root} has been edited since the run wrote it; undo that, or delete the "
                "folder so that your own files are used"
            )
        snapshot.register()

    def _forget_changed_script(self) -> None:
        """A script's objects read its globals, so once those have changed the copy must serve."""
        if not self.script_names:
            return
        with suppress(NotWritableError):
            if source_of_definitions(self.script_names).encode() == self.files[f"{SCRIPT_COPY}.py"]:
                return
        self.objects = {n: o for n, o in self.objects.items() if not n.startswith(f"{SCRIPT}:")}

    def holds(self, module: str) -> bool:
        """Tell whether a module is among the files. An installed one is not."""
        return top_level(SCRIPT_COPY if module == SCRIPT else module) in map(top_level, self.files)

    def import_module(self, name: str) -> ModuleType:
        """Import the user's own module if its files are unchanged, so that its classes are the ones
        that the user's program has. Otherwise import the copy, under a name of its own."""
        name = SCRIPT_COPY if name == SCRIPT else name
        if name not in self._modules:
            if self._importer is None and (name == SCRIPT_COPY or not self._matches_imports()):
                self._serve(package=f"playfield_code_{self.code}")
            full_name = self._importer.full_name(name) if self._importer else name
            self._modules[name] = importlib.import_module(full_name)
        return self._modules[name]

    def edited_files(self) -> list[str]:
        """Return the files that the user has changed since, of those that imports would find."""
        paths = {name: _path_of(name) for name in self._users_files()}
        return [n for n, path in paths.items() if path and not _holds(path, self.files[n])]

    def note_as_imported(self) -> None:
        """Remember these files, since Python will not import them again after an edit."""
        for name, text in self._users_files().items():
            if path := _path_of(name):
                _imported.setdefault(path, b"" if _was_imported_before_an_edit(name) else text)

    def _users_files(self) -> dict[str, bytes]:
        """Return the files without the one that was made from a script."""
        return {n: text for n, text in self.files.items() if top_level(n) != SCRIPT_COPY}

    def _matches_imports(self) -> bool:
        paths = {name: _path_of(name) for name in self._users_files()}
        if not all(path and _holds(path, self.files[name]) for name, path in paths.items()):
            return False
        self.note_as_imported()
        return all(path and _imported[path] == self.files[name] for name, path in paths.items())

    def _serve(self, package: str | None) -> None:
        origins = {module: Path(folder) for module, folder in self.origins.items()}
        self._importer = SourceImporter(self.files, origins, package)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker registers the files as they arrive, and before objects that may import them."""
        return _receive, (self.files, self.origins), self.objects

    def __setstate__(self, objects: dict[str, Any]) -> None:
        self.objects.update(objects)


def _receive(files: dict[str, bytes], origins: dict[str, str]) -> Snapshot:
    """A worker serves the first version of a module under its own name, as pickles refer to it."""
    snapshot = Snapshot(files, origins)
    known = snapshot.register()
    if known is snapshot:
        modules = set(map(top_level, files))
        is_taken = any(module in _served or module in sys.modules for module in modules)
        snapshot._serve(package=f"playfield_code_{snapshot.code}" if is_taken else None)
        _served.update(modules)
    return known


def folder_of(module: str) -> Path | None:
    """Return the folder from which `import module` would take that top-level module."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).absolute().parent
    return Path(spec.origin).absolute().parent if spec.origin and spec.has_location else None


def _path_of(file: str) -> Path | None:
    folder = folder_of(top_level(file))
    return folder / file if folder else None


def _holds(path: Path, text: bytes) -> bool:
    return path.is_file() and path.read_bytes() == text


def _was_imported_before_an_edit(file: str) -> bool:
    """A module's compiled file begins with the time and size that its source had (PEP 552)."""
    name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    module: Any = sys.modules.get(name)
    with suppress(AttributeError, OSError, TypeError, struct.error):
        flags, *stamp = struct.unpack_from("<4xIII", Path(module.__cached__).read_bytes())
        now = Path(module.__file__).stat()
        return bool(flags == 0 and stamp != [int(now.st_mtime) % 2**32, now.st_size % 2**32])
    return False
