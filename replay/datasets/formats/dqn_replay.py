"""DQN Replay (Agarwal et al. 2020): checkpoints of Dopamine's replay buffer, read as streams."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from playfield.replay.common.errors import InputError
from playfield.replay.datasets.episode import Episode

SIDE = 84
MAX_EPISODE_STEPS = 27_000  # Dopamine's cap, at which it stores a terminal too
MAX_ROWS = 10_000_000
_PADDING = 3  # all-zero rows before each episode
_PIECE_ROWS = 256
_NAME = re.compile(r"\$store\$_observation_ckpt\.(\d+)\.gz")


def find_files(source: Path) -> list[Path]:
    """Return the observation files in or under `source`, by folder and number."""
    if source.is_file():
        paths = [source]
    else:  # unlike `rglob`, this follows links to folders
        paths = [path for depth in range(4) for path in source.glob("*/" * depth + "*.gz")]
    found = []
    for path in paths:
        if match := _NAME.fullmatch(path.name):
            found.append((path.parent, int(match[1]), path))
    if not found:
        raise InputError(f"{source} has no $store$_observation_ckpt.N.gz")
    return [path for *_, path in sorted(found)]


def game_of(file: Path) -> str | None:
    """Return the game of <Game>/<run>/replay_logs/FILE, or None for another layout."""
    folders = file.absolute().parent.parts
    return folders[-3] if len(folders) > 3 and folders[-1].lower() == "replay_logs" else None


class Stream:
    """A stream reads a gzipped .npy file from start to end."""

    def __init__(self, path: Path, kinds: str, row_shape: tuple[int, ...] | None) -> None:
        """Open a file whose dtype is of one of NumPy's `kinds`. No `row_shape` means a scalar."""
        self.path = path
        with self._reading():
            self._file = gzip.open(path)  # noqa: SIM115
            major, _ = np.lib.format.read_magic(self._file)
            read_header = getattr(np.lib.format, f"read_array_header_{min(major, 2)}_0")
            shape, fortran, self._dtype = read_header(self._file)
        self.rows: int = shape[0] if shape else 1
        self._row_shape = row_shape or ()
        self._position = 0
        expected = () if row_shape is None else (self.rows, *row_shape)
        has_wide_pixels = bool(row_shape) and self._dtype.itemsize != 1
        if shape != expected or fortran or self._dtype.kind not in kinds or has_wide_pixels:
            raise InputError(f"{path} holds {self._dtype} {shape}, which is not DQN Replay's")
        if not 0 < self.rows <= MAX_ROWS:
            raise InputError(f"{path} has {self.rows:,} rows; it should have 1 to {MAX_ROWS:,}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise InputError(f"cannot read {self.path}: {error}") from error

    def read(self, count: int) -> np.ndarray:
        """Return the next `count` rows, each flattened."""
        size = count * self._dtype.itemsize * int(np.prod(self._row_shape))
        with self._reading():
            data = self._file.read(size)
            if len(data) < size:
                raise EOFError(f"it ends before its {self.rows:,} rows do")
        self._position += count
        return np.frombuffer(data, self._dtype).reshape(count, -1)

    def skip_to(self, row: int) -> None:
        """Read and drop all rows before this one."""
        while self._position < row:
            self.read(min(_PIECE_ROWS, row - self._position))

    def pieces(self, start: int, end: int) -> Iterator[np.ndarray]:
        """Yield rows `start` to `end` in pieces. They may not lie before those already read."""
        self.skip_to(start)
        while self._position < end:
            yield self.read(min(_PIECE_ROWS, end - self._position))

    def close(self) -> None:
        """Read to the end, where gzip has its checksum."""
        with self._reading(), self._file:
            while self._file.read(1 << 22):
                pass


class Buffer:
    """A buffer is one checkpoint. Its small files are checked at once, and its frames when read."""

    def __init__(self, observations: Path, num_actions: int) -> None:
        self._path = observations
        self.capacity = self._frames().rows
        self._actions = self._column("$store$_action", "iu")
        self._rewards = self._column("$store$_reward", "f")
        self._terminals = self._column("$store$_terminal", "iub")
        added = int(self._column("add_count", "iu", scalar=True)[0])
        # Later rows are left from the lap before, or were never written.
        self.rows = (added - 1) % self.capacity + 1 if added > 0 else 0
        actions = self._actions[: self.rows]
        if self.rows and not 0 <= actions.min() <= actions.max() < num_actions:
            raise InputError(
                f"{self._sibling('$store$_action')} has actions from {actions.min()} to "
                f"{actions.max()}, but the env has {num_actions}; name its game with --env"
            )
        if not np.isfinite(self._rewards[: self.rows]).all():
            raise InputError(f"{self._sibling('$store$_reward')} has a reward that is not finite")
        self.partial_steps = 0  # rows of the cut episodes at either end, once `episodes` has run

    def _frames(self) -> Stream:
        return Stream(self._path, "u", (SIDE, SIDE))

    def _sibling(self, stem: str) -> Path:
        return self._path.with_name(self._path.name.replace("$store$_observation", stem))

    def _column(self, stem: str, kinds: str, scalar: bool = False) -> np.ndarray:
        stream = Stream(self._sibling(stem), kinds, None if scalar else ())
        if not scalar and stream.rows != self.capacity:
            other = f"{self._path.name} has {self.capacity:,}"
            raise InputError(f"{stream.path} has {stream.rows:,} rows, but {other}")
        column = stream.read(stream.rows).ravel()
        stream.close()
        return column

    def episodes(self, advance: Callable[[int], None]) -> Iterator[Episode]:
        """Yield the whole episodes, and call `advance` with the rows that have been read.

        An episode's frames can be read once, and only until the next is taken.
        """
        frames = self._frames()
        begin = 0
        ends = np.flatnonzero(self._terminals[: self.rows]) + 1
        for end in ends.tolist():
            start = begin + _PADDING
            if start < end and not any(piece.any() for piece in frames.pieces(begin, start)):
                yield Episode(
                    actions=self._actions[start:end],
                    rewards=self._rewards[start:end],
                    terminated=end - start < MAX_EPISODE_STEPS,
                    frames=partial(frames.pieces, start, end),
                )
            elif begin == 0:
                self.partial_steps += end
            else:
                raise InputError(
                    f"{self._path} does not match {self._sibling('$store$_terminal').name}: "
                    f"three empty rows should follow row {begin - 1:,}"
                )
            advance(end - begin)
            begin = end
        padding = _PADDING if begin else 0
        self.partial_steps += max(0, self.rows - begin - padding)
        frames.skip_to(self.capacity)
        frames.close()
        advance(self.capacity - begin)
