"""The folder of a run, and which checkpoints it keeps."""

import csv
import fcntl
import io
import json
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from cluster.mirror import Mirror
from learners.checkpoint import Arrays, Checkpoint, Counters
from learners.config import RunConfig
from replay.errors import InputError, PlayfieldError, unknown
from replay.files import write_atomically
from replay.stores import check_place, is_uri, scratch_folder


class Best(BaseModel):
    checkpoint: str
    score: float


def name_for(text: str) -> str:
    """As part of a folder's name. Of a long path, the end tells most."""
    return re.sub(r"[^\w-]+", "-", text)[-100:].strip("-")


def stamped(name: str) -> str:
    """A name that no other folder has. A second can see several, even from one process id."""
    return f"{name}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"


def _in_runs(name: str) -> Path:
    return Path("runs", stamped(name_for(name)))


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does."""
    return f"'{value}" if isinstance(value, str) and re.match(r"[\s=+@-]", value) else value


class RunFolder:
    def __init__(self, path: Path, uri: str | None = None) -> None:
        """With a `uri`, `sync` keeps a copy of the folder there."""
        self.path, self.place = path, uri or str(path)
        self.mirror = Mirror(path, uri) if uri else None
        self.config_file = path / "config.yaml"
        self.metrics_file = path / "metrics.jsonl"
        self.error_file = path / "error.log"
        self.episodes_file = path / "episodes.csv"
        self._summary_file = path / "summary.json"
        self._checkpoints = path / "checkpoints"
        self._best_file = self._checkpoints / "best.json"

    @classmethod
    def new(cls, config: RunConfig, out: str | None) -> "RunFolder":
        if out and not is_uri(out):
            return cls(Path(out))
        return cls(_in_runs(f"{config.algo}-{config.env}-seed{config.seed}"), out)

    @classmethod
    def to_read(cls, place: str, learner: bool = False) -> "RunFolder":
        """Of a run at a URI, only the networks are fetched, and the `learner` if it is wanted."""
        if not is_uri(place):
            return cls(Path(place))
        unwanted = ("replay-", "events.", "video.", "dataset", *(() if learner else ("learner.",)))
        Mirror(folder := scratch_folder(), place).fetch(unwanted)
        return cls(folder)

    @classmethod
    def to_resume(cls, place: str) -> "RunFolder":
        if not is_uri(place):
            return cls(Path(place))
        run = cls(_in_runs(place.partition("?")[0].rstrip("/").rpartition("/")[2]), place)
        assert run.mirror is not None
        run.mirror.fetch()
        return run

    def sync(self) -> None:
        if self.mirror:
            self.mirror.update()

    def check_unused(self) -> None:
        for place in dict.fromkeys([self.place, str(self.path)]):
            check_place(place, "choose another --out, or resume it")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """One writer at a time. The kernel releases the lock however the holder ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise InputError(f"{self.path} is in use by a run that is still going") from error
            yield

    def write_config(self, config: RunConfig) -> None:
        text = yaml.safe_dump(config.model_dump(), sort_keys=False)
        write_atomically(self.config_file, text.encode())

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self._summary_file, json.dumps(summary, indent=1).encode())

    def write_episodes(self, rows: list[dict[str, Any]]) -> None:
        table = csv.DictWriter(text := io.StringIO(), rows[0])
        table.writeheader()
        table.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
        write_atomically(self.episodes_file, text.getvalue().encode())

    def summary(self) -> dict[str, Any]:
        """Empty while the run is going, or if it was killed."""
        with suppress(FileNotFoundError, ValueError):
            return dict(json.loads(self._summary_file.read_bytes()))
        return {}

    def finished(self) -> bool:
        return self.summary().get("status") == "finished"

    def metrics(self) -> Iterator[dict[str, Any]]:
        with suppress(FileNotFoundError), self.metrics_file.open() as lines:
            for line in lines:
                with suppress(ValueError):  # a kill can leave a line unfinished
                    yield json.loads(line)

    def abandon_after(self, checkpoint: Checkpoint) -> None:
        """Set later checkpoints aside, so that none counts as the latest or the best."""
        best, names = self._best(), self.checkpoint_names()
        for name in names[names.index(checkpoint.path.name) + 1 :]:
            if best and best.checkpoint == name:
                self._best_file.unlink()
            (self._checkpoints / name).rename(self._checkpoints / stamped(f"{name}-abandoned"))

    def reset_reports(self, seconds: float) -> None:
        """Drop what was reported about training beyond this point."""
        for file in (self._summary_file, self.error_file, self.episodes_file):
            file.unlink(missing_ok=True)
        if self.metrics_file.exists():
            kept = [json.dumps(row) + "\n" for row in self.metrics() if row["seconds"] <= seconds]
            write_atomically(self.metrics_file, "".join(kept).encode())

    def checkpoint_names(self) -> list[str]:
        """Oldest first."""
        paths = self._checkpoints.glob("*")
        return sorted((path.name for path in paths if path.name.isdecimal()), key=int)

    def latest(self) -> Checkpoint | None:
        return self.checkpoint() if self.checkpoint_names() else None

    def checkpoint(self, name: str = "latest") -> Checkpoint:
        """`name` is `latest`, `best`, or a folder in checkpoints/."""
        if not (names := self.checkpoint_names()):
            reason = "has no checkpoint yet" if self.config_file.exists() else "is not a run folder"
            raise InputError(f"{self.path} {reason}")
        folders = {each: each for each in names} | {"latest": names[-1]}
        if best := self._best():
            folders["best"] = best.checkpoint
        elif name == "best":
            raise InputError(f"{self.path} has no evaluated checkpoint, so none is the best")
        if name not in folders:
            raise unknown("checkpoint", name, folders)
        return Checkpoint(self._checkpoints / folders[name])

    def save(
        self, config: RunConfig, counters: Counters, files: Iterable[tuple[str, Arrays]]
    ) -> Checkpoint:
        number = max(map(int, self.checkpoint_names()), default=0) + 1
        path = self._checkpoints / f"{number:06}"
        try:
            return Checkpoint.write(path, config.model_dump(), counters, files)
        except OSError as error:
            raise PlayfieldError(f"cannot save {path}: {error}") from error

    def prune(self, keep: int, spare: Checkpoint | None = None) -> None:
        """Delete all but the latest `keep`, the best, and `spare`."""
        best = self._best()
        for name in self.checkpoint_names()[:-keep]:
            if name not in (best and best.checkpoint, spare and spare.path.name):
                # Renamed first, so that a kill leaves no half of a checkpoint under its name.
                (self._checkpoints / name).rename(self._checkpoints / f".{name}.old")
        for old in self._checkpoints.glob(".*.old"):
            shutil.rmtree(old)

    def offer_as_best(self, checkpoint: Checkpoint, score: float) -> None:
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
