"""From the steps of running envs to the episodes of a dataset."""

import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from actors.config import EnvConfig
from actors.interfaces import EnvSpec, Step
from replay.dataset import HEADER, Dataset, Header, new_part_name
from replay.episode import Episode, Tape
from replay.errors import InputError
from replay.stores import (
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


class Recorder:
    def __init__(self, dataset: Store) -> None:
        self._dataset = dataset
        self._tapes: dict[int, Tape] = {}
        self._finished: list[Episode] = []

    def note(self, actions: np.ndarray, step: Step) -> None:
        """`step` is where `actions` led. An episode that was lost is recorded over."""
        self._frame_bytes = step.frame.shape[1]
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
            from replay.parts import write_part  # only recording needs pyarrow

            # Smaller than the tapes that it is made from.
            write_part(part := io.BytesIO(), self._finished, self._frame_bytes)
            part.seek(0)
            self._dataset.write(new_part_name(), iter(partial(part.read, PIECE_BYTES), b""))
            self._finished = []


def header_of(config: EnvConfig, spec: EnvSpec, source: str) -> Header:
    return Header(
        source=source,
        env=config.model_dump(include=set(EnvConfig.model_fields)) | spec.settings,
        protocol=spec.protocol,
        obs=spec.obs,
        num_actions=spec.num_actions,
    )


@contextmanager
def recording(place: str, header: Header, resuming: bool = False) -> Iterator[None]:
    """Make the dataset that recorders add to, or find the one that a resumed run began."""
    store = store_at(place)
    if resuming and HEADER in store.sizes():
        copy(store, LocalStore(folder := scratch_folder()), [HEADER])
        old, new = (
            (h.source, h.protocol.get("env"), h.obs) for h in (Dataset(folder).header, header)
        )
        if old != new:
            raise InputError(f"{place} now holds another dataset; choose another --record, or none")
        yield
        return
    check_place(place, "choose another folder")
    if is_uri(place):
        store.write(HEADER, [header.model_dump_json(indent=1).encode()])
    else:
        Dataset.create(Path(place), header)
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
