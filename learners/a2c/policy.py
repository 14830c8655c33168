"""How A2C acts, in actors and in evaluation."""

import numpy as np
import torch

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import ActorContext, PolicyOutput, PolicyState, TimeStep, Weights
from playfield.learners.a2c.config import A2CConfig
from playfield.learners.a2c.network import ActorCritic
from playfield.learners.core.device import cast_parameters, seeded, set_up_for_play
from playfield.learners.core.sampling import draw
from playfield.learners.core.weights import load_arrays


class A2CPolicy:
    def __init__(self, config: A2CConfig, spec: EnvSpec, context: ActorContext) -> None:
        self._dtype = set_up_for_play(config.precision, context.threads)
        with seeded(context.seed):
            self._network = cast_parameters(ActorCritic(config, spec), self._dtype)
        self._greedy = config.eval_greedy and context.streams is None
        self._rng = np.random.default_rng(context.seed)

    def load(self, weights: Weights) -> None:
        load_arrays(self._network, weights)

    def memory(self, count: int) -> PolicyState:
        return {}

    @torch.inference_mode()
    def act(self, timestep: TimeStep, memory: PolicyState) -> PolicyOutput:
        inputs = self._network.encoder.prepare(torch.from_numpy(timestep.obs), self._dtype)
        log_probs = self._network(inputs)[0].numpy()
        actions = draw(log_probs, 0 if self._greedy else 1, self._rng)
        return PolicyOutput(
            actions, {"log_prob": log_probs[np.arange(len(actions)), actions]}, memory
        )
