"""How the controller acts. The state model steps along with it, on the action that was chosen."""

import numpy as np
import torch

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import ActorContext, PolicyOutput, PolicyState, TimeStep, Weights
from playfield.learners.a2c.policy import A2CPolicy
from playfield.learners.core.device import cast_layers, seeded, set_up_for_play
from playfield.learners.core.weights import load_arrays, under
from playfield.learners.curiosity.config import CuriosityConfig, variable_names
from playfield.learners.curiosity.network import (
    CHANGES,
    LAYERS,
    StateModel,
    as_obs,
    changes,
    controller_of,
    surprise,
    top,
)


class CuriosityPolicy:
    def __init__(self, config: CuriosityConfig, spec: EnvSpec, context: ActorContext) -> None:
        self._config, self._names = config, variable_names(spec)
        self._dtype = set_up_for_play(config.precision, context.threads)
        with seeded(context.seed):
            self._model = StateModel(config, spec)
        cast_layers(self._model.encoder, self._dtype)
        self._controller = A2CPolicy(*controller_of(config, spec), context)

    def load(self, weights: Weights) -> None:
        load_arrays(self._model, under(weights, "model."))
        self._controller.load(under(weights, "controller."))

    def memory(self, count: int) -> PolicyState:
        return {
            "state": np.zeros((count, LAYERS, 2, self._config.lstm_units), np.float32),
            "variables": np.zeros((count, len(self._names)), np.float32),
        }

    @torch.inference_mode()
    def act(self, timestep: TimeStep, memory: PolicyState) -> PolicyOutput:
        model, obs = self._model, torch.from_numpy(timestep.obs)
        state = model.recall(torch.from_numpy(memory["state"]), torch.from_numpy(timestep.first))
        features = model.see(obs, self._dtype)
        inputs = torch.cat([features, top(state)], 1)
        actions, extras, _ = self._controller.act(timestep._replace(obs=as_obs(inputs).numpy()), {})
        state = model.step(features, torch.from_numpy(actions), state)
        foreseen = {"inputs": inputs, "hidden": top(state), "prediction": model.predict(state)}
        extras |= {name: each.numpy() for name, each in foreseen.items()}
        after = {"state": state.numpy(), "variables": model.variables(obs).numpy()}
        return PolicyOutput(actions, extras, after)

    @torch.inference_mode()
    def narrate(self, screen: np.ndarray, timestep: TimeStep, memory: PolicyState) -> np.ndarray:
        """Beside the screen: what was foreseen for the step that led to it, and what happened."""
        from playfield.learners.curiosity.panel import beside

        now = self._model.variables(torch.from_numpy(timestep.obs))
        if timestep.first[0]:
            return beside(
                screen, self._names, now[0].numpy(), np.zeros((len(now[0]), len(CHANGES)))
            )
        log_probs = self._model.predict(torch.from_numpy(memory["state"]))
        happened = changes(torch.from_numpy(memory["variables"]), now)
        outcome = happened[0].numpy(), surprise(log_probs, happened).item()
        return beside(screen, self._names, now[0].numpy(), log_probs[0].exp().numpy(), outcome)
