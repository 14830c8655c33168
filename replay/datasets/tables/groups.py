"""This table gives groups of a dataset's steps. Each is spread over the whole of one episode.

Neighbouring steps would say what a player is doing just now, and not who is playing. Any step must
therefore be cheap to reach, so episodes wait in memory, compressed, as many at a time as fit.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat, takewhile
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import override

from playfield.replay.common.prefetch import prefetch
from playfield.replay.datasets.dataset import DatasetFolder, EpisodeRef, Selection
from playfield.replay.datasets.episode import regroup
from playfield.replay.frames import BLOCK_FRAMES, CompressedFrames, compress, frame_numbers
from playfield.replay.table import (
    HELD_OUT_STEPS,
    CompressedBatch,
    Reader,
    ReaderContext,
    Table,
    share_of_batch,
)

_POOL_BYTES = 256 << 20  # in use, with as much again being read
_HELD_OUT_EPISODES = 100
_LABEL_GROUPS = 8  # of each episode
_THREADS = 4


class Trajectory(NamedTuple):
    """A trajectory is one whole episode in memory, with its frames compressed."""

    number: int
    blocks: list[bytes]  # of all T + 1 frames
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool
    life_lost: np.ndarray | None = None  # at each step, if the dataset marks that


class Group(NamedTuple):
    """A group is the numbers of some steps of one trajectory."""

    trajectory: Trajectory
    steps: np.ndarray


@dataclass(frozen=True)
class Groups(CompressedBatch):
    """This is a batch of G groups, each of up to S = `size` steps."""

    groups: list[Group]
    size: int
    depth: int
    horizon: int

    @override
    def split(self) -> tuple[dict[str, np.ndarray], CompressedFrames]:
        """Return the batch's arrays. All are (G, S, ...), but `episode` and `knows_lives` (G,).

        A short group is padded, and `mask` marks its own steps. `obs` holds the `depth` frames up
        to each step, and `next_obs` those `reach` steps on, which is `horizon` unless the episode
        ends first. `rewards` and `life_lost` (G, S, horizon) lie between the two. `not_terminated`
        is false where the later step is a termination, and `late` is true in the second half of an
        episode.
        """
        rows = []
        blocks: list[bytes] = []
        for group in self.groups:
            row, frames = self._row(group)
            needed, block = np.unique(frames // BLOCK_FRAMES, return_inverse=True)
            row["frames"] = frame_numbers(
                block.reshape(frames.shape) + len(blocks), frames % BLOCK_FRAMES
            )
            rows.append(row)
            blocks += [group.trajectory.blocks[index] for index in needed.tolist()]
        batch = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        obs, next_obs = batch.pop("frames").swapaxes(0, 1)
        return batch, CompressedFrames(blocks, {"obs": obs, "next_obs": next_obs})

    def _row(self, group: Group) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return a group's arrays, and the numbers (2, S, depth) of its frames now and later."""
        trajectory = group.trajectory
        length = len(trajectory.actions)
        steps = np.resize(group.steps, self.size)
        later = np.minimum(steps + self.horizon, length)
        ahead = steps[:, None] + np.arange(self.horizon)
        in_episode = ahead < length
        life_lost = np.zeros(1, bool) if trajectory.life_lost is None else trajectory.life_lost
        row = {
            "action": trajectory.actions[steps],
            "rewards": trajectory.rewards.take(ahead, mode="clip") * in_episode,
            "life_lost": life_lost.take(ahead, mode="clip") & in_episode,
            "knows_lives": np.array(trajectory.life_lost is not None),
            "reach": later - steps,
            "not_terminated": (later < length) | (not trajectory.terminated),
            "late": 2 * steps >= length,
            "mask": np.arange(self.size) < len(group.steps),
            "episode": np.array(trajectory.number),
        }
        frames = np.stack([steps, later])[..., None] + np.arange(1 - self.depth, 1)
        return row, frames.clip(0)


@dataclass(frozen=True)
class GroupTable(Table):
    """This table gives groups of steps of the run's dataset. `Groups.split` describes a batch."""

    selection: Selection
    group_steps: int
    groups: int  # in a batch
    depth: int
    horizon: int

    @override
    def reader(self, context: ReaderContext) -> "GroupReader":
        return GroupReader(self, context)


