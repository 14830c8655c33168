"""A run's settings that name code, hosts or paths are obeyed only if this user wrote them or has
allowed them (see replay/common/trust.py)."""

import hashlib
import os
import secrets
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from playfield.actors.config import runs_code
from playfield.actors.settings import Mark
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.config.composed import Config
from playfield.replay.common import plugins, trust
from playfield.replay.common.errors import InputError
from playfield.replay.common.files import write_atomically
from playfield.replay.common.stores import is_uri
from playfield.replay.common.text import storable

RECORD_FILE = "run.json"


class RunRecord(BaseModel):
    """The record holds what a run knows about itself. Copies of a run share it."""

    id: str = Field(pattern="^[0-9a-f]{32}$")
    folders: list[str] = []  # where it has trained, so that paths into them can follow a move
    resumed_from: str | None = None  # the checkpoint that its latest stretch began at
    settings: dict[str, Any] = {}  # of that stretch, as they were written to config.yaml


def read_record(run: RunFolder) -> RunRecord:
    """Return the run's record. A run that has none is known by its place."""
    path = run.path / RECORD_FILE
    if not path.exists():
        return RunRecord(id=hashlib.sha256(os.fsencode(run.full_place)).hexdigest()[:32])
    try:
        return RunRecord.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise InputError(
            f"{path} is broken; delete it, and add --trust if you are asked to"
        ) from error


def claim(run: RunFolder, config: Config, is_new: bool, resumed_from: str | None = None) -> None:
    """Note that the user trains this run, here, with these settings."""
    record = RunRecord(id=secrets.token_hex(16)) if is_new else read_record(run)
    record.folders = list(dict.fromkeys([*record.folders, str(run.path.resolve())]))
    record.resumed_from = resumed_from
    record.settings = storable(config.model_dump())
    if snapshot := plugins.find_snapshot(config.code):
        snapshot.save(run.code_folder)
    trust.allow(record.id, sensitive(config))
    write_atomically(run.path / RECORD_FILE, record.model_dump_json(indent=1).encode())


def code_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return those settings that choose what code runs. They need not have been checked yet, since
    checking them would import a plug-in algorithm."""
    named = {
        name: str(settings[name])
        for name in Config.marked(Mark.PLUGIN)
        if plugins.is_reference(settings.get(name))
    }
    if runs_code(str(settings.get("env", "")).strip()):
        named["env"] = str(settings["env"])
    for name in ("env_kwargs", "code"):  # an env may take a keyword as a path, a host or a module
        if settings.get(name):
            named[name] = str(settings[name])
    return named


def sensitive(config: Config) -> dict[str, str]:
    """Return the settings that name code, a host or a path."""
    named = code_settings(dict(config))
    for name in config.marked(Mark.PATH):
        if place := getattr(config, name):
            named[name] = place
    if config.address not in (None, "local"):
        named["address"] = str(config.address)
    if config.wandb:
        named["wandb"] = config.wandb
    return named


def open_code(run: RunFolder, settings: Mapping[str, Any]) -> None:
    """Let a saved run's plug-ins be imported from its snapshot, if the user trusts them."""
    trust.require(read_record(run).id, code_settings(settings), run.place)
    if code := settings.get("code"):
        plugins.Snapshot.open(run.code_folder, str(code))


def follow_moves(run: RunFolder, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Point a dataset that was inside the run's folder at where that folder is now."""
    moved = dict(settings)
    for name in ("dataset", "record"):
        if not settings.get(name):
            continue
        path = Path(settings[name])
        for folder in read_record(run).folders:
            if path.is_relative_to(folder):
                here = run.path.resolve() / path.relative_to(folder)
                if here.exists():
                    moved[name] = str(here)
    return moved


def require_trust(
    run: RunFolder, config: Config, used: Collection[str], writes: bool = False
) -> None:
    """Refuse to act on those of the run's settings that are to be `used`, unless they are the
    user's own. If the command `writes` in the folder, links that lead out of it count too."""
    doubtful = {}
    for name, value in sensitive(config).items():
        is_own_folder = name in config.marked(Mark.PATH) and is_inside(run, value)
        if name in used and not is_own_folder:
            doubtful[name] = value
    if writes:
        doubtful |= {f"the link {path}": os.path.realpath(run.path / path) for path in _links(run)}
    trust.require(read_record(run).id, doubtful, run.place)


def is_inside(run: RunFolder, place: str | Path) -> bool:
    """Return whether a place is in the run's folder, once its links are followed."""
    return not is_uri(place) and Path(os.path.realpath(place)).is_relative_to(run.path.resolve())


def _links(run: RunFolder) -> Iterable[Path]:
    """Return the links in the run's folder that lead out of it."""
    links = (path for path in run.path.rglob("*") if path.is_symlink())
    return [path.relative_to(run.path) for path in links if not is_inside(run, path)]
