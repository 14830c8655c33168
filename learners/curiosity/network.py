"""The state model predicts the game variables, and the controller acts on its features."""

import torch
from torch import Tensor, nn

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.a2c.network import ActorCritic
from playfield.learners.core.config.sections import NetworkConfig
from playfield.learners.curiosity.config import VIEW, CuriosityConfig, variable_names
from playfield.learners.nets.encoder import Encoder, Obs, Views
from playfield.learners.nets.precision import autocast
from playfield.replay.spec import ObsSpec, View

CHANGES = "falls", "stays", "rises"
LAYERS = 2


class StateModel(nn.Module):
    """The model predicts how each variable will change. Its state is (N, LAYERS, 2, units): each
    LSTM layer's hidden state and cell."""

    def __init__(self, config: CuriosityConfig, spec: EnvSpec) -> None:
        super().__init__()
        self._remembers = config.memory
        self._num_actions = spec.num_actions
        self._num_variables = len(variable_names(spec))
        self._place = next(place for view, place in spec.obs.places.items() if view.name == VIEW)
        self.encoder = Encoder(spec.obs, config)
        inputs = config.hidden_units + spec.num_actions, config.lstm_units
        self.cells = nn.ModuleList(nn.LSTMCell(size, config.lstm_units) for size in inputs)
        self.head = nn.Linear(config.lstm_units, self._num_variables * len(CHANGES))
        self._amplify(config.hidden_units)

    @torch.no_grad()
    def _amplify(self, features: int) -> None:
        """Draw larger initial weights. With torch's own, a signal fades through the two layers, and
        the few variables and the action drown among the pixels. The loss then stalls for hundreds
        of updates."""
        first, second = (cell.get_parameter("weight_ih") for cell in self.cells)
        for weight in (first[:, :features], second):
            weight.normal_(std=1.5 * weight.shape[1] ** -0.5)
        first[:, :features] -= first[:, :features].mean(1, keepdim=True)  # features are positive
        first[:, features:].normal_()
        self.encoder.vectors.linear.weight *= 5

    @torch.no_grad()
    def expect(self, counts: Tensor) -> None:
        """Start from these frequencies (V, 3). Learning them would saturate the cells."""
        self.head.bias.copy_((counts + 0.1).log().log_softmax(1).flatten())

    def see(self, obs: Tensor, dtype: torch.dtype) -> Tensor:
        """Turn `obs` (B, stack, bytes) into features (B, F). All that follows is in fp32."""
        with autocast(obs.device, dtype):
            features: Tensor = self.encoder(obs)
        return features.float()

    def recall(self, state: Tensor, first: Tensor) -> Tensor:
        """Return the state that a step starts from, which is zero at an episode's first."""
        kept = ~first & self._remembers
        return state * kept[:, None, None, None]

    def step(self, features: Tensor, action: Tensor, state: Tensor) -> Tensor:
        """Return the state after one step, from its `features` (N, F) and its `action` (N,)."""
        choices = torch.arange(self._num_actions, device=action.device)
        one_hot = action[:, None] == choices
        x = torch.cat([features, one_hot], 1)
        layers: list[Tensor] = []
        for cell, before in zip(self.cells, state.unbind(1), strict=True):
            x, cell_state = cell(x, before.unbind(1))
            layers += [x, cell_state]
        return torch.stack(layers, 1).view_as(state)

    def predict(self, state: Tensor) -> Tensor:
        """Return the log-probabilities (..., V, 3) of a step's changes, from the state after it."""
        return torch.unflatten(self.head(top(state)), -1, (-1, len(CHANGES))).log_softmax(-1)

    def forward(
        self, features: Tensor, action: Tensor, first: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run T steps, each input (T, N, ...). Return the predictions and the last state."""
        states = []
        for seen, taken, opens in zip(features, action, first, strict=True):
            state = self.step(seen, taken, self.recall(state, opens))
            states.append(state)
        return self.predict(torch.stack(states)), state

    def variables(self, obs: Tensor | Views) -> Tensor:
        """Return the newest game variables (..., V) of `obs` (..., stack, bytes), or of views."""
        if not isinstance(obs, Tensor):
            return obs[VIEW][:, -self._num_variables :]
        return obs[..., -1, self._place].contiguous().view(torch.float32)


def top(state: Tensor) -> Tensor:
    """Return the top layer's hidden state (..., units)."""
    return state[..., -1, 0, :]


def changes(before: Tensor, after: Tensor) -> Tensor:
    """Return the index in CHANGES of what each variable did."""
    return (after - before).sign().long() + 1


def surprise(log_probs: Tensor, happened: Tensor) -> Tensor:
    """Return the mean negative log-likelihood (...), from (..., V, 3) and (..., V)."""
    return -log_probs.gather(-1, happened[..., None])[..., 0].mean(-1)


class CuriosityNetwork(nn.Module):
    """The network is the controller, and the state model that it was fitted to."""

    def __init__(self, config: CuriosityConfig, spec: EnvSpec) -> None:
        super().__init__()
        self.model = StateModel(config, spec).requires_grad_(False)
        # To the controller, the features and the top hidden state are a vector that an env shows.
        view = View("state", (config.hidden_units + config.lstm_units,))
        seen = EnvSpec(ObsSpec((view,), 1), spec.num_actions, False, {})
        plain = NetworkConfig(
            center_inputs=False, scale_inputs=False, hidden_units=0, layer_norm=config.layer_norm
        )
        self.controller = ActorCritic(plain, seen)

    def forward(self, obs: Obs, hidden: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the controller's log-probabilities (B, A) and values (B,). `hidden` (B, units) is
        the state model's top layer after the last step, which is zero at an episode's start."""
        features = self.model.encoder(obs)
        if hidden is None:
            hidden = features.new_zeros(features.shape[0], self.model.head.in_features)
        inputs = torch.cat([features, hidden], 1)
        outputs: tuple[Tensor, Tensor] = self.controller({"state": inputs})
        return outputs


def as_obs(inputs: Tensor) -> Tensor:
    """View the controller's inputs (..., D) as frames (..., 1, bytes)."""
    return inputs.view(torch.uint8)[..., None, :]
