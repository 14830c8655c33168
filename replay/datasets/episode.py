"""A whole episode, as datasets and their converters hand it to one another."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import lz4.block
import numpy as np

from playfield.replay.frames import BLOCK_FRAMES, compress


@dataclass(frozen=True)
class Episode:
    """An episode has T steps. Action t is taken at frame t, and leads to reward t and frame t + 1.

    `frames()` yields the T + 1 frames in pieces (n, frame_bytes), since a long episode's would not
    fit in memory. Where a source did not keep the last frame, it yields T.
    """

    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool  # otherwise it was truncated
    frames: Callable[[], Iterable[np.ndarray]]
    score: float | None = None  # the env's own, where that may differ from the sum of rewards
    name: str | None = None  # in the source that it was imported from
    family: str | None = None  # episodes of one are held out together or not at all
    unfinished: bool = False  # its recording stopped first, so its return is not known
    lives_lost: list[int] | None = None  # the steps that lost a life, if the source knows them

    def all_frames(self) -> Iterator[np.ndarray]:
        """Yield T + 1 frames in pieces. A missing last frame repeats the one before."""
        count = 0
        for piece in self.frames():
            count += len(piece)
            yield piece
        if count == len(self.actions):
            yield piece[-1:]


class EpisodeBuilder:
    """A tape holds an episode that is still being played. Its frames wait compressed."""

    def __init__(self, opening: np.ndarray, knows_lives: bool = False) -> None:
        self._size = len(opening)
        self._blocks: list[bytes] = []
        self._loose = [opening.copy()]
        self.actions: list[int] = []
        self.rewards: list[float] = []
        self._lives_lost: list[int] | None = [] if knows_lives else None

    def add(self, action: int, reward: float, frame: np.ndarray, life_lost: bool = False) -> None:
        """Append a step: the action, its reward, and the frame that it led to."""
        if life_lost and self._lives_lost is not None:
            self._lives_lost.append(len(self.actions))
        if len(self._loose) == BLOCK_FRAMES:
            self._blocks += compress(np.stack(self._loose))
            self._loose = []
        self._loose.append(frame.copy())
        self.actions.append(action)
        self.rewards.append(reward)

    def blocks(self) -> list[bytes]:
        """Return all frames so far as compressed blocks."""
        return self._blocks + compress(np.stack(self._loose))

    def finish(self, terminated: bool, score: float) -> Episode:
        """Return the episode, whose frames are decompressed as they are read."""
        return Episode(
            actions=np.array(self.actions),
            rewards=np.array(self.rewards),
            terminated=terminated,
            frames=self._frames,
            score=score,
            lives_lost=self._lives_lost,
        )

    def _frames(self) -> Iterator[np.ndarray]:
        for block in self._blocks:
            yield np.frombuffer(lz4.block.decompress(block), np.uint8).reshape(-1, self._size)
        yield np.stack(self._loose)


def regroup(pieces: Iterable[np.ndarray], rows: int) -> Iterator[np.ndarray]:
    """Yield the same rows in pieces of exactly `rows`, but for the last."""
    held: list[np.ndarray] = []
    count = 0
    for piece in pieces:
        while count + len(piece) >= rows:
            missing = rows - count
            yield np.concatenate([*held, piece[:missing]])
            piece = piece[missing:]
            held = []
            count = 0
        held.append(piece)
        count += len(piece)
    if count:
        yield np.concatenate(held)


def counted(episodes: Iterable[Episode], advance: Callable[[int], None]) -> Iterator[Episode]:
    """Yield the episodes, and call `advance` with the steps of each once it has been used."""
    for episode in episodes:
        yield episode
        advance(len(episode.actions))
