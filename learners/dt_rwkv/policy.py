"""DT-RWKV takes one recurrent step for each action, however long the episode.

Training only has windows, so a state that ran on for an episode would be a context that the
network has never seen. Each env therefore keeps two states, which start over every `window_steps`,
half a window apart. The one with the longer past chooses the action.
"""

import torch
from torch import Tensor
from typing_extensions import override

from playfield.actors.interfaces import PolicyOutput, TimeStep
from playfield.actors.policy import Exploration, Policy, PolicyContext, PolicyState
from playfield.kernels.native import kernel_for
from playfield.learners.dt_rwkv.config import DecisionConfig
from playfield.learners.dt_rwkv.network import DecisionNetwork
from playfield.learners.nets.precision import autocast, cast_layers
from playfield.learners.nets.rwkv import STATE_ROWS


class DecisionPolicy(Policy[DecisionConfig, DecisionNetwork]):
    """This policy asks the network for `target_return`, less the episode's rewards so far."""

    needs_reward = True

    def __init__(
        self, config: DecisionConfig, network: DecisionNetwork, context: PolicyContext
    ) -> None:
        super().__init__(config, network, context)
        assert config.target_return is not None, "not fitted to a dataset"
        self._target = config.target_return
        cast_layers(network, context.dtype)
        kernel_for(network.position.device)

    @override
    def initial_state(self, count: int) -> PolicyState:
        config = self.config
        device = self.context.device
        return {
            "state": torch.zeros(count, 2, config.blocks, STATE_ROWS, config.width, device=device),
            "return_to_go": torch.zeros(count, dtype=torch.float64, device=device),
            "timestep": torch.zeros(count, dtype=torch.int64, device=device),
        }

    @override
    def act(
        self, timestep: TimeStep[Tensor], state: PolicyState, exploration: Exploration
    ) -> PolicyOutput[Tensor]:
        logits, state = self.logits(timestep, state)
        config = self.config
        temperature = config.explore_temperature if exploration.training else config.temperature
        return PolicyOutput(self.sample(logits, temperature), state=state)

    @override
    def outputs(self, timestep: TimeStep[Tensor], state: PolicyState) -> dict[str, Tensor]:
        logits, after = self.logits(timestep, state)
        return {"probabilities": logits.softmax(1), "return_to_go": after["return_to_go"]}

    def logits(self, now: TimeStep[Tensor], state: PolicyState) -> tuple[Tensor, PolicyState]:
        """Return the logits (N, A), and the state after this step."""
        reward = now.reward.clamp(-1, 1) if self.context.spec.clip_rewards else now.reward
        return_to_go = torch.where(now.is_first, self._target, state["return_to_go"] - reward)
        timestep = torch.where(now.is_first, 0, state["timestep"] + 1)
        position = positions(timestep, self.config.window_steps)

        def for_both_states(tensor: Tensor) -> Tensor:
            return tensor.repeat_interleave(2, 0)

        with autocast(self.context.device, self.context.dtype):
            logits, after = self.network.step(
                for_both_states(return_to_go.float()),
                for_both_states(self.network.see(now.obs)),
                for_both_states(now.last_action),
                for_both_states(timestep),
                position.flatten(),
                state["state"].flatten(0, 1),
            )
        first, second = logits.unflatten(0, (-1, 2)).unbind(1)
        chosen = torch.where(position[:, :1] >= position[:, 1:], first, second)
        after = after.unflatten(0, (-1, 2))
        return chosen, {"state": after, "return_to_go": return_to_go, "timestep": timestep}


def positions(timestep: Tensor, window_steps: int) -> Tensor:
    """Return where each step lies in the windows of its two states, (N, 2). The second waits at
    its start for half a window."""
    since_start = torch.stack([timestep, timestep - window_steps // 2], 1)
    return since_start.clamp(min=0) % window_steps
