"""A plug-in's source is its module, and whatever that imports from the same folder."""

import ast
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from playfield.replay.common.errors import InputError, is_installed
from playfield.replay.common.plugins.loading import UNNAMED, is_reference, load
from playfield.replay.common.plugins.snapshot import SCRIPT, SCRIPT_COPY, Snapshot, folder_of

MAX_SOURCE_BYTES = 50_000_000


def take_snapshot(settings: Mapping[str, object]) -> str | None:
    """Snapshot the plug-ins that these settings name, and return the hash, or None without any."""
    references = {name: str(value) for name, value in settings.items() if is_reference(value)}
    if not references:
        return None
    snapshot = Snapshot({}, [])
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
        source = _definitions_in_script(in_script).encode()
        snapshot.files[f"{SCRIPT_COPY}.py"] = source
        script = getattr(sys.modules[SCRIPT], "__file__", None)
        _add_imports(snapshot, source, Path(script).absolute().parent if script else Path.cwd())
    snapshot.note_as_imported()
    return snapshot.register()


def _add_module(snapshot: Snapshot, module: str, beside: Path | None = None) -> None:
    """Add a module, or its whole package. With `beside`, add it only if it is in that folder."""
    top = module.partition(".")[0]
    if top in ("", "playfield", SCRIPT) or any(
        f.startswith((f"{top}.", f"{top}/")) for f in snapshot.files
    ):
        return
    folder = folder_of(top)
    if folder is None or is_installed(folder / top):
        return
    if beside and folder.resolve() != beside.resolve():
        return
    paths = [*folder.glob(f"{top}.py"), *(folder / top).rglob("[!.]*.py")]
    names = [path.relative_to(folder).as_posix() for path in paths]
    names = [name for name in names if "/." not in name]  # such as a virtual environment
    size = sum((folder / name).stat().st_size for name in names)
    if size + sum(map(len, snapshot.files.values())) > MAX_SOURCE_BYTES:
        raise InputError(
            f"{folder / top} brings the plug-ins' source to over {MAX_SOURCE_BYTES // 10**6} MB, "
            "which is more than a run copies; install it with pip on every machine"
        )
    files = {name: (folder / name).read_bytes() for name in names}
    snapshot.files |= files
    if str(folder) not in snapshot.folders:
        snapshot.folders.append(str(folder))
    for source in files.values():
        _add_imports(snapshot, source, folder)


def _add_imports(snapshot: Snapshot, source: bytes, folder: Path) -> None:
    for node in ast.walk(_parse(source)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                _add_module(snapshot, alias.name, folder)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            _add_module(snapshot, node.module, folder)


def _parse(source: str | bytes) -> ast.Module:
    """A file that is not valid Python cannot be one that the plug-in imports."""
    with suppress(SyntaxError, ValueError):
        return ast.parse(source)
    return ast.Module([], [])


def _definitions_in_script(names: Iterable[str]) -> str:
    """Return a module with these definitions of the running script or notebook, and all that they
    use. The script itself cannot be imported later, since that would run it again."""
    main = sys.modules[SCRIPT]
    if hasattr(main, "_ih"):  # the cells that IPython has run
        sources = list(main._ih)
    else:
        script = Path(getattr(main, "__file__", ""))
        sources = [script.read_bytes()] if script.is_file() else []
    statements = [each for source in sources for each in _top_level_statements(_parse(source).body)]
    latest = {name: each for each in statements for name in _names_bound_by(each)}

    constants: dict[str, str] = {}
    needed = {each for each in statements if _is_always_needed(each)}
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name in latest and latest[name] not in needed:
            needed.add(latest[name])
            waiting += [node.id for node in ast.walk(latest[name]) if isinstance(node, ast.Name)]
        elif name not in latest and hasattr(main, name):
            with suppress(SyntaxError, ValueError):  # any other value cannot be written down
                text = repr(getattr(main, name))
                ast.literal_eval(text)
                constants[name] = f"{name} = {text}"
    imports = [each for each in statements if each in needed and not _is_definition(each)]
    definitions = [each for each in statements if each in needed and _is_definition(each)]
    parts = [
        *map(ast.unparse, imports),
        *sorted(constants.values()),
        *map(ast.unparse, definitions),
    ]
    return "\n\n".join(dict.fromkeys(parts)) + "\n"


def _top_level_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the imports and definitions, also those under `if __name__ == "__main__"` or a loop."""
    for statement in body:
        if _is_definition(statement) or isinstance(statement, ast.Import | ast.ImportFrom):
            yield statement
        elif (isinstance(statement, ast.If) and not statement.orelse) or isinstance(
            statement, ast.For | ast.With
        ):
            yield from _top_level_statements(statement.body)


def _is_definition(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ClassDef | ast.FunctionDef)


def _is_always_needed(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.ImportFrom):
        return False
    return statement.module == "__future__" or statement.names[0].name == "*"


def _names_bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return [statement.name]
    assert isinstance(statement, ast.Import | ast.ImportFrom)
    return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
