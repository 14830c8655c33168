"""The files that engine arguments name are found here, since the engine runs in another folder."""

import glob
import os
from pathlib import Path

import vizdoom

from playfield.actors.envs.doom import archives
from playfield.actors.envs.doom.arguments import Argument, parse, without_set
from playfield.replay.common.errors import InputError

SHIPPED = Path(vizdoom.__file__).parent
MAX_SCRIPT_BYTES = 1_000_000
MAX_RESPONSE_FILES = 100
PATCHES = ("-deh", "-bex")
SCRIPTS = ("@", "-exec", "+exec", "-config")  # text that holds more commands
# The arguments that read files, with the endings that the engine tries after a bare name.
_READ = {
    "-file": (".wad",),
    "-iwad": (".wad",),
    "+pullin": (".wad",),
    **dict.fromkeys(PATCHES, (".deh", ".bex")),
    **dict.fromkeys(SCRIPTS, ()),
    **dict.fromkeys(("-playdemo", "+playdemo", "-timedemo", "+timedemo"), (".lmp",)),
    "-loadgame": (".zds",),
    "+viz_bots_path": (),
}
_WRITTEN = ("+logfile", "-record", "-savedir", "-shotdir")


def resolve(arguments: list[Argument], cfg: Path) -> list[Argument]:
    """Return the arguments with one absolute path each, and refuse a file that is not there.

    A response file is followed by the arguments in it.
    """
    resolved: list[Argument] = []
    pending = list(arguments)
    while pending:
        argument = pending.pop(0)
        name, values = without_set(argument)
        if name not in _READ and name not in _WRITTEN:
            resolved.append(argument)
            continue
        if not values:
            raise InputError(f"{cfg} has {name} with no file after it")
        for value in values:
            paths = [cfg.parent / value] if name in _WRITTEN else _find(name, value, cfg)
            resolved += [_checked(name, path, cfg) for path in paths]
        if name == "@":
            if sum(each.name == "@" for each in resolved) > MAX_RESPONSE_FILES:
                raise InputError(f"{cfg} has response files that name each other without end")
            script = read_script(Path(resolved[-1].values[0]), cfg)
            pending = parse(script.decode("utf-8-sig", "replace")) + pending
    return resolved


def named(arguments: list[Argument], *names: str) -> list[Path]:
    """Return the paths of the resolved arguments with these names, or else all that are read."""
    return [Path(each.values[0]) for each in arguments if each.name in (names or _READ)]


def read_script(path: Path, cfg: Path) -> bytes:
    """Return a file of commands that the .cfg names, and refuse one that is too large."""
    with archives.reading(path, cfg):
        if path.stat().st_size > MAX_SCRIPT_BYTES:
            raise ValueError("it is over 1 MB")
        return path.read_bytes()


def check_name(path: Path, cfg: Path, forbidden: str = "") -> None:
    """Refuse a path that the engine would take for another one than was checked."""
    for char in "\\\r\n\0" + forbidden:
        if char in str(path):
            raise InputError(f"{cfg} names {str(path)!r}, but the engine misreads {char!r} there")


def _find(name: str, value: str, cfg: Path) -> list[Path]:
    """Return the files that a value stands for. One that is missing is returned as named."""
    value = value.replace("\\", "/")  # as written on Windows
    if path := _existing(cfg.parent, value, _READ[name]):
        return [path]
    may_be_shipped = name in ("-iwad", "+viz_bots_path")  # Freedoom and bots come with the engine
    if may_be_shipped and (path := _existing(SHIPPED, Path(value).name, _READ[name])):
        return [path]
    may_be_pattern = name == "-file" and "\0" not in value
    if may_be_pattern and (matches := glob.glob(value, root_dir=cfg.parent)):
        return [cfg.parent / each for each in sorted(matches)]
    return [cfg.parent / value]


def _existing(folder: Path, value: str, endings: tuple[str, ...]) -> Path | None:
    """Find a file as named, or else in another letter case, as Windows and macOS would."""
    for ending in ("", *endings):
        path = folder
        for part in Path(value + ending).parts:
            if os.path.exists(path / part) or not os.path.isdir(path):
                path /= part
            else:
                alike = [each for each in path.glob("*") if each.name.lower() == part.lower()]
                path = alike[0] if len(alike) == 1 else path / part
        if value and os.path.exists(path):
            return path
    return None


def _checked(name: str, path: Path, cfg: Path) -> Argument:
    check_name(path, cfg, '";' if name.startswith("+") else "")
    if name == "-file" and path.suffix.lower() in (".deh", ".bex"):
        name = "-deh"  # as a -file, the engine would load it and never apply it
    with archives.reading(path, cfg):
        if name in PATCHES:
            archives.check_patch(path)
        elif name in _READ:
            path.stat()
            if not path.is_file() and not (name == "-file" and path.is_dir()):
                raise ValueError("it is not a file")
    return Argument(name, (str(path),))
