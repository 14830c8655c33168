"""A run's folder can go back to a checkpoint. What came after it is set aside, never deleted."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from playfield.cluster.run.folder import ABANDONED, RunFolder, read_metrics, stamped
from playfield.learners.core.checkpoint import Checkpoint, Counters
from playfield.replay.common.files import rename, write_atomically

Row = dict[str, Any]


def rewind(run: RunFolder, checkpoint: Checkpoint | None) -> Checkpoint | None:
    """Make the checkpoint the run's latest, or go back to the start. Return it as it is then."""
    stamp = stamped(ABANDONED)
    names = run.checkpoint_names()
    rows = list(run.metrics())
    name = checkpoint.path.name if checkpoint else ""
    later = names[names.index(name) + 1 :] if name in names else names
    history = rows
    revived = None
    if checkpoint and name not in names:  # it was set aside, and its metrics with it
        own = _metrics_file(run, name.partition("-")[2])
        history = list(read_metrics(own)) if own.exists() else rows
        revived = run.next_checkpoint_path()
        shutil.rmtree(_hidden(revived), ignore_errors=True)
        shutil.copytree(checkpoint.path, _hidden(revived))
    kept = list(_up_to(checkpoint.manifest.counters, history)) if checkpoint else []

    if later or revived or len(kept) < len(rows):
        _write_metrics(_metrics_file(run, stamp), rows)
    for each in later:
        run.set_aside(each, stamp)
    if revived:
        rename(_hidden(revived), revived)
        checkpoint = Checkpoint(revived)
    if run.metrics_file.exists():
        _write_metrics(run.metrics_file, kept)
    if checkpoint and later:  # the best may have been among them
        for row in kept:
            if _scored_position(row) == _position(checkpoint.manifest.counters):
                run.offer_as_best(checkpoint, row["eval_score"])

    history_folder = run.path / stamped("history/until")
    for report in filter(Path.exists, run.final_reports):
        history_folder.mkdir(parents=True, exist_ok=True)
        rename(report, history_folder / report.name)
    return checkpoint


def _up_to(saved: Counters, rows: Sequence[Row]) -> Iterator[Row]:
    """An evaluation is logged when it ends, which is after the checkpoint that it scores."""
    position = saved.model_dump(include={"seconds", "env_steps", "updates"})
    for row in rows:
        if row["seconds"] <= saved.seconds:
            yield row
        elif (scored := _scored_position(row)) and scored <= _position(saved):
            yield row | position


def _position(counters: Counters) -> tuple[int, int]:
    return counters.env_steps, counters.updates


def _scored_position(row: Row) -> tuple[int, int] | None:
    """The position of the checkpoint that a row evaluates. The earliest runs logged no updates."""
    return (row["eval_env_steps"], row.get("eval_updates", 0)) if "eval_score" in row else None


def _metrics_file(run: RunFolder, stamp: str) -> Path:
    return run.checkpoints_folder / f"metrics-{stamp}.jsonl"


def _write_metrics(path: Path, rows: Sequence[Row]) -> None:
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows).encode())


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
