"""This sharded replay holds whole episodes, each labelled with the returns that it achieved."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from typing_extensions import override

from playfield.replay.common.handle import Future, unless_lost
from playfield.replay.datasets.episode import EpisodeBuilder
from playfield.replay.datasets.tables.windows import Window, discounted, frames_of, returns_to_go
from playfield.replay.frames import BLOCK_FRAMES, CompressedFrames
from playfield.replay.segment import Rollout
from playfield.replay.spec import ObsSpec
from playfield.replay.table import Piece, Shard, Shards

_PIECE_STEPS = 16_384


@dataclass(frozen=True)
class Played:
    """These are consecutive steps of one episode. The blocks begin with the one that holds the
    first frame that they see."""

    start: int
    blocks: list[bytes]
    action: np.ndarray
    returns: np.ndarray
    advantage: np.ndarray | None = None

    def cut(self, start: int, stop: int, stack: int) -> "Played":
        """Return the steps from `start` to `stop` of a whole episode."""
        first_block = max(start - stack + 1, 0) // BLOCK_FRAMES
        blocks = self.blocks[first_block : math.ceil(stop / BLOCK_FRAMES)]
        return Played(start, blocks, self.action[start:stop], self.returns[start:stop])

    def window(self, spec: ObsSpec) -> Window:
        """Return these steps with their frames decompressed."""
        numbers = frames_of(self.start, self.start + len(self.action), spec.stack)
        skipped = numbers[0] - numbers[0] % BLOCK_FRAMES
        frames = CompressedFrames(self.blocks, {"all": numbers - skipped}).stacked(spec)["all"]
        return Window(self.start, frames, self.action, self.returns, self.advantage)


class EpisodeWriter:
    """This writer holds each env's episode until it ends, since only then are its returns known."""

    def __init__(self, shards: Shards, num_streams: int) -> None:
        self.shards = shards
        self._num_streams = num_streams
        self._tapes: dict[int, EpisodeBuilder] = {}

    def add(self, rollout: Rollout) -> None:
        """Extend each env's episode, and send those that have ended to their shards."""
        first = rollout.outcomes["first"]
        reward = rollout.outcomes["reward"]
        finished: dict[int, list[Played]] = {}
        for env, stream in enumerate(rollout.streams.tolist()):
            home = stream * len(self.shards) // self._num_streams
            frames = rollout.frames[env, -rollout.length - 1 :]
            for row, action in enumerate(rollout.choices["action"][:, env].tolist()):
                if first[row, env]:  # over any episode that was lost
                    self._tapes[stream] = EpisodeBuilder(frames[row])
                if first[row + 1, env]:
                    continue
                self._tapes[stream].add(action, float(reward[row + 1, env]), frames[row + 1])
                if rollout.ended[row + 1, env]:
                    tape = self._tapes.pop(stream)
                    returns = returns_to_go(np.array(tape.rewards))
                    played = Played(0, tape.blocks(), np.array(tape.actions), returns)
                    finished.setdefault(home, []).append(played)
        calls = [self.shards[home].call(EpisodeShard.add, own) for home, own in finished.items()]
        for call in calls:
            unless_lost(call)


@dataclass(frozen=True)
class Relabelling:
    """These settings say how the agent's own episodes become windows to learn from."""

    target_return: float = 0  # that they were played for
    gamma: float = 1
    relabelled_share: float = 1


