"""A plug-in's source is its module, and whatever that imports from the same folder."""

import ast
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path

from playfield.replay.common.errors import InputError, is_installed
from playfield.replay.common.plugins.importer import top_level
from playfield.replay.common.plugins.loading import UNNAMED, is_reference, load
from playfield.replay.common.plugins.script import (
    SCRIPT,
    NotWritableError,
    changes_to_modules,
    is_literal,
    parse,
    source_of_definitions,
)
from playfield.replay.common.plugins.snapshot import (
    ORIGINS_FILE,
    SCRIPT_COPY,
    Snapshot,
    folder_of,
)

MAX_SOURCE_BYTES = 50_000_000


def take_snapshot(settings: Mapping[str, object]) -> str | None:
    """Snapshot the plug-ins that these settings name, and return the hash, or None without any."""
    references = {name: str(value) for name, value in settings.items() if is_reference(value)}
    if not references:
        return None
    snapshot = Snapshot({}, {})
    in_script = []
    for setting, reference in references.items():
        plugin = load(setting, reference, None)
        module, _, name = reference.partition(":")
        if module in (SCRIPT, UNNAMED):
            snapshot.objects[reference] = plugin
        if module == SCRIPT:
            in_script.append(name.partition(".")[0])
        elif module == UNNAMED:  # workers get it whole, but may import what it refers to
            _add_module(snapshot, getattr(getattr(plugin, "func", plugin), "__module__", ""))
        else:
            _add_module(snapshot, module)
    if in_script:
        _add_script(snapshot, in_script)
    snapshot.note_as_imported()
    _add_changes(snapshot)
    return snapshot.register().code


def _add_script(snapshot: Snapshot, names: list[str]) -> None:
    script = getattr(sys.modules[SCRIPT], "__file__", None)
    folder = Path(script).absolute().parent if script else Path.cwd()
    try:
        source = source_of_definitions(names)
        snapshot.script_names = names
    except NotWritableError as error:
        # Workers get the objects themselves, so only a later process is affected.
        problem = (
            f"only the process that trained with {', '.join(names)} can open that run: {error}"
        )
        warnings.warn(f"{problem}; define it in a module to keep it", stacklevel=1)
        source = f"import playfield\n\nraise playfield.InputError({problem!r})\n"
    snapshot.files[f"{SCRIPT_COPY}.py"] = source.encode()
    snapshot.origins[SCRIPT_COPY] = str(folder)
    _add_imports(snapshot, source.encode(), folder)


def _add_changes(snapshot: Snapshot) -> None:
    """Workers import the files afresh, so what the script has set in one is added to it."""
    for module, name, value in changes_to_modules():
        stem = module.replace(".", "/")
        for file in {f"{stem}.py", f"{stem}/__init__.py"} & snapshot.files.keys():
            if not is_literal(value):
                raise InputError(
                    f"the script sets {module}.{name}, which workers would not see; give it a "
                    "number or text, or make the change in that module"
                )
            snapshot.files[file] += f"\n{name} = {value!r}\n".encode()


def _add_module(snapshot: Snapshot, module: str, beside: Path | None = None) -> None:
    """Add a module, or its whole package. With `beside`, add it only if it is in that folder."""
    top = top_level(module)
    if top in ("", "playfield", SCRIPT) or top in snapshot.origins:
        return
    folder = folder_of(top)
    if folder is None or is_installed(folder / top):
        return
    if beside and folder.resolve() != beside.resolve():
        return
    is_module = (folder / f"{top}.py").is_file() and not (folder / top / "__init__.py").is_file()
    paths = [folder / f"{top}.py"] if is_module else _source_files(folder / top)
    size = sum(path.stat().st_size for path in paths) + sum(map(len, snapshot.files.values()))
    if size > MAX_SOURCE_BYTES:
        raise InputError(
            f"{folder / top} brings the plug-ins' source to over {MAX_SOURCE_BYTES // 10**6} MB, "
            "which is more than a run copies; install it with pip on every machine"
        )
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    snapshot.files |= files
    snapshot.origins[top] = str(folder)
    for source in files.values():
        _add_imports(snapshot, source, folder)


def _source_files(package: Path) -> list[Path]:
    """List a package's files, without hidden ones, environments, and the copies in earlier runs."""
    if any((package / sign).exists() for sign in (ORIGINS_FILE, "pyvenv.cfg")):
        return []
    paths = []
    for path in sorted(package.glob("[!.]*")):
        if path.is_dir() and not path.is_symlink():
            paths += _source_files(path)
        elif path.suffix == ".py" and path.is_file():
            paths.append(path)
    return paths


def _add_imports(snapshot: Snapshot, source: bytes, folder: Path) -> None:
    for node in ast.walk(parse(source)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                _add_module(snapshot, alias.name, folder)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            _add_module(snapshot, node.module, folder)
