"""A snapshot holds the source files of a run's plug-ins, and imports modules from them."""

import hashlib
import importlib
import importlib.util
import json
import re
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from playfield.replay.common.errors import InputError
from playfield.replay.common.files import whole_folder
from playfield.replay.common.stores import LocalStore, scratch_folder

SCRIPT = "__main__"
SCRIPT_COPY = "__script__"  # the module that holds the definitions of a script or a notebook
CODE_PATTERN = "[0-9a-f]{24}"
_FOLDERS_FILE = "folders.json"

_snapshots: dict[str, "Snapshot"] = {}
_imported: dict[
    Path, bytes
] = {}  # what each of the user's files held when this process first read it


def find_snapshot(code: str | None) -> "Snapshot | None":
    """Return the snapshot with this hash, if this process has taken, opened or received it."""
    return _snapshots.get(code or "")


@dataclass(eq=False)
class Snapshot:
    """A snapshot holds the user's source files, as they were when a run began."""

    files: dict[str, bytes]  # by their paths below a folder of the import path
    folders: list[str]  # the folders that they were found in
    objects: dict[str, Any] = field(default_factory=dict)  # plug-ins that were not imported
    _modules: dict[str, ModuleType] = field(default_factory=dict)

    @cached_property
    def code(self) -> str:
        """Return the hash of the files, which is the run's `code` setting."""
        hashes = {name: hashlib.sha256(text).hexdigest() for name, text in self.files.items()}
        return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()[:24]

    def register(self) -> str:
        """Make this snapshot known to this process, and return its hash."""
        _snapshots.setdefault(self.code, self).objects.update(self.objects)
        return self.code

    def save(self, folder: Path) -> None:
        """Write the files into a sub-folder that is named after their hash."""
        if (folder / self.code).exists():
            return
        with whole_folder(folder / self.code) as new:
            self._write_to(new)
            (new / _FOLDERS_FILE).write_text(json.dumps(self.folders))

    @classmethod
    def open(cls, folder: Path, code: str) -> None:
        """Register what `save` wrote, if it is there. Nothing is imported yet."""
        if not re.fullmatch(CODE_PATTERN, code):
            raise InputError(f"code = {code!r}: should be the hash that the run wrote")
        store = LocalStore(folder / code)
        if find_snapshot(code) or not store.root.is_dir():
            return
        names = [name for name in store.sizes() if name.endswith(".py")]
        try:
            folders = json.loads((store.root / _FOLDERS_FILE).read_bytes())
            snapshot = cls({n: (store.root / n).read_bytes() for n in names}, [*map(str, folders)])
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"{store.root} is broken: {error}") from error
        if snapshot.code != code:
            raise InputError(
                f"{store.root} has been edited since the run wrote it; undo that, or delete the "
                "folder so that your own files are used"
            )
        snapshot.register()

    def holds(self, module: str) -> bool:
        """Tell whether a module is among the files. An installed one is not."""
        return _top_level(SCRIPT_COPY if module == SCRIPT else module) in self._top_levels

    def import_module(self, name: str) -> ModuleType:
        """Import the user's own file if it is unchanged, since data files may lie beside it.
        Otherwise import the copy, which leaves any other version of that module alone."""
        name = SCRIPT_COPY if name == SCRIPT else name
        if name in self._modules:
            return self._modules[name]
        self._extend_path()
        if name != SCRIPT_COPY and self._is_what_imports_give():
            self._modules[name] = importlib.import_module(name)
            return self._modules[name]
        others = self._take_from_imports()
        sys.modules.update(self._modules)
        sys.path.insert(0, str(self._copy))
        try:
            return importlib.import_module(name)
        finally:
            sys.path.remove(str(self._copy))
            self._modules = self._take_from_imports()
            sys.modules.update(others)

    def edited_files(self) -> list[str]:
        """Return the files that the user has changed since, of those that imports would find."""
        paths = {name: _path_of(name) for name in self._own_files}
        return [n for n, path in paths.items() if path and not _holds(path, self.files[n])]

    def note_as_imported(self) -> None:
        """Remember these files, since Python will not import them again after an edit."""
        for name, text in self.files.items():
            if path := _path_of(name):
                _imported.setdefault(path, text)

    @cached_property
    def _top_levels(self) -> set[str]:
        return {_top_level(name) for name in self.files}

    @cached_property
    def _own_files(self) -> dict[str, bytes]:
        """The files that the user wrote, without the one that was made from a script."""
        return {n: text for n, text in self.files.items() if _top_level(n) != SCRIPT_COPY}

    @cached_property
    def _copy(self) -> Path:
        folder = scratch_folder()
        self._write_to(folder)
        return folder

    def _write_to(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text)

    def _extend_path(self) -> None:
        """Let the modules be found by later imports too, such as those inside functions."""
        if all(map(_path_of, self._own_files)):
            return
        is_in_place = all(
            any(_holds(Path(folder, name), text) for folder in self.folders)
            for name, text in self._own_files.items()
        )
        folders = self.folders if is_in_place else [str(self._copy)]
        sys.path.extend(folder for folder in folders if folder not in sys.path)
        importlib.invalidate_caches()

    def _is_what_imports_give(self) -> bool:
        for name, text in self._own_files.items():
            path = _path_of(name)
            if not (path and _holds(path, text) and _imported.get(path, text) == text):
                return False
        self.note_as_imported()
        return True

    def _take_from_imports(self) -> dict[str, ModuleType]:
        names = [name for name in sys.modules if _top_level(name) in self._top_levels]
        return {name: sys.modules.pop(name) for name in names}

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker registers the files as they arrive, and before objects that may import them."""
        return _receive, (self.files, self.folders), self.objects

    def __setstate__(self, objects: dict[str, Any]) -> None:
        self.objects = objects
        self.register()


def _receive(files: dict[str, bytes], folders: list[str]) -> Snapshot:
    snapshot = Snapshot(files, folders)
    snapshot.register()
    snapshot._extend_path()
    return snapshot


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
    folder = folder_of(_top_level(file))
    return folder / file if folder else None


def _holds(path: Path, text: bytes) -> bool:
    return path.is_file() and path.read_bytes() == text


def _top_level(module_or_file: str) -> str:
    return module_or_file.partition("/")[0].partition(".")[0]
