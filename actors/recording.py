"""The steps of running envs are written here as the episodes of a dataset."""

import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from playfield.actors.config import ENV_SETTINGS, EnvConfig
from playfield.actors.envs.interfaces import EnvSpec, Step
from playfield.replay.common.errors import InputError
from playfield.replay.common.stores import (
    PIECE_BYTES,
    LocalStore,
    Store,
    UriStore,
    check_place,
    copy,
    is_uri,
    scratch_folder,
    store_at,
)
from playfield.replay.common.text import storable
from playfield.replay.datasets.dataset import HEADER, DatasetFolder, Header, new_part_name
from playfield.replay.datasets.episode import Episode, EpisodeBuilder


class Recorder:
    """A recorder collects the episodes of a batch of envs, and writes them to a dataset."""

    def __init__(self, dataset: Store) -> None:
        self._dataset = dataset
        self._tapes: dict[int, EpisodeBuilder] = {}
        self._scores: np.ndarray = np.zeros(0)
        self._finished: list[Episode] = []
        self._longest = 0  # steps of a finished episode
        self._steps_left: int | None = None  # set once no new episode is recorded

    def note(self, actions: np.ndarray, step: Step) -> None:
        """Add the `step` that `actions` led to. An episode that was lost is dropped."""
        self._frame_bytes = step.frame.shape[1]
        self._scores = step.score
        for env, frame in enumerate(step.frame):
            if step.first[env]:
                self._tapes.pop(env, None)
                if self._steps_left is None:
                    self._tapes[env] = EpisodeBuilder(frame, knows_lives=True)
            elif tape := self._tapes.get(env):
                tape.add(int(actions[env]), float(step.reward[env]), frame, step.life_lost[env])
                if step.terminated[env] or step.truncated[env]:
                    del self._tapes[env]
                    episode = tape.finish(bool(step.terminated[env]), float(step.score[env]))
                    self._finished.append(episode)
                    self._longest = max(self._longest, len(tape.actions))

    def wants_another_step(self) -> bool:
        """At the end of a run, return whether its last episodes should be played on.

        They get twice the steps of the longest so far, since an episode may never end.
        """
        if self._steps_left is None:
            self._steps_left = 2 * self._longest
            self._tapes = {env: tape for env, tape in self._tapes.items() if tape.actions}
        self._steps_left -= 1
        return bool(self._tapes) and self._steps_left >= 0

    def keep_unfinished(self) -> None:
        """Write the episodes in play as they stand, marked so that nobody takes them for whole."""
        tapes = self._tapes
        self._tapes = {}
        self._finished += [
            replace(tape.finish(False, float(self._scores[env])), unfinished=True)
            for env, tape in tapes.items()
            if tape.actions
        ]
        self.flush()

    def flush(self) -> None:
        """Write the finished episodes, if there are any, as one part of the dataset."""
        if not self._finished:
            return
        from playfield.replay.datasets.parts import write_part  # only recording needs pyarrow

        part = io.BytesIO()  # it is smaller than the tapes that it is made from
        write_part(part, self._finished, self._frame_bytes)
        part.seek(0)
        self._dataset.write(new_part_name(), iter(partial(part.read, PIECE_BYTES), b""))
        self._finished = []


def header_of(config: EnvConfig, spec: EnvSpec, source: str) -> Header:
    """Return the header of a dataset of this env, in which `source` is the player."""
    return Header(
        source=source,
        env=storable(config.model_dump(include=set(ENV_SETTINGS))) | spec.settings,
        protocol=spec.protocol,
        obs=spec.obs,
        num_actions=spec.num_actions,
    )


def header_at(place: str) -> Header | None:
    """Return the header of the dataset at a path or a URI, if there is one."""
    store = store_at(place)
    if HEADER not in store.sizes():
        return None
    if not is_uri(place):
        return DatasetFolder(Path(place)).header
    folder = scratch_folder()
    copy(store, LocalStore(folder), [HEADER])
    return DatasetFolder(folder).header


def _identity(header: Header) -> object:
    """Return what must be equal for two stretches of a run to share a dataset."""
    views = [view.describe() for view in header.obs.views]
    return header.source, views, header.obs.stack, header.model_dump(mode="json")["protocol"]


@contextmanager
def recording(place: str, header: Header, resuming: bool = False) -> Iterator[None]:
    """Make the dataset that recorders add to, or find the one that a resumed run began."""
    store = store_at(place)
    if resuming and (old := header_at(place)):
        if _identity(old) != _identity(header):
            raise InputError(f"{place} now holds another dataset; choose another --record, or none")
        if old.recorded_by != header.recorded_by:
            adopted = old.model_copy(update={"recorded_by": header.recorded_by})
            store.write(HEADER, [adopted.model_dump_json(indent=1).encode()])
        yield
        return
    check_place(place, "choose another folder")
    if is_uri(place):
        store.write(HEADER, [header.model_dump_json(indent=1).encode()])
    else:
        DatasetFolder.create(Path(place), header)
    try:
        yield
    except BaseException:
        if list(store.sizes()) == [HEADER]:  # so that the same command can be tried again
            if isinstance(store, UriStore):
                store.delete(HEADER)
            else:
                Path(place, HEADER).unlink()
                shutil.rmtree(Path(place, "episodes"), ignore_errors=True)
        raise
