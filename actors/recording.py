"""From the steps of running envs to the episodes of a dataset."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from actors.config import EnvConfig
from actors.interfaces import EnvSpec, Step
from replay.dataset import HEADER, Dataset, Header
from replay.episode import Episode, Tape
from replay.errors import InputError
from replay.files import check_unused


class Recorder:
    def __init__(self, folder: str) -> None:
        if not Path(folder, HEADER).exists():
            raise InputError(f"an actor's machine has no {folder}; record to a shared folder")
        self._dataset = Dataset(Path(folder))
        self._tapes: dict[int, Tape] = {}
        self._finished: list[Episode] = []

    def note(self, actions: np.ndarray, step: Step) -> None:
        """`step` is where `actions` led. An episode that was lost is recorded over."""
        for env, frame in enumerate(step.frame):
            if step.first[env]:
                self._tapes[env] = Tape(frame)
                continue
            self._tapes[env].add(int(actions[env]), float(step.reward[env]), frame)
            if step.terminated[env] or step.truncated[env]:
                ending = bool(step.terminated[env]), float(step.score[env])
                self._finished.append(self._tapes.pop(env).finish(*ending))

    def flush(self) -> None:
        if self._finished:
            self._dataset.add(self._finished)
            self._finished = []


def header_of(config: EnvConfig, spec: EnvSpec, source: str) -> Header:
    return Header(
        source=source,
        env=config.model_dump(include=set(EnvConfig.model_fields)),
        protocol=spec.protocol,
        obs=spec.obs,
        num_actions=spec.num_actions,
    )


@contextmanager
def recording(folder: str, header: Header, resuming: bool = False) -> Iterator[Dataset]:
    """The dataset that recorders add to: a new one, or the one that a resumed run began."""
    path = Path(folder)
    if resuming and (path / HEADER).exists():
        dataset = Dataset(path)
        old = dataset.header
        if (old.source, old.protocol.get("env"), old.obs) != (
            header.source,
            header.protocol["env"],
            header.obs,
        ):
            raise InputError(f"{path} now holds another dataset; choose another --record, or none")
        yield dataset
        return
    check_unused(path)
    dataset = Dataset.create(path, header)
    try:
        yield dataset
    except BaseException:
        if not dataset.parts():  # so that the same command can be tried again
            (path / HEADER).unlink(missing_ok=True)
            shutil.rmtree(path / "episodes", ignore_errors=True)
        raise
