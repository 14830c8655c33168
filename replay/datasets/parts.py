"""One Parquet file of a dataset: whole episodes, a row for each frame.

A row has a frame, the action taken there, and the reward and the ends that followed. An episode's
last row has only its frame. The footer lists the episodes, so that an index needs to read no rows.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ConfigDict, TypeAdapter, ValidationError

from playfield.replay.common.errors import InputError
from playfield.replay.common.text import first_problem, printable
from playfield.replay.datasets import checksum
from playfield.replay.datasets.episode import Episode

# A row group is one zstd page. A larger one compresses better, but is all decoded to read any row.
_GROUP_BYTES = 2 << 20
_LEAST_ROWS = 16
_MOST_ROWS = 4096
_INDEX_KEY = "playfield.episodes"
_CONTENTS_KEY = "playfield.contents"
SCHEMA = pa.schema(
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
    """An entry is what a part's footer says about one episode."""

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)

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


@dataclass
class Contents:
    """The contents are what a dataset's header has to agree with in a part."""

    frame_sizes: set[int] = field(default_factory=set)
    highest_action: int = 0
    last_frames: bool = True

    def note(self, actions: np.ndarray, has_last_frame: bool) -> None:
        """Take one more episode into account."""
        self.highest_action = int(actions.max(initial=self.highest_action))
        self.last_frames &= has_last_frame


class Footer(NamedTuple):
    """A footer is the end of a part, both as stored and as parsed."""

    stored: bytes
    entries: list[Entry]
    contents: Contents | None  # release 0.1.0 stored neither this nor checksums


_INDEX = TypeAdapter(list[Entry])
_CONTENTS = TypeAdapter(Contents)


