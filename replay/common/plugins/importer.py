"""Modules are imported from source that is held in memory, whatever the disk holds now."""

import builtins
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from typing_extensions import override


def top_level(module_or_file: str) -> str:
    """Return the first part of a module's name, or of a path below the import path."""
    return module_or_file.partition("/")[0].partition(".")[0]


class SourceImporter(MetaPathFinder):
    """This finder serves a set of files as modules, under their own names or inside a `package`.

    Inside a package, their imports of each other stay inside it. Several versions of one module
    can then be in one process.
    """

    def __init__(
        self, files: Mapping[str, bytes], origins: Mapping[str, Path], package: str | None
    ) -> None:
        """`origins` has the folder that each top-level module came from, where that is known."""
        self._files = files
        self._origins = origins
        self._package = package
        self._top_levels = set(map(top_level, files))
        self.builtins = vars(builtins) | {"__import__": self._import} if package else vars(builtins)
        sys.meta_path.insert(0, self)

    def full_name(self, module: str) -> str:
        """Return the name under which one of the files is imported."""
        return f"{self._package}.{module}" if self._package else module

    @override
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname == self._package:
            return ModuleSpec(fullname, None, is_package=True)
        if not fullname.startswith(self.full_name("")):
            return None
        stem = fullname.removeprefix(self.full_name("")).replace(".", "/")
        if top_level(stem) not in self._top_levels:
            return None
        origin = self._origins.get(top_level(stem))
        file = next((f for f in (f"{stem}/__init__.py", f"{stem}.py") if f in self._files), None)
        is_package = file != f"{stem}.py"
        if file:
            location = self._location(origin, file)
            loader = _Loader(self, location, self._files[file])
            spec = ModuleSpec(fullname, loader, origin=location, is_package=is_package)
            spec.has_location = True
        elif any(name.startswith(f"{stem}/") for name in self._files):  # it has no __init__.py
            spec = ModuleSpec(fullname, None, is_package=True)
        else:
            return None
        if is_package and origin:  # compiled modules and data files are not copied
            spec.submodule_search_locations = [str(origin / stem)]
        return spec

    def _location(self, origin: Path | None, file: str) -> str:
        """A module's `__file__` is in the folder that it came from, since data files may lie there.
        If the file there differs, the name does too, so that tracebacks show the right lines."""
        path = (origin or Path("/")) / file
        if origin and path.is_file() and path.read_bytes() == self._files[file]:
            return str(path)
        return str(path.with_stem(f"{path.stem} (the run's copy)"))

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if level or top_level(name) not in self._top_levels:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(self.full_name(name), globals, locals, fromlist)
        return module if fromlist else sys.modules[self.full_name(top_level(name))]


class _Loader(SourceLoader):
    def __init__(self, importer: SourceImporter, location: str, source: bytes) -> None:
        self._importer = importer
        self._location = location
        self._source = source

    @override
    def get_filename(self, fullname: str) -> str:
        return self._location

    @override
    def get_data(self, path: str) -> bytes:
        return self._source if path == self._location else Path(path).read_bytes()

    @override
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._importer.builtins
        super().exec_module(module)
