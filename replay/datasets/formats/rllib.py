"""Transitions in Parquet, with the columns that RLlib's offline algorithms read by default."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from playfield.replay.datasets.episode import Episode, regroup
from playfield.replay.spec import ObsSpec, View

_GROUP_BYTES = 16 << 20
_GROUPS_PER_FILE = 16  # Ray Data shares out its work by the file


def shape_of(obs: ObsSpec, view: View) -> tuple[int, ...]:
    """Return an observation's shape: a stack of images as channels last, or vectors end to end."""
    channels, *sides = view.shape
    return (*sides, obs.stack * channels)


def write(path: Path, obs: ObsSpec, view: View, episodes: Iterable[Episode]) -> None:
    """Write one view of the episodes into the folder `path`, with a row for each transition."""
    row_bytes = 8 * int(np.prod(shape_of(obs, view)))  # two observations of float32
    rows = max(1, _GROUP_BYTES // row_bytes)
    tables = chain.from_iterable(
        _tables(obs, view, number, episode, rows) for number, episode in enumerate(episodes)
    )
    groups = _groups(tables, rows)
    for number, first in enumerate(groups):
        file_path = path / f"{number:06}.parquet"
        with pq.ParquetWriter(file_path, first.schema, compression="zstd") as file:
            for table in chain([first], islice(groups, _GROUPS_PER_FILE - 1)):
                file.write_table(table)


def _groups(tables: Iterator[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Join short tables until each has at least `rows`, but for the last."""
    for first in tables:
        group = [first]
        length = len(first)
        while length < rows and (table := next(tables, None)) is not None:
            group.append(table)
            length += len(table)
        yield pa.concat_tables(group)


def _tables(
    obs: ObsSpec, view: View, number: int, episode: Episode, rows: int
) -> Iterator[pa.Table]:
    """Yield one episode's transitions, in tables of up to `rows`."""
    steps = len(episode.actions)
    start = 0
    history = None  # the stack that step `start` sees
    for piece in regroup(episode.all_frames(), rows):
        frames = obs.unpack(piece)[view.name].astype(np.float32)
        if view.is_bytes:
            frames /= 255
        if history is None:  # as in play, an episode starts with its first frame repeated
            history = frames[:1].repeat(obs.stack, 0)
            frames = frames[1:]
        window = np.concatenate([history, frames])
        history = window[-obs.stack :]
        end = start + len(frames)
        if start == end:
            continue
        stacks = np.concatenate([window[i : i + len(frames) + 1] for i in range(obs.stack)], 1)
        stacks = np.moveaxis(stacks, 1, -1).copy()  # Arrow reads the type off the strides
        ends = np.arange(start, end) == steps - 1
        yield pa.table(
            {
                "eps_id": [str(number)] * len(ends),
                "t": np.arange(start, end),
                "obs": pa.FixedShapeTensorArray.from_numpy_ndarray(stacks[:-1]),
                "actions": episode.actions[start:end].astype(np.int64),
                "rewards": episode.rewards[start:end].astype(np.float32),
                "new_obs": pa.FixedShapeTensorArray.from_numpy_ndarray(stacks[1:]),
                "terminateds": ends & episode.terminated,
                "truncateds": ends & (not episode.terminated),
            }
        )
        start = end
