"""One Parquet file of a dataset: whole episodes, a row for each frame.

A row has a frame, the action taken there, and the reward and the ends that followed. An episode's
last row has only its frame. The footer lists the episodes, so that an index needs to read no rows.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from replay.episode import Episode
from replay.errors import InputError

# A row group is one zstd page. A larger one compresses better, but is all decoded to read any row.
_GROUP_BYTES, _LEAST_ROWS, _MOST_ROWS = 2 << 20, 16, 4096
_INDEX_KEY = "playfield.episodes"
_SCHEMA = pa.schema(
    {
        "episode": pa.int32(),
        "frame": pa.binary(),
        "action": pa.int32(),
        "reward": pa.float64(),
        "terminated": pa.bool_(),
        "truncated": pa.bool_(),
    }
)


@dataclass(frozen=True, slots=True)
class Entry:
    steps: int
    total_reward: float
    score: float
    terminated: bool
    first_group: int
    groups: int  # no row group has rows of two episodes
    name: str | None = None
    family: str | None = None
    unfinished: bool = False  # if so, `total_reward` and `score` are only those so far
    lives_lost: list[int] | None = None


_INDEX = TypeAdapter(list[Entry])


def write_part(file: BinaryIO, episodes: Iterable[Episode], frame_bytes: int) -> None:
    rows = min(max(_GROUP_BYTES // frame_bytes, _LEAST_ROWS), _MOST_ROWS)
    index: list[Entry] = []
    groups = 0
    with pq.ParquetWriter(
        file,
        _SCHEMA,
        compression="zstd",
        compression_level=3,
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
        data_page_size=2 * rows * (frame_bytes + 8),
    ) as writer:
        for number, episode in enumerate(episodes):
            first = groups
            for table in _tables(episode, number, rows):
                writer.write_table(table)
                groups += 1
            total = float(episode.rewards.sum())
            score = total if episode.score is None else episode.score
            summary = len(episode.actions), total, score, bool(episode.terminated)
            known = episode.name, episode.family, episode.unfinished, episode.lives_lost
            index.append(Entry(*summary, first, groups - first, *known))
        writer.add_key_value_metadata({_INDEX_KEY: _INDEX.dump_json(index, exclude_defaults=True)})


def _tables(episode: Episode, number: int, rows: int) -> Iterator[pa.Table]:
    steps = len(episode.actions)
    ends = np.arange(steps) == steps - 1
    columns = (
        episode.actions,
        episode.rewards,
        ends & episode.terminated,
        ends & (not episode.terminated),
    )
    frames = chain.from_iterable(episode.frames())
    for start in range(0, steps + 1, rows):
        count = min(rows, steps + 1 - start)
        own = [frame.tobytes() for frame in islice(frames, count)]
        cells = [[number] * count, own, *(each[start : start + count].tolist() for each in columns)]
        assert len(own) >= len(cells[2]), "fewer frames than steps"
        yield pa.table([each + [None] * (count - len(each)) for each in cells], schema=_SCHEMA)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise InputError(f"{path} is not a whole part of a dataset: {error}") from error


def read_index(path: Path) -> list[Entry]:
    with _reading(path):
        return _INDEX.validate_json((pq.read_metadata(path).metadata or {})[_INDEX_KEY.encode()])


def read_part(path: Path, entries: Sequence[Entry], frame_bytes: int) -> Iterator[Episode]:
    def frames(groups: range) -> Iterator[np.ndarray]:
        with _reading(path):
            for group in groups:
                column = file.read_row_group(group, ["frame"], use_threads=False)["frame"]
                if kept := column.drop_null().to_pylist():
                    yield np.frombuffer(b"".join(kept), np.uint8).reshape(len(kept), frame_bytes)

    with _reading(path):
        file = pq.ParquetFile(path, page_checksum_verification=True)  # open while its episodes live
        for entry in entries:
            groups = range(entry.first_group, entry.first_group + entry.groups)
            table = file.read_row_groups(groups, ["action", "reward"], use_threads=False)
            actions, rewards = (each.to_numpy() for each in table.slice(0, entry.steps).columns)
            known = entry.score, entry.name, entry.family, entry.unfinished, entry.lives_lost
            yield Episode(actions, rewards, entry.terminated, partial(frames, groups), *known)


class Part:
    """Reads any steps of a file, by the row groups that hold them."""

    def __init__(self, path: Path, frame_bytes: int, num_actions: int) -> None:
        self.path, self._frame_bytes, self._num_actions = path, frame_bytes, num_actions
        with _reading(path):
            self._file = pq.ParquetFile(path, page_checksum_verification=True)

    def _starts(self, entry: Entry) -> np.ndarray:
        """The number of the first step in each of the episode's groups."""
        groups = range(entry.first_group, entry.first_group + entry.groups - 1)
        return np.cumsum([0, *(self._file.metadata.row_group(each).num_rows for each in groups)])

    def groups_with(self, entry: Entry, start: int, stop: int) -> tuple[range, int]:
        """The groups that hold these steps, and the number of the first step in them."""
        starts = self._starts(entry)
        low, high = starts.searchsorted([max(start, 0), stop - 1], "right").tolist()
        return range(entry.first_group + low - 1, entry.first_group + high), int(starts[low - 1])

    def steps(self, groups: range) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The frames, actions and rewards in groups of one episode, without its last frame."""
        with _reading(self.path):
            columns = ["frame", "action", "reward"]
            table = self._file.read_row_groups(groups, columns, use_threads=False)
            table = table.slice(0, len(table) - table["action"].null_count).combine_chunks()
            actions, rewards = table["action"].to_numpy(), table["reward"].to_numpy()
            if not 0 <= actions.min() <= actions.max() < self._num_actions:
                raise ValueError(f"it has an action beyond the header's {self._num_actions}")
            _, offsets, data = table["frame"].chunk(0).buffers()
            size = np.frombuffer(offsets, np.int32)[len(table)]
            frames = np.frombuffer(data, np.uint8, size).reshape(len(table), self._frame_bytes)
        return frames, actions, rewards

    def group_rewards(self, entry: Entry) -> np.ndarray:
        """The sum in each of the episode's groups."""
        groups = range(entry.first_group, entry.first_group + entry.groups)
        with _reading(self.path):
            rewards = self._file.read_row_groups(groups, ["reward"], use_threads=False)["reward"]
            return np.add.reduceat(rewards.fill_null(0).to_numpy(), self._starts(entry))
