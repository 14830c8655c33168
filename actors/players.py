"""A player steps one batch of envs with a policy. An actor has one, or two that take turns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from playfield.actors.envs.interfaces import Envs, Step
from playfield.actors.interfaces import TimeStep
from playfield.actors.recording import Recorder
from playfield.replay.common.stopwatch import Stopwatch
from playfield.replay.frames import FrameStack

if TYPE_CHECKING:
    from playfield.actors.runner import PolicyRunner


class Player:
    """A player holds its envs, their latest observations, and the state of its policy."""

    def __init__(
        self,
        envs: Envs,
        count: int,
        policy: "PolicyRunner",
        recorder: Recorder | None,
        watch: Stopwatch,
    ) -> None:
        """`count` is the number of envs."""
        self.envs = envs
        self.policy = policy
        self.recorder = recorder
        self.records = True
        self._count = count
        self._watch = watch
        self._state = policy.initial_state(count)
        self._stack = FrameStack(envs.spec.obs, count)
        self.open_episodes()

    def open_episodes(self) -> None:
        """Get the first frames of envs that are new, or have been restarted."""
        self.action = np.zeros(self._count, np.int64)
        self.take_step()

    def choose(self, progress: float) -> dict[str, np.ndarray]:
        """Choose the next actions, and return them with the policy's extras."""
        timestep = TimeStep(self.obs, self.step.reward, self.step.first, self.action)
        with self._watch("inference"):
            output = self.policy.act(timestep, self._state, progress)
        self._state = output.state
        self.action = output.action
        return output.extras | {"action": output.action}

    def begin_step(self) -> None:
        """Have the emulators start on the chosen actions, without waiting for them."""
        with self._watch("emulator"):
            self.envs.begin_step(self.action)

    def take_step(self) -> Step:
        """Take the chosen actions, or wait for the step that has begun."""
        with self._watch("emulator"):
            self.step: Step = self.envs.step(self.action)
            self.obs: np.ndarray = self._stack.push(self.step.frame, self.step.first)
        if self.recorder and self.records:
            self.recorder.note(self.action, self.step)
        return self.step


class Played(NamedTuple):
    """These are T steps of the N envs of all players, in the layout of a `Rollout`."""

    frames: np.ndarray  # (N, stack + T, bytes)
    rows: Step  # each (T + 1, N), with empty frames
    choices: dict[str, np.ndarray]  # each (T, N)


def play(players: Sequence[Player], length: int, progress: float) -> Played:
    """Play `length` steps. Of several players, one's emulators step while another's policy acts."""
    history = np.concatenate([player.obs[:, :-1] for player in players])
    steps = [[player.step] for player in players]
    choices: list[list[dict[str, np.ndarray]]] = [[] for _ in players]
    for row in range(length + 1):
        for player, own_steps, own_choices in zip(players, steps, choices, strict=True):
            if row > 0:
                own_steps.append(player.take_step())
            if row < length:
                own_choices.append(player.choose(progress))
                if len(players) > 1:
                    player.begin_step()
    return Played(
        _frames(history, steps),
        Step(**_joined([[_without_frame(step) for step in own] for own in steps])),
        _joined(choices),
    )


def _frames(history: np.ndarray, steps: list[list[Step]]) -> np.ndarray:
    """Lay each env's frames out in a row, copying each frame once."""
    envs, earlier, size = history.shape
    frames = np.empty((envs, earlier + len(steps[0]), size), np.uint8)
    frames[:, :earlier] = history
    for row, parts in enumerate(zip(*steps, strict=True), earlier):
        np.concatenate([step.frame for step in parts], out=frames[:, row])
    return frames


def _without_frame(step: Step) -> dict[str, np.ndarray]:
    return step._asdict() | {"frame": step.frame[:, :0]}


def _joined(rows: list[list[dict[str, np.ndarray]]]) -> dict[str, np.ndarray]:
    """Stack each player's rows, and put the players side by side."""
    return {
        name: np.concatenate([np.stack([row[name] for row in own]) for own in rows], axis=1)
        for name in rows[0][0]
    }
