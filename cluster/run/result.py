"""The Python API returns a run as this object."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.provenance import read_provenance
from playfield.replay.common.stores import is_uri
from playfield.replay.common.text import without_secrets


class Run:
    """This reads a run's folder or URI. `Run("runs/pong")` opens an earlier one.

    A folder is read anew each time, and a URI once. Nothing here imports the run's plug-ins.
    """

    def __init__(self, place: str | os.PathLike[str]) -> None:
        place = os.fspath(place)
        self.place = place if is_uri(place) else os.path.abspath(os.path.expanduser(place))
        if not is_uri(place):
            self._folder.check_is_run()

    def __repr__(self) -> str:
        return f"Run({without_secrets(self.place)!r})"

    @property
    def path(self) -> Path:
        """Return the folder, or a temporary copy of what is at the URI, without the replay."""
        return self._folder.path

    @property
    def config(self) -> dict[str, Any]:
        """Return every setting, as it was in force."""
        return dict(yaml.safe_load(self._folder.config_file.read_bytes()))

    @property
    def summary(self) -> dict[str, Any]:
        """Return the contents of `summary.json`, such as `score`. It is empty until the run
        ends."""
        return self._folder.summary()

    @property
    def metrics(self) -> list[dict[str, float]]:
        """Return the lines of `metrics.jsonl`, oldest first, as `pandas.DataFrame` takes them."""
        return list(self._folder.metrics())

    @property
    def scores(self) -> list[dict[str, float]]:
        """Return the lines of `scores.jsonl`, one for each training episode, oldest first."""
        return list(self._folder.scores())

    @property
    def provenance(self) -> list[dict[str, Any]]:
        """Return the command and the code of the run's start, and of each resume."""
        return [stretch.model_dump() for stretch in read_provenance(self._folder)]

    @property
    def checkpoints(self) -> list[str]:
        """Return the names of the checkpoints, oldest first."""
        return self._folder.checkpoint_names()

    @cached_property
    def _folder(self) -> RunFolder:
        return RunFolder.to_read(self.place)
