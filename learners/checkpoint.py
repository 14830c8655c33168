"""Checkpoint files. A checkpoint is whole or absent, and opening one runs no code from it."""

import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ValidationError

from replay.errors import InputError
from replay.files import rename, write_atomically

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
Arrays = dict[str, np.ndarray]


class Counters(BaseModel):
    """The position of a run."""

    env_steps: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0
    weights_version: int = 0
    actor_restarts: int = 0
    shard_restarts: int = 0
    learner_restarts: int = 0
    lost_episodes: int = 0
    lost_seconds: float = 0  # beyond `seconds`: training that was done over, and the restarts
    refill_steps: int = 0  # that warmed up a lost replay again, and paid for no update
    phase: int = 0  # counted over all rounds, if the algorithm has any
    phase_start: int = 0  # its counter, when it began
    incarnation: int = 0  # the next unused one
    recent_scores: list[float] = []


class _Versioned(BaseModel):
    format_version: int


class Manifest(_Versioned):
    config: dict[str, Any]
    counters: Counters
    files: dict[str, int]  # the CRC-32 of each NAME.safetensors


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = self._read_bytes(MANIFEST)
        try:
            version = _Versioned.model_validate_json(text).format_version
            if version > FORMAT_VERSION:
                raise InputError(f"{path} has format {version}; it needs a newer Playfield")
            self.manifest = Manifest.model_validate_json(text)
        except ValidationError as error:
            raise self._broken(MANIFEST, error.errors()[0]["msg"]) from error

    @classmethod
    def write(
        cls,
        path: Path,
        config: dict[str, Any],
        counters: Counters,
        files: Iterable[tuple[str, Arrays]],
    ) -> "Checkpoint":
        """`files` is consumed one at a time. The folder gets its name once all is on disk."""
        partial = path.with_name(f".{path.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            sums = {}
            for name, arrays in files:
                data = safetensors.numpy.save(arrays)
                sums[name] = zlib.crc32(data)
                write_atomically(partial / f"{name}.safetensors", data)
            manifest = Manifest(
                format_version=FORMAT_VERSION, config=config, counters=counters, files=sums
            )
            write_atomically(partial / MANIFEST, manifest.model_dump_json(indent=1).encode())
            rename(partial, path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return cls(path)

    def read(self, name: str) -> Arrays:
        return safetensors.numpy.load(self._read_checked(name))

    def verify(self) -> None:
        for name in self.manifest.files:
            self._read_checked(name)

    def _read_checked(self, name: str) -> bytes:
        file = f"{name}.safetensors"
        data = self._read_bytes(file)
        if zlib.crc32(data) != self.manifest.files.get(name):
            raise self._broken(file, "its checksum does not match")
        return data

    def _read_bytes(self, file: str) -> bytes:
        try:
            return (self.path / file).read_bytes()
        except OSError as error:
            raise self._broken(file, str(error.strerror)) from error

    def _broken(self, file: str, reason: str) -> InputError:
        return InputError(
            f"broken checkpoint: {self.path / file}: {reason}; --checkpoint NAME takes another"
        )
