"""Each step is three tokens: return-to-go, state and action. The second predicts the action."""

import math

import torch
from torch import Tensor, nn

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.dt_rwkv.config import DecisionConfig
from playfield.learners.nets.encoder import Encoder, Obs, Views
from playfield.learners.nets.rwkv import Block

_STD = 0.02


class DecisionNetwork(nn.Module):
    """The network embeds the tokens of a window, and runs RWKV blocks over them."""

    return_range: Tensor  # the lowest and the highest that training has shown

    def __init__(self, config: DecisionConfig, spec: EnvSpec) -> None:
        super().__init__()
        assert config.longest_steps and config.return_unit, "not fitted to a dataset"
        self._config = config
        width = config.width
        self._return_factor = 1 / config.return_unit if config.use_return else 0.0
        self.encoder = Encoder(spec.obs, config)
        self.state = nn.Linear(self.encoder.features, width)
        # Not a Linear, which mixed precision would round the return for. With a spread of biases
        # each channel turns at another return; with none, LayerNorm leaves little but the sign.
        std = _STD if config.small_weights else width**-0.5
        slope = _STD if config.small_weights else 0.1
        spread = 0 if config.small_weights else 1
        self.return_weight = nn.Parameter(slope * torch.randn(width))
        self.return_bias = nn.Parameter(spread * torch.randn(width))
        self.register_buffer("return_range", torch.zeros(2))
        self.action = nn.Parameter(_STD * torch.randn(spec.num_actions, width))
        self.position = nn.Parameter(torch.zeros(config.window_steps, 3, width))
        rows = math.ceil(config.longest_steps / config.steps_per_timestep)
        self.timestep = nn.Parameter(torch.zeros(rows, width))
        self.blocks = nn.ModuleList(
            Block(width, layer, config.blocks, std) for layer in range(config.blocks)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, spec.num_actions)
        nn.init.normal_(self.head.weight, std=_STD)
        nn.init.zeros_(self.head.bias)

    def forward(self, obs: Views, return_to_go: Tensor, action: Tensor, timestep: Tensor) -> Tensor:
        """Return the logits (B, T, A) of windows of up to `window_steps`. Every input is
        (B, T, ...), and no step's logits depend on its own action."""
        seen = self.see({name: view.flatten(0, 1) for name, view in obs.items()})
        seen = seen.reshape(-1, action.shape[1], self.state.out_features)
        return self.window_logits(return_to_go, seen, action, timestep)

    def see(self, obs: Obs) -> Tensor:
        """Return the state tokens (N, C), without their position embeddings."""
        tokens: Tensor = self.state(self.encoder(obs))
        return tokens.float().tanh()

    def window_logits(
        self,
        returns: Tensor,
        seen: Tensor,
        action: Tensor,
        timestep: Tensor,
        dropout: torch.Generator | None = None,
    ) -> Tensor:
        """Return the logits (B, T, A) of whole windows. `seen` is (B, T, C), the rest (B, T)."""
        x = torch.stack([self._returns(returns), seen, self._actions(action)], 2)
        x = x + self.position[: x.shape[1]] + self._timesteps(timestep)[:, :, None]
        x = x.flatten(1, 2)[:, :-1]  # no prediction sees the last action
        share = self._config.dropout
        if dropout is not None and share > 0:
            kept = torch.rand(x.shape, generator=dropout, device=x.device).ge_(share)
            x = x * kept.div_(1 - share)
        logits, _ = self._logits(x, wanted=slice(1, None, 3), state=None, reset=None)
        return logits

    def step(
        self,
        returns: Tensor,
        seen: Tensor,
        last_action: Tensor,
        timestep: Tensor,
        position: Tensor,
        state: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Take one more step in B windows, which start anew where `position` is 0. Return the
        logits (B, A) that `window_logits` would, and the next state (B, blocks, 4, C)."""
        now = self.position[position] + self._timesteps(timestep)[:, None]
        before = self.position[position - 1, 2] + self._timesteps(timestep - 1)
        action_token = self._actions(last_action) + before
        return_token = self._returns(returns) + now[:, 0]
        state_token = seen + now[:, 1]
        x = torch.stack([action_token, return_token, state_token], 1)
        opens_window = torch.arange(3, device=x.device) < 2  # at the last action, and the return
        reset = (position == 0)[:, None] & opens_window
        logits, states = self._logits(x, slice(2, None), state, reset)
        return logits[:, 0], torch.stack(states, 1)

    def _returns(self, returns: Tensor) -> Tensor:
        # Each point that the agent loses raises what is left to win, soon beyond all it has seen.
        scaled = returns.clamp(*self.return_range)[..., None] * self._return_factor
        return torch.addcmul(self.return_bias, scaled, self.return_weight).tanh()

    def _actions(self, action: Tensor) -> Tensor:
        return nn.functional.embedding(action, self.action.tanh())

    def _timesteps(self, timestep: Tensor) -> Tensor:
        rows = (timestep // self._config.steps_per_timestep).clamp(0, len(self.timestep) - 1)
        return nn.functional.embedding(rows, self.timestep)

    def _logits(
        self, x: Tensor, wanted: slice, state: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        states = []
        for layer, block in enumerate(self.blocks):
            needed = wanted if layer == len(self.blocks) - 1 else slice(None)
            before = None if state is None else state[:, layer]
            x, after = block(x, before, reset, needed)
            states.append(after)
        return self.head(self.norm(x)).float(), states
