"""The controller acts, and the state model steps along with it, on the action that was chosen."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from playfield.actors.interfaces import PolicyOutput, TimeStep
from playfield.actors.policy import Exploration, Policy, PolicyContext, PolicyState
from playfield.learners.a2c.policy import A2CPolicy
from playfield.learners.curiosity.config import CuriosityConfig, variable_names
from playfield.learners.curiosity.network import (
    CHANGES,
    LAYERS,
    CuriosityNetwork,
    as_obs,
    changes,
    surprise,
    top,
)
from playfield.learners.nets.precision import cast_layers


class CuriosityPolicy(Policy[CuriosityConfig, CuriosityNetwork]):
    """This policy stores the controller's inputs and the model's predictions, which spares the
    learner a pass."""

    narrates = True

    def __init__(
        self, config: CuriosityConfig, network: CuriosityNetwork, context: PolicyContext
    ) -> None:
        super().__init__(config, network, context)
        self._names = variable_names(context.spec)
        cast_layers(network.model.encoder, context.dtype)
        self._controller = A2CPolicy(config, network.controller, context)
        self._controller.rng = self.rng

    @override
    def initial_state(self, count: int) -> PolicyState:
        device = self.context.device
        return {
            "state": torch.zeros(count, LAYERS, 2, self.config.lstm_units, device=device),
            "variables": torch.zeros(count, len(self._names), device=device),
        }

    @override
    def act(
        self, timestep: TimeStep[Tensor], state: PolicyState, exploration: Exploration
    ) -> PolicyOutput[Tensor]:
        model = self.network.model
        features, before, inputs = self._observe(timestep, state)
        action, extras, _ = self._controller.act(_showing(inputs, timestep), {}, exploration)
        after = model.step(features, action, before)
        extras = extras | {
            "inputs": inputs,
            "hidden": top(after),
            "prediction": model.predict(after),
        }
        next_state = {"state": after, "variables": model.variables(timestep.obs)}
        return PolicyOutput(action, extras, next_state)

    @override
    def outputs(self, timestep: TimeStep[Tensor], state: PolicyState) -> dict[str, Tensor]:
        _, _, inputs = self._observe(timestep, state)
        return self._controller.outputs(_showing(inputs, timestep), {})

    def _observe(
        self, timestep: TimeStep[Tensor], state: PolicyState
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features, the state that this step starts from, and the controller's input."""
        model = self.network.model
        before = model.recall(state["state"], timestep.is_first)
        features = model.see(timestep.obs, self.context.dtype)
        return features, before, torch.cat([features, top(before)], 1)

    @override
    def narrate(
        self, screen: np.ndarray, timestep: TimeStep[Tensor], state: PolicyState
    ) -> np.ndarray:
        """Show what was predicted for the step that led to this screen, and what happened."""
        from playfield.learners.curiosity.panel import beside

        model = self.network.model
        now = model.variables(timestep.obs)
        values = now[0].numpy(force=True)
        if timestep.is_first[0]:
            return beside(screen, self._names, values, np.zeros((len(values), len(CHANGES))))
        log_probs = model.predict(state["state"])
        happened = changes(state["variables"], now)
        outcome = happened[0].numpy(force=True), surprise(log_probs, happened).item()
        return beside(screen, self._names, values, log_probs[0].exp().numpy(force=True), outcome)


def _showing(inputs: Tensor, timestep: TimeStep[Any]) -> TimeStep[Any]:
    """Return the controller's time step. An export has views in place of packed frames."""
    is_packed = isinstance(timestep.obs, Tensor)
    return timestep._replace(obs=as_obs(inputs) if is_packed else {"state": inputs})
