"""Transitions in Parquet, with the columns that RLlib's offline algorithms read by default."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from playfield.replay.common.prefetch import prefetch
from playfield.replay.datasets.episode import Episode, regroup
from playfield.replay.spec import ObsSpec, View

_GROUP_BYTES = 16 << 20
_GROUPS_PER_FILE = 16  # Ray Data shares out its work by the file


def shape_of(obs: ObsSpec, view: View) -> tuple[int, ...]:
    """Return an observation's shape: a stack of images as channels last, or vectors end to end."""
    channels, *sides = view.shape
    return (*sides, obs.stack * channels)


class _Piece(NamedTuple):
    """A piece is T consecutive transitions of one episode, whose frames are not yet stacked."""

    number: int  # of the episode
    episode: Episode
    steps: np.ndarray  # (T,)
    frames: np.ndarray  # (stack + T, *view.shape)


def write(
    path: Path, obs: ObsSpec, view: View, episodes: Iterable[Episode], threads: int = 1
) -> None:
    """Write one view of the episodes into the folder `path`, with a row for each transition. Each
    of the `threads` writes one file at a time."""
    row_bytes = 8 * int(np.prod(shape_of(obs, view)))  # two observations of float32
    rows = max(1, _GROUP_BYTES // row_bytes)
    pieces = chain.from_iterable(
        _pieces(obs, view, number, episode, rows) for number, episode in enumerate(episodes)
    )
    groups = _groups(pieces, rows)
    files = enumerate(iter(lambda: list(islice(groups, _GROUPS_PER_FILE)), []))

    def write_file(job: tuple[int, list[list[_Piece]]]) -> None:
        number, own = job
        tables = (pa.concat_tables([_table(obs, view, each) for each in group]) for group in own)
        first = next(tables)
        # A dictionary and statistics of the pixels would take most of the time.
        others = [name for name in first.column_names if name not in ("obs", "new_obs")]
        with pq.ParquetWriter(
            path / f"{number:06}.parquet",
            first.schema,
            compression="zstd",
            use_dictionary=others,
            write_statistics=others,
        ) as file:
            for table in chain([first], tables):
                file.write_table(table)

    for _ in prefetch(files, write_file, threads, threads):
        pass


def _groups(pieces: Iterator[_Piece], rows: int) -> Iterator[list[_Piece]]:
    """Join short pieces until each group has at least `rows`, but for the last."""
    for first in pieces:
        group = [first]
        length = len(first.steps)
        while length < rows and (piece := next(pieces, None)) is not None:
            group.append(piece)
            length += len(piece.steps)
        yield group


def _pieces(obs: ObsSpec, view: View, number: int, episode: Episode, rows: int) -> Iterator[_Piece]:
    """Yield one episode's transitions, in pieces of up to `rows`."""
    start = 0
    history = None  # the stack that step `start` sees
    for packed in regroup(episode.all_frames(), rows):
        frames = obs.unpack(packed)[view.name]
        if history is None:  # as in play, an episode starts with its first frame repeated
            history = frames[:1].repeat(obs.stack, 0)
            frames = frames[1:]
        window = np.concatenate([history, frames])
        history = window[-obs.stack :]
        if len(frames):
            yield _Piece(number, episode, start + np.arange(len(frames)), window)
        start += len(frames)


def _table(obs: ObsSpec, view: View, piece: _Piece) -> pa.Table:
    number, episode, steps, frames = piece
    planes = frames.astype(np.float32)
    if view.is_bytes:
        planes /= 255
    stacks = np.empty((len(steps) + 1, *shape_of(obs, view)), np.float32)
    channels = view.shape[0]
    for age in range(obs.stack):
        own = slice(age * channels, (age + 1) * channels)
        stacks[..., own] = np.moveaxis(planes[age : age + len(stacks)], 1, -1)
    ends = steps == len(episode.actions) - 1
    return pa.table(
        {
            "eps_id": [str(number)] * len(steps),
            "t": steps,
            "obs": pa.FixedShapeTensorArray.from_numpy_ndarray(stacks[:-1]),
            "actions": episode.actions[steps].astype(np.int64),
            "rewards": episode.rewards[steps].astype(np.float32),
            "new_obs": pa.FixedShapeTensorArray.from_numpy_ndarray(stacks[1:]),
            "terminateds": ends & episode.terminated,
            "truncateds": ends & (not episode.terminated),
        }
    )
