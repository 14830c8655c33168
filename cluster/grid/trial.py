"""Each run of a grid is a process of its own, which reports through a small status file."""

import json
import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playfield.cluster.caller import Caller
from playfield.cluster.tasks.train import resume_run, train_run
from playfield.cluster.terminal import Terminal
from playfield.replay.common import plugins
from playfield.replay.common.errors import describe
from playfield.replay.common.files import write_atomically
from playfield.replay.common.text import without_secrets


@dataclass(frozen=True)
class TrialStatus:
    """This is what a run of the grid has last said about itself."""

    has_workers: bool = False
    error: str | None = None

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


def run_trial() -> int:
    """Train or resume the run that arrives on the standard input."""
    job: TrialJob = pickle.load(sys.stdin.buffer)
    caller = Caller(Terminal(), on_claim=lambda held: TrialStatus(held).write(job.status_file))
    try:
        if job.resumes:
            resume_run(job.place, "latest", job.settings, caller)
        else:
            train_run(job.settings, job.place, caller)
    except Exception as error:
        reason = without_secrets(" ".join(describe(error).split()))
        TrialStatus(error=reason).write(job.status_file)
        raise
    return 0
