"""How DT-RWKV acts: one recurrent step for each action, however long the game.

Training only has windows, so a state that ran on for a whole game would be a context that the
network has never seen. Each env therefore keeps two states, which start over every `window_steps`,
half a window apart. The one with the longer past chooses the action.
"""

import numpy as np
import torch

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import ActorContext, PolicyOutput, PolicyState, TimeStep, Weights
from playfield.kernels.native import kernel_for
from playfield.learners.core.device import autocast, cast_layers, seeded, set_up_for_play
from playfield.learners.core.sampling import draw
from playfield.learners.core.weights import load_arrays
from playfield.learners.dt_rwkv.config import DecisionConfig
from playfield.learners.dt_rwkv.network import DecisionNetwork
from playfield.learners.nets.rwkv import STATE_ROWS


class DecisionPolicy:
    def __init__(self, config: DecisionConfig, spec: EnvSpec, context: ActorContext) -> None:
        assert config.target_return is not None, "not fitted to a dataset"
        self._config, self._target, self._clips = config, config.target_return, spec.clip_rewards
        self._dtype = set_up_for_play(config.precision, context.threads)
        with seeded(context.seed):
            self.network = DecisionNetwork(config, spec)
        cast_layers(self.network, self._dtype)
        self._temperature = config.explore_temperature if context.streams else config.temperature
        self._rng = np.random.default_rng(context.seed)
        kernel_for(torch.device("cpu"))

    def load(self, weights: Weights) -> None:
        load_arrays(self.network, weights)

    def memory(self, count: int) -> PolicyState:
        config = self._config
        return {
            "state": np.zeros((count, 2, config.blocks, STATE_ROWS, config.width), np.float32),
            "returns": np.zeros(count),
            "timestep": np.zeros(count, np.int64),
            "action": np.zeros(count, np.int64),
        }

    def act(self, now: TimeStep, memory: PolicyState) -> PolicyOutput:
        logits, memory = self.logits(now, memory)
        actions = draw(logits, self._temperature, self._rng)
        return PolicyOutput(actions, {}, memory | {"action": actions})

    @torch.inference_mode()
    def logits(self, now: TimeStep, memory: PolicyState) -> tuple[np.ndarray, PolicyState]:
        """(N, A), and the memory but for the action that is then chosen."""
        config, count = self._config, len(now.obs)
        reward = now.reward.clip(-1, 1) if self._clips else now.reward
        returns = np.where(now.first, self._target, memory["returns"] - reward)
        timestep = np.where(now.first, 0, memory["timestep"] + 1)
        position = positions(timestep, config.window_steps)

        inputs = self.network.encoder.prepare(torch.from_numpy(now.obs), self._dtype)
        to_go, action, when = (
            torch.from_numpy(each.repeat(2))  # for both states
            for each in (returns.astype(np.float32), memory["action"], timestep)
        )
        place, state = (
            torch.from_numpy(each).flatten(0, 1) for each in (position, memory["state"])
        )
        with autocast("cpu", self._dtype):
            seen = self.network.see(inputs).repeat_interleave(2, 0)
            logits, state = self.network.step(to_go, seen, action, when, place, state)
        chosen = logits.unflatten(0, (count, 2)).numpy()[np.arange(count), position.argmax(1)]
        after = {"state": state.unflatten(0, (count, 2)).numpy()}
        return chosen, after | {"returns": returns, "timestep": timestep}


def positions(timestep: np.ndarray, window_steps: int) -> np.ndarray:
    """(N, 2): where each step lies in the windows of its two states. The second waits at its start
    for half a window."""
    since_start = np.subtract.outer(timestep, [0, window_steps // 2])
    return np.asarray(since_start.clip(min=0) % window_steps)
