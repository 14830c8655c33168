"""How Rainbow acts, in actors and in evaluation."""

import numpy as np
import torch

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import ActorContext, PolicyOutput, PolicyState, TimeStep, Weights
from playfield.learners.core.device import cast_parameters, seeded, set_up_for_play
from playfield.learners.core.weights import load_arrays
from playfield.learners.rainbow.config import RainbowConfig
from playfield.learners.rainbow.network import QNetwork, make_support, q_values


def epsilons(config: RainbowConfig, context: ActorContext) -> np.ndarray | float:
    """The share of random actions, for all envs or for each."""
    if context.streams is None:
        return config.eval_epsilon
    if config.epsilon is not None or config.noisy:
        return config.epsilon or 0.0
    # Horgan et al. 2018, counting envs where the paper counts actors.
    return np.asarray(0.4 ** (1 + 7 * np.array(context.streams) / max(context.num_streams - 1, 1)))


class RainbowPolicy:
    def __init__(self, config: RainbowConfig, spec: EnvSpec, context: ActorContext) -> None:
        self._dtype = set_up_for_play(config.precision, context.threads)
        with seeded(context.seed):
            self._network = cast_parameters(QNetwork(config, spec), self._dtype)
        self._support = make_support(config, spec)
        self._num_actions = spec.num_actions
        self._epsilons = epsilons(config, context)
        self._rng = np.random.default_rng(context.seed)
        self._noise = (
            None if context.streams is None else torch.Generator().manual_seed(context.seed)
        )
        self._gives_values = config.actor_priorities
        self._loaded = False

    def load(self, weights: Weights) -> None:
        load_arrays(self._network, weights)
        self._loaded = True

    def memory(self, count: int) -> PolicyState:
        return {}

    @torch.inference_mode()
    def act(self, timestep: TimeStep, memory: PolicyState) -> PolicyOutput:
        count = len(timestep.obs)
        actions = self._rng.integers(self._num_actions, size=count)
        q = np.zeros((count, self._num_actions), np.float32)
        if self._loaded:
            inputs = self._network.encoder.prepare(torch.from_numpy(timestep.obs), self._dtype)
            q = q_values(self._network(inputs, self._noise), self._support).numpy()
            actions = np.where(self._rng.random(count) < self._epsilons, actions, q.argmax(1))
        if not self._gives_values:
            return PolicyOutput(actions, {}, memory)
        q = q * self._network.unit.numpy()
        return PolicyOutput(
            actions, {"q_taken": q[np.arange(count), actions], "q_best": q.max(1)}, memory
        )
