"""How the heads act. Each env's memory says which head plays there."""

import numpy as np
import torch

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import ActorContext, PolicyOutput, PolicyState, TimeStep, Weights
from playfield.learners.core.device import cast_parameters, seeded, set_up_for_play
from playfield.learners.core.sampling import draw
from playfield.learners.core.weights import load_arrays
from playfield.learners.styles.config import StylesConfig
from playfield.learners.styles.network import Stages
from playfield.replay.common.errors import InputError


class StylesPolicy:
    def __init__(self, config: StylesConfig, spec: EnvSpec, context: ActorContext) -> None:
        self._config, self._dtype = config, set_up_for_play(config.precision, context.threads)
        with seeded(context.seed):
            self._stages = cast_parameters(Stages(config, spec), self._dtype)
        self._network = self._stages.first
        self._rng = np.random.default_rng(context.seed)
        self._styles = range(config.heads) if config.style is None else [config.style]
        self.names = [f"style {style}" for style in self._styles]

    def load(self, weights: Weights) -> None:
        load_arrays(self._stages, weights)
        reached = int(weights["stage"])
        if (stage := self._config.stage or reached) > reached:
            raise InputError("stage = 2, but this checkpoint is from the first stage")
        self._network = self._stages.first if stage == 1 else self._stages.second

    def memory(self, count: int) -> PolicyState:
        return {"style": np.resize(self._styles, count)}

    def initial_state_of(self, player: int) -> PolicyState:
        return {"style": np.array([self._styles[player]])}

    @torch.inference_mode()
    def act(self, timestep: TimeStep, memory: PolicyState) -> PolicyOutput:
        log_probs, _ = self._network(torch.from_numpy(timestep.obs), self._dtype)
        own = log_probs.numpy()[np.arange(len(timestep.obs)), memory["style"]]
        return PolicyOutput(draw(own, self._config.temperature, self._rng), {}, memory)
