"""Each env's state says which head plays there, and that head's action is drawn."""

import torch
from torch import Tensor
from typing_extensions import override

from playfield.actors.interfaces import PolicyOutput, TimeStep
from playfield.actors.policy import Exploration, Policy, PolicyContext, PolicyState
from playfield.learners.nets.precision import cast_parameters
from playfield.learners.styles.config import StylesConfig
from playfield.learners.styles.network import Stages
from playfield.replay.common.errors import InputError


class StylesPolicy(Policy[StylesConfig, Stages]):
    """This policy's players are the chosen `style`, or else all of them in turn."""

    def __init__(self, config: StylesConfig, network: Stages, context: PolicyContext) -> None:
        super().__init__(config, network, context)
        cast_parameters(network, context.dtype)
        styles = list(range(config.heads)) if config.style is None else [config.style]
        self._styles = torch.tensor(styles, device=context.device)
        self.players = tuple(f"style {style}" for style in styles)

    @override
    def on_new_weights(self) -> None:
        reached = int(self.network.stage)
        stage = self.config.stage or reached
        if stage > reached:
            raise InputError("stage = 2, but this checkpoint is from the first stage")
        self.network.plays_second = stage == 2

    @override
    def initial_state(self, count: int) -> PolicyState:
        return {"style": self._styles.repeat(count)[:count]}

    @override
    def initial_state_of(self, player: int) -> PolicyState:
        return {"style": self._styles[player : player + 1]}

    @override
    def act(
        self, timestep: TimeStep[Tensor], state: PolicyState, exploration: Exploration
    ) -> PolicyOutput[Tensor]:
        log_probs, _ = self._own_head(timestep, state)
        return PolicyOutput(self.sample(log_probs, self.config.temperature), state=state)

    @override
    def outputs(self, timestep: TimeStep[Tensor], state: PolicyState) -> dict[str, Tensor]:
        log_probs, values = self._own_head(timestep, state)
        return {"probabilities": log_probs.exp(), "value": values * (self.config.return_unit or 1)}

    def _own_head(self, timestep: TimeStep[Tensor], state: PolicyState) -> tuple[Tensor, Tensor]:
        log_probs, values = self.network(timestep.obs)
        envs = torch.arange(len(values), device=values.device)
        return log_probs[envs, state["style"]], values[envs, state["style"]]
