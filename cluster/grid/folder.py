"""A grid's folder holds a run folder for each variant and seed, the runs' logs, and the ledger."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from playfield.actors.settings import Mark
from playfield.cluster.grid.axes import Combination, axes_of
from playfield.cluster.grid.ledger import Ledger, digest, shared_settings
from playfield.cluster.run.folder import RunFolder
from playfield.replay.common.errors import InputError
from playfield.replay.common.stores import check_place, is_uri, store_at
from playfield.replay.common.text import without_secrets

SETTINGS_FILE = "grid.json"


def inside(place: str, name: str) -> str:
    """Return the place of `name` in a folder. A URI's options stay at its end."""
    folder, mark, options = place.partition("?") if is_uri(place) else (place, "", "")
    return f"{folder.rstrip('/')}/{name}{mark}{options}"


class GridFolder:
    """This is where a grid keeps its runs, its ledger and its logs."""

    def __init__(self, found: Sequence[Combination], out: str | None) -> None:
        home = _home(found, out)
        if not (out or home.exists() or axes_of(found)):
            home = _home_in_first_release(found[0]) or home
        self.place = out or str(home)
        self.logs = (home if is_uri(self.place) else Path(self.place)) / "logs"

    def ledger(self) -> Ledger:
        """Return the saved ledger, or an empty one if no run of the grid has begun."""
        data = _read(self.place, SETTINGS_FILE)
        if data is None:
            check_place(self.place, "choose another --out")
            return Ledger()
        try:
            return Ledger.from_json(data) if self._has_runs() else Ledger()
        except (TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"{inside(self.place, SETTINGS_FILE)} is broken: {reason}") from error

    def check(self, ledger: Ledger, pinned: Sequence[Combination], axes: Collection[str]) -> None:
        """Refuse combinations that would make this folder hold another experiment."""
        if problem := ledger.conflict(pinned, axes):
            raise InputError(
                f"{self.place} holds another experiment: {problem}; choose another --out"
            )

    def summary(self, name: str) -> dict[str, Any]:
        """Return a run's summary. A broken one counts as that of an unfinished run, as for
        `resume`."""
        with suppress(TypeError, ValueError):
            return dict(json.loads(_read(inside(self.place, name), "summary.json") or "{}"))
        return {}

    @contextmanager
    def claim(self) -> Iterator[Ledger]:
        """Hold the grid's lock, and yield the ledger as it is then."""
        with RunFolder(self.logs).lock():
            # The lock's own file must not make a new folder count as used.
            yield self.ledger() if _read(self.place, SETTINGS_FILE) else Ledger()

    def write(self, ledger: Ledger) -> None:
        """Save the ledger."""
        store_at(self.place).write(SETTINGS_FILE, [ledger.to_json()])

    def _has_runs(self) -> bool:
        if is_uri(self.place):
            return any("/" in name for name in store_at(self.place).sizes())
        # A large grid has too many files to list them all.
        return any(path.parent != self.logs for path in Path(self.place).glob("*/[!.]*"))


def _read(place: str, name: str) -> bytes | None:
    store = store_at(place)
    exists = name in store.sizes() if is_uri(place) else Path(place, name).is_file()
    return b"".join(store.read(name)) if exists else None


def _home(found: Sequence[Combination], out: str | None) -> Path:
    """Name the folder after the settings, so that the same command finds it again."""
    config = found[0].config
    axes = axes_of(found)
    if axes:
        key = _key_with_axes(found, axes)
    else:
        # A grid that leaves a setting at its default keeps the folder that it had without it.
        added = config.added_defaults().items()
        key = {name: v for name, v in shared_settings(config).items() if (name, v) not in added}
    prefix = "" if "algo" in axes else f"{config.algo}-"
    return Path("runs", f"{prefix}grid-{digest([key, out and without_secrets(out)])}")


def _key_with_axes(found: Sequence[Combination], axes: Collection[str]) -> dict[str, Any]:
    """Take only the settings that were given, since the others may follow from an axis. An axis
    counts by its name, so that more values find the same folder."""
    key: dict[str, Any] = {}
    for each in found:
        shared = shared_settings(each.config)
        key |= {name: shared[name] for name in each.settings if shared.get(name) is not None}
    if any(name in axes for name in found[0].config.marked(Mark.PLUGIN)):
        key.pop("code", None)
    return dict(sorted((key | {name: [] for name in axes}).items()))


def _home_in_first_release(asked: Combination) -> Path | None:
    """Release 0.1.0 took its digest over other settings, so its grids are found by their files."""
    for path in sorted(Path("runs").glob(f"*-grid-*/{SETTINGS_FILE}")):
        with suppress(OSError, TypeError, ValueError):
            ledger = Ledger.from_json(path.read_bytes())
            is_old = any(entry.is_from_first_release for entry in ledger.entries)
            if is_old and not Ledger(entries=ledger.entries[:1]).conflict([asked], ()):
                return path.parent
    return None
