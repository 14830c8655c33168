"""A run's folder can go back to a checkpoint. What came after it is set aside, never deleted."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from playfield.cluster.run.folder import ABANDONED, RunFolder, stamped
from playfield.cluster.run.logs import Row, read_metrics, read_scores
from playfield.learners.core.checkpoint import Checkpoint, Counters
from playfield.replay.common.files import rename, whole_file


class _Log(NamedTuple):
    """This is one of the run's logs, with the way to read it as far as some counters."""

    path: Path
    read: Callable[[Path], Iterator[Row]]
    up_to: Callable[[Counters, Iterable[Row]], Iterator[Row]]

    def aside(self, run: RunFolder, stamp: str) -> Path:
        return run.checkpoints_folder / f"{self.path.stem}-{stamp}.jsonl"


def rewind(run: RunFolder, checkpoint: Checkpoint | None) -> Checkpoint | None:
    """Make the checkpoint the run's latest, or go back to the start. Return it as it is then."""
    stamp = stamped(ABANDONED)
    names = run.checkpoint_names()
    name = checkpoint.path.name if checkpoint else ""
    later = names[names.index(name) + 1 :] if name in names else names
    saved = checkpoint.manifest.counters if checkpoint else None
    revived = None
    if checkpoint and name not in names:  # it was set aside, and its logs with it
        revived = run.next_checkpoint_path()
        shutil.rmtree(_hidden(revived), ignore_errors=True)
        shutil.copytree(checkpoint.path, _hidden(revived))

    logs = (
        _Log(run.metrics_file, read_metrics, _metrics_up_to),
        _Log(run.scores_file, read_scores, _scores_up_to),
    )
    for log in logs:
        if log.path.exists() and (later or revived or _goes_past(log, saved)):
            _write(log.aside(run, stamp), log.read(log.path))
    for each in later:
        run.set_aside(each, stamp)
    if revived:
        rename(_hidden(revived), revived)
        checkpoint = Checkpoint(revived)
    for log in logs:
        own = log.aside(run, name.partition("-")[2])
        history = own if revived and own.exists() else log.path
        if history.exists():
            _write(log.path, log.up_to(saved, log.read(history)) if saved else ())
    if checkpoint and later:  # the best may have been among them
        for row in run.metrics():
            if _scored_position(row) == _position(checkpoint.manifest.counters):
                run.offer_as_best(checkpoint, row["eval_score"])

    history_folder = run.path / stamped("history/until")
    for report in filter(Path.exists, run.final_reports):
        history_folder.mkdir(parents=True, exist_ok=True)
        rename(report, history_folder / report.name)
    return checkpoint


def _goes_past(log: _Log, saved: Counters | None) -> bool:
    return any(saved is None or not any(log.up_to(saved, [row])) for row in log.read(log.path))


def _metrics_up_to(saved: Counters, rows: Iterable[Row]) -> Iterator[Row]:
    """An evaluation is logged when it ends, which is after the weights that it scores."""
    for row in rows:
        if row["seconds"] <= saved.seconds:
            yield row
        elif (scored := _scored_position(row)) and scored <= _position(saved):
            yield row | saved.model_dump(include={"seconds", "env_steps", "updates"})


def _scores_up_to(saved: Counters, rows: Iterable[Row]) -> Iterator[Row]:
    return (row for row in rows if row["env_steps"] <= saved.env_steps)


def _position(counters: Counters) -> tuple[int, int]:
    return counters.env_steps, counters.updates


def _scored_position(row: Row) -> tuple[int, int] | None:
    """The position of the weights that a row evaluates. The earliest runs logged no updates."""
    return (row["eval_env_steps"], row.get("eval_updates", 0)) if "eval_score" in row else None


def _write(path: Path, rows: Iterable[Row]) -> None:
    path.parent.mkdir(exist_ok=True)
    with whole_file(path) as file:
        file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
