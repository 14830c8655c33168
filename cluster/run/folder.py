"""A run's folder holds its settings, its metrics and its checkpoints."""

import csv
import fcntl
import io
import json
import math
import re
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, Field, ValidationError

from playfield.cluster.run.logs import Row, read_metrics, read_scores
from playfield.cluster.run.mirror import Mirror
from playfield.learners.core.checkpoint import Arrays, Checkpoint, Counters
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import DiskError, InputError, unknown
from playfield.replay.common.files import write_atomically
from playfield.replay.common.stores import check_place, is_uri, scratch_folder
from playfield.replay.common.text import storable, without_secrets

ABANDONED = "abandoned"  # in the name of a checkpoint that was set aside
# A command that only reads a run has no use for the files whose names start like these.
_NOT_READ = ("replay-", "events.", "video.", "dataset", "recorded", "history", "unscored", "wandb")


class Best(BaseModel):
    """This record names the checkpoint with the best evaluation."""

    checkpoint: str = Field(pattern=r"^\d+$")
    score: float


def name_for(text: str) -> str:
    """Return the text as a part of a folder's name. Of a long path, the end tells most."""
    return re.sub(r"[^\w-]+", "-", text)[-100:].strip("-")


def stamped(name: str) -> str:
    """Return a name that no other folder has, even if one process makes two in a second."""
    return f"{name}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"


def _in_runs(name: str) -> Path:
    return Path("runs", stamped(name_for(name)))