class GroupReader(Reader):
    """Each learner's reader has its own share of the episodes."""

    def __init__(self, table: GroupTable, context: ReaderContext) -> None:
        assert context.dataset is not None
        self._table = table
        self._groups = share_of_batch("groups", table.groups, context.learners)
        self._dataset = DatasetFolder(context.dataset)
        self._training, self._held_out = self._dataset.split(table.selection)
        own = self._training[context.rank :: context.learners] or self._training
        self._endless = self._epochs(own, np.random.default_rng([context.seed, context.rank]))

    @override
    def take(self, count: int) -> Iterator[Groups]:
        for _ in range(count):
            yield self._batch(islice(self._endless, self._groups))

    @override
    def held_out(self) -> Iterator[Groups]:
        """Yield the same batches at each call, with equally many groups of each long episode."""
        episodes = self._held_out[:: len(self._held_out) // _HELD_OUT_EPISODES + 1]
        most = max(1, HELD_OUT_STEPS // self._table.group_steps // max(len(episodes), 1))
        groups = chain.from_iterable(self._some(each, most) for each in self._load_all(episodes))
        while batch := list(islice(groups, self._groups)):
            yield self._batch(batch)

    @override
    def each_episode(self) -> Iterator[tuple[dict[str, Any], Groups]]:
        episodes = sorted(self._training + self._held_out)
        held_out = {each.number for each in self._held_out}
        for (number, _, entry), loaded in zip(episodes, self._load_all(episodes), strict=True):
            facts = {
                "episode": number,
                "name": entry.name,
                "steps": entry.steps,
                "score": None if entry.unfinished else entry.score,
                "held_out": number in held_out,
            }
            yield facts, self._batch(self._some(loaded, _LABEL_GROUPS))

    def _batch(self, groups: Iterable[Group]) -> Groups:
        return Groups(list(groups), self._table.group_steps, self._table.depth, self._table.horizon)

    def _cut(self, trajectory: Trajectory, rng: np.random.Generator) -> list[Group]:
        """Deal every step once into groups of nearly equal size."""
        steps = rng.permutation(len(trajectory.actions))
        parts = np.array_split(steps, math.ceil(len(steps) / self._table.group_steps))
        return [Group(trajectory, part) for part in parts]

    def _some(self, trajectory: Trajectory, most: int) -> list[Group]:
        return self._cut(trajectory, np.random.default_rng(trajectory.number))[:most]

    def _epochs(self, episodes: list[EpisodeRef], rng: np.random.Generator) -> Iterator[Group]:
        pool: list[Trajectory] = []
        while True:
            shuffled = [episodes[index] for index in rng.permutation(len(episodes))]
            all_in_memory = len(pool) == len(episodes)
            pools = [pool] if all_in_memory else _ahead(self._pools(shuffled))
            for pool in pools:
                groups = [group for each in pool for group in self._cut(each, rng)]
                yield from (groups[index] for index in rng.permutation(len(groups)))

    def _pools(self, episodes: list[EpisodeRef]) -> Iterator[list[Trajectory]]:
        pool = []
        size = 0
        for number, trajectory in enumerate(self._load_all(episodes), 1):
            pool.append(trajectory)
            size += sum(map(len, trajectory.blocks)) + 30 * len(trajectory.actions)
            if size >= _POOL_BYTES or number == len(episodes):
                yield pool
                pool = []
                size = 0

    def _load_all(self, episodes: list[EpisodeRef]) -> Iterator[Trajectory]:
        return prefetch(episodes, self._load, _THREADS, _THREADS)

    def _load(self, listed: EpisodeRef) -> Trajectory:
        episode = self._dataset.episode(listed)
        pieces = regroup(episode.all_frames(), 32 * BLOCK_FRAMES)
        blocks = [block for piece in pieces for block in compress(piece)]
        actions = episode.actions.astype(np.int64)
        rewards = episode.rewards.astype(np.float32)
        lives = episode.lives_lost
        life_lost = None if lives is None else np.isin(np.arange(len(actions)), lives)
        return Trajectory(listed.number, blocks, actions, rewards, episode.terminated, life_lost)


def _ahead(pools: Iterator[list[Trajectory]]) -> Iterator[list[Trajectory]]:
    """Return the same pools, each of which is read while the one before is used."""
    read = prefetch(repeat(None), lambda _: next(pools, []), ahead=1, threads=1)
    return takewhile(lambda pool: len(pool) > 0, read)
