"""A plug-in's name leads to its object here, and an object gets a name."""

import importlib
import os
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any

from playfield.replay.common.errors import (
    InputError,
    PlayfieldError,
    PluginError,
    describe,
    unknown,
)
from playfield.replay.common.plugins.script import SCRIPT
from playfield.replay.common.plugins.snapshot import find_snapshot

WORKING_FOLDER = "PLAYFIELD_WORKING_FOLDER"  # tells a worker where the user's modules may be
UNNAMED = "<passed>"  # stands for the module of an object that no import could find

_REFERENCE = re.compile(rf"(\w+(\.\w+)*|{UNNAMED}):\w+(\.\w+)*")
_unnamed: dict[str, Any] = {}


def is_reference(value: object) -> bool:
    """Tell whether a setting's value names a plug-in, and not something built in."""
    return isinstance(value, str) and ":" in value


def name_of(plugin: Any) -> str:
    """Return the `module:Name` of an object that was passed in place of a name.

    A lambda, a partial or a class inside a function gets a name that only this process knows.
    """
    module, name = getattr(plugin, "__module__", ""), getattr(plugin, "__qualname__", "")
    with suppress(KeyError, AttributeError):
        if _attribute(sys.modules[module], name) is plugin:
            return f"{module}:{name}"
    for reference, known in _unnamed.items():
        if known is plugin:
            return reference
    label = re.sub(r"\W", "", getattr(plugin, "__name__", type(plugin).__name__))
    reference = f"{UNNAMED}:{label}_{secrets.token_hex(4)}"
    _unnamed[reference] = plugin
    return reference


def load(setting: str, reference: str, code: str | None) -> Any:
    """Return the object that a setting names, from the snapshot `code` if this process has it."""
    if not _REFERENCE.fullmatch(reference) or ".py:" in reference:
        raise InputError(
            f"{setting} = {reference!r}: a plug-in is named as module:Name, such as "
            "my_code:MyClass for a class in my_code.py"
        )
    snapshot = find_snapshot(code)
    with blaming(setting, reference):
        if snapshot and reference in snapshot.objects:
            return snapshot.objects[reference]
        if reference in _unnamed:
            return _unnamed[reference]
        module_name, _, name = reference.partition(":")
        if module_name == UNNAMED:
            raise InputError(
                f"{setting} = {reference!r} was a lambda, a partial or a class inside a function, "
                "which only the process that passed it could keep; use a top-level class"
            )
        add_working_folder()
        if snapshot and snapshot.holds(module_name):
            module = snapshot.import_module(module_name)
        else:
            module = importlib.import_module(module_name)
        try:
            return _attribute(module, name)
        except AttributeError:
            where = "the script" if module_name == SCRIPT else getattr(module, "__file__", None)
            missing = unknown("name", name, dir(module), lists=False)
            raise InputError(f"{setting} = {reference!r}: in {where}, {missing}") from None


def add_working_folder() -> None:
    """Let modules be imported from the folder that the command was started in.

    It joins the path only when a module is named, and last, since it may be someone else's run.
    """
    folder = os.environ.get(WORKING_FOLDER) or os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()  # the file may be newer than the last import


@contextmanager
def blaming(setting: str, reference: str) -> Iterator[None]:
    """Turn any failure of a plug-in's code into one line that names the plug-in."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, PlayfieldError):
            raise
        raise PluginError(f"{setting} = {reference!r} failed: {describe(error)}") from error


def _attribute(module: Any, name: str) -> Any:
    return reduce(getattr, name.split("."), module)
