"""An actor plays a batch of envs, and sends what happened to a table."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import override

from playfield.actors import seeds
from playfield.actors.config import EnvConfig
from playfield.actors.envs.interfaces import EnvSpec, Step
from playfield.actors.envs.make import make_envs
from playfield.actors.interfaces import ActorContext, PolicyOutput, TimeStep, Weights
from playfield.actors.recording import Recorder
from playfield.replay.common import clock
from playfield.replay.common.handle import Worker
from playfield.replay.common.stopwatch import Spent, Stopwatch
from playfield.replay.common.stores import Store
from playfield.replay.frames import FrameStack
from playfield.replay.segment import Rollout
from playfield.replay.table import Shards, Writer

if TYPE_CHECKING:
    from playfield.actors.runner import PolicyRunner


@dataclass
class Collected:
    """This is what one call to `collect` did."""

    steps: int = 0
    scores: list[float] = field(default_factory=list)  # raw, of the episodes that ended
    weights_version: int = 0
    spent: Spent = field(default_factory=Spent)
    lost_episodes: int = 0
    last_fault: str = ""  # why one was last lost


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
        env_seeds = [seeds.derive(context.seed, "env", stream) for stream in context.streams]
        self._envs = make_envs(config, env_seeds, max(context.threads, config.emulator_threads))
        self._policy = make_policy(self._envs.spec, context)
        self._state = self._policy.initial_state(len(env_seeds))
        self._stack = FrameStack(self._envs.spec.obs, len(env_seeds))
        self._recorder = Recorder(record) if record else None
        self._records = True
        self._sends = True
        self._rows = 0
        self._version = 0
        self._progress = 0.0
        self._scores = deque[float](maxlen=5)
        self._watch = Stopwatch()
        self.use_shards(table.shards if table else ())
        self._play(np.zeros(len(env_seeds), np.int64))
        self._watch.take()  # start-up is no part of training

    def begin_phase(self, records: bool, sends: bool) -> None:
        """Start a phase in which steps go to the dataset, to the table, or to both. The episodes
        start anew, since the policy's state may come from a network that has since changed."""
        if self._recorder:
            self._recorder.keep_unfinished()
        self._records = records
        self._sends = sends
        self._envs.restart()
        self._play(np.zeros(len(self._streams), np.int64))

    def collect(
        self,
        rows: int,
        version: int,
        weights: Weights | None,
        sequence: int = 0,
        segments: int = 1,
        progress: float = 0,
    ) -> Collected:
        """Add `rows` from each env, in equal `segments`. These weights choose every action."""
        if weights is not None and version != self._version:
            with self._watch("transfer"):
                self._policy.load(weights)
            self._version = version
        self._progress = progress
        collected = Collected(weights_version=self._version)
        with self._watch("replay"):
            for _ in range(segments):
                self._add_segment(rows // segments, sequence, collected)
        self._scores += collected.scores
        collected.last_fault = self._envs.last_fault
        collected.spent = self._watch.take()
        return collected

    def finish_recording(self, play_on: bool) -> bool:
        """Put the episodes in play into the dataset, and return whether that is done. With
        `play_on` they are first played to their ends, for a moment at each call."""
        if self._recorder is None:
            return True
        deadline = clock.now() + 1
        while play_on and self._recorder.wants_another_step():
            self._play(self._choose().action)
            if clock.now() > deadline:
                return False
        self._recorder.keep_unfinished()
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
        self._envs.close()

    def _choose(self) -> PolicyOutput[np.ndarray]:
        timestep = TimeStep(self._obs, self._step.reward, self._step.first, self._last_action)
        with self._watch("inference"):
            output = self._policy.act(timestep, self._state, self._progress)
        self._state = output.state
        return output

    def _play(self, action: np.ndarray) -> None:
        with self._watch("emulator"):
            self._step = self._envs.step(action)
            self._obs = self._stack.push(self._step.frame, self._step.first)
        self._last_action = action
        if self._recorder and self._records:
            self._recorder.note(action, self._step)

    def _add_segment(self, length: int, sequence: int, collected: Collected) -> None:
        """Play one segment, send it to the table, and count it in `collected`."""
        history = self._obs[:, :-1]
        steps = [self._step]
        choices = []
        for _ in range(length):
            output = self._choose()
            self._play(output.action)
            choices.append(output.extras | {"action": output.action})
            steps.append(self._step)
        if self._recorder:
            self._recorder.flush()

        rows = Step(*map(np.stack, zip(*steps, strict=True)))
        ended = rows.terminated | rows.truncated
        if self._table and self._sends:
            rollout = Rollout(
                np.concatenate([history, rows.frame.swapaxes(0, 1)], axis=1),
                self._outcomes(rows),
                {name: np.stack([choice[name] for choice in choices]) for name in choices[0]},
                ended,
                self._streams,
                self._incarnation,
                self._rows,
                self._version,
                sequence,
            )
            self._table.add(rollout)
        self._rows += length
        # The newest row also opens the next rollout, and is counted there.
        collected.steps += int((~rows.first[:-1]).sum())
        collected.scores += rows.score[:-1][ended[:-1]].tolist()
        collected.lost_episodes += int((rows.first[1:] & ~ended[:-1]).sum())

    def _outcomes(self, rows: Step) -> dict[str, np.ndarray]:
        """Return the rewards and the ends of returns, as the learner is to see them."""
        reward = rows.reward * self._config.reward_scale
        if self._envs.spec.clip_rewards:
            reward = reward.clip(-1, 1)
        terminated = rows.terminated | (rows.life_lost & self._config.life_loss_ends_return)
        return {"first": rows.first, "reward": reward.astype(np.float32), "terminated": terminated}