def spreadsheet_cell(value: Any) -> Any:
    """Return the value for a CSV file. A spreadsheet would run text that starts as a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"[\s=+@-]", value) else value


def config_text(config: Config, only: Collection[str] | None = None) -> str:
    """Return the settings as YAML, without the secrets of their URIs."""
    settings = config.model_dump(include=None if only is None else set(only))
    return yaml.safe_dump(storable(settings), sort_keys=False, width=math.inf)


class RunFolder:
    """This class reads and writes the files of one run."""

    def __init__(self, path: Path, uri: str | None = None) -> None:
        """With a `uri`, `sync` keeps a copy of the folder there."""
        self.path = path
        self.place = uri or str(path)
        self.mirror = Mirror(path, uri) if uri else None
        self.config_file = path / "config.yaml"
        self.metrics_file = path / "metrics.jsonl"
        self.scores_file = path / "scores.jsonl"
        self.unscored_folder = path / "unscored"  # weights that still wait for their evaluation
        self.error_file = path / "error.log"
        self.episodes_file = path / "episodes.csv"
        self._summary_file = path / "summary.json"
        self.video_file = path / "video.mp4"
        self.code_folder = path / "code"  # the source of its plug-ins
        self.final_reports = (
            self._summary_file,
            self.error_file,
            self.episodes_file,
            self.video_file,
        )
        self.top = self  # or the run that this one is a stage of
        self.checkpoints_folder = path / "checkpoints"
        self._best_file = self.checkpoints_folder / "best.json"

    @classmethod
    def new(cls, config: Config, out: str | None) -> "RunFolder":
        """Choose the folder of a new run. One at a URI is written in `runs/`, and copied there."""
        if out and not is_uri(out):
            return cls(Path(out))
        return cls(_in_runs(f"{config.algo}-{config.env}-seed{config.seed}"), out)

    @classmethod
    def to_read(cls, place: str, learner: bool = False) -> "RunFolder":
        """Open a run to read it. From a URI, this fetches the networks, and perhaps the
        `learner`."""
        if not is_uri(place):
            return cls(Path(place))
        folder = scratch_folder()
        Mirror(folder, place).fetch(_NOT_READ if learner else (*_NOT_READ, "learner."))
        return cls(folder, place)

    @classmethod
    def to_resume(cls, place: str) -> "RunFolder":
        """Open a run to go on with it. From a URI, this fetches all of it into `runs/`."""
        if not is_uri(place):
            return cls(Path(place))
        name = without_secrets(place).partition("?")[0].rstrip("/").rpartition("/")[2]
        run = cls(_in_runs(name), place)
        assert run.mirror is not None
        run.mirror.fetch()
        return run

    @property
    def full_place(self) -> str:
        """Return the place of the run, as it may be stored."""
        return without_secrets(self.place) if self.mirror else str(self.path.resolve())

    def stage(self, name: str) -> "RunFolder":
        """Return the folder of a run inside this one, which is copied and resumed with it."""
        inner = RunFolder(self.path / name)
        inner.top = self
        return inner

    def absolute(self) -> "RunFolder":
        """Return the same folder, under a path that does not depend on the working directory."""
        same = RunFolder(self.path.absolute())
        same.top = self.top
        return same

    def sync(self) -> None:
        """Bring the copy at the URI up to date, if there is one."""
        if self.top.mirror:
            self.top.mirror.update()

    def check_is_run(self) -> None:
        """Refuse a folder that holds no run. Name one inside it, as a grid has, if there is one."""
        if not self.config_file.exists():
            inner = min(self.path.glob(f"*/{self.config_file.name}"), default=None)
            advice = f"; name a run inside it, such as {inner.parent}" if inner else ""
            raise InputError(f"{self.place} is not a run folder: it has no config.yaml{advice}")

    def check_unused(self) -> None:
        """Refuse a folder or a URI that already holds something."""
        for place in dict.fromkeys([self.place, str(self.path)]):
            check_place(place, "choose another --out, or resume it")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Be the only writer. The kernel releases the lock however its holder ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        if (path := self.path / ".lock").is_symlink():  # in someone else's run it may lead anywhere
            path.unlink()
        with path.open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise InputError(f"{self.path} is in use by a run that is still going") from error
            yield

    def write_config(self, config: Config, only: Collection[str] | None = None) -> None:
        """Write `config.yaml`, with all settings or `only` some."""
        write_atomically(self.config_file, config_text(config, only).encode())

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Write `summary.json`."""
        write_atomically(self._summary_file, json.dumps(summary, indent=1).encode())

    def write_episodes(self, rows: list[dict[str, Any]]) -> None:
        """Write `episodes.csv`, with a row for each episode of the dataset."""
        text = io.StringIO()
        table = csv.DictWriter(text, rows[0])
        table.writeheader()
        table.writerows(
            {name: spreadsheet_cell(value) for name, value in row.items()} for row in rows
        )
        write_atomically(self.episodes_file, text.getvalue().encode())

    def summary(self) -> dict[str, Any]:
        """Return the summary, which is empty while the run is going or if it was killed."""
        with suppress(FileNotFoundError, TypeError, ValueError):
            return dict(json.loads(self._summary_file.read_bytes()))
        return {}

    def finished(self) -> bool:
        """Tell whether the run has spent its budget and been evaluated."""
        return self.summary().get("status") == "finished"

    def metrics(self) -> Iterator[Row]:
        """Yield the lines of `metrics.jsonl`."""
        return read_metrics(self.metrics_file)

    def scores(self) -> Iterator[Row]:
        """Yield the lines of `scores.jsonl`, one for each training episode."""
        return read_scores(self.scores_file)

    def set_aside(self, name: str, stamp: str) -> None:
        """Rename a checkpoint, so that it counts as neither the latest nor the best."""
        if (best := self._best()) and best.checkpoint == name:
            self._best_file.unlink()
        (self.checkpoints_folder / name).rename(self.checkpoints_folder / f"{name}-{stamp}")

    def checkpoint_names(self) -> list[str]:
        """Return the names of the checkpoints, oldest first."""
        paths = self.checkpoints_folder.glob("*")
        return sorted((path.name for path in paths if path.name.isdecimal()), key=int)

    def latest(self) -> Checkpoint | None:
        """Return the newest checkpoint, if there is any."""
        return self.checkpoint() if self.checkpoint_names() else None

    def checkpoint(self, name: str = "latest") -> Checkpoint:
        """Open `latest`, `best`, or a folder in checkpoints/, which may be one set aside."""
        name = str(name)
        aside = [path.name for path in self.checkpoints_folder.glob(f"[0-9]*-{ABANDONED}-*")]
        if name in aside:
            return Checkpoint(self.checkpoints_folder / name)
        if not (names := self.checkpoint_names()):
            self.check_is_run()
            raise InputError(f"{self.path} has no checkpoint yet")
        folders = {each: each for each in names + aside} | {"latest": names[-1]}
        if best := self._best():
            folders["best"] = best.checkpoint
        elif name == "best":
            raise InputError(f"{self.path} has no evaluated checkpoint, so none is the best")
        if name not in folders:
            raise unknown("checkpoint", name, folders)
        return Checkpoint(self.checkpoints_folder / folders[name])

    def save(
        self, config: Config, counters: Counters, files: Iterable[tuple[str, Arrays]]
    ) -> Checkpoint:
        """Write the next checkpoint."""
        path = self.next_checkpoint_path()
        try:
            return Checkpoint.write(path, storable(config.model_dump()), counters, files)
        except OSError as error:
            raise DiskError(f"cannot save {path}: {error}") from error

    def next_checkpoint_path(self) -> Path:
        """Return the folder that the next checkpoint is to have."""
        number = max(map(int, self.checkpoint_names()), default=0) + 1
        return self.checkpoints_folder / f"{number:06}"

    def prune(self, keep: int, spare: Checkpoint | None = None) -> None:
        """Delete all but the latest `keep`, the best, and `spare`."""
        kept = {spare.path.name} if spare else set()
        if best := self._best():
            kept.add(best.checkpoint)
        for name in self.checkpoint_names()[:-keep]:
            if name not in kept:
                # Renamed first, so that a kill leaves no half of a checkpoint under its name.
                (self.checkpoints_folder / name).rename(self.checkpoints_folder / f".{name}.old")
        for old in self.checkpoints_folder.glob(".*.old"):
            shutil.rmtree(old)

    def offer_as_best(self, checkpoint: Checkpoint, score: float) -> None:
        """Make this checkpoint the best, unless another has a higher score."""
        best = self._best()
        if best is None or score >= best.score:
            best = Best(checkpoint=checkpoint.path.name, score=score)
            write_atomically(self._best_file, best.model_dump_json().encode())

    def _best(self) -> Best | None:
        if not self._best_file.exists():
            return None
        try:
            return Best.model_validate_json(self._best_file.read_bytes())
        except ValidationError as error:
            raise InputError(f"{self._best_file} is broken; delete it to go on") from error
