"""A run records how it was started, and with which code, each time that it starts or resumes."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

import playfield
from playfield.actors.settings import Mark
from playfield.cluster.backends.embedded import ROOT
from playfield.cluster.program import present_command
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.config.composed import Config
from playfield.learners.core.initial_weights import InitialWeights
from playfield.replay.common.errors import SOURCE_FOLDERS, InputError
from playfield.replay.common.files import write_atomically
from playfield.replay.common.plugins import is_reference
from playfield.replay.common.text import first_problem

PROVENANCE_FILE = "provenance.json"
# An edit in these cannot change a run, and so must not split the seeds of a grid.
_NOT_IN_TRAINING = ("actors/export/", "cluster/cli/", "cluster/grid/", "cluster/report/")
_SOURCE_SUFFIXES = (".py", ".cpp", ".cu", ".h")


class Stretch(BaseModel):
    """A stretch is the training from one start or resume to the next."""

    started: str  # in UTC
    step: int  # that it began at, in the unit of the run's budget
    command: str
    version: str
    commit: str | None
    modified: bool  # whether the source differed from that commit
    source: str  # the hash of Playfield's own source files
    plugins: dict[str, str]
    code: str | None  # the hash of the plug-ins' source files
    env_code: str | None = None  # the hash of the module of a `module:Id` env
    initial_updates: int | None = None  # that the weights of `init_from` had been trained for
    remarks: list[str] = []  # about those weights


_STRETCHES = TypeAdapter(list[Stretch])


def read_provenance(run: RunFolder) -> list[Stretch]:
    """Return the run's stretches, oldest first. Releases before 0.3.0 recorded none."""
    path = run.path / PROVENANCE_FILE
    if not path.exists():
        return []
    try:
        return _STRETCHES.validate_json(path.read_bytes().decode("utf-8-sig", "replace"))
    except ValidationError as error:
        raise InputError(f"{path} is broken: {first_problem(error)}; delete it to go on") from error


def record_stretch(
    run: RunFolder, config: Config, step: int, initial: InitialWeights | None
) -> Stretch:
    """Add the stretch that begins now, and return it."""
    commit, modified = _commit()
    named = {name: getattr(config, name) for name in config.marked(Mark.PLUGIN)}
    stretch = Stretch(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        step=step,
        command=present_command(),
        version=playfield.__version__,
        commit=commit,
        modified=modified,
        source=_source_hash(),
        plugins={name: value for name, value in named.items() if is_reference(value)},
        code=config.code,
        env_code=_module_hash(config.env.rpartition(":")[0]),
        initial_updates=initial.updates if initial else None,
        remarks=list(initial.remarks) if initial else [],
    )
    write_atomically(
        run.path / PROVENANCE_FILE, _STRETCHES.dump_json([*read_provenance(run), stretch], indent=1)
    )
    return stretch


@cache
def _source_hash() -> str:
    """The commit alone would miss edits that are not committed, and a wheel has no commit."""
    files = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("[!.]*"))
    names = (path.relative_to(ROOT).as_posix() for path in files)
    return _hash_of(ROOT, (name for name in names if not name.startswith(_NOT_IN_TRAINING)))


def _module_hash(name: str) -> str | None:
    """Return the hash of an imported module, or of all its files if it is a package."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None:
        return None
    path = Path(file)
    files = path.parent.rglob("[!.]*") if path.stem == "__init__" else [path]
    return _hash_of(path.parent, (each.relative_to(path.parent).as_posix() for each in files))


def _hash_of(folder: Path, names: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for name in sorted(name for name in names if name.endswith(_SOURCE_SUFFIXES)):
        digest.update(f"{name}\0".encode() + (folder / name).read_bytes())
    return digest.hexdigest()[:16]


@cache
def _commit() -> tuple[str | None, bool]:
    """Return the commit of a clone or of an install from a git URL, and whether it was edited."""
    with suppress(OSError, subprocess.SubprocessError, metadata.PackageNotFoundError):
        if (ROOT / ".git").exists():
            changes = _git("status", "--porcelain", "--", *SOURCE_FOLDERS)
            return _git("rev-parse", "HEAD"), bool(changes)
        origin = json.loads(metadata.distribution("playfield").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id"), False
    return None, False


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(ROOT), *arguments]
    done = subprocess.run(command, check=True, capture_output=True, text=True, timeout=30)
    return done.stdout.strip()