def write_part(file: BinaryIO, episodes: Iterable[Episode], frame_bytes: int) -> None:
    """Write the episodes as one Parquet file, with their entries and checksums in its footer."""
    rows = min(max(_GROUP_BYTES // frame_bytes, _LEAST_ROWS), _MOST_ROWS)
    index: list[Entry] = []
    groups = 0
    contents = Contents(frame_sizes={frame_bytes})
    sealer = checksum.Sealer(file)
    with pq.ParquetWriter(
        sealer,
        SCHEMA,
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
            contents.note(episode.actions, has_last_frame=not table["frame"].null_count)
            index.append(_entry(episode, range(first, groups)))
        writer.add_key_value_metadata(
            {
                _INDEX_KEY: _INDEX.dump_json(index, exclude_defaults=True),
                _CONTENTS_KEY: _CONTENTS.dump_json(contents),
                checksum.KEY: checksum.BLANK,
            }
        )
        sealer.hold()
    sealer.seal()


def _entry(episode: Episode, groups: range) -> Entry:
    total_reward = float(episode.rewards.sum())
    return Entry(
        steps=len(episode.actions),
        total_reward=total_reward,
        score=total_reward if episode.score is None else episode.score,
        terminated=bool(episode.terminated),
        first_group=groups.start,
        groups=len(groups),
        name=episode.name,
        family=episode.family,
        unfinished=episode.unfinished,
        lives_lost=episode.lives_lost,
    )


def _tables(episode: Episode, number: int, rows: int) -> Iterator[pa.Table]:
    """Yield the episode's T + 1 rows as row groups of `rows`, but for the last."""
    steps = len(episode.actions)
    is_last = np.arange(steps) == steps - 1
    step_columns = {
        "action": episode.actions,
        "reward": episode.rewards,
        "terminated": is_last & episode.terminated,
        "truncated": is_last & (not episode.terminated),
    }
    frames = chain.from_iterable(episode.frames())
    for start in range(0, steps + 1, rows):
        count = min(rows, steps + 1 - start)
        cells: dict[str, list[Any]] = {
            "episode": [number] * count,
            "frame": [frame.tobytes() for frame in islice(frames, count)],
        }
        for name, column in step_columns.items():
            cells[name] = column[start : start + count].tolist()
        assert len(cells["frame"]) >= len(cells["action"]), "fewer frames than steps"
        for values in cells.values():
            values += [None] * (count - len(values))  # the last row has at most a frame
        yield pa.table(cells, schema=SCHEMA)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the part in any error that reading it raises."""
    try:
        yield
    except ValidationError as error:
        raise InputError(f"{path} has a damaged footer: {first_problem(error)}") from error
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        reason = printable(str(error).strip())  # it may quote the damaged bytes
        raise InputError(f"{path} is not a whole part of a dataset: {reason}") from error


def read_footer(path: Path) -> Footer:
    """Return a part's footer, or raise an InputError if it is damaged."""
    with reading(path):
        stored = checksum.read_footer(path)
        metadata = pq.read_metadata(pa.BufferReader(stored))
        values = metadata.metadata or {}
        entries = _INDEX.validate_json(values[_INDEX_KEY.encode()])
        if checksum.is_sealed(stored):
            return Footer(stored, entries, _CONTENTS.validate_json(values[_CONTENTS_KEY.encode()]))
        # Damage to the checksum's own key must not make a part pass for an older one.
        if _CONTENTS_KEY.encode() in stored:
            raise ValueError("its footer has lost its checksum")
        _check_groups(entries, metadata)
        return Footer(stored, entries, None)


def _check_groups(entries: Sequence[Entry], metadata: pq.FileMetaData) -> None:
    """Raise ValueError unless the episodes lie end to end and fill the row groups."""
    rows = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    end = 0
    for number, entry in enumerate(entries):
        start = end
        end += entry.groups
        if entry.first_group != start or sum(rows[start:end]) != entry.steps + 1:
            raise ValueError(f"its footer does not match the rows of episode {number}")
    if end != len(rows) or sum(rows) != metadata.num_rows:
        raise ValueError("its rows are not as many as its footer says")


def _groups_of(entry: Entry) -> range:
    return range(entry.first_group, entry.first_group + entry.groups)


def _open(path: Path) -> pq.ParquetFile:
    status = path.stat()
    metadata = _metadata(path.absolute(), status.st_size, status.st_mtime_ns)
    return pq.ParquetFile(path, metadata=metadata, page_checksum_verification=True)


@lru_cache(maxsize=16)
def _metadata(path: Path, size: int, modified: int) -> pq.FileMetaData:
    """Parse a footer once, since that takes longer than reading a short episode does.

    `size` and `modified` only keep a changed file from matching the cache.
    """
    return pq.read_metadata(path)


def read_part(path: Path, entries: Sequence[Entry], frame_bytes: int) -> Iterator[Episode]:
    """Yield the episodes of these entries. Their frames are read when they are asked for."""

    def frames(groups: range) -> Iterator[np.ndarray]:
        with reading(path):
            for group in groups:
                column = file.read_row_group(group, ["frame"], use_threads=False)["frame"]
                if kept := column.drop_null().to_pylist():
                    yield np.frombuffer(b"".join(kept), np.uint8).reshape(len(kept), frame_bytes)

    with reading(path):
        file = _open(path)  # and open for as long as its episodes live
        for entry in entries:
            groups = _groups_of(entry)
            table = file.read_row_groups(groups, ["action", "reward"], use_threads=False)
            actions, rewards = (each.to_numpy() for each in table.slice(0, entry.steps).columns)
            yield Episode(
                actions=actions,
                rewards=rewards,
                terminated=entry.terminated,
                frames=partial(frames, groups),
                score=entry.score,
                name=entry.name,
                family=entry.family,
                unfinished=entry.unfinished,
                lives_lost=entry.lives_lost,
            )


class Part:
    """A part reads any steps of its file, by the row groups that hold them."""

    def __init__(self, path: Path, frame_bytes: int, num_actions: int) -> None:
        self.path = path
        self._frame_bytes = frame_bytes
        self._num_actions = num_actions
        with reading(path):
            self._file = _open(path)

    def _starts(self, entry: Entry) -> np.ndarray:
        """Return the number of the first step in each of the episode's groups."""
        metadata = self._file.metadata
        rows = [metadata.row_group(group).num_rows for group in _groups_of(entry)[:-1]]
        return np.cumsum([0, *rows])

    def groups_with(self, entry: Entry, start: int, stop: int) -> tuple[range, int]:
        """Return the groups that hold these steps, and the number of the first step in them."""
        starts = self._starts(entry)
        low, high = starts.searchsorted([max(start, 0), stop - 1], "right").tolist()
        groups = range(entry.first_group + low - 1, entry.first_group + high)
        return groups, int(starts[low - 1])

    def steps(self, groups: range) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the frames, actions and rewards in groups of one episode, but no last frame."""
        with reading(self.path):
            columns = ["frame", "action", "reward"]
            table = self._file.read_row_groups(groups, columns, use_threads=False)
            table = table.slice(0, len(table) - table["action"].null_count).combine_chunks()
            actions = table["action"].to_numpy()
            rewards = table["reward"].to_numpy()
            if not 0 <= actions.min() <= actions.max() < self._num_actions:
                raise ValueError(f"it has an action beyond the header's {self._num_actions}")
            _, offsets, data = table["frame"].chunk(0).buffers()
            size = np.frombuffer(offsets, np.int32)[len(table)]
            frames = np.frombuffer(data, np.uint8, size).reshape(len(table), self._frame_bytes)
        return frames, actions, rewards

    def rewards(self, groups: range) -> np.ndarray:
        """Return the reward in each row of these groups, with 0 in an episode's last row."""
        with reading(self.path):
            table = self._file.read_row_groups(groups, ["reward"], use_threads=False)
            return np.asarray(table["reward"].fill_null(0).to_numpy())

    def group_rewards(self, entry: Entry) -> np.ndarray:
        """Return the sum of the rewards in each of the episode's groups."""
        with reading(self.path):
            return np.add.reduceat(self.rewards(_groups_of(entry)), self._starts(entry))
