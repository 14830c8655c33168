"""A checkpoint is a folder that is whole or absent, and opening one runs no code from it."""

import codecs
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, ValidationError

from playfield.replay.common.errors import InputError, MisfitError
from playfield.replay.common.files import rename, write_atomically

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
Arrays = dict[str, np.ndarray]
Tally = Annotated[int, Field(ge=0, lt=2**63)]
Share = Annotated[float, Field(ge=0, le=1)]
FileName = Annotated[str, Field(pattern=r"^(weights|learner|replay-\d+-\d+)$")]


class Counters(BaseModel):
    """The counters say how far a run has come."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    env_steps: Tally = 0
    updates: Tally = 0
    episodes: Tally = 0
    seconds: NonNegativeFloat = 0
    weights_version: Tally = 0
    actor_restarts: Tally = 0
    shard_restarts: Tally = 0
    learner_restarts: Tally = 0
    lost_episodes: Tally = 0
    lost_seconds: float = 0  # beyond `seconds`: training that was done over, and the restarts
    refill_steps: Tally = 0  # that warmed up a lost replay again, and paid for no update
    phase: Tally = 0  # counted over all rounds, if the algorithm has any
    phase_start: Tally = 0  # the counter that measures the phase's length, when it began
    incarnation: Tally = 0  # the next unused one
    recent_scores: list[float] = []
    schedule_start: Share = 0  # how far the schedules were when the budget last changed
    budget_start: Share = 0  # how much of the new budget had been used by then


class _Versioned(BaseModel):
    format_version: int = Field(ge=1)


class Manifest(_Versioned):
    """The manifest describes a checkpoint, and lists its files."""

    config: dict[str, Any]
    counters: Counters
    files: dict[FileName, int]  # the CRC-32 of each NAME.safetensors


class Checkpoint:
    """A checkpoint holds a run's settings, its counters and its files of arrays. Opening one reads
    only the manifest."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = self._read_bytes(MANIFEST).removeprefix(codecs.BOM_UTF8)
        try:
            version = _Versioned.model_validate_json(text).format_version
            if version > FORMAT_VERSION:
                raise InputError(f"{path} has format {version}; it needs a newer Playfield")
            self.manifest = Manifest.model_validate_json(text)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise self.broken(MANIFEST, f"{where} {problem['msg']}".strip()) from error
        for name in ("env_steps", "updates", "seconds"):
            if name not in self.manifest.counters.model_fields_set:
                raise self.broken(MANIFEST, f"counters.{name} is missing")

    @property
    def has_replay(self) -> bool:
        """Tell whether the replay's steps were saved too."""
        return any(name.startswith("replay-") for name in self.manifest.files)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Name this checkpoint in the error, if what it holds does not fit its own settings."""
        try:
            yield
        except MisfitError as error:
            raise self.broken(MANIFEST, str(error)) from error

    @classmethod
    def write(
        cls,
        path: Path,
        config: dict[str, Any],
        counters: Counters,
        files: Iterable[tuple[str, Arrays]],
    ) -> "Checkpoint":
        """Write a checkpoint and open it. `files` is consumed one at a time, and the folder gets
        its name once all is on disk."""
        partial = path.with_name(f".{path.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            checksums = {}
            for name, arrays in files:
                data = safetensors.numpy.save(arrays)
                checksums[name] = zlib.crc32(data)
                write_atomically(partial / f"{name}.safetensors", data)
            manifest = Manifest(
                format_version=FORMAT_VERSION, config=config, counters=counters, files=checksums
            )
            write_atomically(partial / MANIFEST, manifest.model_dump_json(indent=1).encode())
            rename(partial, path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return cls(path)

    def read(self, name: str) -> Arrays:
        """Return the arrays of one file, such as `weights`, once its checksum has been checked."""
        return safetensors.numpy.load(self._read_checked(name))

    def verify(self) -> None:
        """Raise an InputError if any file is missing, damaged or not in the manifest."""
        found = [path.stem for path in self.path.glob("[!.]*.safetensors")]
        for name in dict.fromkeys([*self.manifest.files, *found]):
            self._read_checked(name)

    def _read_checked(self, name: str) -> bytes:
        file = f"{name}.safetensors"
        data = self._read_bytes(file)
        if zlib.crc32(data) != self.manifest.files.get(name):
            raise self.broken(file, f"it does not match its checksum in {MANIFEST}")
        return data

    def _read_bytes(self, file: str) -> bytes:
        try:
            return (self.path / file).read_bytes()
        except OSError as error:
            raise self.broken(file, str(error.strerror)) from error

    def broken(self, file: str, reason: str) -> InputError:
        """Return the error that reports a fault in one of this checkpoint's files."""
        return InputError(
            f"broken checkpoint: {self.path / file}: {reason}; --checkpoint NAME takes another"
        )
