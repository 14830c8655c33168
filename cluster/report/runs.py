"""A report reads each run's settings, summary and metrics, and runs none of its code."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np
import yaml
from pydantic import ConfigDict, model_validator
from typing_extensions import override

from playfield.cluster.grid.folder import SETTINGS_FILE, inside
from playfield.cluster.metrics.profile import Shares, time_shares
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.from_dataset import fitted_settings
from playfield.learners.core.config.build import (
    build_config,
    completed,
    left_to_the_env,
    read_file,
    validated,
)
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import InputError
from playfield.replay.common.plugins import is_reference
from playfield.replay.common.stores import LocalStore, Store, copy, is_uri, store_at
from playfield.replay.common.text import storable, without_secrets
from playfield.replay.datasets.dataset import HEADER, DatasetFolder

MAX_RUNS = 5_000
_TEXTS = ("config.yaml", "metrics.jsonl", "summary.json")
# These change neither what a run learns nor how fast.
_INCIDENTAL = {"env", "seed", "record", "video", "keep_checkpoints", "log_every_seconds"}
_INCIDENTAL |= {"address", "wait_minutes", "stall_seconds"}


@dataclass(frozen=True, eq=False)
class Run:
    """This is what the report knows of one run."""

    place: str
    config: Config
    settings: dict[str, Any]  # that the seeds of one experiment have in common
    protocol: dict[str, Any]  # empty until the run has a summary
    finished: bool
    score: float | None
    evaluated: bool  # or else the score is that of its last training games
    steps: int  # or updates, if it only reads a dataset
    seconds: float
    curve: np.ndarray  # (3, points): those steps, minutes and scores
    time: Shares
    video_bytes: int
    store: Store
    folder: PurePosixPath  # in the store

    def video(self) -> bytes:
        """Read the run's video."""
        return b"".join(self.store.read(str(self.folder / "video.mp4")))


def find_runs(places: Sequence[str]) -> list[Run]:
    """Return the runs at these places, each of which is a run or a folder of runs."""
    found: dict[str, Run] = {}
    for place in places:
        if not (runs := list(_runs_at(place))):
            raise InputError(f"{place} is neither a run folder nor a folder of runs")
        found |= {
            run.place if is_uri(place) else str(Path(run.place).resolve()): run for run in runs
        }
        if len(found) > MAX_RUNS:
            raise InputError(f"a report takes at most {MAX_RUNS:,} runs")
    return list(found.values())


def _runs_at(place: str) -> Iterator[Run]:
    store = store_at(place)
    sizes = {PurePosixPath(name): size for name, size in store.sizes().items()}
    for folder in _run_folders(sizes):
        name = inside(place, str(folder)) if folder.parts else place.rstrip("/")
        try:
            if not is_uri(place):
                yield _read(name, RunFolder(Path(place, folder)), store, folder, sizes)
                continue
            with tempfile.TemporaryDirectory() as copied:
                run, here = RunFolder(Path(copied, folder)), LocalStore(Path(copied))
                copy(store, here, (str(folder / n) for n in _TEXTS if folder / n in sizes))
                if _config_of(run).offline:
                    copy(
                        store, here, (str(f) for f in sizes if f.is_relative_to(folder / "dataset"))
                    )
                yield _read(name, run, store, folder, sizes)
        except InputError as error:
            raise InputError(f"cannot read the run {name}: {error}") from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"the summary.json of {name} is broken: {error!r}") from error


def _run_folders(files: Collection[PurePosixPath]) -> list[PurePosixPath]:
    """The top folder, or else those in it and in its grids. A run has metrics beside its config."""
    top = PurePosixPath()
    runs = [f.parent for f in files if f.name == _TEXTS[1] and f.with_name(_TEXTS[0]) in files]
    homes = {top} | {file.parent for file in files if file.name == SETTINGS_FILE}
    return [top] if top in runs else sorted(run for run in runs if run.parent in homes)


def _read(
    place: str, run: RunFolder, store: Store, folder: PurePosixPath, sizes: dict[PurePosixPath, int]
) -> Run:
    config = _config_of(run)
    summary = run.summary()
    rows = list(run.metrics())
    unit = "updates" if config.offline else "env_steps"
    x, y = (f"eval_{unit}", "eval_score") if config.offline else (unit, "score")
    points = [(row[x], row["seconds"] / 60, row[y]) for row in rows if y in row]
    last = summary or (rows[-1] if rows else {unit: 0, "seconds": 0})
    evaluation = summary.get("evaluation") or {}
    return Run(
        without_secrets(place),
        config,
        _settings(config, run.path / "dataset"),
        summary.get("protocol") or evaluation.get("protocol", {}),
        run.finished(),
        _number(summary.get("score" if evaluation else "training_score")),
        bool(evaluation),
        last[unit],
        last["seconds"],
        np.array(points, float).reshape(-1, 3).T,
        time_shares(rows),
        sizes.get(folder / "video.mp4", 0),
        store,
        folder,
    )


def _config_of(run: RunFolder) -> Config:
    """A report runs no plug-in, so it takes such an algorithm's settings as they were written."""
    settings = read_file(run.config_file)
    if not is_reference(settings.get("algo")):
        return build_config(completed(settings))
    return validated(_UnloadedConfig, yaml.safe_load(run.config_file.read_bytes()))


class _UnloadedConfig(Config):
    model_config = ConfigDict(extra="allow")

    @property
    @override
    def offline(self) -> bool:
        own = self.model_extra or {}
        return "source_steps" in own and not own.get("finetune")  # as an OfflineConfig has it

    @model_validator(mode="after")
    def _check_sizes_and_budget(self) -> Self:
        """The budget may be one of the plug-in's own."""
        return self


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _settings(config: Config, dataset: Path) -> dict[str, Any]:
    settings = storable(left_to_the_env(config.model_dump(exclude=_INCIDENTAL)))
    settings["code"] = config.code  # runs of different plug-in code are different experiments
    if config.offline and (dataset / HEADER).exists():
        # Each seed recorded games of its own, and fitted some settings to them.
        fitted = fitted_settings(config, DatasetFolder(dataset))
        settings |= {name: None for name, value in fitted.items() if settings[name] == value}
        settings["dataset"] = None
    return settings
