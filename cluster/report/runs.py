"""A report reads each run's settings, summary and scores, and runs none of its code."""

import math
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

import yaml
from pydantic import ConfigDict, model_validator
from typing_extensions import override

from playfield.actors.config import DEFAULT_FRAME_SKIP
from playfield.actors.envs.atari.vector import game_of
from playfield.cluster.grid.folder import SETTINGS_FILE, inside
from playfield.cluster.metrics.profile import Shares, time_shares
from playfield.cluster.report.curves import (
    Curve,
    History,
    binned,
    evaluation_history,
    training_episodes,
)
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.from_dataset import fitted_settings
from playfield.cluster.run.provenance import PROVENANCE_FILE, Stretch, read_provenance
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
from playfield.replay.common.text import shareable, without_secrets
from playfield.replay.datasets.dataset import HEADER, DatasetFolder

MAX_RUNS = 5_000
_CONFIG, _METRICS = "config.yaml", "metrics.jsonl"
_TEXTS = (_CONFIG, _METRICS, "summary.json", "scores.jsonl", PROVENANCE_FILE)
# These change neither what a run learns nor how fast.
_INCIDENTAL = {"env", "seed", "name", "record", "video", "keep_checkpoints", "log_every_seconds"}
_INCIDENTAL |= {"eval_every_steps", "interim_episodes", "wandb"}
_INCIDENTAL |= {"address", "wait_minutes", "stall_seconds"}

Code = frozenset[tuple[str | None, str | None]]  # hashes of Playfield's source and the plug-ins'


@dataclass(frozen=True, eq=False)
class Run:
    """This is what the report knows of one run."""

    place: str
    config: Config
    settings: dict[str, Any]  # that the seeds of one experiment have in common
    provenance: list[Stretch]
    protocol: dict[str, Any]  # empty until the run has a summary
    finished: bool
    score: float | None
    evaluated: bool  # or else the score is that of its last training episodes
    steps: int  # or updates, if it only reads a dataset
    updates: int
    seconds: float
    evaluations: History
    training: History
    time: Shares
    video_bytes: int
    store: Store
    folder: PurePosixPath  # in the store

    @property
    def game(self) -> str | None:
        """Return the env's ROM, if it is an Atari game."""
        return game_of(self.config.env)

    @property
    def code(self) -> Code:
        """Return all the code that has trained the run. An earlier release left no hash."""
        code = {(stretch.source, stretch.code) for stretch in self._stretches}
        is_whole = self._stretches and self._stretches[0].step == 0
        return frozenset(code if is_whole else {*code, (None, self.config.code)})

    @property
    def env_code(self) -> str:
        """Return the hashes of the env's own module, if it has one. A variant may play several."""
        return " ".join(dict.fromkeys(each.env_code for each in self._stretches if each.env_code))

    @property
    def _stretches(self) -> list[Stretch]:
        """Nothing is left of those from before the run last started over."""
        starts = [index for index, each in enumerate(self.provenance) if each.step == 0]
        return self.provenance[max(starts, default=0) :]

    @property
    def axis(self) -> tuple[str, int]:
        """Return the unit that the run's progress is shown in, and how many of it make a step."""
        if self.config.offline:
            return "updates", 1
        if self.game or "sticky_actions" in self.protocol:
            skip = self.protocol.get("frame_skip") or self.config.frame_skip
            return "frames", skip or DEFAULT_FRAME_SKIP
        return "environment steps", 1

    def curve(self, history: History) -> Curve:
        """Return one of the run's histories along its `axis`."""
        return Curve(history.steps * self.axis[1], history.score)

    def video(self) -> bytes:
        """Read the run's video."""
        return b"".join(self.store.read(str(self.folder / "video.mp4")))


def find_runs(places: Sequence[str]) -> list[Run]:
    """Return the runs at these places, each of which is a run or a folder of runs."""
    found: dict[str, Run] = {}
    for place in places:
        for run in _runs_at(place):
            found.setdefault(run.place if is_uri(place) else str(Path(run.place).resolve()), run)
            if len(found) > MAX_RUNS:
                raise InputError(f"a report takes at most {MAX_RUNS:,} runs")
    return list(found.values())


def _runs_at(place: str) -> Iterator[Run]:
    store = store_at(place)
    sizes = {PurePosixPath(name): size for name, size in store.sizes().items()}
    if not (folders := _run_folders(sizes)):
        raise InputError(f"{place} is neither a run folder nor a folder of runs")
    for folder in folders:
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
    runs = [f.parent for f in files if f.name == _METRICS and f.with_name(_CONFIG) in files]
    homes = {top} | {file.parent for file in files if file.name == SETTINGS_FILE}
    return [top] if top in runs else sorted(run for run in runs if run.parent in homes)


def _read(
    place: str, run: RunFolder, store: Store, folder: PurePosixPath, sizes: dict[PurePosixPath, int]
) -> Run:
    config = _config_of(run)
    summary = run.summary()
    rows = list(run.metrics())
    unit = "updates" if config.offline else "env_steps"
    last = summary or (rows[-1] if rows else {unit: 0, "seconds": 0})
    evaluation = summary.get("evaluation") or {}
    provenance = read_provenance(run)
    protocol = shareable(dict(summary.get("protocol") or evaluation.get("protocol", {})))
    return Run(
        place=without_secrets(place),
        config=config,
        settings=_settings(config, run) | {"init_from": _origin(config, provenance)},
        provenance=provenance,
        protocol=protocol,
        finished=run.finished(),
        score=_finite(summary.get("score" if evaluation else "training_score")),
        evaluated=bool(evaluation),
        steps=int(last[unit]),
        updates=int(last.get("updates", 0)),
        seconds=float(last["seconds"]),
        evaluations=evaluation_history(rows, unit, config.steps),
        training=binned(training_episodes(run), min(last[unit], config.steps or last[unit])),
        time=time_shares(rows),
        video_bytes=sizes.get(folder / "video.mp4", 0),
        store=store,
        folder=folder,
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


def _finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _origin(config: Config, provenance: Sequence[Stretch]) -> str | None:
    """Return what a run started from. Seeds that each took the same seed of one experiment have the
    same origin, and those that took one run at different times do not."""
    if config.init_from is None:
        return None
    place = without_secrets(config.init_from)
    of_any_seed = re.sub(rf"seed{config.seed}(?!\d)", "seedN", place)
    updates = [each.initial_updates for each in provenance if each.initial_updates is not None]
    return f"{place} at {updates[-1]} updates" if updates and of_any_seed == place else of_any_seed


def _settings(config: Config, run: RunFolder) -> dict[str, Any]:
    # Release 0.1.0 is known by its lack of this entry.
    unwritten = {"automatic"} - read_file(run.config_file).keys()
    chosen = shareable(left_to_the_env(config.model_dump(exclude=unwritten)))
    settings = {name: value for name, value in chosen.items() if name not in _INCIDENTAL}
    dataset = run.path / "dataset"
    if config.offline and (dataset / HEADER).exists():
        # Each seed recorded episodes of its own, and fitted some settings to them.
        fitted = fitted_settings(config, DatasetFolder(dataset))
        settings |= {name: None for name, value in fitted.items() if settings[name] == value}
        settings["dataset"] = None
    return settings
