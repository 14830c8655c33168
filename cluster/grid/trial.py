"""Each run of a grid is a process of its own, which reports through a small status file."""

import json
import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from playfield.cluster.caller import Caller
from playfield.cluster.metrics.names import POSITION
from playfield.cluster.program import started_by
from playfield.cluster.tasks.train import resume_run, train_run
from playfield.cluster.terminal import Terminal
from playfield.replay.common import plugins
from playfield.replay.common.errors import describe
from playfield.replay.common.files import write_atomically
from playfield.replay.common.text import without_secrets

_SHOWN = {*POSITION, "steps_per_second", "updates_per_second", "score", "eval_score"}


@dataclass
class TrialStatus:
    """This is what a run of the grid has last said about itself."""

    has_workers: bool = False
    error: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # the latest that the table shows

    @classmethod
    def read(cls, path: Path) -> "TrialStatus":
        """Read the file, which is absent until the run has something to say."""
        with suppress(OSError, TypeError, ValueError):
            return cls(**json.loads(path.read_bytes()))
        return cls()

    def write(self, path: Path) -> None:
        """Replace the file. A full disk must not end the run, or hide its error."""
        with suppress(OSError):
            write_atomically(path, json.dumps(vars(self)).encode())


@dataclass(frozen=True)
class TrialJob:
    """The grid sends this to a run's standard input, where no other user can see its URIs."""

    snapshot: plugins.Snapshot | None  # so that all runs have the same code, whenever they start
    place: str
    settings: dict[str, Any]
    resumes: bool
    status_file: Path
    command: str  # the grid's, which the run records as its own


def run_trial() -> int:
    """Train or resume the run that arrives on the standard input, after the grid's import path."""
    sys.path += [folder for folder in pickle.load(sys.stdin.buffer) if folder not in sys.path]
    job: TrialJob = pickle.load(sys.stdin.buffer)
    status = TrialStatus()

    def on_claim(has_workers: bool) -> None:
        status.has_workers = has_workers
        status.write(job.status_file)

    def on_metrics(metrics: dict[str, float]) -> None:
        status.metrics |= {name: value for name, value in metrics.items() if name in _SHOWN}
        status.write(job.status_file)

    caller = Caller(Terminal(), on_metrics, on_claim=on_claim)
    try:
        with started_by(job.command):
            if job.resumes:
                resume_run(job.place, "latest", job.settings, caller)
            else:
                train_run(job.settings, job.place, caller)
    except Exception as error:
        status.error = without_secrets(" ".join(describe(error).split()))
        on_claim(False)
        raise
    return 0
