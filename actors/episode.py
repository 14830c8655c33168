"""Each episode of an evaluation is played in an env of its own."""

import hashlib
import zlib
from collections import deque
from typing import NamedTuple

import numpy as np

from playfield.actors.config import EnvConfig
from playfield.actors.envs.interfaces import Step
from playfield.actors.envs.make import make_envs
from playfield.actors.interfaces import StateArrays, TimeStep
from playfield.actors.recording import Recorder
from playfield.replay.common.stores import Store
from playfield.replay.frames import FrameStack


class Move(NamedTuple):
    """A move is what a policy did at one step of an episode that is to be played again."""

    checksum: int  # of the frame that it saw
    action: np.ndarray
    state: StateArrays | None  # that it was left with, if its video shows that


class EvaluationEpisode:
    """An episode has its own env, so that short episodes cannot crowd out long ones.

    It can be rendered if it is `seen`. The moves of a `script` replace the policy's for as long as
    the env repeats itself.
    """

    def __init__(
        self,
        config: EnvConfig,
        seed: int,
        seen: bool,
        record: Store | None,
        script: deque[Move] | None = None,
    ) -> None:
        self._recorder = Recorder(record) if record else None
        self.envs = make_envs(config, [seed], film=seen)
        self._stack = FrameStack(self.envs.spec.obs, 1)
        self._script = script or deque()
        self._moves: deque[Move] | None = None
        self._screen: np.ndarray | None = None
        self.length = 0
        self.state: StateArrays = {}
        try:
            self._play(np.zeros(1, np.int64))
        except BaseException:
            self.envs.close()
            raise

    def keep_moves(self) -> deque[Move]:
        """Return the script of this episode, which fills as it is played."""
        self._moves = deque()
        return self._moves

    def repeat_move(self) -> bool:
        """Take the script's next move if the policy need not be asked, and tell whether it did. A
        policy with a state must see every step, in case the env stops repeating itself."""
        if self.state or not self._is_on_script():
            return False
        self._play(self._script.popleft().action)
        return True

    def _is_on_script(self) -> bool:
        return bool(self._script) and self._script[0].checksum == self._checksum

    def move(self, action: np.ndarray, state: StateArrays, shows_state: bool) -> None:
        """Take the policy's action or the script's, and keep the policy's new state."""
        if self._is_on_script():
            _, action, kept = self._script.popleft()
            state = kept or state
        else:
            self._script.clear()
        if self._moves is not None:
            self._moves.append(Move(self._checksum, action, state if shows_state else None))
        self.state = state
        self._play(action)

    def _play(self, action: np.ndarray) -> None:
        step = self.envs.step(action)
        self.timestep = TimeStep(
            self._stack.push(step.frame, step.first), step.reward, step.first, action
        )
        self.score = float(step.score[0])
        self.length = 0 if step.first[0] else self.length + 1  # a lost episode starts over
        self.over = bool(step.truncated[0] or step.terminated[0])
        at_limit = self.length == self.envs.spec.protocol["max_episode_steps"]
        self.capped = bool(step.truncated[0]) and at_limit
        self._screen = None
        self._trace(step)
        if self._recorder:
            self._recorder.note(action, step)
            self._recorder.flush()

    def _trace(self, step: Step) -> None:
        """Add a step to the fingerprint."""
        self._checksum = zlib.crc32(step.frame.data)
        if step.first[0]:
            self._digest = hashlib.sha256()
            self._first_paid = 0  # the step of the first reward
            if self._moves:
                self._moves.clear()
        reward = float(step.reward[0])
        if not self.envs.spec.protocol.get("max_noops"):
            self._digest.update(repr((self._checksum, reward)).encode())
        elif reward or self.over:
            # No-op starts shift one episode by a few frames, so only its timing can be compared.
            self._first_paid = self._first_paid or self.length
            self._digest.update(repr((self.length - self._first_paid, reward)).encode())

    def fingerprint(self) -> bytes:
        """Return a value that is equal for two episodes that went alike."""
        return self._digest.digest()

    def close(self) -> None:
        """Close the env. An episode that is being recorded is kept as far as it went."""
        try:
            if self._recorder:
                self._recorder.keep_unfinished()
        finally:
            self.envs.close()

    def screen(self) -> np.ndarray:
        """Return the latest screen. It is kept, since a finished episode stays in the picture."""
        if self._screen is None:
            self._screen = self.envs.render()
        return self._screen