class EpisodeShard(Shard):
    """This shard keeps the newest episodes.

    A window that is drawn has either the returns that were achieved, or those that were asked for
    and advantages. An advantage is a discounted return, in standard deviations from the mean of all
    that the shard holds.
    """

    def __init__(
        self, capacity: int, stack: int, window_steps: int, relabelling: Relabelling, seed: int
    ) -> None:
        self._capacity = capacity
        self._stack = stack
        self._length = window_steps
        self._relabelling = relabelling
        self._rng = np.random.default_rng(seed)
        self._episodes = deque[Played]()
        self._discounted = deque[np.ndarray]()  # the discounted returns of each
        self._steps = 0
        self._is_sealed = False

    @override
    def seal(self) -> None:
        self._is_sealed = True

    def add(self, episodes: list[Played]) -> None:
        """Store whole episodes, and drop the oldest that no longer fit."""
        if self._is_sealed:
            return
        for each in episodes:
            # The arrays of a message are views, which would pin Ray's object store.
            own = Played(0, each.blocks, each.action.astype("i4"), each.returns.astype("f4"))
            self._episodes.append(own)
            self._discounted.append(discounted(each.returns, self._relabelling.gamma))
            self._steps += len(own.action)
        while self._steps > self._capacity and len(self._episodes) > 1:
            self._episodes.popleft()
            self._steps -= len(self._discounted.popleft())

    def sample(self, count: int) -> tuple[list[Played], int]:
        """Return `count` windows, in which every step is equally likely, and the number of steps
        stored. An empty shard returns no windows."""
        if not self._episodes:
            return [], 0
        episodes = list(self._episodes)
        discounted_returns = list(self._discounted)
        all_returns = np.concatenate(discounted_returns)
        mean = all_returns.mean()
        std = all_returns.std() + 1e-6
        # As in a dataset, a window may hang over either end of its episode, and is cut there.
        ends = np.cumsum([len(each.action) + self._length - 1 for each in episodes])
        windows = []
        for draw in self._rng.integers(ends[-1], size=count).tolist():
            index = int(ends.searchsorted(draw, "right"))
            episode = episodes[index]
            uncut_start = len(episode.action) - int(ends[index] - draw)
            start = max(uncut_start, 0)
            stop = min(uncut_start + self._length, len(episode.action))
            window = episode.cut(start, stop, self._stack)
            if self._rng.random() >= self._relabelling.relabelled_share:
                asked = window.returns - episode.returns[0] + self._relabelling.target_return
                advantage = (discounted_returns[index][start:stop] - mean) / std
                window = replace(window, returns=asked, advantage=advantage)
            windows.append(window)
        return windows, self._steps

    @override
    def status_line(self) -> str:
        return f"{len(self._episodes):,} episodes, {self._steps:,} steps"

    @override
    def snapshot(self) -> list[Piece]:
        pieces: dict[int, list[Played]] = {}
        steps = 0
        for episode in self._episodes:
            pieces.setdefault(steps // _PIECE_STEPS, []).append(episode)
            steps += len(episode.action)
        return [partial(self._as_arrays, episodes) for episodes in pieces.values()]

    @staticmethod
    def _as_arrays(episodes: list[Played]) -> dict[str, np.ndarray]:
        blocks = [block for episode in episodes for block in episode.blocks]
        return {
            "steps": np.array([len(episode.action) for episode in episodes]),
            "blocks": np.array([len(episode.blocks) for episode in episodes]),
            "action": np.concatenate([episode.action for episode in episodes]),
            "returns": np.concatenate([episode.returns for episode in episodes]),
            "block_bytes": np.array([len(block) for block in blocks]),
            "frames": np.frombuffer(b"".join(blocks), np.uint8),
        }

    @override
    def load_piece(self, piece: dict[str, np.ndarray], saved_capacity: int, sharing: int) -> None:
        # Episodes are whole, so where they were saved does not matter.
        def spans(name: str) -> list[slice]:
            return [slice(*ends) for ends in pairwise([0, *piece[name].cumsum().tolist()])]

        blocks = [piece["frames"][span].tobytes() for span in spans("block_bytes")]
        for steps, own in zip(spans("steps"), spans("blocks"), strict=True):
            self.add([Played(0, blocks[own], piece["action"][steps], piece["returns"][steps])])


class EpisodeSampler:
    """The sampler draws from all shards by their sizes, with the next call always in flight."""

    def __init__(self, shards: int, seed: int, windows_per_call: int) -> None:
        self._count = windows_per_call
        self._rng = np.random.default_rng(seed)
        self.steps = np.zeros(shards, np.int64)
        self._calls: list[Future[Any]] = []

    def draw(self, shards: Shards) -> Iterator[Played]:
        """Return the windows of one call, shuffled. There are none until an episode has ended."""
        calls = self._calls or self._ask(shards)
        replies: list[tuple[list[Played], int]] = [unless_lost(call) or ([], 0) for call in calls]
        self.steps[:] = [steps for _, steps in replies]
        self._calls = self._ask(shards)
        windows = [window for own, _ in replies for window in own]
        return (windows[index] for index in self._rng.permutation(len(windows)))

    def _ask(self, shards: Shards) -> list[Future[Any]]:
        sizes = self.steps + 1e-9  # so that empty shards are asked too
        shares = sizes / sizes.sum()
        counts = self._rng.multinomial(self._count, shares).tolist()
        return [shard.call(EpisodeShard.sample, n) for shard, n in zip(shards, counts, strict=True)]
