"""PQN (Gallici et al. 2024) is Q-learning with no replay and no target network.

It learns from fresh rollouts, towards Q(lambda) returns, and LayerNorm keeps it stable.

    playfield --algo pqn:PQN --out runs/pqn
"""

import torch
from pydantic import Field
from torch import Tensor, nn

import playfield


class PQNConfig(playfield.Config):
    """These are PQN's own settings. Each becomes a flag, with its docstring as the help."""

    rollout_steps: int = Field(32, ge=1)
    """Steps of each env in one rollout."""
    gamma: float = Field(0.98, ge=0, le=1)
    """Discount per step."""
    q_lambda: float = Field(0.8, ge=0, le=1)
    """From one-step targets at 0 to whole-rollout returns at 1."""
    passes: int = Field(2, ge=1)
    """Times that each step is trained on."""
    minibatches: int = Field(8, ge=1)
    """Gradient steps in one pass over a rollout."""
    final_epsilon: float = Field(0.01, ge=0, le=1)
    """The share of random actions, once it has fallen from 1."""
    exploration_share: float = Field(0.1, gt=0, le=1)
    """The share of the budget over which it falls."""


class QNetwork(nn.Module):
    """Playfield's encoder suits any env, and ends in the LayerNorm that PQN needs."""

    def __init__(self, config: PQNConfig, spec: playfield.EnvSpec) -> None:
        super().__init__()
        self.encoder = playfield.Encoder(spec.obs, config)
        self.head = nn.Linear(self.encoder.features, spec.num_actions)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, obs: Tensor) -> Tensor:
        """Return the Q-values (B, A)."""
        return self.head(self.encoder(obs)).float()


class PQNPolicy(playfield.Policy):
    """It is epsilon-greedy in training, and greedy in evaluation."""

    def act(
        self, timestep: playfield.TimeStep, state: dict, exploration: playfield.Exploration
    ) -> playfield.PolicyOutput:
        """Choose an action for each env."""
        epsilon = 0.0
        if exploration.training:
            falling = 1 - exploration.progress / self.config.exploration_share
            epsilon = max(falling, self.config.final_epsilon)
        q_values = self.network(timestep.obs)
        return playfield.PolicyOutput(self.epsilon_greedy(q_values, epsilon))


def lambda_returns(
    values: Tensor, reward: Tensor, discount: Tensor, mask: Tensor, q_lambda: float
) -> Tensor:
    """Return the targets (T, N), from the best Q-value (T + 1, N) of each observation."""
    returns = torch.empty_like(reward)
    later = values[-1]
    for t in reversed(range(len(reward))):
        mixed = (1 - q_lambda) * values[t + 1] + q_lambda * later
        # An episode's last observation is no step. The step before it bootstraps from its value.
        later = torch.where(mask[t], reward[t] + discount[t] * mixed, values[t])
        returns[t] = later
    return returns


class PQNLearner(playfield.Learner):
    """A checkpoint holds its network and its attributes, so it needs no code to save or resume."""

    def __init__(
        self, config: PQNConfig, network: QNetwork, context: playfield.LearnerContext
    ) -> None:
        super().__init__(config, network, context)
        self.optimizer = playfield.Optimizer(network, config, context)

    def update(self, batch: dict[str, Tensor], progress: float) -> dict[str, Tensor]:
        """Learn from one rollout: `obs` is (T + 1, N, ...), and the rest are (T, N)."""
        config = self.config
        obs = batch["obs"].flatten(0, 1)
        with torch.no_grad(), self.context.autocast():
            values = self.network(obs).amax(1).view(batch["obs"].shape[:2])
        returns = lambda_returns(
            values, batch["reward"], batch["discount"], batch["mask"], config.q_lambda
        ).flatten()
        action = batch["action"].flatten()
        mask = batch["mask"].flatten()

        losses = []
        for _ in range(config.passes):
            order = torch.randperm(len(action), device=obs.device)
            for rows in order.tensor_split(config.minibatches):
                with self.context.autocast():
                    q_values = self.network(obs[rows])
                q_taken = q_values.gather(1, action[rows, None])[:, 0]
                loss = 0.5 * ((q_taken - returns[rows]).square() * mask[rows]).mean()
                self.optimizer.step(loss, config.lr_at(progress))
                losses.append(loss.detach())
        return {"loss": torch.stack(losses).mean(), "q": values.mean()}


class PQN(playfield.Algorithm):
    """This class is what `--algo pqn:PQN` names. It tells the runtime what to build."""

    Config = PQNConfig
    presets = {"quick": {"steps": 800_000, "tower": "tiny", "learning_rate": 5e-4}}  # noqa: RUF012

    def phases(self, config: PQNConfig, spec: playfield.EnvSpec) -> list[playfield.Phase]:
        """Learn from a queue of rollouts, which are at most two updates old."""
        queue = playfield.QueueTable(config.rollout_steps, config.gamma, max_lag_updates=2)
        cost = playfield.Cost(samples_per_step=config.passes)
        return [playfield.Phase("train", queue, playfield.PolicyLagLimiter(queue), cost)]

    def network(self, config: PQNConfig, spec: playfield.EnvSpec) -> QNetwork:
        """Build the network, of which the learner and each actor have a copy."""
        return QNetwork(config, spec)

    def policy(
        self, config: PQNConfig, network: QNetwork, context: playfield.PolicyContext
    ) -> PQNPolicy:
        """Build what acts, in actors, in evaluation and in a loaded agent."""
        return PQNPolicy(config, network, context)

    def learner(
        self, config: PQNConfig, network: QNetwork, context: playfield.LearnerContext
    ) -> PQNLearner:
        """Build what learns."""
        return PQNLearner(config, network, context)
