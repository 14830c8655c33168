"""A plug-in may be defined in the running script or notebook, which cannot be imported later
without running it again. Its definitions are therefore written out as a module of their own."""

import argparse
import ast
import symtable
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

SCRIPT = "__main__"
Definition = ast.ClassDef | ast.FunctionDef
Import = ast.Import | ast.ImportFrom


class NotWritableError(Exception):
    """A definition depends on something that cannot be written as source."""


def parse(source: str | bytes) -> ast.Module:
    """Return the syntax tree, which is empty for what is not Python and so cannot be imported."""
    with suppress(SyntaxError, ValueError):
        return ast.parse(source)
    return ast.Module([], [])


def source_of_definitions(names: Iterable[str]) -> str:
    """Return a module with these definitions of the script, and with all that they use."""
    main = sys.modules[SCRIPT]
    statements = _statements_so_far(main)
    latest = {name: each for each in statements for name in _names_bound_by(each)}
    # Of several definitions, the last need not have run.
    latest |= {each.name: each for each in statements if _defines_present_object(each, main)}  # type: ignore[union-attr]
    needed = {each for each in statements if _is_always_needed(each)}
    assignments = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name not in latest:
            if hasattr(main, name) and not name.startswith("__"):
                assignments.add(_assignment(name, getattr(main, name)))
        elif latest[name] not in needed:
            needed.add(latest[name])
            waiting += _globals_used_by(latest[name])
            _refuse_later_changes(latest[name], main)
    imports = [each for each in statements if each in needed and isinstance(each, Import)]
    definitions = [each for each in statements if each in needed and isinstance(each, Definition)]
    parts = [*map(ast.unparse, imports), *sorted(assignments), *map(ast.unparse, definitions)]
    return "\n\n".join(dict.fromkeys(parts)) + "\n"


def changes_to_modules() -> Iterator[tuple[str, str, Any]]:
    """Yield what the script sets in other modules or their classes: the module, the dotted name in
    it, and the present value."""
    main = sys.modules[SCRIPT]
    for node in _assigned_attributes(main):
        with suppress(AttributeError):
            owner = reduce(getattr, ast.unparse(node.value).split("."), main)
            value = getattr(owner, node.attr)
            if isinstance(owner, ModuleType):
                yield owner.__name__, node.attr, value
            elif isinstance(owner, type):
                yield owner.__module__, f"{owner.__qualname__}.{node.attr}", value


def _statements_so_far(main: ModuleType) -> list[Definition | Import]:
    """Return the imports and definitions up to the line that the script has reached."""
    frame: FrameType | None = sys._current_frames()[threading.main_thread().ident or 0]
    while frame and not (frame.f_globals is vars(main) and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    bodies = [list(_top_level(parse(source).body)) for source in _sources(main)]
    if bodies and frame:
        bodies[-1] = [each for each in bodies[-1] if each.lineno <= frame.f_lineno]
    return [each for body in bodies for each in body]


def _defines_present_object(statement: Definition | Import, main: ModuleType) -> bool:
    """A function remembers its line in a script, and so does a class through its methods."""
    if hasattr(main, "_ih") or not isinstance(statement, Definition):
        return False
    present = getattr(main, statement.name, None)
    members = vars(present).values() if isinstance(present, type) else [present]
    codes = [each.__code__ for each in members if isinstance(each, FunctionType)]
    lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
    return any(code.co_filename == main.__file__ and code.co_firstlineno in lines for code in codes)


def _assigned_attributes(main: ModuleType) -> Iterator[ast.Attribute]:
    for source in _sources(main):
        for node in ast.walk(parse(source)):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield node


def _sources(main: ModuleType) -> list[str | bytes]:
    if hasattr(main, "_ih"):  # the cells that IPython has run
        return list(main._ih)
    script = Path(getattr(main, "__file__", ""))
    return [script.read_bytes()] if script.is_file() else []


def _top_level(body: list[ast.stmt]) -> Iterator[Definition | Import]:
    """Yield the imports and definitions, also those under `if __name__ == "__main__"` or a loop."""
    for statement in body:
        if isinstance(statement, Definition | Import):
            yield statement
        elif (isinstance(statement, ast.If | ast.For) and not statement.orelse) or isinstance(
            statement, ast.With
        ):
            yield from _top_level(statement.body)


def _is_always_needed(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.ImportFrom):
        return False
    return statement.module == "__future__" or statement.names[0].name == "*"


def _names_bound_by(statement: Definition | Import) -> list[str]:
    if isinstance(statement, Definition):
        return [statement.name]
    return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]


def _globals_used_by(statement: ast.stmt) -> list[str]:
    names = []
    scopes = [symtable.symtable(ast.unparse(statement), "<script>", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
        used = (each for each in scope.get_symbols() if each.is_referenced() and each.is_global())
        names += [each.get_name() for each in used]
    return names


def _assignment(name: str, value: Any) -> str:
    """Return the line that gives a global its present value."""
    if is_literal(value):
        return f"{name} = {value!r}"
    if isinstance(value, argparse.Namespace) and is_literal(vars(value)):
        return f"import argparse\n{name} = argparse.Namespace(**{vars(value)!r})"
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}"
    module = getattr(value, "__module__", SCRIPT)
    own_name = getattr(value, "__name__", "")
    if module != SCRIPT and getattr(sys.modules.get(module), own_name, None) is value:
        return f"from {module} import {own_name} as {name}"
    raise NotWritableError(f"it uses the script's `{name}`, which cannot be written as source")


def _refuse_later_changes(statement: ast.stmt, main: ModuleType) -> None:
    """A class whose attributes the script has since set is not the class that its source gives."""
    if not isinstance(statement, ast.ClassDef):
        return
    for node in _assigned_attributes(main):
        if isinstance(node.value, ast.Name) and node.value.id == statement.name:
            raise NotWritableError(f"the script changes {ast.unparse(node)} after defining it")


def is_literal(value: Any) -> bool:
    """Tell whether a value's `repr` is source that gives it again."""
    with suppress(SyntaxError, ValueError):
        ast.literal_eval(repr(value))
        return True
    return False
