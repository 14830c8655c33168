"""A grid's folder holds a run folder for each pairing, and the settings that they share."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from playfield.actors.settings import Mark
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import InputError
from playfield.replay.common.stores import check_place, is_uri, store_at
from playfield.replay.common.text import storable, without_secrets

SETTINGS_FILE = "grid.json"


def inside(place: str, name: str) -> str:
    """Return the place of `name` in a folder. A URI's options stay at its end."""
    folder, mark, options = place.partition("?") if is_uri(place) else (place, "", "")
    return f"{folder.rstrip('/')}/{name}{mark}{options}"


def _shared(config: Config) -> dict[str, Any]:
    return storable(
        config.model_dump(exclude={"env", "seed", "automatic", *config.marked(Mark.PLACEMENT)})
    )


def _name_key(config: Config) -> dict[str, Any]:
    """A grid that uses no plug-in keeps the folder that it had before there were any."""
    unset = {name for name in ("code", "wrapper", "env_kwargs") if not getattr(config, name, None)}
    return {name: value for name, value in _shared(config).items() if name not in unset}


def _read(place: str, name: str) -> dict[str, Any]:
    if name not in (store := store_at(place)).sizes():
        return {}
    try:
        return dict(json.loads(b"".join(store.read(name))))
    except (TypeError, ValueError) as error:
        raise InputError(f"{inside(place, name)} is broken: {error}") from error


class GridFolder:
    """This is where a grid keeps its runs, its settings and its logs."""

    def __init__(self, config: Config, out: str | None) -> None:
        # Named after its settings, so that the same command finds it again.
        key = [_name_key(config), out and without_secrets(out)]
        digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:8]
        home = Path("runs", f"{config.algo}-grid-{digest}")
        self.place = out or str(home)
        self.logs = (home if is_uri(self.place) else Path(self.place)) / "logs"

    def settings(self) -> dict[str, Any]:
        """Return the saved settings, or none if no run of the grid has begun."""
        saved = _read(self.place, SETTINGS_FILE)
        if not saved:
            check_place(self.place, "choose another --out")
        runs = (name for name in store_at(self.place).sizes() if not name.startswith("logs/"))
        return saved if any("/" in name for name in runs) else {}

    def summary(self, name: str) -> dict[str, Any]:
        """Return a run's summary. A broken one counts as that of an unfinished run, as for
        `resume`."""
        with suppress(InputError):
            return _read(inside(self.place, name), "summary.json")
        return {}

    @contextmanager
    def claim(self, config: Config) -> Iterator[None]:
        """Hold the grid's lock, once its saved settings are known to be these."""
        shared = _shared(config)
        saved = storable(self.settings())
        # Release 0.1.0 wrote values for settings that are now automatic.
        is_old = "image_bytes" not in saved
        for name, value in shared.items():
            if saved.get(name, value) != value and not (is_old and value is None):
                if name == "code":
                    raise InputError(
                        f"the plug-ins' files have changed since the grid in {self.place} began; "
                        "choose another --out, or `resume` its runs one by one"
                    )
                raise InputError(
                    f"{name} = {value!r}, but the grid in {self.place} has {saved[name]!r}; "
                    "choose another --out"
                )
        with RunFolder(self.logs).lock():
            store_at(self.place).write(SETTINGS_FILE, [json.dumps(shared, indent=1).encode()])
            yield
