"""The actor: plays a batch of envs and sends what happened to a table."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from playfield.actors import seeds
from playfield.actors.config import EnvConfig
from playfield.actors.envs.interfaces import EnvSpec, Step
from playfield.actors.envs.make import make_envs
from playfield.actors.interfaces import ActorContext, Policy, TimeStep, Weights
from playfield.actors.recording import Recorder
from playfield.replay.common import clock
from playfield.replay.common.handle import Handle
from playfield.replay.common.stopwatch import Spent, Stopwatch
from playfield.replay.common.stores import Store
from playfield.replay.frames import FrameStack
from playfield.replay.segment import Rollout
from playfield.replay.table import Writer


@dataclass(frozen=True)
class Collected:
    steps: int
    scores: list[float]  # raw, of the whole games that ended
    weights_version: int
    spent: Spent
    lost_episodes: int = 0
    last_fault: str = ""  # why one was last lost


class Actor:
    def __init__(
        self,
        config: EnvConfig,
        make_policy: Callable[[EnvSpec, ActorContext], Policy],
        table: Writer,
        context: ActorContext,
        incarnation: int,
        record: Store | None = None,
    ) -> None:
        assert context.streams is not None
        self._config, self._table, self._incarnation = config, table, incarnation
        self._streams = np.array(context.streams)
        env_seeds = [seeds.derive(context.seed, "env", stream) for stream in context.streams]
        self._envs = make_envs(config, env_seeds, max(context.threads, config.emulator_threads))
        self._policy = make_policy(self._envs.spec, context)
        self._memory = self._policy.memory(len(env_seeds))
        self._stack = FrameStack(self._envs.spec.obs, len(env_seeds))
        self._recorder = Recorder(record) if record else None
        self._records, self._sends = True, True
        self._watch = Stopwatch()
        self.use_shards(table.shards)
        self._rows = self._version = 0
        self._scores = deque[float](maxlen=5)
        self._play(np.zeros(len(env_seeds), np.int64))
        self._watch.take()  # start-up is no part of training

    def _play(self, actions: np.ndarray) -> None:
        with self._watch("emulator"):
            self._step = self._envs.step(actions)
            self._obs = self._stack.push(self._step.frame, self._step.first)
        if self._recorder and self._records:
            self._recorder.note(actions, self._step)

    def begin(self, records: bool) -> None:
        """Start a phase in which games go only to the dataset, or only to the table. They start
        anew, since a policy's memory of them may come from a network that has since changed."""
        if self._recorder:
            self._recorder.keep_unfinished()
        self._records, self._sends = records, not records
        self._envs.restart()
        self._play(np.zeros(len(self._streams), np.int64))

    def collect(
        self, rows: int, version: int, weights: Weights | None, sequence: int = 0, segments: int = 1
    ) -> Collected:
        """Add `rows` from each env, in equal `segments`. These weights choose every action."""
        if weights is not None and version != self._version:
            with self._watch("transfer"):
                self._policy.load(weights)
            self._version = version
        with self._watch("replay"):
            added = [self._add(rows // segments, sequence) for _ in range(segments)]
        steps, scores, lost = zip(*added, strict=True)
        self._scores += (joined := list(chain.from_iterable(scores)))
        faults = sum(lost), self._envs.last_fault
        return Collected(sum(steps), joined, self._version, self._watch.take(), *faults)

    def finish_recording(self, play_on: bool) -> bool:
        """Put the games in play into the dataset, and return whether that is done. With `play_on`
        they are first played to their ends, for a moment at each call."""
        if self._recorder is None:
            return True
        deadline = clock.now() + 1
        while play_on and self._recorder.wants_another_step():
            self._play(self._choose()[0])
            if clock.now() > deadline:
                return False
        self._recorder.keep_unfinished()
        return True

    def _choose(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        timestep = TimeStep(self._obs, self._step.reward, self._step.first)
        with self._watch("inference"):
            actions, extras, self._memory = self._policy.act(timestep, self._memory)
        return actions, extras

    def _add(self, length: int, sequence: int) -> tuple[int, list[float], int]:
        """One segment. Returns its steps, its scores and its lost episodes."""
        history, steps, choices = self._obs[:, :-1], [self._step], []
        for _ in range(length):
            actions, extras = self._choose()
            self._play(actions)
            choices.append(extras | {"action": actions})
            steps.append(self._step)

        if self._recorder:
            self._recorder.flush()
        rows = Step(*map(np.stack, zip(*steps, strict=True)))
        reward = rows.reward * self._config.reward_scale
        outcomes = {
            "first": rows.first,
            "reward": (reward.clip(-1, 1) if self._envs.spec.clip_rewards else reward).astype("f4"),
            "terminated": rows.terminated | (rows.life_lost & self._config.life_loss_ends_return),
        }
        ended = rows.terminated | rows.truncated
        if self._sends:
            self._table.add(
                Rollout(
                    np.concatenate([history, rows.frame.swapaxes(0, 1)], axis=1),
                    outcomes,
                    {name: np.stack([choice[name] for choice in choices]) for name in choices[0]},
                    ended,
                    self._streams,
                    self._incarnation,
                    self._rows,
                    self._version,
                    sequence,
                )
            )
        self._rows += length
        # The newest row also opens the next rollout, and is counted there.
        scores = rows.score[:-1][ended[:-1]].tolist()
        return int((~rows.first[:-1]).sum()), scores, int((rows.first[1:] & ~ended[:-1]).sum())

    def use_shards(self, shards: Sequence[Handle]) -> None:
        self._table.shards = self._watch.timing(shards)

    def status_line(self) -> str:
        scores = ", ".join(f"{score:g}" for score in self._scores) or "none yet"
        return f"weights version {self._version}, last scores {scores}"

    def close(self) -> None:
        self._envs.close()
