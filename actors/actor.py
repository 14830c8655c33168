"""An actor plays a batch of envs, and sends what happened to a table."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from typing_extensions import override

from playfield.actors import seeds
from playfield.actors.config import EnvConfig
from playfield.actors.envs.interfaces import Envs, EnvSpec, Step
from playfield.actors.envs.make import make_envs
from playfield.actors.interfaces import ActorContext, Weights
from playfield.actors.players import Player, play
from playfield.actors.recording import Recorder
from playfield.replay.common import clock
from playfield.replay.common.handle import Worker
from playfield.replay.common.notices import collecting_notices
from playfield.replay.common.stopwatch import Spent, Stopwatch
from playfield.replay.common.stores import Store
from playfield.replay.segment import Rollout
from playfield.replay.table import Shards, Writer

if TYPE_CHECKING:
    from playfield.actors.runner import PolicyRunner


class FinishedEpisode(NamedTuple):
    """This much is logged of a training episode."""

    step: int  # its last one, among the steps of one call to `collect`
    score: float  # raw
    length: int
    info: dict[str, float]


@dataclass
class Collected:
    """This is what one call to `collect` did."""

    steps: int = 0
    episodes: list[FinishedEpisode] = field(default_factory=list)
    weights_version: int = 0
    spent: Spent = field(default_factory=Spent)
    lost_episodes: int = 0
    last_fault: str = ""  # why one was last lost
    notices: tuple[str, ...] = ()  # for the user, if the actor is not playing as planned

    @property
    def scores(self) -> list[float]:
        """Return the scores of the episodes that ended."""
        return [episode.score for episode in self.episodes]


class Actor(Worker):
    """An actor is the worker that plays for training. With `record`, its episodes also go to that
    dataset."""

    def __init__(
        self,
        config: EnvConfig,
        make_policy: "Callable[[EnvSpec, ActorContext], PolicyRunner]",
        table: Writer | None,
        context: ActorContext,
        incarnation: int,
        record: Store | None = None,
    ) -> None:
        assert context.streams is not None
        self._config = config
        self._table = table
        self._incarnation = incarnation
        self._streams = np.array(context.streams)
        self._width = context.width
        self._sends = True
        self._rows = 0
        self._began = np.zeros(len(self._streams), np.int64)  # the row of each episode's opening
        self._version = 0
        self._progress = 0.0
        self._scores = deque[float](maxlen=5)
        self._watch = Stopwatch()
        halves = _halves(context) if context.takes_turns else [context]
        # The envs come first, so that they load while the learner whose GPU is needed starts.
        envs = [_envs_of(config, half) for half in halves]
        problem = context.gpu.attach() if context.gpu else None
        self._notices = (f"An actor cannot infer on the GPU: {problem}",) if problem else ()
        device = "cpu" if problem else context.device
        self._players = [
            Player(
                own,
                len(half.streams or ()),
                make_policy(own.spec, replace(half, device=device)),
                Recorder(record) if record else None,
                self._watch,
            )
            for half, own in zip(halves, envs, strict=True)
        ]
        self.use_shards(table.shards if table else ())
        self._watch.take()  # start-up is no part of training

    def begin_phase(self, records: bool, sends: bool) -> None:
        """Start a phase in which steps go to the dataset, to the table, or to both. The episodes
        start anew, since the policy's state may come from a network that has since changed."""
        self._sends = sends
        for player in self._players:
            if player.recorder:
                player.recorder.keep_unfinished()
            player.records = records
            player.envs.restart()
            player.open_episodes()

    def collect(
        self,
        rows: int,
        version: int,
        weights: Weights | None,
        sequence: int = 0,
        segments: int = 1,
        progress: float = 0,
        sequence_step: int = 1,
    ) -> Collected:
        """Add `rows` from each env, in equal `segments`. These weights choose every action. A wide
        actor numbers its rollouts from `sequence`, at intervals of `sequence_step`."""
        if weights is not None and version != self._version:
            with self._watch("transfer"):
                for player in self._players:
                    player.policy.load(weights)
            self._version = version
        self._progress = progress
        collected = Collected(weights_version=self._version, notices=self._notices)
        sequences = [sequence + part * sequence_step for part in range(self._width)]
        with collecting_notices() as notices, self._watch("replay"):
            for _ in range(segments):
                self._add_segment(rows // segments, sequences, collected)
        collected.notices += tuple(notices)
        self._scores += collected.scores
        collected.last_fault = max(player.envs.last_fault for player in self._players)
        collected.spent = self._watch.take()
        return collected

    def finish_recording(self, play_on: bool) -> bool:
        """Put the episodes in play into the dataset, and return whether that is done. With
        `play_on` they are first played to their ends, for a moment at each call."""
        deadline = clock.now() + 1
        for player in self._players:
            if player.recorder is None:
                continue
            while play_on and player.recorder.wants_another_step():
                player.choose(self._progress)
                player.take_step()
                if clock.now() > deadline:
                    return False
            player.recorder.keep_unfinished()
        return True

    def use_shards(self, shards: Shards) -> None:
        """Write to these shards from now on."""
        if self._table:
            self._table.shards = self._watch.timing(shards)

    @override
    def status_line(self) -> str:
        scores = ", ".join(f"{score:g}" for score in self._scores) or "none yet"
        return f"weights version {self._version}, last scores {scores}"

    @override
    def close(self) -> None:
        for player in self._players:
            player.envs.close()

    def _add_segment(self, length: int, sequences: list[int], collected: Collected) -> None:
        """Play one segment, send it to the table, and count it in `collected`."""
        frames, rows, choices = play(self._players, length, self._progress)
        for player in self._players:
            if player.recorder:
                player.recorder.flush()

        ended = rows.terminated | rows.truncated
        if self._table and self._sends:
            whole = Rollout(
                frames,
                self._outcomes(rows),
                choices,
                ended,
                self._streams,
                self._incarnation,
                self._rows,
                self._version,
                sequences[0],
            )
            for rollout, sequence in zip(whole.split(self._width), sequences, strict=True):
                self._table.add(replace(rollout, sequence=sequence))
        self._count(rows, ended, collected)

    def _count(self, rows: Step, ended: np.ndarray, collected: Collected) -> None:
        """Add a segment's steps and episodes to `collected`. Its newest row also opens the next
        segment, and is counted there."""
        first = rows.first[:-1]
        row_numbers = self._rows + np.arange(len(first))[:, None]
        began = np.maximum.accumulate(np.where(first, row_numbers, self._began))
        steps = collected.steps + np.cumsum(~first).reshape(first.shape)
        columns = steps, rows.score[:-1], row_numbers - began, rows.info[:-1]
        finished = zip(*(column[ended[:-1]].tolist() for column in columns), strict=True)
        for step, score, length, info in finished:
            collected.episodes.append(FinishedEpisode(step, score, length, info or {}))
        collected.steps = int(steps[-1, -1])
        collected.lost_episodes += int((rows.first[1:] & ~ended[:-1]).sum())
        self._began = began[-1]
        self._rows += len(first)

    def _outcomes(self, rows: Step) -> dict[str, np.ndarray]:
        """Return the rewards and the ends of returns, as the learner is to see them."""
        reward = rows.reward * self._config.reward_scale
        if self._players[0].envs.spec.clip_rewards:
            reward = reward.clip(-1, 1)
        terminated = rows.terminated | (rows.life_lost & self._config.life_loss_ends_return)
        return {"first": rows.first, "reward": reward.astype(np.float32), "terminated": terminated}


def _halves(context: ActorContext) -> list[ActorContext]:
    """Split an actor's envs between two players, whose policies must not draw alike."""
    assert context.streams is not None
    middle = len(context.streams) // 2
    second_seed = seeds.derive(context.seed, "second half")
    return [
        replace(context, streams=context.streams[:middle]),
        replace(context, streams=context.streams[middle:], seed=second_seed),
    ]


def _envs_of(config: EnvConfig, context: ActorContext) -> Envs:
    env_seeds = [seeds.derive(context.seed, "env", stream) for stream in context.streams or ()]
    threads = max(context.threads, context.emulator_threads, config.emulator_threads)
    return make_envs(config, env_seeds, threads)
