"""How Rainbow acts, in actors and in evaluation."""

import numpy as np
import torch

from playfield.actors.interfaces import Choice, EnvSpec, Memory, Seat, Sight, Weights
from playfield.learners.core.device import cast_parameters, seeded, set_up_for_play
from playfield.learners.core.weights import load_arrays
from playfield.learners.rainbow.config import RainbowConfig
from playfield.learners.rainbow.network import QNetwork, make_support, q_values


def epsilons(config: RainbowConfig, seat: Seat) -> np.ndarray | float:
    """The share of random actions, for all envs or for each."""
    if seat.streams is None:
        return config.eval_epsilon
    if config.epsilon is not None or config.noisy:
        return config.epsilon or 0.0
    # Horgan et al. 2018, counting envs where the paper counts actors.
    return np.asarray(0.4 ** (1 + 7 * np.array(seat.streams) / max(seat.num_streams - 1, 1)))


class RainbowPolicy:
    def __init__(self, config: RainbowConfig, spec: EnvSpec, seat: Seat) -> None:
        self._dtype = set_up_for_play(config.precision, seat.threads)
        with seeded(seat.seed):
            self._network = cast_parameters(QNetwork(config, spec), self._dtype)
        self._support = make_support(config, spec)
        self._num_actions = spec.num_actions
        self._epsilons = epsilons(config, seat)
        self._rng = np.random.default_rng(seat.seed)
        self._noise = None if seat.streams is None else torch.Generator().manual_seed(seat.seed)
        self._gives_values = config.actor_priorities
        self._loaded = False

    def load(self, weights: Weights) -> None:
        load_arrays(self._network, weights)
        self._loaded = True

    def memory(self, count: int) -> Memory:
        return {}

    @torch.inference_mode()
    def act(self, sight: Sight, memory: Memory) -> Choice:
        count = len(sight.obs)
        actions = self._rng.integers(self._num_actions, size=count)
        q = np.zeros((count, self._num_actions), np.float32)
        if self._loaded:
            inputs = self._network.encoder.prepare(torch.from_numpy(sight.obs), self._dtype)
            q = q_values(self._network(inputs, self._noise), self._support).numpy()
            actions = np.where(self._rng.random(count) < self._epsilons, actions, q.argmax(1))
        if not self._gives_values:
            return Choice(actions, {}, memory)
        q = q * self._network.unit.numpy()
        return Choice(
            actions, {"q_taken": q[np.arange(count), actions], "q_best": q.max(1)}, memory
        )
