"""How A2C acts, in actors and in evaluation."""

import numpy as np
import torch

from playfield.actors.interfaces import Choice, EnvSpec, Memory, Seat, Sight, Weights
from playfield.learners.a2c.config import A2CConfig
from playfield.learners.a2c.network import ActorCritic
from playfield.learners.core.device import cast_parameters, seeded, set_up_for_play
from playfield.learners.core.sampling import draw
from playfield.learners.core.weights import load_arrays


class A2CPolicy:
    def __init__(self, config: A2CConfig, spec: EnvSpec, seat: Seat) -> None:
        self._dtype = set_up_for_play(config.precision, seat.threads)
        with seeded(seat.seed):
            self._network = cast_parameters(ActorCritic(config, spec), self._dtype)
        self._greedy = config.eval_greedy and seat.streams is None
        self._rng = np.random.default_rng(seat.seed)

    def load(self, weights: Weights) -> None:
        load_arrays(self._network, weights)

    def memory(self, count: int) -> Memory:
        return {}

    @torch.inference_mode()
    def act(self, sight: Sight, memory: Memory) -> Choice:
        inputs = self._network.encoder.prepare(torch.from_numpy(sight.obs), self._dtype)
        log_probs = self._network(inputs)[0].numpy()
        actions = draw(log_probs, 0 if self._greedy else 1, self._rng)
        return Choice(actions, {"log_prob": log_probs[np.arange(len(actions)), actions]}, memory)
